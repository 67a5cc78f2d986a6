import os
import signal
import threading
import time
from contextlib import contextmanager, suppress

import pytest

from helpers.processes import children
from helpers.writers import batches_of, flat, ids_of
from ringfeed import Loader, WorkerError, read


def lines(start, stop):
    return "".join(f"{i} x\n" for i in range(start, stop)).encode()


@pytest.fixture
def fifo(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    return tmp_path / "pipe"


@contextmanager
def producing(fifo, produce):
    def run():
        with suppress(BrokenPipeError), open(fifo, "wb", buffering=0) as pipe:
            produce(pipe)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    yield
    thread.join()


def test_planning_never_opens_a_pipe(fifo):
    records = read(fifo, "lines")  # with no writer, opening it would block
    iter(Loader(records, 4))
    assert "lines" in repr(records)
    for use_up in (records.head, records.count, Loader(records, 4).state_dict):
        with pytest.raises((TypeError, RuntimeError), match="pipe"):
            use_up()


@pytest.mark.parametrize("workers", [0, 1])
def test_a_slow_producers_rows_come_as_soon_as_a_batch_is_full(fifo, workers):
    taken = threading.Semaphore(0)

    def produce(pipe):
        for start in range(0, 50, 10):
            pipe.write(lines(start, start + 3))
            pipe.write(lines(start + 3, start + 10))
            taken.acquire()

    seen = []
    with producing(fifo, produce):
        for batch in Loader(read(fifo, "lines"), 10, num_workers=workers, transform=lambda b: b):
            seen += ids_of(batch)
            taken.release()
    assert seen == list(range(50))


def test_a_shuffled_pipe_gives_the_same_batches_however_it_is_written(fifo):
    data = lines(0, 300_000)

    def run(workers, piece):
        def produce(pipe):
            for at in range(0, len(data), piece):
                pipe.write(data[at : at + piece])

        with producing(fifo, produce):
            options = {"shuffle": True, "shuffle_buffer_bytes": 1 << 20, "num_workers": workers}
            return batches_of(Loader(read(fifo, "lines"), 5000, **options))

    first = run(0, 1 << 20)
    assert first == run(1, 3001)
    assert sorted(flat(first)) == list(range(300_000)) != flat(first)


def test_the_transform_of_a_pipe_is_spread_over_all_workers(fifo):
    def transform(batch):
        time.sleep(0.01)
        return {"pid": os.getpid()}

    loader = Loader(read(fifo, "lines"), 10, num_workers=2, transform=transform)
    with producing(fifo, lambda pipe: pipe.write(lines(0, 1000))):
        assert len({int(batch["pid"]) for batch in loader}) == 2


@pytest.mark.parametrize("workers", [0, 1])
def test_leaving_early_closes_the_pipe_and_the_next_pass_opens_it_anew(fifo, workers):
    def endlessly(pipe):
        while True:
            pipe.write(lines(0, 1000))

    with Loader(read(fifo, "lines"), 10, num_workers=workers) as loader:
        with producing(fifo, endlessly):
            assert ids_of(next(iter(loader))) == list(range(10))
        with producing(fifo, lambda pipe: pipe.write(lines(5, 30))):
            assert flat(batches_of(loader)) == list(range(5, 30))


def test_a_new_pass_takes_the_pipe_from_one_that_is_still_held(fifo, tmp_path):
    with Loader(read(fifo, "lines"), 10, num_workers=1) as loader, open(fifo, "r+b", 0) as first:
        first.write(lines(0, 10))
        held = iter(loader)
        assert ids_of(next(held)) == list(range(10))
        os.mkfifo(tmp_path / "next")
        os.replace(tmp_path / "next", fifo)
        with producing(fifo, lambda pipe: pipe.write(lines(10, 30))):
            assert flat(batches_of(loader)) == list(range(10, 30))
        with pytest.raises(RuntimeError, match="pipe reopened"):
            next(held)


def test_a_pipes_reader_cannot_be_replaced(fifo):
    done = threading.Event()
    with producing(fifo, lambda pipe: (pipe.write(lines(0, 10)), done.wait())):
        batches = iter(Loader(read(fifo, "lines"), 10, num_workers=1))
        next(batches)
        for pid in children():
            os.kill(pid, signal.SIGKILL)
        with pytest.raises(WorkerError, match="reading a pipe"):
            next(batches)
        done.set()


@pytest.mark.parametrize("workers", [0, 1])
def test_standard_input_is_read_once(scripts, tmp_path, workers):
    source = """
        import sys, ringfeed
        loader = ringfeed.Loader(ringfeed.read("-", "lines"), 7, num_workers=int(sys.argv[1]))
        print(sum(int(text.split()[0]) for b in loader for text in b["text"].to_pylist()))
        try:
            list(loader)
        except RuntimeError as error:
            print(error)
    """
    output = scripts.output_of(tmp_path, source, workers, input=lines(0, 1000).decode())
    total, error = output.splitlines()
    assert int(total) == 499500 and "only once" in error
