"""Any result of a transform or a collate_fn arrives whole, with its arrays in the ring."""

import collections
import dataclasses
import gc
import importlib.util
import sys

import numpy as np
import pyarrow as pa
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from helpers.datasets import plain
from ringfeed import Loader, read
from ringfeed.batch.results import arrays_of
from ringfeed.runtime.dtypes import BFloat16


@dataclasses.dataclass
class Target:
    boxes: object
    note: str


class Boxes(torch.Tensor):
    pass


def boxes():
    tensor = torch.ones(2, 4).as_subclass(Boxes)
    tensor.format = "xyxy"
    return tensor


RESULTS = {
    "none": lambda: None,
    "tensor": lambda: torch.arange(6).view(2, 3).T,
    "detection": lambda: (torch.ones(2, 3), [{"boxes": torch.ones(n, 4)} for n in (0, 1, 5)]),
    "objects": lambda: collections.OrderedDict({3: Target(torch.tensor(1.5), "a"), "s": {1, 2}}),
    "lists": lambda: [[1, 2], [3.5], (), ["a", None]],
    "subclass": lambda: {"a": {"b": boxes()}},
    "types": lambda: [torch.ones(3).to(t) for t in (torch.bfloat16, torch.float8_e5m2, torch.bool)],
    "sparse": lambda: [torch.eye(2).to_sparse()],
    "packed": lambda: pack_sequence([torch.ones(1), torch.ones(3)], enforce_sorted=False),
    "text arrays": lambda: (np.array(["a"]), np.array([1], "M8[D]"), np.float32(2)),
}


@pytest.fixture
def records(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 0, "ids": [1, 2]}\n{"id": 1, "ids": [3]}\n')
    return read(tmp_path)


def delivered(records, **options):
    with Loader(records, 2, **{"num_workers": 0} | options) as loader:
        (batch,) = loader
    return batch


@pytest.mark.parametrize("kind", ["transform", "collate_fn"])
@pytest.mark.parametrize("name", [name for name in RESULTS if name != "objects"])
def test_a_result_arrives_as_it_was_returned(records, kind, name):
    assert plain(delivered(records, **{kind: lambda _: RESULTS[name]()})) == plain(RESULTS[name]())


def test_results_cross_from_a_worker_with_their_arrays_in_its_ring(records):
    def everything(_):
        return [make() for make in RESULTS.values()], np.arange(3)

    with Loader(records, 2, collate_fn=everything, num_workers=1) as loader:
        (batch,) = loader
        with open("/proc/self/maps") as maps:
            spans = [line.split()[0].split("-") for line in maps if "memfd:ringfeed" in line]
    assert plain(batch) == plain(everything(None))
    for address in batch[0][2][1][2]["boxes"].data_ptr(), batch[1].ctypes.data:
        assert any(int(start, 16) <= address < int(stop, 16) for start, stop in spans)


def test_numpy_arrays_become_tensors_but_for_a_collate_fn_with_no_device(records):
    def make(_):
        return {"a": np.arange(2), "b": [{"c": np.ones(1, np.float32)}], "d": None, 4: "text"}

    tensors = {"a": torch.arange(2), "b": [{"c": torch.ones(1)}], "d": None, 4: "text"}
    assert plain(delivered(records, transform=make)) == plain(tensors)
    assert plain(delivered(records, collate_fn=make, device="cpu")) == plain(tensors)
    assert plain(delivered(records, collate_fn=make)) == plain(make(None))


def test_only_lists_directly_under_a_transforms_dict_are_stacked(records):
    batch = delivered(records, transform=lambda _: {"a": [1, 2], "b": {"c": [1, 2]}})
    assert plain(batch) == plain({"a": torch.tensor([1, 2]), "b": {"c": [1, 2]}})
    with pytest.raises(ValueError, match="a list of dicts"):
        delivered(records, transform=lambda _: {"a": [np.ones(1), np.ones(2)]})


def test_device_moves_every_tensor_and_a_tensor_met_twice_stays_one(records):
    def make(_):
        shared = torch.ones(2, 3, 4, 5).to(memory_format=torch.channels_last)
        return Target([shared, shared], "note"), {"k": (boxes(),)}

    target, others = delivered(records, collate_fn=make, device="meta")
    first, second = target.boxes
    assert first is second and first.is_contiguous(memory_format=torch.channels_last)
    assert first.is_meta and others["k"][0].is_meta and others["k"][0].format == "xyxy"


def test_a_block_is_freed_without_the_garbage_collector(records):
    gc.disable()
    try:
        with Loader(records, 2, collate_fn=lambda _: [np.ones(9)], num_workers=1) as loader:
            (batch,) = loader
            ledger = loader._feeder._workers.scheduler.pool.ledger
            lent = set(ledger._lent)
            del batch
            with loader._feeder._workers.scheduler._lock:
                assert lent and (lent <= set(ledger._returned) or not ledger._lent)
    finally:
        gc.enable()


def test_what_cannot_be_pickled_is_named(records):
    with pytest.raises(TypeError, match=r"can't be sent .* 'generator'"):
        delivered(records, collate_fn=lambda rows: (row for row in rows))


def test_a_tensor_arrives_on_the_device_that_it_was_made_on(records):
    (tensor,) = delivered(records, collate_fn=lambda _: [torch.ones(2, 3, device="meta")])
    assert tensor.is_meta and tensor.shape == (2, 3)


def test_a_collate_fn_gets_rows_as_dicts_without_control_columns(records, tmp_path):
    assert delivered(records, collate_fn=list) == [{"id": 0, "ids": [1, 2]}, {"id": 1, "ids": [3]}]
    assert delivered(read(tmp_path, columns=["id", "^ids"]), collate_fn=list)[1] == {"id": 1}
    with pytest.raises(ValueError, match="excludes tensors="):
        Loader(records, 2, collate_fn=list, tensors=True)


def test_a_hugging_face_collator_is_a_collate_fn(tmp_path):
    transformers, tokenizers = map(pytest.importorskip, ["transformers", "tokenizers"])
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"[PAD]": 0, "a": 1}, "a"))
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="[PAD]")
    collator = transformers.DataCollatorWithPadding(tokenizer)
    (tmp_path / "a.jsonl").write_text('{"input_ids": [1, 1]}\n{"input_ids": [1]}\n')
    expected = collator([{"input_ids": [1, 1]}, {"input_ids": [1]}])
    assert plain(delivered(read(tmp_path), collate_fn=collator)) == plain(expected)


def test_a_class_that_workers_cannot_import_comes_back_as_it_is(records, tmp_path, monkeypatch):
    (tmp_path / "by_path.py").write_text(
        "SCALE = 1\n"
        "class Batch:\n"
        "    def __init__(self, rows): self.rows = len(rows)\n"
        "    def scaled(self): return self.rows * SCALE\n"
    )
    spec = importlib.util.spec_from_file_location("by_path", tmp_path / "by_path.py")
    monkeypatch.setitem(sys.modules, "by_path", module := importlib.util.module_from_spec(spec))
    spec.loader.exec_module(module)
    batch = delivered(records, collate_fn=module.Batch, num_workers=1)
    module.SCALE = 10
    assert type(batch) is module.Batch and batch.scaled() == 20


@pytest.mark.parametrize(
    ("value", "expected", "dtype"),
    [
        (np.array([1, 2], ">i4"), [1, 2], "int32"),
        (np.array([3], "datetime64[s]"), [3], "int64"),
        (np.array([1, 2], object), [1, 2], "int64"),
        (torch.ones(2, requires_grad=True), [1, 1], "float32"),
        ([torch.tensor([1]), torch.tensor([2])], [[1], [2]], "int64"),
        (pa.array([True, False]), [True, False], "bool"),
        (pa.chunked_array([[1], [2]]), [1, 2], "int64"),
        (pa.array([[1, 2]], pa.list_(pa.int8(), 2)), [[1, 2]], "int8"),
        ([[1, 2.5]], [[1, 2.5]], "float64"),
        ([1, 1e300], [1, 1e300], "float64"),
        ((2**64 - 1, 1), [2**64 - 1, 1], "uint64"),
        (7, 7, "int64"),
        (np.float16(2), 2, "float16"),
    ],
)
def test_numbers_become_native_arrays(value, expected, dtype):
    array = arrays_of({"k": value})["k"]
    assert (array.tolist(), array.dtype) == (expected, np.dtype(dtype))


def test_strided_arrays_are_not_copied():
    array = np.arange(6).reshape(2, 3).T
    out = arrays_of({"a": array, "t": torch.from_numpy(array)})
    assert out["a"] is array
    assert np.shares_memory(out["t"], array)


def test_bfloat16_keeps_its_bits():
    tensor = torch.tensor([1.0, -2.0], dtype=torch.bfloat16)
    for array in arrays_of({"whole": tensor, "rows": list(tensor)}).values():
        assert isinstance(array, BFloat16)
        assert array.tolist() == [0x3F80, 0xC000]


def test_strings_and_bytes_are_lists():
    out = arrays_of({"a": ["x"], "b": (b"y\0",), "c": np.array(["z"]), "d": pa.array(["w"])})
    assert out == {"a": ["x"], "b": [b"y\0"], "c": ["z"], "d": ["w"]}


def test_a_ragged_arrow_array_brings_its_offsets():
    out = arrays_of({"k": pa.array([[1, 2], [3]])})
    assert {key: a.tolist() for key, a in out.items()} == {"k": [1, 2, 3], "k:1": [0, 2, 3]}
    with pytest.raises(ValueError, match="also makes 'k:1'"):
        arrays_of({"k": pa.array([[1]]), "k:1": [0]})


@pytest.mark.parametrize(
    "value",
    [
        [1, None],
        [[1], [1, 2]],
        [2**64],
        [2**53 + 1, 0.5],
        [2**63 + 1, -1],
        np.zeros(1, "i4,i4"),
        np.array(["NaT"], "datetime64[s]"),
        np.ma.array([1], mask=[True]),
        pa.array([1, None]),
        pa.array([[1, None]]),
        torch.zeros(1, device="meta"),
        torch.zeros(1).to_sparse(),
    ],
)
def test_what_a_tensor_cannot_hold_is_an_error_naming_the_key(value):
    with pytest.raises((TypeError, ValueError), match="'bad'"):
        arrays_of({"good": [1], "bad": value})


@pytest.mark.parametrize("value", [None, "text", b"", {"a": 1}, [1, "a"], [["a"]], [{}], object()])
def test_what_is_not_meant_as_a_tensor_stays_as_it_is(value):
    assert arrays_of({"k": value})["k"] is value
