import inspect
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

DOCS = Path(__file__).parents[2] / "docs"
NAMES = ["clicks", "language", "images"]
NEEDS = {"clicks": "pyarrow", "language": "tokenizers", "images": "PIL"}


class Job(NamedTuple):
    make_loader: partial
    arguments: list


@pytest.fixture(autouse=True)
def one_thread():
    """The models are tiny, and torch's idle threads would spin on the workers' cores."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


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
    tokenizers = pytest.importorskip("tokenizers")
    folder, rng, texts = tmp_path_factory.mktemp("language"), np.random.default_rng(0), []
    cycles = {"web": "one two three four five six seven", "books": "spring summer autumn winter"}
    for source, cycle in cycles.items():
        (folder / source).mkdir()
        words = cycle.split() * 12
        for shard in range(2):
            spans = rng.integers([0, 10], [7, 40], size=(60, 2))
            documents = [" ".join(words[start:stop]) for start, stop in spans]
            with pa.output_stream(folder / source / f"{shard}.jsonl.zst", "zstd") as file:
                file.write("".join(f"{json.dumps({'text': d})}\n" for d in documents).encode())
            texts += documents
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=["<|endoftext|>"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    paths = [str(folder / name) for name in ("web", "books", "tokenizer.json")]
    tokenizer.save(paths[2])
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
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(language.arguments[2])
    with language.make_loader(num_workers=0) as loader:
        for batch in plain(loader):
            rows = [tokenizer.decode(ids) for ids in batch["input_ids"]]
            books = sum(bool(re.search("spring|summer|autumn|winter", row)) for row in rows)
            ends = rows.count("")  # a file's last row may hold only its last document's eos
            assert len(rows) == 8 and ends <= 1 and books in (2, 2 - ends)


@pytest.mark.parametrize("name", NAMES)
def test_the_page_shows_the_scripts_own_code(name):
    blocks = re.findall(r"```python\n(.*?)```", (DOCS / "guides/jobs.md").read_text(), re.DOTALL)
    assert inspect.getsource(script(name).make_loader) in blocks
