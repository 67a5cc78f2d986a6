"""What a cache's key sees of a step's code."""

import subprocess
import sys

import pytest
import torch

from ringfeed.records.cache_key import digest_of

SOURCE = """
import functools, logging, re, threading
import numpy as np, pyarrow as pa, torch

WORDS, LOCK, LOG = {"a", "b", "c"}, threading.Lock(), logging.getLogger("steps")
TABLE, WEIGHTS, PATTERN = np.arange(11), torch.ones(12), re.compile("x13")
LOOKUP, UNUSED = pa.table({"a": [14]}), "unused"

@functools.lru_cache
def helper(x, scale=15):
    return helper(x - 1) if x else [word + "16" for word in WORDS]

class Base:
    limit = 17

    @property
    def size(self):
        return 18

class Step(Base):
    def __init__(self, amount):
        self.amount, self.me = amount, self

    def __call__(self, batch):
        return helper(1), TABLE, WEIGHTS, PATTERN, LOOKUP, LOCK, LOG

def outer(captured):
    return lambda batch, step=Step(19): captured

step = functools.partial(outer(20), extra=21)
"""


def key_of(source):
    exec(source, scope := {"__name__": "__main__"})
    return digest_of(scope["step"])


@pytest.mark.parametrize("number", range(11, 22))
def test_every_value_that_a_step_can_reach_counts(number):
    assert key_of(SOURCE.replace(str(number), "99")) != key_of(SOURCE)


def test_comments_lines_and_unused_names_do_not():
    assert key_of("# a comment\n" + SOURCE.replace('"unused"', "0")) == key_of(SOURCE)


def test_it_is_the_same_in_another_process():
    source = SOURCE.replace(", torch\n", "\n").replace(
        "torch.", "np."
    )  # torch takes seconds to load
    script = f"{source}\nfrom {digest_of.__module__} import digest_of\nprint(digest_of(step))"
    printed = subprocess.check_output([sys.executable, "-c", script], text=True)
    assert printed.strip() == key_of(source)


def test_a_tensor_is_known_by_its_values_and_not_its_memory():
    assert digest_of(torch.arange(6)[::2]) == digest_of(torch.tensor([0, 2, 4]))


@pytest.mark.parametrize(
    "source",
    [
        "import my_steps\ndef step(batch): return my_steps.clean(batch)",
        "from my_steps import clean as step",
        "def step(batch):\n    import my_steps\n    return my_steps.clean(batch)",
    ],
)
def test_a_users_own_module_is_followed(tmp_path, monkeypatch, source):
    monkeypatch.syspath_prepend(tmp_path)
    keys = set()
    for value in ("1", "22", "1"):
        (tmp_path / "my_steps.py").write_text(f"def clean(batch): return {value}")
        keys.add(key_of(source))
        sys.modules.pop("my_steps", None)
    assert len(keys) == 2
