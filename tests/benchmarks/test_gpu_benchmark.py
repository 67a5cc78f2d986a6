import re
from importlib import import_module
from itertools import repeat
from types import SimpleNamespace

import pytest
import torch


@pytest.fixture
def gpu():
    return import_module("benchmarks.gpu")


class Stream:
    """A simulated GPU and host. Work is queued at once, and done when the GPU gets to it."""

    def __init__(self):
        self.host = self.device = 0.0

    def queue(self, seconds):
        self.device = max(self.device, self.host) + seconds

    def mark(self):
        return max(self.device, self.host)

    def between(self, start, end):
        self.host = max(self.host, end)
        return end - start


@pytest.fixture
def stream(gpu, monkeypatch):
    stream = Stream()
    monkeypatch.setattr(gpu, "time", SimpleNamespace(perf_counter=lambda: stream.host))
    return stream


@pytest.mark.parametrize(("fetch", "period", "idle"), [(3, 4, 0), (4, 4, 0), (16, 16, 0.75)])
def test_only_a_wait_that_idles_the_device_counts(gpu, stream, fetch, period, idle):
    def batches():
        while True:
            stream.host += fetch
            yield {}

    measured = gpu.time_steps(batches(), lambda _: stream.queue(4), stream, seconds=10_000)
    assert measured == pytest.approx((period, idle), abs=0.01)


def test_bytes_count_when_they_have_arrived_not_when_they_are_queued(gpu, stream):
    def batches():
        for image in repeat(SimpleNamespace(nbytes=10**9)):
            stream.host += 1
            stream.queue(4)
            yield {"image": image}

    assert gpu.gigabytes_per_second(batches(), stream, 1000) == pytest.approx(1 / 4, rel=0.01)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_it_prints_every_figure_beside_its_target(gpu, device, tmp_path, capsys):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    options = ["--workers=1", "--scale=0.001", "--rounds=1", "--seconds=0.01", "--width=2"]
    assert gpu.main([*options, "--device", device, "--data", str(tmp_path)]) == 0
    output = capsys.readouterr().out
    for name in ("bare pinned copy", "ringfeed", "DataLoader(pin_memory=True)"):
        assert re.search(rf"^\| {re.escape(name)} \| \d+\.\d+ \|", output, re.MULTILINE)
    assert re.search(r"\| waiting for a batch \| \d+\.\d+% \|.*\| under 1%", output)
    assert "at least 80%" in output and "checksum of 16 rows" in output
    assert ("for a GPU only" in output) == (device == "cpu")


def test_without_a_gpu_it_says_so_and_fails(gpu, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu.main(["--data", str(tmp_path)]) == 1
    output = capsys.readouterr()
    assert "no GPU" in output.err and not output.out and not list(tmp_path.iterdir())
