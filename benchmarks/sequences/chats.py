"""The rate of `tokenize_chat` beside `datasets.map`, and its time by the number of turns."""

import json
import os
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from string import ascii_lowercase
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

import ringfeed

from ..harness.report import table
from ..workloads.common import WORKERS

# ChatML, with the `generation` blocks that transformers needs for its masks.
_TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content + '<|im_end|>' }}{% endgeneration %}"
    "{% else %}{{ m.content + '<|im_end|>' }}{% endif %}{{ '\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
_WORDS = {"user": 30, "assistant": 120}
_NEW_EVERY = 15  # one word in so many is made up, as repeated text would flatter a cache of words
_TURNS = (2, 16, 128, 1024)
_SWITCHES = {
    "TOKENIZERS_PARALLELISM": "false",  # each process keeps to one core
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "AWS_EC2_METADATA_DISABLED": "true",
    "NO_GCE_CHECK": "true",
}


def chat_tables(name: str, chats: int, rounds: int) -> str:
    os.environ.update(_SWITCHES)
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(name, chat_template=_TEMPLATE)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "chats.jsonl")
        return f"{_rates(tokenizer, path, chats, rounds)}\n\n{_by_turns(tokenizer, path, rounds)}"


def _rates(tokenizer: Any, path: Path, chats: int, rounds: int) -> str:
    """Both start their processes in each round. Only `tokenize_chat` also has to parse the file."""
    import datasets

    datasets.disable_progress_bars()
    rows = datasets.Dataset.from_list(_write(path, chats, turns=6))
    records = ringfeed.read(path).tokenize_chat("messages", tokenizer)

    def ours() -> Any:
        with ringfeed.Loader(records, 256, num_workers=WORKERS) as loader:
            return pa.Table.from_batches(list(loader))

    def masked(batch: Any) -> Any:
        return tokenizer.apply_chat_template(
            batch["messages"],
            return_dict=True,
            return_assistant_tokens_mask=True,
            tokenizer_kwargs={"return_attention_mask": False},
        )

    def theirs() -> Any:
        return rows.map(masked, batched=True, num_proc=WORKERS, remove_columns="messages").data

    times = []
    for _ in range(rounds):
        seconds, results = zip(_timed(ours), _timed(theirs), strict=True)
        _check_equal(*results)
        times.append(seconds)
    own, other = (chats / statistics.median(seconds) for seconds in zip(*times, strict=True))
    header = ["Processes", "`tokenize_chat`, chats/s", "`datasets.map`", "Ratio"]
    return table(header, [[str(WORKERS), f"{own:,.0f}", f"{other:,.0f}", f"{own / other:.1f}x"]])


def _check_equal(ours: Any, theirs: Any) -> None:
    def flat(column: Any) -> Any:
        return pc.list_flatten(column).to_numpy()

    ids, masks = flat(theirs["input_ids"]), flat(theirs["assistant_masks"])
    np.testing.assert_array_equal(flat(ours["input_ids"]), ids)
    np.testing.assert_array_equal(flat(ours["labels"]), np.where(masks, ids, -100))


def _by_turns(tokenizer: Any, path: Path, rounds: int) -> str:
    """Each file has as many turns in all. It is read in this process, which has met its words."""
    cells = []
    for turns in _TURNS:
        _write(path, 2 * _TURNS[-1] // turns, turns)
        run = partial(pa.table, ringfeed.read(path).tokenize_chat("messages", tokenizer))
        seconds = min(_timed(run)[0] for _ in range(1 + rounds))
        cells.append(f"{seconds / (2 * _TURNS[-1]) * 1e6:.0f}")
    return table(["Turns in a chat", *map(str, _TURNS)], [["Microseconds a turn", *cells]])


def _write(path: Path, chats: int, turns: int) -> list[dict[str, Any]]:
    """Write chats of the English in Python's own help, and return their rows."""
    words, rng = " ".join(topics.values()).split(), random.Random(0)

    def message(role: str) -> dict[str, str]:
        start = rng.randrange(len(words) - _WORDS[role])
        own = words[start : start + _WORDS[role]]
        own[::_NEW_EVERY] = ["".join(rng.choices(ascii_lowercase, k=7)) for _ in own[::_NEW_EVERY]]
        return {"role": role, "content": " ".join(own)}

    rows = [{"messages": list(map(message, [*_WORDS] * (turns // 2)))} for _ in range(chats)]
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return rows


def _timed(run: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = run()
    return time.perf_counter() - start, result
