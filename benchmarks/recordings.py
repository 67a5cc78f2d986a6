"""Time `Audio` and `Video` against a tuned DataLoader on the same libraries."""

import argparse
import os
import random
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import soundfile
import soxr
import torch
from av.video.reformatter import VideoReformatter

import ringfeed

from .harness import process_usage, report
from .workloads.common import SIDE, WORKERS

RATE = 16_000
SECONDS_IN_BATCH = 200.0
FRAMES = 16
CLIPS_IN_BATCH = 4
_VIDEO_RATE = 24
_VIDEO_FRAMES = 240
_PAGE_BYTES = 4096


def write_speech(path: Path, rng: np.random.Generator, rate: int) -> None:
    """2 to 15 seconds of a wavering tone in faint noise, which compresses about as speech does."""
    time = np.arange(round(rng.uniform(2, 15) * rate)) / rate
    voice = sum(np.sin(n * (750 * time + 30 * np.sin(5 * time))) / n for n in range(1, 9))
    soundfile.write(path, (0.1 * voice + rng.normal(0, 0.004, len(time))) * np.sin(9 * time), rate)


def write_video(path: Path, rng: np.random.Generator) -> None:
    """Ten seconds at 360p, in which two textures drift apart, with x264's usual frame types."""
    coarse = av.VideoFrame.from_ndarray(rng.integers(256, size=(150, 250, 3), dtype="u1"), "rgb24")
    texture = coarse.to_ndarray(width=1500, height=900, format="rgb24")
    with av.open(path, "w") as container:
        options = {"preset": "veryfast", "crf": "28"}
        stream = container.add_stream("libx264", _VIDEO_RATE, options, width=640, height=360)
        for n in range(_VIDEO_FRAMES):
            pixels = texture[n : n + 360, 2 * n : 2 * n + 640].copy()
            pixels[80:280, n : n + 200] = texture[700:900, 1300 - n : 1500 - n]
            container.mux(stream.encode(av.VideoFrame.from_ndarray(pixels, "rgb24")))
        container.mux(stream.encode())


class Speech(torch.utils.data.Dataset):
    def __init__(self, paths: list[Path]) -> None:
        self.paths = paths

    def __getitem__(self, index: int) -> torch.Tensor:
        samples, rate = soundfile.read(self.paths[index], dtype="float32")
        return torch.from_numpy(samples if rate == RATE else soxr.resample(samples, rate, RATE))


class DurationBuckets:
    """Batches of similar durations, which were read once beforehand, as a manifest holds them."""

    def __init__(self, paths: list[Path]) -> None:
        self.seconds = [soundfile.info(path).duration for path in paths]

    def __iter__(self) -> Iterator[list[int]]:
        batches: list[list[int]] = []
        for index in sorted(range(len(self.seconds)), key=lambda index: -self.seconds[index]):
            if (
                not batches
                or (len(batches[-1]) + 1) * self.seconds[batches[-1][0]] > SECONDS_IN_BATCH
            ):
                batches.append([])
            batches[-1].append(index)
        return iter(random.sample(batches, len(batches)))


def pad_in_shared_memory(waves: list[torch.Tensor]) -> dict[str, torch.Tensor]:
    """As `default_collate` stacks, so that sending the batch copies nothing."""
    shape = len(waves), max(map(len, waves))
    storage = waves[0]._typed_storage()._new_shared(shape[0] * shape[1])
    batch = waves[0].new(storage).resize_(shape)  # new shared memory holds zeros
    for row, wave in zip(batch, waves, strict=True):
        row[: len(wave)] = wave
    return {"x": batch}


class Clips(torch.utils.data.Dataset):
    """Seeks to a random clip, and has FFmpeg resize and convert only its frames, in one step."""

    def __init__(self, paths: list[Path], step: int) -> None:
        self.paths, self.step = paths, step

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> dict[str, torch.Tensor]:
        clip, reformatter = np.empty((FRAMES, SIDE, SIDE, 3), np.uint8), VideoReformatter()
        with av.open(self.paths[index]) as container:
            stream = container.streams.video[0]
            stream.thread_count = 1
            ticks, width = stream.duration // stream.frames, stream.width * SIDE // stream.height
            start = random.randrange(stream.frames - (FRAMES - 1) * self.step)
            container.seek(start * ticks, stream=stream)
            for frame in container.decode(stream):
                number, between = divmod(frame.pts // ticks - start, self.step)
                if number >= 0 and not between:
                    small = reformatter.reformat(frame, width, SIDE, "rgb24", threads=1)
                    clip[number] = small.to_ndarray()[:, (width - SIDE) // 2 :][:, :SIDE]
                    if number == FRAMES - 1:
                        break
        return {"x": torch.from_numpy(clip)}


_TUNED = {"num_workers": WORKERS, "persistent_workers": True, "prefetch_factor": 4}


def speech_loaders(folder: Path) -> tuple[Any, Any]:
    paths = sorted(folder.iterdir())
    theirs = torch.utils.data.DataLoader(
        Speech(paths),
        batch_sampler=DurationBuckets(paths),
        collate_fn=pad_in_shared_memory,
        **_TUNED,
    )
    ours = ringfeed.Loader(
        ringfeed.read(folder).probe("bytes"),
        1024,
        shuffle=True,
        bucket_by="seconds",
        max_tokens=SECONDS_IN_BATCH,
        tensors={"x": ringfeed.Audio("bytes", RATE)},
        num_workers=WORKERS,
    )
    return theirs, ours


def video_loaders(folder: Path, fps: int | None) -> tuple[Any, Any]:
    clips = Clips(sorted(folder.iterdir()), _VIDEO_RATE // fps if fps else 1)
    theirs = torch.utils.data.DataLoader(clips, CLIPS_IN_BATCH, shuffle=True, **_TUNED)
    tensors = {"x": ringfeed.Video("bytes", FRAMES, SIDE, fps=fps, clip="random")}
    records = ringfeed.read(folder)
    ours = ringfeed.Loader(
        records, CLIPS_IN_BATCH, shuffle=True, tensors=tensors, num_workers=WORKERS
    )
    return theirs, ours


class Case(NamedTuple):
    about: str
    suffix: str
    write: Callable[[Path, np.random.Generator], None]
    distinct: int  # files, to which the others are links
    files: int
    loaders: Callable[[Path], tuple[Any, Any]]


def _speech(about: str, suffix: str, rate: int, files: int) -> Case:
    return Case(about, suffix, partial(write_speech, rate=rate), 48, files, speech_loaders)


def _video(about: str, fps: int | None) -> Case:
    return Case(about, "mp4", write_video, 1, 96, partial(video_loaders, fps=fps))


CASES = {
    "wav": _speech("Speech, WAV at 16 kHz", "wav", RATE, 4000),
    "resampled": _speech("Speech, WAV at 22 kHz", "wav", 22_050, 1500),
    "flac": _speech("Speech, FLAC at 16 kHz", "flac", RATE, 1500),
    "video": _video("Video, 16 frames at 8 a second", 8),
    "consecutive": _video("Video, 16 consecutive frames", None),
}


def epoch(loader: Iterable[Any], rows: int) -> None:
    """The loop reads a number from every page of a batch, as a copy to a GPU would."""
    for batch in loader:
        batch["x"].numpy().ravel("K").view(np.uint8)[::_PAGE_BYTES].sum()
        rows -= len(batch["x"])
    if rows:
        raise SystemExit("A loader lost or repeated rows.")


def timed(loader: Iterable[Any], rows: int, epochs: int) -> tuple[float, float]:
    """The rows in a second, and a row's milliseconds of CPU, after an epoch that warms up."""
    epoch(loader, rows)
    began, cpu = time.perf_counter(), process_usage.cpu_seconds()
    for _ in range(epochs):
        epoch(loader, rows)
    seconds, cpu = time.perf_counter() - began, process_usage.cpu_seconds() - cpu
    return rows * epochs / seconds, 1000 * cpu / (rows * epochs)


def cells(case: Case, scale: float, epochs: int) -> list[str]:
    rows, rng = max(4, round(case.files * scale)), np.random.default_rng(0)
    with tempfile.TemporaryDirectory() as name:
        paths = [Path(name, f"{number:05}.{case.suffix}") for number in range(rows)]
        for number, path in enumerate(paths):
            if number < case.distinct:
                case.write(path, rng)
            else:
                os.link(paths[number % case.distinct], path)
        theirs, ours = case.loaders(Path(name))
        their_rate, their_cpu = timed(theirs, rows, epochs)
        with ours:
            rate, cpu = timed(ours, rows, epochs)
    rates = f"{their_rate:,.0f}", f"{rate:,.0f}", f"{rate / their_rate:.2f}x"
    return [case.about, *rates, f"{their_cpu:.2f}", f"{cpu:.2f}"]


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recordings", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"default: {' '.join(CASES)}")
    parser.add_argument("--scale", type=float, default=1.0, help="size of the data (default: 1)")
    parser.add_argument("--epochs", type=int, default=2, help="that are timed (default: 2)")
    options = parser.parse_args(arguments)
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"unknown case {unknown.pop()!r}. Known: {', '.join(CASES)}")
    print(f"- Hardware: {report.machine()['Hardware']}")
    print(f"- soundfile {soundfile.__version__}, soxr {soxr.__version__}, av {av.__version__}\n")
    header = ["Job", "DataLoader, rows/s", "ringfeed, rows/s", "Ratio"]
    print(report.table([*header, "DataLoader, CPU ms", "ringfeed, CPU ms"], []), flush=True)
    for name in options.cases or CASES:
        print(report.row(cells(CASES[name], options.scale, options.epochs)), flush=True)


if __name__ == "__main__":
    main()
