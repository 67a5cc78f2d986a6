import json
import re
import runpy
import sys
from functools import cache, partial
from importlib.util import module_from_spec, spec_from_file_location
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from helpers.sequences import tiny_llama
from helpers.vocabularies import vocabulary_of, write_tokenizer

DOCS = Path(__file__).parents[2] / "docs"
NAMES = ["clicks", "language", "images"]
NEEDS = {"clicks": "pyarrow", "language": "tokenizers", "images": "PIL"}
NEEDS |= {"finetune": "transformers", "preferences": "transformers"}
CYCLES = {"web": "one two three four five six seven", "books": "spring summer autumn winter"}
WORDS = " ".join(CYCLES.values()).split()
pytestmark = pytest.mark.usefixtures("one_thread")


class Job(NamedTuple):
    make_loader: partial
    arguments: list


@cache
def script(name):
    """Kept out of `sys.modules`, so that its functions reach workers by value, as a script's do."""
    pytest.importorskip(NEEDS[name])
    spec = spec_from_file_location(f"example_{name}", DOCS / "examples" / f"{name}.py")
    module = module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="module")
def clicks(tmp_path_factory):
    """A click needs tag 3, or no site."""
    folder, rng, rows = tmp_path_factory.mktemp("clicks"), np.random.default_rng(0), 1000

    def with_nulls(values):
        return [None if rng.random() < 0.15 else value for value in values]

    for shard in range(3):
        site = with_nulls((2**60 + rng.integers(20, size=rows)).tolist())
        tags = with_nulls([rng.integers(8, size=n).tolist() for n in rng.integers(4, size=rows)])
        columns = {
            "label": [int(s is None or 3 in (t or ())) for s, t in zip(site, tags, strict=True)],
            "age": with_nulls(rng.integers(18, 80, size=rows).tolist()),
            "price": with_nulls(rng.exponential(20, size=rows).tolist()),
        }
        pq.write_table(
            pa.table(columns | {"site": site, "tags": tags}), folder / f"{shard}.parquet"
        )
    return Job(partial(script("clicks").make_loader, folder, 256), [folder, "--batch-size", 256])


@pytest.fixture(scope="module")
def language(tmp_path_factory):
    """Each source recites a cycle of words of its own."""
    folder, rng = tmp_path_factory.mktemp("language"), np.random.default_rng(0)
    for source, cycle in CYCLES.items():
        (folder / source).mkdir()
        words = cycle.split() * 12
        for shard in range(2):
            spans = rng.integers([0, 10], [7, 40], size=(60, 2))
            documents = [" ".join(words[start:stop]) for start, stop in spans]
            with pa.output_stream(folder / source / f"{shard}.jsonl.zst", "zstd") as file:
                file.write("".join(f"{json.dumps({'text': d})}\n" for d in documents).encode())
    paths = [str(folder / name) for name in ("web", "books", "tokenizer.json")]
    write_tokenizer(folder / "tokenizer.json", WORDS)
    loader = partial(script("language").make_loader, *paths, eos=0, length=32, steps=20)
    return Job(loader, [*paths, "--length", 32, "--steps", 20])


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    """The class is the brightest channel."""
    image = pytest.importorskip("PIL.Image")
    folder, rng = tmp_path_factory.mktemp("images"), np.random.default_rng(0)
    for label in range(3):
        (folder / str(label)).mkdir()
        for number in range(48):
            pixels = rng.integers(160, size=(*rng.integers(24, 48, size=2), 3), dtype=np.uint8)
            pixels[..., label] += 60
            image.fromarray(pixels).save(folder / str(label) / f"{number}.jpg")
    arguments = [folder, "--classes", 3, "--size", 24, "--batch-size", 16]
    return Job(partial(script("images").make_loader, folder, 24, 16), arguments)


def plain(batches):
    return [{name: tensor.tolist() for name, tensor in batch.items()} for batch in batches]


@pytest.mark.parametrize("name", NAMES)
def test_run_as_a_script_its_loss_falls(name, request, monkeypatch, capsys):
    arguments = request.getfixturevalue(name).arguments
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    with torch.random.fork_rng():
        torch.manual_seed(0)
        runpy.run_path(script(name).__file__, run_name="__main__")
    first, _, last = map(float, re.findall(r"epoch \d+: loss (\S+)", capsys.readouterr().out))
    assert last < first / 2


@pytest.mark.parametrize("name", NAMES)
def test_neither_workers_nor_a_resume_change_the_batches(name, request):
    make_loader = request.getfixturevalue(name).make_loader
    with make_loader(num_workers=0) as loader:
        first, second = plain(loader), plain(loader)
    assert len(first) > 5 and first != second

    with make_loader(num_workers=2) as loader:
        assert plain(loader) == first
        assert plain(islice(loader, 5)) == second[:5]
        state = json.dumps(loader.state_dict())
    with make_loader(num_workers=0) as loader:
        loader.load_state_dict(json.loads(state))
        assert plain(loader) == second[5:]


def test_each_language_batch_is_three_quarters_web(language):
    seasons = {vocabulary_of(WORDS)[word] for word in CYCLES["books"].split()}
    with language.make_loader(num_workers=0) as loader:
        for batch in plain(loader):
            rows = [set(ids) - {0} for ids in batch["input_ids"]]
            books = sum(bool(row & seasons) for row in rows)
            ends = rows.count(set())  # a file's last row may hold only its last document's eos
            assert len(rows) == 8 and ends <= 1 and books in (2, 2 - ends)


@pytest.fixture(scope="module")
def finetune(tmp_path_factory):
    """Each reply is its question's last word. The model is a tiny Llama."""
    transformers = pytest.importorskip("transformers")
    folder, rng = tmp_path_factory.mktemp("finetune"), np.random.default_rng(0)
    with open(folder / "chats.jsonl", "w") as file:
        for size in rng.integers(2, 12, size=600):
            words = rng.choice(WORDS, size).tolist()
            turns = {"user": " ".join(words), "assistant": words[-1]}
            messages = [{"role": role, "content": text} for role, text in turns.items()]
            rejected = [messages[0], {"role": "assistant", "content": "user"}]
            print(
                json.dumps({"messages": messages, "chosen": messages, "rejected": rejected}),
                file=file,
            )
    saved = write_tokenizer(folder / "words.json", [*WORDS, "user", "assistant"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_file=str(saved))
    tokenizer.chat_template = (
        "{% for m in messages %}{{ m.role }} {{ m.content }} <|endoftext|> {% endfor %}"
        "{% if add_generation_prompt %}assistant {% endif %}"
    )
    tokenizer.save_pretrained(folder / "model")
    tiny_llama(vocabulary=len(tokenizer)).save_pretrained(folder / "model")
    return folder, tokenizer


def test_fine_tuning_lowers_the_validation_loss(finetune, monkeypatch, capsys):
    folder, _ = finetune
    options = ["--out", folder / "out", "--length", 128, "--steps", 60, "--learning-rate", 0.01]
    arguments = [folder / "chats.jsonl", folder / "model", *options]
    monkeypatch.setattr(sys, "argv", ["finetune", *map(str, arguments)])
    runpy.run_path(script("finetune").__file__, run_name="__main__")
    before, after = map(float, re.findall(r"validation loss (\S+)", capsys.readouterr().out))
    assert after < before / 2


def test_fine_tuning_holds_chats_out_and_trains_on_replies_alone(finetune):
    folder, tokenizer = finetune
    make_loaders, found = script("finetune").make_loaders, []
    for loader in make_loaders(folder / "chats.jsonl", tokenizer, 128, num_workers=0):
        found.append([])
        for batch in loader:
            text = tokenizer.decode(batch["input_ids"].flatten())
            chats = re.findall(r"user (.*?) <.endoftext.> assistant (\w+ <.endoftext.>)", text)
            labels = batch["labels"][batch["labels"] >= 0]
            assert tokenizer.decode(labels) == " ".join(reply for _, reply in chats)
            found[-1] += [question for question, _ in chats]
    train, check = found
    chats = map(json.loads, (folder / "chats.jsonl").read_text().splitlines())
    assert sorted(train + check) == sorted(chat["messages"][0]["content"] for chat in chats)
    assert 10 < len(check) < 60


def test_tuning_on_pairs_makes_the_chosen_replies_likelier(finetune, monkeypatch, capsys):
    folder, tokenizer = finetune
    options = [
        "--out",
        folder / "tuned",
        "--batch-size",
        50,
        "--epochs",
        2,
        "--learning-rate",
        0.01,
    ]
    arguments = [folder / "chats.jsonl", folder / "model", *options]
    monkeypatch.setattr(sys, "argv", ["preferences", *map(str, arguments)])
    runpy.run_path(script("preferences").__file__, run_name="__main__")
    first, last = map(float, re.findall(r"epoch .: loss (\S+)", capsys.readouterr().out))
    assert last < first < np.log(2)
    model = sys.modules["transformers"].AutoModelForCausalLM.from_pretrained(folder / "tuned")
    prompt = tokenizer("user one <|endoftext|> assistant", return_tensors="pt").input_ids
    assert model(prompt).logits[0, -1].argmin() == tokenizer.convert_tokens_to_ids("user")
