import random


def seeds() -> list[bytes]:
    rng = random.Random(0)
    pieces = [
        "a",
        "word ",
        "\n",
        "\r\n",
        "\r",
        "é",
        "\u0800",
        "\ud7ff",
        "😀",
        "\U0010ffff",
        "x" * 70,
    ]
    texts = ["".join(rng.choices(pieces, k=count)).encode() for count in (0, 3, 20, 60, 1100)]
    texts += [b"\n" * 300, b"plain text\n" * 30, texts[3] + b"\xed\xa0\x80\n\xc0\x80\n" + texts[3]]
    settings = [b"\xfb\n\x50", b"\x00\n\xff", b"\x07\n\x41", b"\x82\xa9\x00"]
    return [setting + text for setting in settings for text in texts]
