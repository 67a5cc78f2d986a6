import itertools
import pickle
import random
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from helpers.tensors import arrays_for, built
from ringfeed import Loader, Pad, Stack, TensorId, read
from ringfeed.batch.plan import TensorPlan


def run(tensors, columns, hidden=frozenset()):
    return arrays_for(tensors, pa.record_batch(columns), hidden)


def plain(out):
    return {key: value if isinstance(value, list) else value.tolist() for key, value in out.items()}


def selections(tensors, array):
    """(rows, outputs) for slices of the input, and for slices and shuffles of prepared rows."""
    plan, whole = TensorPlan(tensors), pa.record_batch({"x": array})
    schemas = []
    for batch in (whole, whole.slice(11, 70), whole.slice(5, 0)):
        prepared, rows = plan.prepare(batch), batch["x"].to_pylist()
        prepared.validate(full=True)
        schemas.append(prepared.schema)
        order = random.Random(0).sample(range(len(rows)), len(rows) // 2)
        for expected, selected in (
            (rows, prepared),
            (rows[3:40], prepared.slice(min(3, len(rows)), 37)),
            ([rows[i] for i in order], prepared.take(pa.array(order, pa.int64()))),
        ):
            out = built(plan, selected, batch.schema)
            assert all(isinstance(a, list) or a.flags.c_contiguous for a in out.values())
            yield expected, out
    assert schemas[0] == schemas[1] == schemas[2]


def offsets(rows):
    return [0, *itertools.accumulate(len(row or ()) for row in rows)]


def flat(rows):
    return [item for row in rows for item in row or ()]


def ragged(seed, nulls=0.2):
    rng = random.Random(seed)
    return [
        None if rng.random() < nulls else [rng.randrange(2**62) for _ in range(rng.randrange(5))]
        for _ in range(100)
    ]


def lists_with_values_under_nulls():
    rows = ragged(1, nulls=0)
    mask = pa.array([i % 3 == 0 for i in range(len(rows))])
    values = pa.array([7, 7, *flat(rows)]).slice(2)
    return pa.ListArray.from_arrays(pa.array(offsets(rows), pa.int32()), values, mask=mask)


def overlapping_views():
    rng = random.Random(2)
    starts, sizes = ([rng.randrange(n) for _ in range(100)] for n in (20, 5))
    mask = pa.array([i % 7 == 0 for i in range(100)])
    return pa.ListViewArray.from_arrays(starts, sizes, pa.array(range(30)), mask=mask)


RAGGED = [
    *(
        pa.array(ragged(0), kind(pa.int64()))
        for kind in (pa.list_, pa.large_list, pa.list_view, pa.large_list_view)
    ),
    pa.array(ragged(0, nulls=0)),
    pa.array(ragged(0), pa.list_(pa.dictionary(pa.int32(), pa.int64()))),
    pa.DictionaryArray.from_arrays([i * 7 % 9 for i in range(100)], pa.array(ragged(3))),
    lists_with_values_under_nulls(),
    overlapping_views(),
]


@pytest.mark.parametrize(
    "name",
    [
        "bool",
        "int8",
        "uint8",
        "int16",
        "uint16",
        "int32",
        "uint32",
        "int64",
        "uint64",
        "float16",
        "float32",
        "float64",
    ],
)
def test_numbers_keep_type_and_value_beside_nulls(name):
    rng = np.random.default_rng(0)
    if name.startswith(("int", "uint")):
        values = rng.integers(np.iinfo(name).min, np.iinfo(name).max, 100, name, endpoint=True)
    else:
        values = rng.normal(size=100).clip(0).astype(name)
    for nulls in (None, rng.random(100) < 0.3):
        for rows, out in selections(["x", "x:2"], pa.array(values, mask=nulls)):
            assert (out["x"].dtype, out["x:2"].dtype) == (name, bool)
            assert plain(out) == {"x": [r or 0 for r in rows], "x:2": [r is not None for r in rows]}


@pytest.mark.parametrize(
    "kind", [pa.timestamp("ns", "UTC"), pa.date32(), pa.time32("s"), pa.duration("us")]
)
def test_times_are_their_integers(kind):
    out = run({"t": "t", "s": Stack(["t"])}, {"t": pa.array([5, 86_000], kind)})
    assert plain(out) == {"t": [5, 86_000], "s": [[5], [86_000]]}
    assert out["t"].dtype == out["s"].dtype == f"int{kind.bit_width}"


def test_encoded_and_extension_columns_are_decoded():
    values = [None if i % 5 == 0 else i % 4 for i in range(100)]
    for array in (
        pa.array(values).dictionary_encode(),
        pa.array(values).dictionary_encode(null_encoding="encode"),
        pa.array(sorted(values, key=str), pa.run_end_encoded(pa.int16(), pa.int64())),
        pa.ExtensionArray.from_storage(pa.opaque(pa.int64(), "id", "shop"), pa.array(values)),
        pa.ExtensionArray.from_storage(pa.bool8(), pa.array(values, pa.int8())),
    ):
        for rows, out in selections({"x": "x", "m": "x:2", "s": Stack(["x"], fill=1)}, array):
            assert plain(out) == {
                "x": [r or 0 for r in rows],
                "m": [r is not None for r in rows],
                "s": [[1 if r is None else r] for r in rows],
            }


@pytest.mark.parametrize("array", RAGGED)
def test_ragged_columns_give_values_offsets_and_mask(array):
    for rows, out in selections(["x:0", "x:1", "x:2"], array):
        mask = [row is not None for row in rows]
        assert plain(out) == {"x:0": flat(rows), "x:1": offsets(rows), "x:2": mask}
        assert out["x:0"].dtype == out["x:1"].dtype == np.int64


@pytest.mark.parametrize("array", RAGGED)
@pytest.mark.parametrize(("length", "truncate"), [(None, False), (6, False), (2, True)])
def test_pad(array, length, truncate):
    for rows, out in selections({"p": Pad("x", fill=-1, length=length, truncate=truncate)}, array):
        width = length or max((len(row or ()) for row in rows), default=0)
        assert out["p"].shape == (len(rows), width)
        assert out["p"].tolist() == [((row or []) + [-1] * width)[:width] for row in rows]


def test_pad_takes_null_items_shaped_items_strings_and_fixed_lists():
    pairs = pa.array([[[1, 2], None], [[3, None]]], pa.list_(pa.list_(pa.int8(), 2)))
    fixed = pa.array([[1], None], pa.list_(pa.int8(), 1))
    columns = {"a": [[1, None], [2, 3]], "b": pairs, "c": ["hi", None], "d": fixed}
    assert plain(run({key: Pad(key, fill=9) for key in columns}, columns)) == {
        "a": [[1, 9], [2, 3]],
        "b": [[[1, 2], [9, 9]], [[3, 9], [9, 9]]],
        "c": [[104, 105], [9, 9]],
        "d": [[1], [9]],
    }


def test_deeper_lists_have_further_offsets():
    array = pa.array([[ragged(i, nulls=0)[:n] for n in range(i % 3)] for i in range(100)])
    for rows, out in selections(True, array):
        assert plain(out) == {
            "x": flat(flat(flat(rows))),
            "x:1": offsets(rows),
            "x:3": offsets(flat(rows)),
            "x:4": offsets(flat(flat(rows))),
        }


def test_fixed_shapes_and_their_null_rows():
    grids = [None if i % 4 == 0 else [[i, 1, 2], [3, 4, -i]] for i in range(100)]
    array = pa.array(grids, pa.list_(pa.list_(pa.int16(), 3), 2))
    for rows, out in selections(["x", "x:2"], array):
        assert out["x"].shape == (len(rows), 2, 3)
        assert out["x"].tolist() == [row or [[0] * 3] * 2 for row in rows]


def test_a_permuted_tensor_comes_in_its_logical_order():
    kind = pa.fixed_shape_tensor(pa.int32(), [2, 3, 4], permutation=[2, 0, 1])
    storage = pa.array(np.arange(2400).reshape(100, 24).tolist(), pa.list_(pa.int32(), 24))
    for rows, out in selections(["x"], pa.ExtensionArray.from_storage(kind, storage)):
        assert out["x"].tolist() == [
            [[[row[i * 12 + j * 4 + k] for j in range(3)] for i in range(2)] for k in range(4)]
            for row in rows
        ]


@pytest.mark.parametrize(
    "kind",
    [pa.string(), pa.large_binary(), pa.string_view(), pa.dictionary(pa.int8(), pa.string())],
)
def test_strings_are_lists_until_their_offsets_are_asked_for(kind):
    array = pa.array([None if i % 6 == 0 else "é" * (i % 11) for i in range(100)], kind)
    empty = b"" if kind == pa.large_binary() else ""
    for rows, out in selections(["x", "x:2"], array):
        assert out["x"] == [row or empty for row in rows]
    for rows, out in selections(["x", "x:1", "x:2"], array):
        encoded = [row.encode() if isinstance(row, str) else row for row in rows]
        assert out["x"].dtype == np.uint8
        assert (out["x"].tolist(), out["x:1"].tolist()) == (flat(encoded), offsets(encoded))


def test_lists_of_strings_and_fixed_size_bytes():
    columns = {"w": [["a", "bc"], []], "h": pa.array([b"ab", b"cd"], pa.binary(2))}
    assert plain(run(True, columns)) == {"w": ["a", "bc"], "w:1": [0, 2, 2], "h": [b"ab", b"cd"]}
    assert plain(run(["w", "w:3"], columns)) == {"w": [97, 98, 99], "w:3": [0, 1, 3]}


def test_a_null_struct_makes_its_members_null():
    inner = pa.StructArray.from_arrays([pa.array(range(1, 101))], ["c"])
    mask = pa.array([i % 3 == 0 for i in range(100)])
    array = pa.StructArray.from_arrays([inner], ["b"], mask=mask)
    for rows, out in selections(["x.b.c", "x.b.c:2", "x:2"], array):
        assert out["x.b.c"].tolist() == [row["b"]["c"] if row else 0 for row in rows]
        assert out["x.b.c:2"].tolist() == out["x:2"].tolist() == [bool(row) for row in rows]


def test_true_gives_members_and_offsets_and_leaves_out_control_columns():
    columns = {
        "s": [{"a": 1, "b": "x"}],
        "boxes": [[{"w": 2}, {"w": 3}]],
        "m": pa.array([[(4, 5)]], pa.map_(pa.int8(), pa.int8())),
        "secret": [{"a": 1}],
    }
    assert plain(run(True, columns, frozenset({"secret"}))) == {
        "s.a": [1],
        "s.b": ["x"],
        "boxes.w": [2, 3],
        "boxes.w:1": [0, 2],
        "m.key": [4],
        "m.key:1": [0, 1],
        "m.value": [5],
        "m.value:1": [0, 1],
    }


def test_an_exact_name_wins_over_the_parse():
    columns = {"x": [[1]], "x:1": [7], "a": [{"b": 1}], "a.b": [8], "^y": [9]}
    out = run({"t": "x:1", "id": TensorId("x", 1), "m": "a.b", "y": "^y"}, columns)
    assert plain(out) == {"t": [7], "id": [0, 1], "m": [8], "y": [9]}


def test_outputs_view_the_prepared_rows():
    batch = pa.record_batch({"a": range(6), "b": range(6)})
    plan = TensorPlan({"s": Stack(["a", "b"]), "a": "a"})
    prepared = plan.prepare(batch)
    out = plan.build(prepared.slice(3), batch.schema, plan.context())
    assert np.shares_memory(out["a"], batch["a"].to_numpy())
    assert np.shares_memory(out["s"], prepared["s"].values.to_numpy())


@pytest.mark.parametrize(
    "tensors",
    [
        {"s": Stack(["a", "a"]), "a": "a", "a2": "a", "m": "a:2", "m2": "a:2"},
        {"l": "l", "l2": "l", "p": Pad("l", fill=0)},
        {"o": "l:1", "o2": "l:1"},
    ],
)
def test_tensors_never_share_memory(tmp_path, tensors):
    pq.write_table(pa.table({"a": range(6), "l": [[1]] * 6}), tmp_path / "a.parquet")
    first, second = Loader(read(tmp_path), 3, tensors=tensors, num_workers=0)
    assert list(first) == list(tensors)
    for one, other in itertools.combinations([*first.values(), *second.values()], 2):
        assert not np.shares_memory(one.numpy(), other.numpy())


@pytest.mark.parametrize(
    ("spec", "expected"),
    [
        *((spec, True) for spec in ("n", "s", "l:2", Stack(["l"]), Pad("l", fill=0, length=2))),
        *((spec, False) for spec in ("l", "l:1", "s:1", Pad("l", fill=0))),
    ],
)
def test_is_rowwise(spec, expected):
    schema = pa.schema({"n": pa.int8(), "s": pa.string(), "l": pa.list_(pa.int8())})
    assert TensorPlan({"out": spec}).is_rowwise(schema) is expected


def test_build_follows_the_offset_of_a_stacks_values():
    batch = pa.record_batch({"other": ["a", "b"], "x": [1, 2], "y": [3, 4]})
    plan = TensorPlan({"s": Stack(["y", "x"])})
    values = pa.array([0, *plan.prepare(batch)["s"].values.to_pylist()]).slice(1)
    moved = pa.record_batch({"s": pa.FixedSizeListArray.from_arrays(values, 2)})
    assert plain(built(plan, moved, batch.schema)) == {"s": [[3, 1], [4, 2]]}


def test_one_plan_serves_several_schemas():
    plan = TensorPlan({"s": Stack(["a", "b"])})
    for columns in ({"a": [1], "b": [2]}, {"b": [2.0], "a": [1.0]}, {"a": [1], "b": [2]}):
        batch = pa.record_batch(columns)
        assert plain(built(plan, plan.prepare(batch), batch.schema)) == {"s": [[1, 2]]}


def test_a_plan_with_a_torch_dtype_runs_without_torch():
    import torch

    plan = TensorPlan({"s": Stack(["a"], fill=torch.tensor(0), dtype=torch.float16)})
    plan.check(pa.schema({"a": pa.int64()}))
    program = (
        "import pickle, sys, pyarrow as pa; plan = pickle.load(sys.stdin.buffer);"
        "b = pa.record_batch({'a': [1]});"
        "out = plan.build(plan.prepare(b), b.schema, plan.context());"
        "print(out['s'].dtype, 'torch' in sys.modules)"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], input=pickle.dumps(plan))
    assert printed.split() == [b"float16", b"False"]


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TensorPlan("x"), "must be True, a list"),
        (lambda: TensorPlan([]), "empty"),
        (lambda: TensorPlan(["x", "x"]), "twice"),
        (lambda: TensorPlan([Stack(["x"])]), "needs a name"),
        (lambda: TensorPlan({"x": 3}), "not a tensor id"),
        (lambda: TensorPlan([TensorId("x", -1)]), "control"),
        (lambda: TensorPlan(["^x"], frozenset("x")), "control"),
        (lambda: Stack("xy"), "list of columns"),
        (lambda: Stack([]), "at least one"),
        (lambda: Stack(["x"], dtype="text"), "not supported"),
        (lambda: Stack(["x"], fill="0"), "must be a number"),
        (lambda: Pad("x", fill=0, length=0), "at least 1"),
        (lambda: Pad("x", fill=0, truncate=True), "needs a length"),
    ],
)
def test_bad_specs_fail_at_once(make, message):
    with pytest.raises((TypeError, ValueError), match=message):
        make()


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("y", "no column 'y'. There are: 'n', 'f', 'l'"),
        ("^n", "control"),
        ("h", "control"),
        ("n:1", "no offsets 'n:1'. Its indices are 0, 2"),
        ("l:3", "no offsets 'l:3'. Its indices are 0, 1, 2"),
        ("d", "'d' holds decimal"),
        ("s", "such as 's.a'"),
        (Stack(["n", "f"]), "'n' is int64, 'f' is double.*dtype="),
        (Stack(["s.a"]), "takes numbers"),
        (Stack(["l:1"]), "takes a column's values"),
        (Stack(["n"], fill=0.5), "int64 can't hold fill=0.5"),
        (Pad("n", fill=0), "Pad takes"),
        (Pad("l", fill=2**63), "can't hold"),
    ],
)
def test_check_finds_what_the_schema_shows(spec, message):
    row = {"n": 1, "f": 1.0, "l": [1], "d": Decimal(1), "s": {"a": "x"}, "h": 1}
    plan = TensorPlan({"out": spec}, frozenset("h"))
    with pytest.raises((TypeError, ValueError), match=message):
        plan.check(pa.RecordBatch.from_pylist([row]).schema)


@pytest.mark.parametrize(
    ("tensors", "values", "message"),
    [
        (True, [1, None], r"'x' has a null.*'x:2'.*Stack\(\['x'\], fill="),
        (["x", "x:1"], [[1], None], r"'x' has a null.*'x:2'.*Pad\('x', fill="),
        (["x"], ["a", None], "'x' has a null"),
        (["x", "x:2"], [[1, None]], "inside a row"),
        (["x", "x:2"], [[[1], None]], "inside a row"),
        (["x", "x:2"], pa.array([None, [1, None]], pa.list_(pa.int8(), 2)), "inside a row"),
        ({"p": Pad("x", fill=0, length=1)}, [[1, 2]], "row of 2 values.*truncate=True"),
    ],
)
def test_values_that_would_be_lost_are_errors(tensors, values, message):
    with pytest.raises(ValueError, match=message):
        run(tensors, {"x": values})
