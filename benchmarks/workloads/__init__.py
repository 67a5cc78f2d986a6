"""The workloads. A new one needs a writer, a job, an oracle, a line here, and its peers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Literal

from .common import SHARDS, WORKERS


@dataclass(frozen=True)
class Workload:
    """Its folder, its writer in `writers` and its oracle in `oracles` bear the name of its data.

    Functions are imported on use, so that no contender's memory holds another's libraries.
    """

    name: str
    format: str | None
    """None for a Dataset."""
    suffix: str
    job: str
    batch_size: int = 4096
    shuffled: bool = False
    needs: tuple[str, ...] = ()
    baseline: str | None = None
    """A peer that most people use, whose ratio is shown however slow it is."""
    via: Literal["files", "fifo", "s3"] = "files"
    data_of: str | None = None
    oracle: str | None = None
    """Its name, for a variant that delivers other values than its data's first job."""
    shards: int = SHARDS
    check: str | None = None
    """A function in `checks`, where a checksum won't do."""
    checks_peers: bool = False
    """Whether the peers deliver just what ringfeed does, and so must pass its check."""
    """Whether the last release can do the job."""

    def write(self, data: Path, scale: float) -> None:
        """Write the shards, unless a complete set of this scale is there."""
        stamp = data / self._data / ".scale"
        if stamp.exists() and stamp.read_text() == str(scale):
            return
        from numpy.random import default_rng

        stamp.unlink(missing_ok=True)
        stamp.parent.mkdir(parents=True, exist_ok=True)
        for seed, path in enumerate(self.files(data)):
            _function("writers", self._data)(Path(path), default_rng(seed), scale)
        stamp.write_text(str(scale))

    def files(self, data: Path) -> list[str]:
        return [str(data / self._data / f"part-{n}{self.suffix}") for n in range(self.shards)]

    def loader(self, paths: list[str], **changes: Any) -> Any:
        """ringfeed's loader for the job, with any changes to its options."""
        import ringfeed

        records, options = _function("jobs", self.job)(paths)
        usual = {"batch_size": self.batch_size, "shuffle": self.shuffled, "num_workers": WORKERS}
        return ringfeed.Loader(records, **{"seed": 0} | usual | options | changes)

    def expected(self, files: list[str]) -> Iterable[dict[str, Any]]:
        """The rows that the job must deliver, in file order."""
        for path in files:
            yield from _function("oracles", self.oracle or self._data)(path)

    def run_check(self, batches: Iterable[Any], files: list[str]) -> int:
        return _function("checks", self.check)(batches, self.expected(files))

    def variant(self, name: str, **changes: Any) -> "Workload":
        """Another job on the same files."""
        return replace(self, name=name, data_of=self.name, baseline=None, **changes)

    @property
    def _data(self) -> str:
        return self.data_of or self.name


def _function(module: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f".{module}", __package__), name)


def _table(name: str, format: str, **options: Any) -> Workload:
    return Workload(name, format, f".{format}", job=name, shuffled=True, **options)


def _photos(name: str, format: str, suffix: str, batch_size: int = 64, **options: Any) -> Workload:
    usual = {"check": "random_crops", "checks_peers": True}
    return Workload(name, format, suffix, "random_crop", batch_size, True, **usual | options)


def _dataset(name: str) -> Workload:
    options = {"checks_peers": True}
    return Workload(name, None, ".npy", "samples", 64, shuffled=True, shards=1, **options)


def _in_order(name: str, batch_size: int, **options: Any) -> Workload:
    """Parquet as Arrow batches. Its oracle is pyarrow."""
    return Workload(
        name, "parquet", ".parquet", "text", batch_size, oracle="stored_parquet", **options
    )


_PROTOBUF = ("crc32c", "google.protobuf")
_LINES = Workload("lines", "lines", ".txt", "text")
_DOCS = Workload("docs_jsonl", "jsonl", ".jsonl", "text", 256)
_PARQUET = _table("clicks_parquet", "parquet")
_MESSY = _table("messy_csv", "csv")
_PHOTOS = _photos("photos_tar", "tar", ".tar", baseline="webdataset_pillow")
_FOLDERS = _photos("photos_folders", "files", "", shards=1, baseline="folders_pillow")
_PNGS = Workload(
    "pngs_parquet",
    "parquet",
    ".parquet",
    "whole_png",
    256,
    shuffled=True,
    baseline="table_pillow",
    check="whole_pngs",
    checks_peers=True,
)
_TOKENS = Workload(
    "tokens_bin",
    "tokens",
    ".bin",
    "windows",
    32,
    shuffled=True,
)
_CHATS = Workload(
    "chats_parquet",
    "parquet",
    ".parquet",
    "chats",
    256,
    shuffled=True,
    check="padded_chats",
    checks_peers=True,
)

WORKLOADS = {
    workload.name: workload
    for workload in [
        _LINES,
        _DOCS,
        _table("clicks_csv", "csv"),
        _PARQUET,
        _table("clicks_tfrecord", "tfrecord", needs=_PROTOBUF),
        Workload("tensors_arrow", "arrow", ".arrow", "tensors", 64),
        Workload("images_tar", "tar", ".tar", "images", 64, needs=("PIL",)),
        _MESSY,
        _MESSY.variant(
            "messy_hashed",
            job="messy_hashed",
            oracle="messy_hashed",
            needs=("sklearn",),
        ),
        _table("ragged_tfrecord", "tfrecord", needs=_PROTOBUF),
        _table("ragged_parquet", "parquet"),
        _in_order("mixed_parquet", 4096, needs=("duckdb", "polars")),
        _in_order("vectors_parquet", 256),
        _in_order("docs_parquet", 256),
        _in_order("ids_parquet", 256),
        _in_order("jpegs_parquet", 64),
        Workload("lines_gzip", "lines", ".txt.gz", "text"),
        Workload("docs_gzip", "jsonl", ".jsonl.gz", "text", 256),
        Workload("docs_zstd", "jsonl", ".jsonl.zst", "text", 256),
        _LINES.variant("lines_shuffled", shuffled=True),
        _DOCS.variant("docs_fifo", via="fifo"),
        _PARQUET.variant("clicks_s3", job="clicks_s3", via="s3"),
        _PARQUET.variant("clicks_cache", job="clicks_cache"),
        _PHOTOS,
        _FOLDERS,
        _photos("photos_large", "tar", ".tar", batch_size=16),
        _PHOTOS.variant("photos_centre", job="centre_crop", check="centre_crops"),
        _FOLDERS.variant(
            "photos_augment", job="augmented_crop", check="augmented_crops", needs=("torchvision",)
        ),
        _photos("photos_webp", "files", "", shards=1),
        _PNGS,
        _dataset("dataset_small"),
        _dataset("dataset_large"),
        _TOKENS,
        _CHATS,
    ]
}
