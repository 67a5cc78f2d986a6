"""Delivering to a device. A stand-in for CUDA finishes its copies as late as it may."""

import ctypes
import os
import signal
from unittest.mock import MagicMock

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from helpers import jpegs
from helpers.processes import children
from helpers.writers import write_parquet
from ringfeed import Image, Loader, Pad, Stack, read
from ringfeed.batch.delivery import Cuda


class LateDevice:
    """Reads a copy's source as late as a GPU may, by address, with nothing keeping it alive."""

    def __init__(self, can_register=True):
        self.can_register, self.log, self.pinned, self.copies = can_register, [], {}, []

    def register(self, address, size):
        assert address not in self.pinned
        self.log.append("register")
        if self.can_register:
            self.pinned[address] = size
        return None if self.can_register else "CUDA error 2: out of memory"

    def unregister(self, address):
        assert all(copy.done for copy in self.copies)
        self.log.append("unregister")
        del self.pinned[address]

    def stage(self, host):
        self.log.append("stage")
        return host.clone()

    def copy(self, host):
        at = host.data_ptr()
        pinned = any(a <= at and at + len(host) <= a + size for a, size in self.pinned.items())
        assert pinned or self.log[-1] == "stage"
        self.log.append("copy")
        self.copies.append(copy := LateCopy(at, len(host)))
        return copy.target, copy

    def hand_over(self, data, event):
        self.log.append("hand over")


class LateCopy:
    def __init__(self, address, size):
        self.address, self.target, self.done = address, torch.zeros(size, dtype=torch.uint8), False

    def query(self):
        return self.done

    def synchronize(self):
        if not self.done:
            ctypes.memmove(self.target.data_ptr(), self.address, len(self.target))
        self.done = True


@pytest.fixture
def device(monkeypatch):
    device = LateDevice()
    monkeypatch.setattr("ringfeed.feeder.open_device", lambda _: device)
    return device


@pytest.fixture
def records(tmp_path):
    return read(write_parquet(tmp_path, [3000]))


def jobs():
    def transform(batch):
        ids = batch["id"].to_numpy()
        return {"wide": np.repeat(ids, 1 << 13), "odd": ids % 2 == 1, "name": batch["name"]}

    spec = {"id": "id", "both": Stack(["id", "x"], dtype="float32"), "name": "name"}
    return [{"tensors": spec}, {"transform": transform}]


def same(batches, expected):
    def equal(a, b):
        return a == b if isinstance(a, list) else a.dtype == b.dtype and torch.equal(a.cpu(), b)

    assert len(batches) == len(expected)
    return all(equal(x[k], y[k]) for x, y in zip(batches, expected, strict=True) for k in y)


def on_cpu(records, job):
    return list(Loader(records, 30, shuffle=True, num_workers=0, **job))


def three_epochs(folder, job, **options):
    """Workers may make an epoch and the next before a block is freed, but the third must reuse."""
    with Loader(read(folder), 30, shuffle=True, **options, **job) as loader:
        return [batch for _ in range(3) for batch in loader]


@pytest.mark.parametrize("job", jobs())
def test_a_block_is_reused_only_after_its_copy(tmp_path, device, job):
    write_parquet(tmp_path, [600])
    batches = three_epochs(tmp_path, job, num_workers=1, device="cuda")
    assert same(batches, three_epochs(tmp_path, job, num_workers=0))
    addresses = [copy.address for copy in device.copies]
    assert len(addresses) == 60 > len(set(addresses))
    assert device.log[0] == "register" and device.log[-1] == "unregister" and not device.pinned
    assert "stage" not in device.log
    assert device.log.count("register") < 8  # once for each segment, and not for each batch


def test_a_nested_result_goes_in_one_copy(records, device):
    def detect(rows):
        targets = [{"boxes": torch.full((row["id"] % 3, 4), row["x"])} for row in rows]
        return np.array([row["id"] for row in rows]), targets, None

    with Loader(records, 30, num_workers=1, device="cuda", collate_fn=detect) as loader:
        batches = list(loader)
    assert device.log.count("copy") == len(batches) == 100
    for number, (ids, targets, nothing) in enumerate(batches):
        assert ids.tolist() == list(range(30 * number, 30 * number + 30)) and nothing is None
        for row, target in zip(ids.tolist(), targets, strict=True):
            assert target["boxes"].tolist() == [[row / 2] * 4] * (row % 3)


@pytest.mark.parametrize("job", jobs())
def test_the_double_notices_a_block_that_is_let_go_early(tmp_path, device, monkeypatch, job):
    def unregister(address):
        for copy in device.copies:  # while the ring is still mapped
            finish(copy)

    finish = LateCopy.synchronize
    monkeypatch.setattr(LateCopy, "query", lambda copy: True)
    monkeypatch.setattr(LateCopy, "synchronize", lambda copy: None)
    device.unregister = unregister
    write_parquet(tmp_path, [600])
    batches = three_epochs(tmp_path, job, num_workers=1, device="cuda")
    assert all(copy.done for copy in device.copies)
    assert not same(batches, three_epochs(tmp_path, job, num_workers=0))


def test_an_image_travels_as_bytes_and_is_normalised_once_it_has_arrived(tmp_path, device):
    pixels = np.random.default_rng(0).integers(256, size=(4, 16, 16, 3), dtype=np.uint8)
    table = pa.table({"png": [jpegs.saved(one, "PNG") for one in pixels], "id": range(4)})
    pq.write_table(table, tmp_path / "a.parquet")
    device.hand_over = lambda data, event: event.synchronize()
    tensors = {"x": Image("png", 16, mean=0.5, std=0.25), "id": "id"}
    with Loader(read(tmp_path), 4, num_workers=1, device="cuda", tensors=tensors) as loader:
        (batch,) = loader
    expected = (torch.from_numpy(pixels).permute(0, 3, 1, 2) / 255 - 0.5) / 0.25
    torch.testing.assert_close(batch["x"], expected)
    (copy,) = device.copies
    assert batch["id"].tolist() == [0, 1, 2, 3] and batch["id"].storage_offset() == 0
    assert copy.target[64:].tolist() == pixels.ravel().tolist()


def test_copies_run_ahead_but_the_state_counts_only_delivered_batches(records, device):
    with Loader(records, 30, num_workers=1, device="cuda", tensors=["id"]) as loader:
        ahead = []
        for step, _ in enumerate(loader, 1):
            ahead.append(device.log.count("copy") - step)
            assert loader.state_dict()["rows"] == 30 * step
    assert set(ahead) == {0, 1} and ahead.count(1) > 80


def test_a_refused_registration_stages_and_warns_once(records, device):
    device.can_register, job = False, jobs()[0]
    loader = Loader(records, 30, shuffle=True, num_workers=2, device="cuda", **job)
    with pytest.warns(RuntimeWarning, match="pinned .CUDA error 2: out of m") as caught, loader:
        batches = list(loader)
    assert same(batches, on_cpu(records, job))
    assert len(caught) == device.log.count("register") == 1 and device.log.count("stage") == 100


@pytest.mark.filterwarnings("ignore:Worker")
def test_a_dead_workers_ring_is_unpinned(records, device):
    job, batches = jobs()[1], []
    with Loader(records, 30, shuffle=True, num_workers=1, device="cuda", **job) as loader:
        for batch in loader:
            batches.append(batch)
            if len(batches) == 20:
                os.kill(children()[0], signal.SIGKILL)
    assert same(batches, on_cpu(records, job)) and not device.pinned


def test_writing_to_one_tensor_does_not_spoil_anothers_gradient(records, device):
    with Loader(records, 30, num_workers=0, device="cuda", tensors=["id", "x"]) as loader:
        batch = next(iter(loader))  # the stand-in device makes its copy when the loader closes
    weight = torch.ones(30, dtype=torch.float64, requires_grad=True)
    loss = (weight * batch["x"]).sum()
    batch["id"] += 1
    loss.backward()
    assert weight.grad.tolist() == [i / 2 for i in range(30)]


@pytest.mark.parametrize("name", ["cpu", "meta"])
def test_other_devices_get_a_plain_move_of_every_column(records, name):
    batch = next(iter(Loader(records, 30, num_workers=0, device=name)))
    assert batch["id"].device.type == batch["x"].device.type == name and batch["name"][1] == "r1"


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_cuda_without_a_gpu_says_so(records):
    with pytest.raises(RuntimeError, match="finds none"):
        next(iter(Loader(records, 30, device="cuda", num_workers=0)))


def large_and_narrow_first():
    def transform(batch):
        ids = batch["id"].to_numpy()
        return {"x": np.ones((len(ids), 1 << 12), np.float32), "odd": ids % 2 == 1, "id": ids}

    return transform


@pytest.mark.parametrize(
    "job",
    [
        {"tensors": {"x": Stack(["x", "id"], dtype="float32"), "id": "id"}},
        {
            "tensors": {
                "x": Pad("tags", length=3, fill=0),
                "tags": "tags:0",
                "id": "id",
                "ends": "tags:1",
            }
        },
        {"transform": large_and_narrow_first()},
    ],
)
def test_a_compiled_step_may_write_to_a_narrow_tensor_named_first(tmp_path, device, job):
    tags = pa.array([[i] * (i % 3) for i in range(150)], pa.list_(pa.int16()))
    ids = np.arange(150)
    pq.write_table(pa.table({"id": ids, "x": ids / 2, "tags": tags}), tmp_path / "a.parquet")

    def step(x, ids):
        return x.mul_(2).sum(1) + ids

    with Loader(read(tmp_path), 30, shuffle=True, num_workers=1, device="cuda", **job) as loader:
        batches = list(loader)
    torch.compiler.reset()
    compiled = torch.compile(step, backend="aot_eager")
    for batch, expected in zip(batches, on_cpu(read(tmp_path), job), strict=True):
        assert list(batch) == list(expected)
        assert len({tensor.untyped_storage().data_ptr() for tensor in batch.values()}) == 1
        assert torch.equal(compiled(batch["x"], batch["id"]), step(expected["x"], expected["id"]))


def test_a_copy_leaves_its_stream_under_its_own_device(monkeypatch):
    """Only the order of the calls to torch is checked here."""
    calls = MagicMock()
    for name in ("is_available", "Stream", "device", "stream"):
        monkeypatch.setattr(torch.cuda, name, getattr(calls, name))
    Cuda(torch.device("cuda:3")).copy(MagicMock())
    entered = [name for name, _, _ in calls.mock_calls if name.endswith(("__enter__", "__exit__"))]
    assert [name.partition("(")[0] for name in entered] == ["device", "stream", "stream", "device"]
    calls.device.assert_called_once_with(torch.device("cuda:3"))
