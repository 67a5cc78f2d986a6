import random
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet
import pytest
import torch

import ringfeed
from helpers.writers import (
    batches_of,
    flat,
    ids_of,
    write_arrow,
    write_lines,
    write_parquet,
    write_tfrecord,
)
from ringfeed import Loader, Pad, Stack, read

SIZES = [700, 0, 1, 1299]
ROWS = sum(SIZES)


@pytest.fixture(params=[write_lines, write_parquet, write_arrow, write_tfrecord])
def records(request, tmp_path):
    return read(request.param(tmp_path, SIZES))


@pytest.mark.parametrize("size", [1, 7, 512, 5000])
def test_unshuffled_is_file_order_in_full_batches(records, size):
    expected = [list(range(at, min(at + size, ROWS))) for at in range(0, ROWS, size)]
    assert batches_of(Loader(records, size, num_workers=0)) == expected
    dropped = batches_of(Loader(records, size, num_workers=0, drop_last=True))
    assert dropped == expected[: ROWS // size]


@pytest.mark.parametrize("buffer", [1, 5000, 1 << 28])
def test_each_shuffled_epoch_has_every_row_once_in_a_new_order(records, buffer):
    loader = Loader(records, 64, shuffle=True, shuffle_buffer_bytes=buffer, num_workers=0)
    first, second = batches_of(loader), batches_of(loader)
    assert sorted(flat(first)) == sorted(flat(second)) == list(range(ROWS))
    assert {len(batch) for batch in first[:-1]} == {64}
    assert first != second
    loader.set_epoch(0)
    assert batches_of(loader) == first
    other = Loader(records, 64, shuffle=True, seed=1, shuffle_buffer_bytes=buffer, num_workers=0)
    assert batches_of(other) != first


@pytest.mark.parametrize("shuffle", [False, True])
def test_workers_never_change_the_batches(tmp_path, shuffle):
    def augment(batch, rng):
        column = batch.column(0).to_pylist()
        noise = [rng.random(), random.random(), np.random.rand()]
        return {"row": [str(value) for value in column], "noise": np.array(noise)}

    records = read((write_lines if shuffle else write_parquet)(tmp_path, SIZES))

    def run(workers):
        options = {"shuffle": shuffle, "shuffle_buffer_bytes": 6000, "num_workers": workers}
        with Loader(records, 50, transform=augment, **options) as loader:
            return [(b["row"], b["noise"].tolist()) for _ in range(2) for b in loader]

    expected = run(0)
    assert len({noise for _, triple in expected for noise in triple}) == 3 * len(expected)
    assert run(2) == expected


def test_workers_deliver_slices_in_file_order(records):
    with Loader(records, 33, num_workers=1) as loader:
        assert flat(batches_of(loader)) == flat(batches_of(loader)) == list(range(ROWS))


def test_torch_is_seeded_even_if_the_transform_imports_it(tmp_path):
    def draw(batch):
        import torch

        return {"noise": torch.rand(2)}

    records = read(write_lines(tmp_path, [30]))
    runs = [
        [b["noise"].tolist() for b in Loader(records, 10, transform=draw, num_workers=w)]
        for w in (0, 1)
    ]
    assert runs[0] == runs[1] and runs[0][0] != runs[0][1]


def test_in_process_calls_leave_the_global_generators_alone(tmp_path):
    def draw(batch):
        return {"x": torch.rand(1) + random.random() + np.random.rand()}

    def states():
        return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()

    before = states()
    assert (
        len(list(Loader(read(write_lines(tmp_path, [30])), 10, transform=draw, num_workers=0))) == 3
    )
    assert states() == before


def test_every_split_boundary_of_a_small_file(tmp_path, monkeypatch):
    lines = ["", "a", "", "", "bcd", "é" * 9, "e", ""]
    (tmp_path / "a.txt").write_text("\n".join(lines) + "\n")
    for size in range(1, 33):
        monkeypatch.setattr("ringfeed.order.rules.MIN_CHUNK_BYTES", size)
        loader = Loader(read(tmp_path), 3, num_workers=0)
        assert flat(batch["text"].to_pylist() for batch in loader) == lines


def test_a_small_buffer_mixes_data_that_is_sorted_by_class(tmp_path):
    with open(tmp_path / "sorted.txt", "wb") as file:
        for label in range(1000):
            file.write((b"%03d " % label + b"x" * 95 + b"\n") * 375)
    loader = Loader(read(tmp_path), 256, shuffle=True, shuffle_buffer_bytes=4 << 20, num_workers=0)
    classes = [len(batch["text"].unique()) for batch in loader]
    assert len(classes) == -(-375_000 // 256)
    assert np.mean(classes) >= 100


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("ragged", [False, True])
def test_tensors_hold_the_rows_that_arrow_batches_do(tmp_path, workers, ragged):
    numbers = np.arange(900)
    tags = [list(range(i % 4)) for i in numbers]
    a = [None if i % 5 == 0 else i / 2 for i in numbers]
    table = pa.table(
        {"id": numbers, "a": a, "b": -numbers / 4, "tags": tags, "s": numbers.astype(str)}
    )
    pa.parquet.write_table(table, tmp_path / "t.parquet", row_group_size=100)
    spec = {"id": "id", "dense": Stack(["a", "b"], fill=0), "s": "s"}
    if ragged:
        spec |= {"tags": "tags:0", "offsets": "tags:1", "padded": Pad("tags", fill=-1)}
    options = {"shuffle": True, "shuffle_buffer_bytes": 9000}
    tensors = list(Loader(read(tmp_path), 32, tensors=spec, num_workers=workers, **options))
    assert batches_of(tensors) == batches_of(Loader(read(tmp_path), 32, num_workers=0, **options))
    for batch in tensors:
        ids = ids_of(batch)
        assert batch["dense"].tolist() == [[a[i] or 0, -i / 4] for i in ids]
        assert batch["s"] == [str(i) for i in ids]
        if ragged:
            assert batch["tags"].tolist() == flat(tags[i] for i in ids)
            assert batch["offsets"].diff().tolist() == [i % 4 for i in ids]
            assert (batch["padded"] >= 0).sum(1).tolist() == [i % 4 for i in ids]
    for number, batch in enumerate(tensors):  # writable, and sharing nothing
        batch["id"].fill_(number)
        batch["dense"].fill_(-number)
        assert batch["id"].untyped_storage().nbytes() == 8 * len(batch["id"])
    for number, batch in enumerate(tensors):
        assert (batch["id"] == number).all() and (batch["dense"] == -number).all()


def test_control_columns_reach_the_transform_and_no_further(tmp_path):
    records = read(write_parquet(tmp_path, [20]), columns=["id", "^x"])

    def double(batch):
        return batch.append_column("y", pa.compute.multiply(batch["x"], 2))

    assert records.schema.names == records.head().column_names == ["id"]
    assert next(iter(Loader(records, 4, num_workers=0))).schema.names == ["id"]
    assert list(next(iter(Loader(records, 4, tensors=True, num_workers=0)))) == ["id"]
    batch = next(iter(Loader(records, 2, transform=double, num_workers=0)))
    assert batch.to_pydict() == {"id": [0, 1], "y": [0.0, 1.0]}


def test_a_transform_may_return_any_arrays(tmp_path):
    def odd(batch):
        grid = np.arange(6).reshape(2, 3)
        half = torch.tensor([1.5], dtype=torch.bfloat16)
        return {"turned": grid.T, "empty": np.zeros((0, 2)), "scalar": 3, "half": half}

    (batch,) = Loader(read(write_lines(tmp_path, [3])), 4, transform=odd, num_workers=0)
    assert batch["turned"].tolist() == [[0, 3], [1, 4], [2, 5]]
    assert batch["empty"].shape == (0, 2) and batch["scalar"].tolist() == 3
    assert batch["half"].dtype == torch.bfloat16 and batch["half"].tolist() == [1.5]


def test_length_needs_a_count_where_metadata_does_not_tell(tmp_path):
    records = read(write_parquet(tmp_path, SIZES)).map_batches(lambda batch: batch)
    loader = Loader(records, 64, num_workers=0)
    assert loader
    with pytest.raises(TypeError, match=r"records\.count\(\).*steps_per_epoch"):
        len(loader)
    assert records.count() == ROWS
    assert len(loader) == len(list(loader)) == 32
    assert len(Loader(records, 64, drop_last=True)) == 31


def test_only_a_begun_pass_moves_the_epoch(records):
    def make():
        return Loader(records, 64, shuffle=True, num_workers=0)

    reference = make()
    epochs = [batches_of(reference) for _ in range(3)]
    loader = make()
    iter(loader), iter(loader)
    outer = iter(loader)
    assert ids_of(next(outer)) == epochs[0][0]
    assert ids_of(next(iter(loader))) == epochs[1][0]
    assert batches_of(outer) == epochs[0][1:]
    assert batches_of(loader) == epochs[2]


def test_no_rows_give_no_batches(tmp_path):
    (tmp_path / "empty.txt").touch()
    assert list(Loader(read(tmp_path), 4, shuffle=True, num_workers=0)) == []
    assert read(tmp_path).count() == len(read(tmp_path).head()) == 0


def test_a_reader_defined_here_reaches_the_workers(tmp_path):

    @ringfeed.register("numbers")
    class Numbers(ringfeed.Reader):
        def schema(self):
            return pa.schema({"id": pa.int64()})

        def read(self, split, schema):
            with open(split.file.path) as file:
                yield pa.record_batch({"id": [int(word) for word in file.read().split()]})

    (tmp_path / "a").write_text(" ".join(map(str, range(3000))))
    loader = Loader(read(tmp_path / "a", "numbers"), 100, shuffle=True, num_workers=1)
    assert sorted(flat(batches_of(loader))) == list(range(3000))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size must be at least 1"),
        ({"batch_size": 2.5}, "batch_size must be a whole number"),
        ({"num_workers": -1}, "num_workers"),
        ({"uneven": "even"}, "'pad', 'drop', 'allow' or None"),
        ({"rank": 1}, "both rank and world_size"),
        ({"rank": 2, "world_size": 2}, "rank is 2"),
        ({"tensors": ["txt"]}, "text"),
        ({"transform": 3}, "function"),
    ],
)
def test_bad_arguments_fail_at_once(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError, KeyError), match=message):
        Loader(read(write_lines(tmp_path, [3])), **{"batch_size": 2, **options})


def test_reading_and_workers_do_not_import_torch(tmp_path):
    code = "import sys, ringfeed; ringfeed.read(sys.argv[1]).count()"
    code += "; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", code, write_lines(tmp_path, [3])], check=True)

    def has_torch(batch):
        return {"torch": "torch" in sys.modules}

    with Loader(read(tmp_path), 3, transform=has_torch, num_workers=1) as loader:
        assert [bool(batch["torch"]) for batch in loader] == [False]
