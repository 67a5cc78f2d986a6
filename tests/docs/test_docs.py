"""The manual's Python blocks run, and its links lead somewhere.

A page's blocks share one namespace, which starts with `docs_data.names()`. A block that can't run
here has `<!-- not run: the reason -->` on the line before it, and is only compiled.
"""

import re
import textwrap
from functools import partial
from importlib import import_module
from pathlib import Path
from urllib.parse import unquote

import pytest
import torch.distributed as dist

import ringfeed
from helpers import docs_data
from helpers.chats import chat_tokenizer
from helpers.sequences import tiny_llama
from ringfeed.records.records import plan_of
from ringfeed.workers import processes

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]
FENCE = re.compile(
    r"^(?: *<!-- not run: (?P<excuse>.+) -->\n)? *```(?P<language>\w*)\n(?P<code>(?s:.*?))^ *```$",
    re.MULTILINE,
)
MOST_NOT_RUN = 8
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
        names["Accelerator"] = partial(pytest.importorskip("accelerate").Accelerator, cpu=True)
        stateful = pytest.importorskip("torchdata.stateful_dataloader")
        names["StatefulDataLoader"] = stateful.StatefulDataLoader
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


@pytest.mark.parametrize("page", [page for page in PAGES if any(blocks_of(page))], ids=name_of)
def test_a_pages_examples_run_and_give_rows(page, namespace, made):
    for source, excuse in blocks_of(page):
        code = compile(source, str(page), "exec")
        if excuse:
            continue
        assert not re.search(r"\w://|fsspec|FileSystem\(", source), "Mark remote reads 'not run'."
        namespace |= {name: import_module(name) for name in ON_DEMAND if f"{name}." in source}
        exec(code, namespace)
        while made:
            thing = made.pop()
            if isinstance(thing, ringfeed.Loader):
                with thing:
                    assert thing.stats().batches or len(next(iter(thing)))
            elif not plan_of(thing).has_pipe:
                assert len(thing.head(4))


def test_few_examples_are_excused():
    excuses = [excuse for page in PAGES for _, excuse in blocks_of(page) if excuse]
    assert len(excuses) <= MOST_NOT_RUN, excuses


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
