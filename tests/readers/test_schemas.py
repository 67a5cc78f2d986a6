import math
import re

import pyarrow as pa
import pytest

from ringfeed_readers.errors import ReadError
from ringfeed_readers.io.file import File
from ringfeed_readers.reader import Source
from ringfeed_readers.schemas import conform, settle, unify_files

FILE, ANY = File("a.data", 1), Source(())
XYZ = pa.schema({"x": pa.int8(), "y": pa.string(), "z": pa.bool_()})
WORDS = pa.dictionary(pa.int8(), pa.string())
MORE_WORDS = pa.dictionary(pa.int32(), pa.string())
A, AB = pa.struct({"a": pa.int32()}), pa.struct({"a": pa.int32(), "b": pa.string()})


def unify(schemas):
    return unify_files({f"{n}.data": schema for n, schema in enumerate(schemas)}, Source(()))


def conformed(values, type):
    return conform(pa.record_batch({"x": values}), pa.schema({"x": type}), FILE, ANY)["x"]


def test_settle_orders_and_types_the_columns():
    source = Source((), ("z", "x"), {"x": pa.int64()})
    assert settle(XYZ, source) == pa.schema({"z": pa.bool_(), "x": pa.int64()})


@pytest.mark.parametrize("source", [Source((), ("w",)), Source((), None, {"w": pa.int8()})])
def test_an_unknown_name_lists_the_known_ones(source):
    with pytest.raises(ValueError, match=r"'w'\. Known: 'x', 'y', 'z'"):
        settle(XYZ, source)


@pytest.mark.parametrize(
    ("one", "other", "common", "values"),
    [
        (pa.int64(), pa.float32(), pa.float64(), [3, None]),
        (pa.int8(), pa.uint8(), pa.int16(), [127, None]),
        (pa.int64(), pa.uint64(), pa.uint64(), [2**53 + 1, None]),
        (pa.float16(), pa.float32(), pa.float32(), [0.5, None]),
        (pa.null(), AB, AB, [None]),
        (pa.string(), pa.string_view(), pa.large_string(), ["007", None]),
        (WORDS, pa.string(), pa.string(), ["a", None]),
        (WORDS, MORE_WORDS, MORE_WORDS, ["a"]),
        (pa.timestamp("s"), pa.timestamp("us"), pa.timestamp("us"), [0, None]),
        (pa.list_(pa.int32()), pa.large_list(pa.int32()), pa.large_list(pa.int32()), [[1], None]),
        (pa.list_(pa.int8(), 2), pa.list_view(pa.int64()), pa.list_(pa.int64()), [None, [1, None]]),
        (pa.list_(pa.int8(), 2), pa.list_(pa.int64(), 2), pa.list_(pa.int64(), 2), [None, [1, 2]]),
        (pa.list_(pa.null()), pa.list_(A), pa.list_(A), [[], [None]]),
        (
            pa.map_(pa.string(), pa.int8()),
            pa.map_(pa.string(), pa.float32()),
            pa.map_(pa.string(), pa.float64()),
            [[("k", 1)], None, [("l", 2), ("m", None)]],
        ),
    ],
    ids=str,
)
def test_two_types_meet_with_no_value_changed(one, other, common, values):
    schemas = [pa.schema({"x": one}), pa.schema({"x": other})]
    assert unify(schemas) == unify(reversed(schemas)) == pa.schema({"x": common})
    for type in (one, other):
        array = pa.array(values * 2, type)[1:]
        result = conformed(array, common)
        result.validate(full=True)
        assert (result.type, result.to_pylist()) == (common, array.to_pylist())


def test_a_struct_inside_a_list_gains_a_member():
    schema = unify([pa.schema({"x": pa.list_(A)}), pa.schema({"x": pa.large_list(AB)})])
    array = pa.array([[{"a": 0}], [{"a": 1}, None], None], pa.list_(A))[1:]
    assert conformed(array, schema[0].type).to_pylist() == [[{"a": 1, "b": None}, None], None]


def test_types_with_nothing_in_common_name_the_member():
    with pytest.raises(ReadError, match=r'1\.data: column "x\.a" is int32 .* string .*schema='):
        unify([pa.schema({"x": A}), pa.schema({"x": pa.struct({"a": pa.string()})})])


@pytest.mark.parametrize(
    ("values", "type", "advice"),
    [
        ([4.5], pa.int64(), "pa.float64()"),
        ([300], pa.int8(), "pa.int64()"),
        ([-1], pa.uint64(), "pa.int64()"),
        ([2**53 + 1], pa.float64(), "pa.int64()"),
        ([0.1], pa.float32(), "pa.float64()"),
        ([2], pa.bool_(), "pa.int64()"),
        (["007"], pa.int64(), "pa.string()"),
        ([b"\xff"], pa.string(), "pa.binary()"),
        (pa.array([1], pa.timestamp("s")), pa.date32(), "pa.timestamp('s')"),
        ([[1, 2, 3]], pa.list_(pa.int64(), 2), "pa.list_(pa.int64())"),
        ([{"a": 0.5}], A, "pa.struct({'a': pa.float64()})"),
        ([{"a": 1}], pa.int64(), "pa.struct({'a': pa.int64()})"),
    ],
    ids=str,
)
def test_a_value_that_would_change_names_the_type_to_pass(values, type, advice):
    pattern = r'a\.data: column "x.*' + re.escape(f'Pass schema={{"x": {advice}}}.')
    with pytest.raises(ReadError, match=pattern):
        conformed(values, type)


def test_a_narrower_type_is_taken_where_the_values_fit():
    nan, half, null = conformed([math.nan, 0.5, None], pa.float32()).to_pylist()
    assert math.isnan(nan) and (half, null) == (0.5, None)
    tensor = pa.fixed_shape_tensor(pa.int8(), [1, 2])
    assert conformed([[1, 2]], tensor).to_numpy_ndarray().tolist() == [[[1, 2]]]


def test_a_batch_that_fits_is_returned_as_it_is():
    batch = pa.record_batch({"x": [1]})
    assert conform(batch, pa.schema({"x": pa.int64()}), FILE, ANY) is batch


def test_absent_columns_are_null_unless_declared_never_null():
    batch = pa.record_batch({"z": [True], "x": [1]})
    assert conform(batch, XYZ, FILE, ANY).to_pylist() == [{"x": 1, "y": None, "z": True}]
    strict = XYZ.set(1, XYZ[1].with_nullable(False))
    with pytest.raises(ReadError, match='"y" is declared never null'):
        conform(batch, strict, FILE, ANY)
    assert unify([strict, batch.schema]).field("y").nullable


def test_columns_that_share_a_name_stay_apart():
    batch = pa.RecordBatch.from_arrays([[1], ["a"], [True]], ["x", "x", "y"])
    other = pa.schema({"y": pa.bool_(), "x": pa.float64()})
    source = Source((), ("y", "x"))
    schema = settle(unify([batch.schema, other]), source)
    assert [c.to_pylist() for c in conform(batch, schema, FILE, source).columns] == [
        [True],
        [1.0],
        ["a"],
    ]


def test_a_float_type_rounds_only_where_it_is_named_and_never_to_infinity():
    def narrowed(values, to, named):
        batch = pa.record_batch({"x": values})
        source = Source((), types=dict.fromkeys(named, to))
        return conform(batch, pa.schema({"x": to}), FILE, source)["x"].to_pylist()

    tenth, inf = 0.10000000149011612, float("inf")
    assert narrowed([0.1, None, inf], pa.float32(), named={"x"}) == [tenth, None, inf]
    assert narrowed([[0.1]], pa.list_(pa.float32()), named={"x"}) == [[tenth]]
    assert narrowed([2**24 + 1], pa.float32(), named={"x"}) == [2**24]
    for values, to, named in [
        ([0.1], pa.float32(), ()),
        ([1e300], pa.float32(), {"x"}),
        ([70_000], pa.float16(), {"x"}),
        ([0.5], pa.int64(), {"x"}),
    ]:
        with pytest.raises(ReadError, match='column "x"'):
            narrowed(values, to, named=named)
