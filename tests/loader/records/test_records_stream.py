import duckdb
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from helpers.tfrecords import example, record, write
from helpers.writers import WRITERS, ids_of
from ringfeed import mix, read

ROWS = [{"id": i, "name": f"n{i % 3}", "xs": [i / 2] * (1 + i % 4)} for i in range(600)]
TYPES = {"id": pa.int64(), "name": pa.string()}


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("stream") / "a.tfrecord"
    write(path, (example(row | {"name": row["name"].encode()}) for row in ROWS))
    return read(path, schema=TYPES)


def test_pyarrow_reads_a_tfrecord_file_again_and_again(records):
    assert pa.table(records).to_pylist() == pa.table(records).to_pylist() == ROWS
    assert pa.schema(records) == records.schema


def test_polars_reads_a_tfrecord_file(records):
    assert pl.DataFrame(records).to_dicts() == ROWS


def test_duckdb_queries_a_tfrecord_file(records):
    with duckdb.connect(config={"autoinstall_known_extensions": False}) as database:
        found = database.sql("select name, sum(len(xs)) from records group by 1 order by 1")
        sums = [(f"n{n}", sum(len(row["xs"]) for row in ROWS[n::3])) for n in range(3)]
        assert found.fetchall() == sums
        join = "select count(*) from records a join records b on a.id = b.id + 100"
        assert database.sql(join).fetchall() == [(500,)]
        assert database.sql("select id from records limit 2").fetchall() == [(0,), (1,)]


@pytest.mark.parametrize("write_files", WRITERS)
def test_every_format_streams_in_file_order(tmp_path, write_files):
    assert ids_of(pa.table(read(write_files(tmp_path, [400, 0, 300])))) == list(range(700))


def test_steps_apply_and_control_columns_stay_behind(tmp_path):
    (tmp_path / "a.csv").write_text("x,keep\n1,1\n2,0\n3,1\n")
    kept = read(tmp_path, columns=["x", "^keep"]).filter(pc.field("keep") == 1)
    assert pa.table(kept).to_pydict() == {"x": [1, 3]}
    wanted = pa.schema({"x": pa.float32()})
    assert pa.RecordBatchReader.from_stream(kept, schema=wanted).read_all().schema == wanted
    with pytest.raises(TypeError, match="endless"):
        pa.table(mix([kept], [1]))


def test_damage_reaches_the_consumer_or_is_skipped_within_the_limit(tmp_path):
    good = record(b"good")
    (tmp_path / "a.tfrecord").write_bytes(good + good.replace(b"good", b"evil") * 2 + good)
    with pytest.raises(pa.ArrowException, match=r"a\.tfrecord, offset 20"):
        pa.table(read(tmp_path, payload="bytes"))
    with pytest.warns(UserWarning, match="Skipped"):
        assert len(pa.table(read(tmp_path, payload="bytes", on_error="skip"))) == 2
        with pytest.raises(pa.ArrowException, match="max_errors=1"):
            pa.table(read(tmp_path, payload="bytes", on_error="skip", max_errors=1))
