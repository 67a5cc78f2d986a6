import gzip
import os
import signal
import subprocess
import sys
import threading

import pyarrow as pa
import pytest

from helpers import tfrecords
from helpers.processes import wait_until
from helpers.recordios import MAGIC, aws, part, record, tensor
from helpers.sagemaker_agent import Agent
from helpers.writers import batches_of, flat, write_lines
from ringfeed import Loader, ReadError

WORKERS = pytest.mark.parametrize("workers", [0, 1])


@pytest.fixture
def agent(tmp_path):
    agent = Agent(tmp_path)
    yield agent
    agent.close()


def lines(numbers, width=50):
    return "".join(f"{number} {'x' * width}\n" for number in numbers).encode()


def table(records, batch_size=100_000, num_workers=0):
    with Loader(records, batch_size, num_workers=num_workers) as loader:
        return pa.Table.from_batches(list(loader))


def values(records, **options):
    with Loader(records, 100, num_workers=0, **options) as loader:
        return [value for batch in loader for value in batch.column(0).to_pylist()]


def ids(records, **options):
    return [int(text.split()[0]) for text in values(records, **options)]


@WORKERS
def test_each_pass_reads_the_next_fifo_even_after_closing_early(agent, workers):
    agent.serve(lines(range(5)), lines(range(16_000), 1000), b"", lines(range(7, 10)))
    with Loader(agent.read(), 2, num_workers=workers) as loader:
        iter(loader)
        assert agent.index() is None
        assert batches_of(loader) == [[0, 1], [2, 3], [4]]
        assert len(next(iter(loader))) == 2
        assert batches_of(loader) == []
        assert batches_of(loader) == [[7, 8], [9]]
    assert agent.index() == "4"


def test_zipped_channels_end_together_and_count_apart(agent):
    agent.serve(lines([1, 2]), lines([3, 4]), channel="a")
    agent.serve(lines([5, 6]), lines([7, 8]), channel="b")
    a, b = (Loader(agent.read(channel=name), 1, num_workers=0) for name in "ab")
    with a, b:
        pairs = [flat(batches_of(pair)) for _ in range(2) for pair in zip(a, b, strict=True)]
    assert pairs == [[1, 5], [2, 6], [3, 7], [4, 8]]
    assert (agent.index("a"), agent.index("b"), agent.index("c")) == ("2", "2", None)


def test_the_stored_index_is_decimal_text_that_outlives_the_records(agent):
    agent.state.mkdir()
    (agent.state / ".train-pipe_mode-state").write_text("9")
    agent.serve(lines([1]), lines([2]), first=9, mode="pipe")
    assert [ids(agent.read()), ids(agent.read())] == [[1], [2]]
    assert agent.index() == "11"
    assert (agent.state / ".train-pipe_mode-lock").exists()
    (agent.state / ".train-pipe_mode-state").write_text("x")
    with pytest.raises(ReadError, match="should be a number"):
        ids(agent.read())


@pytest.mark.parametrize(("made", "cause"), [(False, "did not appear"), (True, "got no writer")])
def test_a_wait_that_runs_out_raises_and_keeps_the_index(agent, made, cause):
    agent.declare()
    if made:
        os.mkfifo(agent.data / "train_0")
    with pytest.raises(ReadError, match=f"train_0: {cause} within 0.05 s"):
        ids(agent.read(file_creation_timeout=0.05, on_error="skip"))
    agent.serve(lines([1]))
    assert ids(agent.read()) == [1]


@pytest.mark.parametrize("made", [False, True])
def test_a_reader_killed_while_it_waits_keeps_the_index(agent, made):
    agent.declare()
    if made:
        os.mkfifo(agent.data / "train_0")
    with _other_process(agent) as other:
        wait_until((agent.state / ".train-pipe_mode-next").exists)
        with pytest.raises(ReadError, match=f"process {other.pid} .* its own channel"):
            ids(agent.read())
        other.kill()
    agent.serve(lines([1]))
    assert ids(agent.read()) == [1]


def test_a_pass_given_up_while_its_worker_waits_keeps_the_index(agent, request):
    agent.declare()

    def interrupt():
        wait_until((agent.state / ".train-pipe_mode-next").exists)
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell may ignore it
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, previous))
    with Loader(agent.read(), 2, num_workers=1) as loader:
        with pytest.raises(KeyboardInterrupt):
            threading.Thread(target=interrupt).start()
            next(iter(loader))
        assert agent.index() is None
        agent.serve(lines([1, 2]))
        assert batches_of(loader) == [[1, 2]]
    assert agent.index() == "1"


def test_an_endless_stream_goes_on_into_the_next_fifos(agent):
    agent.serve(*(lines(range(3 * n, 3 * n + 3)) for n in range(4)))
    with Loader(agent.read(), 2, num_workers=0, steps_per_epoch=2) as loader:
        assert [flat(batches_of(loader)) for _ in range(2)] == [[0, 1, 2, 3], [4, 5, 6, 7]]


def _other_process(agent, **env):
    code = (
        "import sys; from ringfeed_readers.io.pipe import ChannelPipe; "
        "ChannelPipe('train', None, creation_timeout=60, channel='train', "
        "pipe_dir=sys.argv[1], state_dir=sys.argv[2]).open()"
    )
    command = [sys.executable, "-c", code, agent.data, agent.state]
    return subprocess.Popen(command, env=os.environ | env, stderr=subprocess.PIPE, text=True)


def test_a_second_process_cannot_take_the_next_epoch(agent):
    agent.serve(lines([1]), lines([2]))
    assert ids(agent.read()) == [1]
    assert f"process {os.getpid()} (local rank 0)" in _other_process(agent).communicate()[1]
    assert ids(agent.read()) == [2]


def test_another_local_rank_is_refused_even_after_the_first_has_ended(agent):
    agent.serve(lines([1]), lines([2]))
    assert not _other_process(agent, LOCAL_RANK="1").communicate()[1]
    with pytest.raises(ReadError, match="local rank 1"):
        ids(agent.read(on_error="skip"))
    assert agent.index() == "1"


@pytest.mark.parametrize(
    ("data", "expected"),
    [
        (b"a,1\nb,2", ["a,1", "b,2"]),
        (b"a\n\n\nb\n", ["a", "", "", "b"]),
        (b"\n", [""]),
        (b"", []),
    ],
)
def test_text_lines(agent, data, expected):
    agent.serve(data, step=1)
    assert values(agent.read()) == expected


def test_text_lines_as_bytes_keep_a_carriage_return(agent):
    agent.serve(b"a\r\nb")
    assert values(agent.read(encoding=None)) == [b"a\r", b"b"]


def test_a_compressed_pipe(agent):
    agent.serve(gzip.compress(lines(range(9))))
    assert ids(agent.read(compression="gzip")) == list(range(9))


def test_recordio_of_any_size_and_number(agent):
    big = bytes(range(256)) * 8192
    small = part(b"a", pad=b" ") + aws(b"three parts", [3, 8])
    agent.serve(small, step=4)
    assert values(agent.read("RecordIO")) == [b"a", b"three parts"]
    agent.serve(part(big), part(b"abc") * 2_000_000, b"not RecordIO", first=1)
    assert values(agent.read("RecordIO")) == [big]
    counted = table(agent.read("RecordIO"))["record"].value_counts()
    assert counted.to_pylist() == [{"values": b"abc", "counts": 2_000_000}]
    with pytest.raises(ReadError, match="magic number"):
        values(agent.read("RecordIO"))


@WORKERS
def test_protobuf_records_take_their_schema_from_the_pipe(agent, workers):
    rows = [record({"values": tensor([i], keys=[1], shape=[2])}, uid=str(i)) for i in range(500)]
    agent.serve(b"".join(map(part, rows)))
    found = table(agent.read("RecordIO", payload="sagemaker"), 64, workers)
    assert found.to_pylist() == [{"values": [0, i], "uid": str(i)} for i in range(500)]


def test_tfrecords_and_their_limit_on_damage(agent):
    good = tfrecords.record(b"good")
    bad = good[:-1] + bytes([good[-1] ^ 1])
    agent.serve(good * 2, b"garbage" * 9, bad, bad * 3 + good, bad * 4 + good)
    strict = agent.read("TFRecord", payload="bytes")
    assert values(strict) == [b"good"] * 2
    for _ in range(2):
        with pytest.raises(ReadError, match="CRC"):
            values(strict)
    lenient = agent.read("TFRecord", payload="bytes", on_error="skip", max_errors=3)
    with pytest.warns(UserWarning, match="Skipped"):
        assert values(lenient) == [b"good"]
    with pytest.warns(UserWarning), pytest.raises(ReadError, match="max_errors=3"):
        values(lenient)


@WORKERS
def test_an_augmented_manifest_is_regrouped_into_columns(agent, workers):
    images = [MAGIC * 2 + bytes([i]) * 999 for i in range(200)]
    data = b"".join(aws(image, [4]) + part(b"%d" % i) for i, image in enumerate(images))
    agent.serve(data, data + part(b"odd"), wrapper="RecordIO", step=777)
    names = ["source-ref", "class"]
    records = agent.read("RecordIO", attribute_names=names, schema={"class": pa.int64()})
    expected = {"source-ref": images, "class": list(range(200))}
    assert table(records, 64, workers).to_pydict() == expected
    with pytest.raises(ReadError, match="inside a row of 2 records"):
        table(records)


def test_a_wrapped_object_is_one_record_joined_as_sagemaker_does(agent):
    agent.serve(aws(b"AAAABB", [4]), wrapper="RecordIO")
    with pytest.raises(ValueError, match="RecordWrapperType to None"):
        agent.read("TFRecord")
    assert values(agent.read("RecordIO")) == [b"AAAABB"]


def test_bad_configuration_fails_at_once(agent):
    with pytest.raises(ReadError, match=r"inputdataconfig\.json.*config_dir="):
        agent.read()
    agent.declare()
    with pytest.raises(ValueError, match=r"Unknown channel 'test'\. Known: 'train'"):
        agent.read(channel="test")
    with pytest.raises(ValueError, match="RecordWrapperType RecordIO"):
        agent.read("RecordIO", attribute_names=["a"])
    with pytest.raises(ValueError, match="Unknown format"):
        agent.read("Avro")
    agent.declare(mode="Stream")
    with pytest.raises(ReadError, match="File, FastFile, Pipe"):
        agent.read()


@pytest.mark.parametrize("sharded", [False, True])
def test_hosts_share_out_a_replicated_pipe_and_keep_a_sharded_one(tmp_path, sharded):
    found = []
    for rank in range(2):
        host = Agent(tmp_path / str(rank))
        host.serve(lines(range(5000), 1000), sharded=sharded, step=5000 + 60_000 * rank)
        found.append(ids(host.read(), rank=rank, world_size=2, uneven="allow"))
    assert all(found)
    assert sorted(flat(found)) == sorted(list(range(5000)) * (1 + sharded))


@pytest.mark.parametrize("mode", ["File", "FastFile"])
@pytest.mark.parametrize("sharded", [False, True])
def test_a_folder_is_shared_by_the_ranks_that_see_it(agent, monkeypatch, mode, sharded):
    agent.declare(mode=mode, sharded=sharded)
    write_lines(agent.data / "train", [300, 500, 200])
    assert ids(agent.read()) == list(range(1000))
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    found = []
    for rank in range(4):
        monkeypatch.setenv("LOCAL_RANK", str(rank % 2))
        found.append(ids(agent.read(), rank=rank, world_size=4, uneven="allow"))
    for group in [found[:2], found[2:]] if sharded else [found]:
        assert sorted(flat(group)) == list(range(1000))
    assert not agent.state.exists()


def test_a_host_may_get_no_shard(agent):
    agent.declare(mode="File", sharded=True)
    (agent.data / "train").mkdir()
    assert values(agent.read()) == []
