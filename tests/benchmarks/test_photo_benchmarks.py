"""The jobs on photos and Datasets, and the checks that every contender must pass on them."""

import json
from importlib import import_module

import numpy as np
import pytest
import torch

SCALE = 0.002  # two photos a shard


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return tmp_path_factory.mktemp("photos")


@pytest.fixture
def prepared(data):
    def prepare(name):
        workload = import_module("benchmarks.workloads").WORKLOADS[name]
        workload.write(data, SCALE)
        return workload, workload.files(data)

    return prepare


@pytest.fixture
def trial():
    return import_module("benchmarks.harness.trial")


@pytest.mark.parametrize(
    ("name", "rows"),
    [
        ("photos_tar", 16),
        ("photos_folders", 16),
        ("photos_centre", 16),
        ("photos_webp", 8),
        ("pngs_parquet", 96),
        ("dataset_small", 1048),
        ("dataset_large", 16),
    ],
)
def test_ringfeed_passes_the_check(prepared, trial, name, rows):
    workload, files = prepared(name)
    with workload.loader(files, num_workers=0) as loader:
        assert trial.verify(workload, loader, files) == rows


def test_the_folders_hold_the_same_photos_as_the_shards(prepared):
    def photos(workload, files):
        return sorted((photo["label"], photo["jpeg"]) for photo in workload.expected(files))

    assert photos(*prepared("photos_folders")) == photos(*prepared("photos_tar"))


def test_a_peer_is_timed_and_then_checked(prepared, trial, data):
    workload, _ = prepared("photos_folders")
    outcome = trial.run("folders_pillow", workload, data, 0.01, memory=False, check=True)
    assert outcome["rows"] == 16 and outcome["rows_per_second"] > 0


def by_pillow(workload, files):
    """The whole epoch as one batch."""
    crop = getattr(import_module("benchmarks.peers.photos.pillow"), workload.job)
    photos = list(workload.expected(files))
    images = np.stack([crop(photo["jpeg"]) for photo in photos])
    return images, np.array([photo["label"] for photo in photos])


@pytest.mark.parametrize("name", ["photos_tar", "photos_centre"])
def test_the_checks_refuse_lost_repeated_and_misshapen_rows(prepared, trial, name):
    workload, files = prepared(name)
    images, labels = by_pillow(workload, files)

    def verify(images, labels):
        return trial.verify(workload, [{"image": images, "label": labels}], files)

    assert verify(images[::-1].copy(), labels[::-1]) == 16
    repeated = [*range(16), 0]
    for wrong, message in [
        ((images[1:], labels[1:]), "lacks 1 "),
        ((images[repeated], labels[repeated]), "1 too many|too often"),
        ((images[[0] * 16], labels), "crops differ|is off by"),
        ((np.zeros_like(images), labels), "blank|is off by"),
        ((images[:, :200].copy(), labels), "shape and types"),
        ((images.astype(np.float32), labels), "shape and types"),
    ]:
        with pytest.raises(trial.TrialError, match=message):
            verify(*wrong)


def test_a_centre_crop_must_have_its_own_pixels_in_their_places(prepared, trial):
    workload, files = prepared("photos_centre")
    images, labels = by_pillow(workload, files)
    shifted, mirrored, blue_first = images.copy(), images.copy(), images.copy()
    shifted[0] = np.roll(images[0], 1, axis=1)
    mirrored[0] = images[0, :, ::-1]
    blue_first[0] = images[0, :, :, ::-1]
    for pixels in (shifted, mirrored, blue_first, images[::-1].copy()):
        with pytest.raises(trial.TrialError, match="is off by"):
            trial.verify(workload, [{"image": pixels, "label": labels}], files)


def test_the_loop_does_not_copy_a_channels_last_batch():
    import tracemalloc

    from benchmarks.harness.measure import consume

    images = torch.zeros(8, 224, 224, 3, dtype=torch.uint8).permute(0, 3, 1, 2)
    tracemalloc.start()
    try:
        assert consume({"image": images.numpy()}) == consume(images) == 8
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < images.nbytes / 4


def test_the_usual_loader_is_never_pruned_and_has_its_own_ratio(tmp_path, capsys):
    from benchmarks.harness.report import Result

    from benchmarks import summary

    rates = {"ringfeed": 390, "webdataset_pillow": 100, "grain_wheels": 100, "spdl_wheels": 300}
    figures = ["rows_per_second", "cpu_seconds_per_million_rows"]
    figures += ["peak_bytes", "peak_bytes_without_files", "whole_epochs"]
    rounds = {name: [dict.fromkeys(figures, rate)] for name, rate in rates.items()}
    assert Result("photos_tar", rounds=rounds).outclassed() == ["grain_wheels"]

    results = [{"workload": "photos_tar", "rounds": rounds}]
    (tmp_path / "run").write_text(json.dumps({"setting": {}, "results": results}))
    summary.main([str(tmp_path / "run")])
    row = "| `photos_tar` | WebDataset with Pillow 100 | 3.90x |"
    assert row in capsys.readouterr().out
