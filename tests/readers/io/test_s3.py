"""Object stores: S3 over HTTP on loopback, with faults in the server, and fsspec."""

import gzip
import logging
import pickle
import random
import threading
from contextlib import closing
from functools import cache, partial
from itertools import count

import fsspec
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

import ringfeed
from helpers.class_folders import walked, write_classes
from helpers.web_server import self_signed
from ringfeed_readers.find.paths import find_files
from ringfeed_readers.io import stores
from ringfeed_readers.scan import open_scan

LINES = [f"{n} {random.Random(n % 89).randbytes(150).hex()}" for n in range(18_000)]
TEXT = "".join(line + "\n" for line in LINES).encode()
TABLE = pa.table({"text": LINES, "n": range(len(LINES))})
TREE = ["a/1.txt", "a/b/2.txt", "a/b/_SUCCESS", "a/.x/3.txt", "a-b/4.txt", "5.txt", "c{1,2}.txt"]
_buckets = count()


@cache
def encoded(name, rows=None):
    sink, table = pa.BufferOutputStream(), TABLE[:rows]
    if name.endswith(".parquet"):
        pq.write_table(table, sink, row_group_size=10_000, use_dictionary=False, compression=None)
    elif name.endswith((".arrow", ".arrows")):
        new = pa.ipc.new_file if name.endswith(".arrow") else pa.ipc.new_stream
        with new(sink, TABLE.schema) as writer:
            writer.write_table(table, 1000)
    else:
        text = "".join(line + "\n" for line in LINES[:rows]).encode()
        return gzip.compress(text, 0) if name.endswith(".gz") else text
    return sink.getvalue().to_pybytes()


class Server:
    """Moto's S3, which logs each request and lets `fault` cut or refuse a download."""

    def __init__(self, app):
        self.app, self.log, self.fault = app, [], None

    def __call__(self, environ, respond):
        asked = environ.get("HTTP_RANGE")
        self.log.append((environ["REQUEST_METHOD"], asked))
        fault = self.fault(asked) if self.fault and asked else None
        if fault in ("refuse", "busy"):
            respond(
                "403 Forbidden" if fault == "refuse" else "503 Slow Down", [("Content-Length", "0")]
            )
            return []
        body = self.app(environ, respond)
        return self.cut(b"".join(body)) if fault else body

    def cut(self, body):
        yield body[: len(body) // 2]
        raise ConnectionResetError

    def put(self, name, data):
        with self.client.open_output_stream(f"{self.bucket}/{name}", compression=None) as stream:
            stream.write(data)

    def uri(self, name):
        query = f"scheme=http&endpoint_override={self.endpoint}&region=us-east-1"
        return f"s3://dummy:secret@{self.bucket}/{name}?{query}"


@pytest.fixture(scope="module")
def server():
    moto = pytest.importorskip("moto.server")
    from werkzeug.serving import make_server

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = Server(moto.create_backend_app("s3"))
    http = make_server("127.0.0.1", 0, server, threaded=True)
    threading.Thread(target=http.serve_forever, daemon=True).start()
    server.endpoint = f"127.0.0.1:{http.server_port}"
    server.client = fs.S3FileSystem(
        access_key="dummy",
        secret_key="secret",
        region="us-east-1",
        scheme="http",
        endpoint_override=server.endpoint,
        allow_bucket_creation=True,
        retry_strategy=fs.AwsStandardS3RetryStrategy(max_attempts=1),  # so the retries are ours
    )
    yield server
    http.shutdown()
    http.server_close()


@pytest.fixture
def s3(server, monkeypatch):
    monkeypatch.setattr(stores, "RETRY_SECONDS", (0, 0))
    server.fault, server.bucket = None, f"bucket{next(_buckets)}"
    server.client.create_dir(server.bucket)
    return server


def texts(records, **options):
    with ringfeed.Loader(records, 4096, **{"num_workers": 0, **options}) as loader:
        return [text for batch in loader for text in batch["text"].to_pylist()]


every_format = pytest.mark.parametrize(
    "name", ["a.txt", "a.txt.gz", "a.parquet", "a.arrow", "a.arrows"]
)


def test_workers_read_a_uri(s3):
    names, sources = ["a.txt", "a.txt.gz", "a.parquet", "a.arrow"], []
    for number, name in enumerate(names):
        s3.put(f"{number}/day=1/{name}", encoded(name, 60))
        sources.append(ringfeed.read(s3.uri(str(number)), columns=["text", "day"]))
    mixed = ringfeed.mix(sources, [1] * len(names))
    with ringfeed.Loader(mixed, 40, num_workers=2, steps_per_epoch=6) as loader:
        got = [text for batch in loader for text in batch["text"].to_pylist()]
    assert sorted(got) == sorted(LINES[:60] * len(names))


@every_format
def test_downloads_that_break_midway_are_resumed(s3, name):
    s3.put(name, encoded(name))
    seen = set()
    s3.fault = lambda asked: None if asked in seen else seen.add(asked) or "cut"
    scan = open_scan(f"{s3.bucket}/{name}", filesystem=s3.client)
    batches = [batch for split in scan.reader.splits() for batch in scan.read(split)]
    assert pa.Table.from_batches(batches)["text"].to_pylist() == LINES
    assert len(seen) > 1


@every_format
def test_a_store_that_stays_down_is_never_skipped(s3, name):
    s3.put(name, encoded(name, 5))
    path = f"s3://{s3.bucket}/{name}"
    strict = ringfeed.read(path, filesystem=s3.client)
    lenient = ringfeed.read(path, filesystem=s3.client, on_error="skip")
    s3.fault = lambda asked: "refuse"
    with pytest.raises(ringfeed.ReadError, match=f"{path}.*the store fails"):
        texts(strict)
    with pytest.raises(ringfeed.ReadError, match="the store fails"):
        texts(lenient)


def test_a_range_is_one_request_and_a_stream_fetches_each_byte_once(s3):
    s3.put("a.txt", TEXT)
    [file] = pickle.loads(pickle.dumps(find_files(s3.uri("a.txt"))[1]))
    assert file.path == f"s3://{s3.bucket}/a.txt"
    for start, stop in [(5, 2 << 20), (0, None)]:
        s3.log.clear()
        data, buffer = bytearray(), bytearray(100_000)
        with closing(file.open(start, stop)) as stream:
            while room := min(len(buffer), (stop or len(TEXT)) - start - len(data)):
                data += buffer[: stream.readinto(memoryview(buffer)[:room])]
        assert data == TEXT[start:stop]
        ranges = [asked[6:].split("-") for _, asked in s3.log if asked]
        assert sum(int(last) + 1 - int(first) for first, last in ranges) == len(data)
        assert (len(ranges) == 1) == bool(stop)


def test_only_the_selected_parquet_columns_are_fetched(s3):
    s3.put("a.parquet", encoded("a.parquet"))
    records = ringfeed.read(s3.uri("a.parquet"), columns=["n"])
    s3.log.clear()
    assert records.head(len(TABLE)) == TABLE.select(["n"])
    ranges = [asked[6:].split("-") for _, asked in s3.log if asked]
    assert len(ranges) <= 3 and sum(int(b) - int(a) for a, b in ranges) < len(TEXT) // 10


def test_listing_takes_no_request_for_each_file(s3):
    for n in range(20):
        s3.put(f"d/{n:02}.txt", b"x")
    for pattern in ["d", "d/*.txt", "d/{00..19}.txt", "**/??.txt"]:
        s3.log.clear()
        _, files = find_files(s3.uri(pattern))
        assert [file.path[-6:] for file in files] == [f"{n:02}.txt" for n in range(20)]
        assert len(s3.log) < 15
    with pytest.raises(ringfeed.ReadError, match=r"d/20\.txt: does not exist") as caught:
        find_files(s3.uri("d/{00..20}.txt"))
    assert "secret" not in str(caught.value)


def test_an_object_that_was_replaced_is_an_error(s3):
    s3.put("a.txt", b"a\nb\n")
    records = ringfeed.read(s3.uri("a.txt"), compression=None)
    s3.put("a.txt", b"a\nb\nc\n")
    with pytest.raises(ringfeed.ReadError, match="has changed"):
        texts(records)


@every_format
def test_an_object_replaced_between_two_requests_is_never_spliced(s3, name):
    """It keeps its size, and often its time too, which S3 gives in seconds."""
    old = encoded(name)
    s3.put(name, old)
    records = ringfeed.read(s3.uri(name), on_error="skip")
    requests = count()

    def replace_at_the_second_request(asked):
        if next(requests) == 1:
            s3.put(name, old.replace(b"17", b"71"))

    s3.fault, got = replace_at_the_second_request, []
    with pytest.raises(ringfeed.ReadError, match=f"{name}: has changed"):
        for batch in ringfeed.Loader(records, 100, num_workers=0):
            got += batch["text"].to_pylist()
    assert got == LINES[: len(got)]


@pytest.mark.parametrize(
    "pattern", ["", "a/", "*", "**", "**/*.txt", "a*/*.txt", "{a-b,a}", "a/.x/*", "c{1,2}.txt"]
)
def test_a_filesystem_lists_what_the_local_disk_does(tmp_path, pattern):
    for name in TREE:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(name)
    local = [(file.path, file.size) for file in find_files(f"{tmp_path}/{pattern}")[1]]
    _, files = find_files(f"{tmp_path}/{pattern}", filesystem=fsspec.filesystem("file"))
    assert [(file.path, file.size) for file in files] == local and files[0].is_remote
    _, files = find_files(
        pattern or "/", filesystem=fs.SubTreeFileSystem(str(tmp_path), fs.LocalFileSystem())
    )
    assert [(f"{tmp_path}/{file.path}", file.size) for file in files] == local
    assert [file.path for file in find_files(f"file://{tmp_path}/{pattern}")[1]] == [
        p for p, _ in local
    ]


def test_an_fsspec_filesystem_reaches_workers(tmp_path):
    (tmp_path / "a.parquet").write_bytes(encoded("a.parquet"))
    filesystem = fsspec.filesystem("dir", path=str(tmp_path), fs=fsspec.filesystem("file"))
    records = ringfeed.read("*.parquet", filesystem=filesystem)
    assert sorted(texts(records, num_workers=1, shuffle=True)) == sorted(LINES)


def test_a_cache_tells_versions_of_one_size_and_second_apart(s3, tmp_path):
    for text in ("old", "new"):
        s3.put("a.txt", f"{text}\n".encode())
        assert texts(ringfeed.read(s3.uri("a.txt"), cache_dir=tmp_path)) == [text]
    s3.log.clear()
    assert texts(ringfeed.read(s3.uri("*.txt"), cache_dir=tmp_path), num_workers=1) == ["new"]
    assert not [asked for _, asked in s3.log if asked]


def test_workers_skip_the_check_of_certificates_if_the_user_does(s3, tmp_path):
    from werkzeug.serving import make_server

    s3.put("a.txt", b"a\n")
    https = make_server("127.0.0.1", 0, s3, threaded=True, ssl_context=self_signed(tmp_path))
    threading.Thread(target=https.serve_forever, args=(0.01,), daemon=True).start()
    query = f"endpoint_override=127.0.0.1:{https.server_port}&region=us-east-1"
    uri = f"s3://dummy:se%2Fcret@{s3.bucket}/a.txt?{query}&tls_verify_certificates=false"
    filesystem, path = fs.FileSystem.from_uri(uri)
    subtree = fs.SubTreeFileSystem(s3.bucket, filesystem)
    try:
        assert texts(ringfeed.read(uri), num_workers=1) == ["a"]
        for records in (
            ringfeed.read(path, filesystem=filesystem),
            ringfeed.read("a.txt", filesystem=subtree),
        ):
            assert texts(pickle.loads(pickle.dumps(records))) == ["a"]
    finally:
        https.shutdown()
        https.server_close()


def test_a_function_gives_each_process_the_options_that_pickling_drops(s3):
    _, (options,) = s3.client.__reduce__()
    once = fs.AwsStandardS3RetryStrategy(max_attempts=1)
    s3.put("a.txt", b"a\n")
    make = partial(fs.S3FileSystem, **options, retry_strategy=once)
    records = pickle.loads(pickle.dumps(ringfeed.read(f"{s3.bucket}/a.txt", filesystem=make)))
    s3.fault = lambda asked: "busy"
    s3.log.clear()
    with pytest.raises(ringfeed.ReadError, match="the store fails"):
        records.head()
    assert len([asked for _, asked in s3.log if asked]) == 1 + len(stores.RETRY_SECONDS)


def test_class_folders_give_the_batches_of_a_disk(s3, tmp_path):
    (write_classes(tmp_path, 2) / "cat" / "_DSC0001.JPG").write_bytes(b"")
    for row in walked(tmp_path):
        s3.put(f"train/{row['path']}", row["bytes"])
    s3.put("train/cat/._0.jpg", b"")
    places = ringfeed.read(tmp_path), ringfeed.read(s3.uri("train"))
    on_disk, stored = (list(ringfeed.Loader(r, 4, shuffle=True, num_workers=0)) for r in places)
    assert stored == on_disk and sum(map(len, stored)) == 7
