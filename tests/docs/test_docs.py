"""The manual's Python blocks run, and its links lead somewhere.

A page's blocks share one namespace, which starts with `docs_data.names()`. A block that needs a
GPU or a store has `<!-- not run: the reason -->` on the line before it, and is only compiled. The
README and Getting started are given no names and no files.
"""

import os
import re
import textwrap
from functools import partial
from importlib import import_module
from itertools import count
from pathlib import Path
from unittest import mock
from urllib.parse import unquote

import numpy as np
import pyarrow as pa
import pytest
import torch
import torch.distributed as dist

import ringfeed
from helpers import docs_data
from helpers.chats import chat_tokenizer
from helpers.sequences import tiny_llama
from ringfeed.records.records import plan_of
from ringfeed.workers import processes

ROOT = Path(__file__).parents[2]
README, START = ROOT / "README.md", ROOT / "docs/getting-started.md"
PAGES = [README, ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(
    r"^(?: *<!-- not run: (?P<excuse>.+) -->\n)? *```(?P<language>\w*)\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)
# What a block that trains looks like. It must then make a backward pass.
TRAINS = re.compile(
    r"^(?:train\(| *train_step\(|for (?s:.*)backward\()|\.(?:fit|train)\(", re.MULTILINE
)
OPTIONAL = ("torchvision",)  # a block that uses one is skipped where it isn't installed
ON_DEMAND = ("duckdb", "polars")  # imported for the blocks that use them


def blocks_of(page):
    """Each Python block, padded so that a traceback gives its line in the page."""
    text = page.read_text()
    for block in FENCE.finditer(text):
        if block["language"] in ("python", "py"):
            padding = "\n" * text.count("\n", 0, block.start("code"))
            yield padding + textwrap.dedent(block["code"]), block["excuse"]


def name_of(page):
    return str(page.relative_to(ROOT))


def runs():
    """Each page with examples, and again for each optional library that they use."""
    for page in PAGES:
        code = "".join(source for source, _ in blocks_of(page))
        if code and page not in (README, START):
            yield pytest.param(page, None, id=name_of(page))
            for extra in (name for name in OPTIONAL if name in code):
                yield pytest.param(page, extra, id=f"{name_of(page)}-{extra}")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    root = tmp_path_factory.mktemp("docs")
    return root, docs_data.write_files(root)


@pytest.fixture
def namespace(files, page, monkeypatch):
    """One process stands in for the workers, the launcher and SageMaker."""
    root, agent = files
    monkeypatch.chdir(root)
    monkeypatch.setattr(processes, "default_workers", lambda: 0)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    alone = {"backend": "gloo", "store": dist.HashStore(), "rank": 0, "world_size": 1}
    monkeypatch.setattr(dist, "init_process_group", partial(dist.init_process_group, **alone))
    names = docs_data.names()
    if page.name == "sagemaker.md":
        monkeypatch.setenv("LOCAL_RANK", "0")
        read_channel = ringfeed.read_channel

        def read_here(*arguments, **options):
            manifest = "attribute_names" in options
            agent.declare("train", *(("Pipe", False, "RecordIO") if manifest else ("File",)))
            return read_channel(*arguments, **agent.folders, **options)

        monkeypatch.setattr(ringfeed, "read_channel", read_here)
    if page.name == "sequences.md":
        names["tokenizer"] = chat_tokenizer()
        names["model"] = tiny_llama(len(names["tokenizer"]))
    if page.name == "frameworks.md":
        for name in ("accelerate", "lightning", "torchdata"):
            pytest.importorskip(name)
        names["tokenizer"] = chat_tokenizer()
        names["language_model"] = tiny_llama(len(names["tokenizer"]))
    with mock.patch.dict(os.environ):  # frameworks leave settings there
        yield names
    if dist.is_initialized():
        dist.destroy_process_group()


@pytest.fixture
def made(namespace, monkeypatch):
    """The records and loaders that examples make. They are lazy, so the test reads from them."""
    found = []
    for kind in (ringfeed.Records, ringfeed.Loader):

        def init(self, *arguments, __init=kind.__init__, **options):
            __init(self, *arguments, **options)
            found.append(self)

        monkeypatch.setattr(kind, "__init__", init)
    return found


def run(page, namespace, made, extra=None):
    """Leaves out the blocks that are excused, or that import an optional library but `extra`."""
    backward = torch.Tensor.backward
    for source, excuse in blocks_of(page):
        code = compile(source, str(page), "exec")
        if excuse or any(name in source for name in OPTIONAL if name != extra):
            continue
        assert not re.search(r"\w://|fsspec|FileSystem\(", source), "Mark remote reads 'not run'."
        namespace |= {name: import_module(name) for name in ON_DEMAND if f"{name}." in source}
        with mock.patch.object(torch.Tensor, "backward", autospec=True) as trained:
            trained.side_effect = backward
            exec(code, namespace)
        assert trained.called or not TRAINS.search(source), "The model got no batch."
        trained.reset_mock()
        while made:
            thing = made.pop()
            if isinstance(thing, ringfeed.Loader):
                with thing:
                    assert thing.stats().batches or len(next(iter(thing)))
            elif not plan_of(thing).has_pipe:
                assert len(thing.head(4))


@pytest.mark.parametrize(("page", "extra"), list(runs()))
def test_a_pages_examples_run_and_give_rows(page, extra, namespace, made):
    if extra:
        pytest.importorskip(extra)
    run(page, namespace, made, extra)


def test_only_a_gpu_or_a_store_excuses_an_example():
    excuses = {excuse for page in PAGES for _, excuse in blocks_of(page) if excuse}
    assert excuses <= {"it needs a GPU", "it needs a store", "it needs a bucket"}


@pytest.mark.parametrize("page", [ROOT / "docs/guides/tables.md"], ids=name_of)
def test_the_recipes_for_tables_give_what_pandas_gives(page, namespace):
    pd = pytest.importorskip("pandas")
    run(page, namespace, [])
    sales = pd.read_csv("sales.csv")
    train, check = sales[sales.day < "2024-03"], sales[sales.day >= "2024-03"]

    held = namespace["check"].map_batches(namespace["standardise"], keep=True)
    held = pa.table(held.map_batches(namespace["number_shops"], keep=True)).to_pandas()
    for name in ("price", "units"):
        expected = (check[name] - train[name].mean()) / train[name].std(ddof=0)
        np.testing.assert_allclose(held[name], expected)
    assert list(held.shop) == list(check.shop.map({"Lima": 0, "Oslo": 1, "Pune": 2, "Kiel": 3}))

    drawn = torch.cat([batch["y"] for _ in range(10) for batch in namespace["balanced"]])
    assert train.sold_out.mean() < 0.2 and 0.45 < drawn.float().mean() < 0.55

    found = [torch.cat([batch["past"], batch["next"]], 1) for batch in namespace["windows"]]
    windows = [list(days) for _, shop in train.groupby("shop") for days in shop.units.rolling(8)]
    assert sorted(torch.cat(found).tolist()) == sorted(days for days in windows if len(days) == 8)


def pasted(page, folder, monkeypatch):
    """Runs a page's blocks as one script, with real workers, and with no names or files given."""
    folder.mkdir(exist_ok=True)
    monkeypatch.chdir(folder)
    namespace = {"__name__": "__main__"}
    torch.manual_seed(0)
    try:
        for source, _ in blocks_of(page):
            exec(compile(source, str(page), "exec"), namespace)
    finally:
        for value in namespace.values():
            if isinstance(value, ringfeed.Loader):
                value.close()
    return namespace


def test_the_readmes_example_learns_in_an_empty_folder(tmp_path, monkeypatch):
    model = pasted(README, tmp_path, monkeypatch)["model"]
    assert model.weight[0].tolist() == pytest.approx([1, -1], abs=0.1)


def test_getting_started_learns_in_an_empty_folder_and_resumes(tmp_path, monkeypatch, capsys):
    whole = pasted(START, tmp_path / "whole", monkeypatch)
    assert whole["errors"].abs().mean() < 0.2 and whole["loss"] < 0.2

    # It is stopped in its second epoch, between two checkpoints.
    steps, loss_of = count(), torch.nn.functional.mse_loss

    def stopping(*arguments):
        if next(steps) == 95:
            raise InterruptedError
        return loss_of(*arguments)

    monkeypatch.setattr(torch.nn.functional, "mse_loss", stopping)
    monkeypatch.setattr(processes, "default_workers", lambda: 0)
    with pytest.raises(InterruptedError):
        pasted(START, tmp_path / "stopped", monkeypatch)
    capsys.readouterr()
    resumed = pasted(START, tmp_path / "stopped", monkeypatch)
    assert re.findall(r"epoch (\d): ", capsys.readouterr().out) == ["1", "2"]
    for name in ("weight", "bias"):
        assert torch.equal(*(getattr(end["parts"]["model"], name) for end in (whole, resumed)))


def prose_of(page):
    return FENCE.sub("", page.read_text())


def anchors_of(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.+)", prose_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_a_pages_relative_links_lead_to_a_file_and_a_heading(page):
    broken = []
    for link in re.findall(r"\]\((?!\w+:)([^)\s]+)\)", re.sub(r"`[^`]*`", "", prose_of(page))):
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors_of(target)):
            broken.append(link)
    assert not broken
