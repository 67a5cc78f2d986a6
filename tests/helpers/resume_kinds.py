"""Every kind of source, step and batch, for the contract in `promises/test_resume.py`.

To put a new feature under that contract, add a `Kind` for it here. Each has several chunks and
about seven batches, and its rows hold numbers that the test can predict.

Workers import this module, so it must not import `Loader`, which loads torch.
"""

import io
import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

import ringfeed
from helpers.chats import chat_tokenizer, talk, write_rows
from helpers.recordings import movie, signal, sound
from helpers.sequences import write_sequences
from helpers.writers import WRITERS, flat, ids_of, write_arrow, write_gzip, write_lines
from ringfeed import Audio, Image, Pad, Video, mix, read
from ringfeed_readers import IndexedReader

SIZES = [240, 0, 3, 150, 208]
ROWS = sum(SIZES)


@dataclass(frozen=True)
class Kind:
    write: Callable  # given an empty folder, it returns what `Loader` takes
    options: dict = field(default_factory=dict)
    numbers: Sequence[int] = range(ROWS)  # that an epoch, or a pass of each source, delivers
    numbers_in: Callable = ids_of  # a batch
    shuffle: bool | str = True  # how this kind is shuffled

    @property
    def is_endless(self):
        return "steps_per_epoch" in self.options

    @property
    def draws(self):
        return "weights" in self.options or "balance" in self.options

    def loader(self, records, shuffled, **more):
        options = {"batch_size": 89, "seed": 0, "shuffle_buffer_bytes": 3000, "num_workers": 0}
        return ringfeed.Loader(
            records, shuffle=shuffled and self.shuffle, **options | self.options | more
        )

    def then(self, step, **changes):
        return replace(self, write=lambda folder: step(self.write(folder)), **changes)

    def given(self, **options):
        return replace(self, options=self.options | options)


def _files(write):
    if write.__name__ == "write_tar":  # whose rows take a KiB each
        return Kind(
            lambda folder: read(write(folder, [17, 0, 1, 22])), {"batch_size": 7}, range(40)
        )
    return Kind(lambda folder: read(write(folder, SIZES)))


def _json_document(folder):
    (folder / "a.json").write_text(json.dumps([{"id": i} for i in range(ROWS)], indent=1))
    return read(folder)


def _row_group(folder):
    table = pa.table({"id": np.arange(ROWS), "tokens": [[i] * _length_of(i) for i in range(ROWS)]})
    pq.write_table(table, folder / "a.parquet", max_rows_per_page=20, use_dictionary=False)
    return read(folder)


def _damaged_lines(folder):
    lines = (b"\xff\n" if i % 50 == 7 else b"%d x\n" % i for i in range(ROWS))
    (folder / "a.txt").write_bytes(b"".join(lines))
    return read(folder, on_error="skip")


def _clips(folder, **options):
    for number in range(60):
        (folder / f"{number:02}.wav").write_bytes(bytes(100 + number % 10 * 20))
    return read(folder, **options)


def _pairs(folder):
    for number in range(60):
        for suffix in ("wav", "txt"):
            (folder / f"{number:02}.{suffix}").write_text(suffix * number)
    return read({"sound": folder / "*.wav", "text": folder / "*.txt"})


def _numbers_of_clips(batch):
    return [int(path[:2]) for path in batch["path"].to_pylist()]


def _tokens(folder):
    for number, ids in enumerate(np.split(np.arange(4 * ROWS, dtype=np.uint16), [400, 404])):
        ids.tofile(folder / f"{number}.bin")
    return read(folder, "tokens", dtype="uint16", length=4)


def _numbers_of_tokens(batch):
    return [row[0] // 4 for row in batch["input_ids"].tolist()]


def _own_indexed(folder):
    @ringfeed.register("positions")
    class Positions(IndexedReader):
        def schema(self):
            return pa.schema({"id": pa.int64()})

        def __len__(self):
            return self.source.files[0].size // 8

        def take(self, indices):
            return pa.record_batch({"id": indices})

    (folder / "a").write_bytes(bytes(8 * ROWS))
    return read(folder / "a", "positions")


def _length_of(row):
    return 1 + row * 7 % 5


def _sequences(folder, sizes=SIZES, first=0):
    return read(write_sequences(folder, sizes, first, _length_of))


def _table(folder):
    return read(pa.table(_sequences(folder)))


def _dataset(folder):
    class Noisy:
        def __len__(self):
            return ROWS

        def __getitem__(self, index):
            return {"id": index, "noise": np.random.random()}

    return Noisy()


def _mix(folder):
    indexed = read(pa.table(_sequences(folder / "b", [100], first=200)))
    return mix([_sequences(folder / "a", [150, 50]), indexed], [2, 1])


def _photos(folder):
    import PIL.Image

    rows = []
    for number in range(60):
        pixels = np.random.default_rng(number).integers(0, 256, (9, 5 + number % 12), np.uint8)
        row = {"id": number, "aspect": pixels.shape[1] / 9}
        for name, kind in ("photo", "JPEG"), ("mask", "PNG"):
            PIL.Image.fromarray(pixels).save(file := io.BytesIO(), kind)
            row[name] = file.getvalue()
        rows.append(row)
    return read(pa.Table.from_pylist(rows))


def _turned(picture):
    return picture.rotate(np.random.uniform(360))


def _images(size, crop):
    options = {"crop": crop, "flip": True, "augment": _turned}
    photo, mask = Image("photo", size, **options), Image("mask", size, mode="index", **options)
    return {"id": "id", "photo": photo, "view": photo, "mask": mask}


def _speech(folder):
    for number in range(28):
        wave = signal((1 + number % 5) / 100, 8000, seed=number)
        (folder / f"{number:02}.wav").write_bytes(sound(wave, 8000))
    return _with_ids(folder, "wav", 28).probe("bytes")


def _videos(folder):
    video = movie(range(5), "avi", "mpeg4")
    for number in range(14):
        (folder / f"{number:02}.avi").write_bytes(video)
    return _with_ids(folder, "avi", 14)


def _with_ids(folder, suffix, files):
    rows = "".join(f"{number:02}.{suffix},{number}\n" for number in range(files))
    (folder / "metadata.csv").write_text(f"file_name,id\n{rows}")
    return read(folder)


def _collate(rows):
    return {"id": np.array([row["id"] for row in rows]), "draws": np.random.random(len(rows))}


def _noise(batch, rng):
    return {"id": batch["id"].to_numpy().copy(), "noise": rng.random(len(batch))}


def _twice(batch, rng):
    ids = batch["id"].to_numpy()
    return {"id": np.concatenate([ids, ids + ROWS]), "noise": rng.random(2 * len(ids))}


def _not_thirds(batch):
    return batch["id"].to_numpy() % 3 != 0


def _packed(**options):
    """Row `n` holds the token `n + 1`, once or more, as 0 pads a packed row."""

    def tokens(batch):
        return {"id": [[i + 1] * _length_of(i) for i in batch["id"].to_pylist()]}

    return SEQUENCES.then(
        lambda records: records.map_batches(tokens).pack("id", 16, **options),
        options={"batch_size": 19},
        numbers=flat([i] * _length_of(i) for i in range(ROWS)),
        numbers_in=lambda batch: [i - 1 for i in flat(batch["id"].to_pylist()) if i],
    )


def _chats(folder):
    """Every tenth chat has no reply."""
    rows = ({"id": i, "chat": talk("Hello", "yes")[: 1 + (i % 10 != 7)]} for i in range(60))
    records = read(write_rows(folder / "a.jsonl", rows), on_error="skip")
    return records.tokenize_chat("chat", chat_tokenizer())


def _part(kind):
    """Which rows a part holds is pinned elsewhere, so `None` asks for those that pyarrow reads."""
    return kind.then(lambda records: records.split([0.8, 0.2])[0], numbers=None)


FORMATS = {write.__name__.removeprefix("write_"): _files(write) for write in WRITERS}
SEQUENCES = Kind(_sequences)
TABLE = Kind(_table, shuffle="global")
OWN_INDEXED = Kind(_own_indexed)
CLIPS = Kind(_clips, {"batch_size": 9}, range(60), _numbers_of_clips)
MIX = Kind(_mix, {"batch_size": 30, "steps_per_epoch": 7}, range(300))
BUDGET = {"bucket_by": "tokens", "max_tokens": 300, "shuffle_buffer_bytes": 9000}

SOURCES = {
    "json document": Kind(_json_document),
    "skipped lines": Kind(_damaged_lines, numbers=[i for i in range(ROWS) if i % 50 != 7]),
    "Dataset": Kind(_dataset, {"collate_fn": _collate}),
    "folder": CLIPS,
    "paired files": replace(CLIPS, write=_pairs),
    "skipped files": replace(
        CLIPS,
        write=lambda folder: _clips(folder, max_record_bytes=270, on_error="skip"),
        numbers=[i for i in range(60) if i % 10 != 9],
    ),
    "token files": Kind(_tokens, {"tensors": True}, numbers_in=_numbers_of_tokens),
    "own IndexedReader": OWN_INDEXED,
    "table": TABLE,
    "table in windows": replace(TABLE, shuffle=True),
    "mapped arrow": Kind(lambda folder: read(write_arrow(folder, SIZES)), shuffle="global"),
    "cache": Kind(lambda folder: read(write_gzip(folder, SIZES)).cache(folder), shuffle="global"),
}
STEPS = {
    "filter": SEQUENCES.then(lambda r: r.filter(pc.field("id") > 99), numbers=range(100, ROWS)),
    "indexed filter": OWN_INDEXED.then(
        lambda r: r.filter(_not_thirds), numbers=[i for i in range(ROWS) if i % 3]
    ),
    "map": SEQUENCES.then(
        lambda r: r.map_batches(_twice), options={"batch_size": 179}, numbers=range(2 * ROWS)
    ),
    "pack": _packed(),
    "pack whole": _packed(split=False),
    "chats": Kind(_chats, {"batch_size": 8}, [i for i in range(60) if i % 10 != 7]),
    "take": SEQUENCES.then(lambda r: r.take(500), numbers=range(500)),
    "indexed take": TABLE.then(lambda r: r.take(500), numbers=range(500)),
    "part": _part(FORMATS["gzip"]),
    "part of a take": _part(FORMATS["csv"].then(lambda r: r.filter(pc.field("id") > 9).take(500))),
    "indexed part": _part(TABLE),
}
ORDERS = {
    "buckets": SEQUENCES.given(bucket_by="tokens", shuffle_buffer_bytes=9000),
    "max_tokens": SEQUENCES.given(**BUDGET),
    "indexed max_tokens": TABLE.given(**BUDGET),
    **{
        f"{name} from its start": replace(FORMATS[name], shuffle="window")
        for name in ("csv", "gzip", "parquet", "tar")
    },
    "a row group's pages": Kind(_row_group),
    "endless": Kind(
        lambda folder: read(write_lines(folder, [250, 50])), {"steps_per_epoch": 5}, range(300)
    ),
    "endless Dataset": SOURCES["Dataset"].given(steps_per_epoch=5),
    "weights": TABLE.given(weights=np.arange(ROWS) % 3),
    "balance": CLIPS.given(balance="bytes"),
    "mix": MIX,
    "mix in buckets": MIX.given(bucket_by="tokens"),
    "mix with max_tokens": MIX.given(bucket_by="tokens", max_tokens=100),
}
_BUILDERS = {
    "tensors": {"tensors": {"id": "id", "tokens": Pad("tokens", fill=-1)}},
    "transform": {"transform": _noise},
    "collate_fn": {"collate_fn": _collate},
}
BATCHES = {
    f"{builder} of {name}": kind.given(**options)
    for builder, options in _BUILDERS.items()
    for name, kind in (("files", SEQUENCES), ("a table", TABLE))
}
PHOTOS = Kind(_photos, {"batch_size": 9, "tensors": _images(4, "random")}, range(60))
BATCHES["images"] = PHOTOS
BATCHES["images in aspect buckets"] = PHOTOS.given(
    tensors=_images([(4, 3), (3, 4)], "slide"), bucket_by="aspect", shuffle_buffer_bytes=30_000
)
_WAVES = {"x": Audio("bytes", 6000), "part": Audio("bytes", 8000, seconds=0.01, crop="random")}
BATCHES["audio in duration buckets"] = Kind(_speech, numbers=range(28)).given(
    tensors={"id": "id", **_WAVES}, bucket_by="seconds", max_tokens=0.16, shuffle_buffer_bytes=9000
)
_CLIP = Video("bytes", 2, 4, clip="random", crop="random", flip=True)
BATCHES["video"] = Kind(_videos, {"batch_size": 2, "tensors": {"id": "id", "x": _CLIP}}, range(14))
KINDS = FORMATS | SOURCES | STEPS | ORDERS | BATCHES
