"""A spec that the loader has never heard of needs only `prepare`, `build` and `finish`."""

import os
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import ringfeed  # workers import this module, and `ringfeed.Loader` would bring in torch
from ringfeed import ReadError, read
from ringfeed.batch.specs import BoundSpec, Spec
from ringfeed.runtime.dtypes import Unwritten

WORDS = ["a" * (number % 5) for number in range(60)]


@dataclass(frozen=True)
class LengthOneHot(Spec):
    """Each text's length as a one-hot row of floats, which travels as bytes."""

    column: str
    classes: int

    def bind(self, key, columns):
        return BoundLength(columns.find_values(self.column, key).path[0], self.classes)

    def finish(self, tensor):
        return {"one_hot": tensor.float(), "finished_by": os.getpid()}


@dataclass
class BoundLength(BoundSpec):
    index: int
    classes: int

    def prepare(self, chunk, provenance):
        return pa.array([len(text) for text in chunk.column(self.index).to_pylist()], pa.int64())

    def build(self, prepared, context):
        def write(out):
            out[:] = prepared.to_numpy()[:, None] == np.arange(self.classes)

        return Unwritten("uint8", (len(prepared), self.classes), write)


class Noise(Spec, BoundSpec):
    """Each id plus a random fraction. It refuses the multiples of seven."""

    decodes = True

    def bind(self, key, columns):
        return self

    def prepare(self, chunk, provenance):
        return chunk["id"]

    def build(self, prepared, context):
        ids = prepared.to_numpy()
        for row in np.flatnonzero(ids % 7 == 0).tolist():
            context.skipped[row] = ReadError("a.parquet", f"{ids[row]} is unlucky")
        return ids + np.random.default_rng(context.seed).random(len(ids))


@pytest.fixture
def folder(tmp_path):
    pq.write_table(pa.table({"id": range(60), "word": WORDS}), tmp_path / "a.parquet", 16)
    return tmp_path


@pytest.mark.parametrize("transform", [None, lambda batch: batch.select(["word", "id"])])
def test_a_new_spec_is_prepared_and_built_in_workers_and_finished_here(folder, transform):
    options = {"tensors": {"id": "id", "length": LengthOneHot("word", 5)}, "transform": transform}
    with ringfeed.Loader(read(folder), 8, shuffle=True, num_workers=2, **options) as loader:
        batches = list(loader)
    ids = np.concatenate([batch["id"] for batch in batches]).tolist()
    assert sorted(ids) == list(range(60)) != ids
    one_hot = np.concatenate([batch["length"]["one_hot"] for batch in batches])
    assert one_hot.dtype == np.float32
    assert np.array_equal(one_hot, np.eye(5)[[len(WORDS[number]) for number in ids]])
    assert {batch["length"]["finished_by"] for batch in batches} == {os.getpid()}


def test_a_new_spec_is_checked_at_once_and_finished_on_its_device(folder):
    with pytest.raises(ValueError, match="no column 'text'"):
        ringfeed.Loader(read(folder), 8, tensors={"x": LengthOneHot("text", 5)})
    tensors = {"x": LengthOneHot("word", 5)}
    batch = next(
        iter(ringfeed.Loader(read(folder), 8, tensors=tensors, device="meta", num_workers=0))
    )
    assert batch["x"]["one_hot"].is_meta


def test_a_new_spec_may_draw_from_each_batchs_seed_and_skip_rows(folder):
    tensors = {"x": Noise(), "word": "word"}
    loader = ringfeed.Loader(read(folder, on_error="skip"), 10, tensors=tensors, num_workers=0)
    with pytest.warns(UserWarning, match="is unlucky"):
        batches = list(loader)
    noisy, kept = np.concatenate([batch["x"] for batch in batches]), [n for n in range(60) if n % 7]
    assert noisy.astype(int).tolist() == kept
    assert len(set((noisy % 1).round(9))) == len(kept)
    assert [word for batch in batches for word in batch["word"]] == [WORDS[n] for n in kept]
