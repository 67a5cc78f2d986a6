"""How many rows a step gets at once, and how ranks share small data."""

import json
import random

import numpy as np
import pytest

from helpers.writers import batches_of, flat, write_gzip, write_lines, write_parquet
from ringfeed import Loader, read


def call_size(batch):
    return {"id": [len(batch)] * len(batch)}


def write_chats(folder):
    r = random.Random(0)
    chats = ({"id": i, "chat": "x" * int(r.paretovariate(1) * 100 % 20_000)} for i in range(603))
    (folder / "chats.jsonl").write_text("".join(json.dumps(chat) + "\n" for chat in chats))
    return folder


def on_ranks(records, world, **options):
    return [
        flat(batches_of(Loader(records, 4, rank=rank, world_size=world, num_workers=0, **options)))
        for rank in range(world)
    ]


@pytest.mark.parametrize("write", [write_lines, write_gzip, write_parquet])
def test_a_map_gets_its_batch_size_on_small_data(tmp_path, write):
    options = {"group": 5000} if write is write_parquet else {}
    records = read(write(tmp_path, [4300], **options)).map_batches(call_size, batch_size=1000)
    assert flat(batches_of(Loader(records, 64, num_workers=0))) == [1000] * 4000 + [300] * 300


def test_a_map_with_no_batch_size_gets_hundreds_of_rows_on_small_data(tmp_path):
    records = read(write_chats(tmp_path)).map_batches(call_size)
    assert min(flat(batches_of(Loader(records, 64, num_workers=0)))) > 300


def test_a_map_that_multiplies_rows_gets_fewer_at_once(tmp_path):
    made = []

    def multiply(batch):
        made.append((ids := np.repeat(batch["id"].to_numpy(), 100)).nbytes)
        return {"id": ids}

    records = read(write_parquet(tmp_path, [100_000], group=100_000), columns=["id"])
    loader = Loader(records.map_batches(multiply), 100_000, num_workers=0)
    assert sum(map(len, loader)) == 10_000_000
    assert max(made) <= 4 << 20


@pytest.mark.parametrize("shuffle", [False, True])
def test_ranks_get_equal_rows_of_small_data(tmp_path, shuffle):
    shares = on_ranks(read(write_chats(tmp_path)), 8, shuffle=shuffle, uneven="allow")
    assert sorted(flat(shares)) == list(range(603))
    assert {len(share) for share in shares} == {75, 76}


def test_ranks_share_the_output_of_one_chunk_by_rows(tmp_path):
    records = read(write_chats(tmp_path)).map_batches(lambda batch: batch, batch_size=1000)
    shares = on_ranks(records, 8, uneven="allow")
    assert sorted(flat(shares)) == list(range(603))
    assert {len(share) for share in shares} == {75, 76}


def test_ranks_share_a_file_of_few_large_chunks_evenly(tmp_path, monkeypatch):
    monkeypatch.setattr("ringfeed.order.rules._LARGE_BYTES", 1 << 20)
    monkeypatch.setattr("ringfeed.order.rules._COUNTED_BYTES", 0)
    (tmp_path / "a.csv").write_text("id\n" + "".join(f"{n}\n" for n in range(10**6, 1_200_000)))
    records, options = read(tmp_path), {"num_workers": 0, "uneven": "allow", "world_size": 7}
    shares = [
        [n for batch in Loader(records, 5000, rank=rank, **options) for n in batch[0].to_pylist()]
        for rank in range(7)
    ]
    assert sorted(n for share in shares for n in share) == list(range(10**6, 1_200_000))
    assert max(map(len, shares)) < 1.03 * 200_000 / 7
