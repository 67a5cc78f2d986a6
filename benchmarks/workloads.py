"""The workloads. A new one needs a writer, a job, an oracle, a line here, and its peers."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any

SHARDS = 8


@dataclass(frozen=True)
class Workload:
    """Its writer in `writers` and its oracle in `oracles` bear its name.

    Functions are imported on use, so that no contender's memory holds another's libraries.
    """

    name: str
    format: str
    suffix: str
    job: str
    batch_size: int = 4096
    shuffled: bool = False
    needs: tuple[str, ...] = ()

    def write(self, data: Path, scale: float) -> None:
        """Write the shards, unless a complete set of this scale is there."""
        stamp = data / self.name / ".scale"
        if stamp.exists() and stamp.read_text() == str(scale):
            return
        from numpy.random import default_rng

        stamp.unlink(missing_ok=True)
        stamp.parent.mkdir(parents=True, exist_ok=True)
        for seed, path in enumerate(self.files(data)):
            _function("writers", self.name)(Path(path), default_rng(seed), scale)
        stamp.write_text(str(scale))

    def files(self, data: Path) -> list[str]:
        return [str(data / self.name / f"part-{n}{self.suffix}") for n in range(SHARDS)]

    def loader(self, files: list[str]) -> Any:
        """ringfeed's loader for the job."""
        return _function("jobs", self.job)(files, self.batch_size)

    def expected(self, files: list[str]) -> Iterable[dict[str, Any]]:
        """The rows that the job must deliver, in file order."""
        for path in files:
            yield from _function("oracles", self.name)(path)


def _function(module: str, name: str) -> Callable[..., Any]:
    return getattr(import_module(f".{module}", __package__), name)


WORKLOADS = {
    workload.name: workload
    for workload in [
        Workload("lines", "lines", ".txt", "text"),
        Workload("docs_jsonl", "jsonl", ".jsonl", "text", batch_size=256),
        Workload("clicks_csv", "csv", ".csv", "clicks_csv", shuffled=True),
        Workload("clicks_parquet", "parquet", ".parquet", "clicks_parquet", shuffled=True),
        Workload(
            "clicks_tfrecord",
            "tfrecord",
            ".tfrecord",
            "clicks_tfrecord",
            shuffled=True,
            needs=("crc32c", "google.protobuf"),
        ),
        Workload("tensors_arrow", "arrow", ".arrow", "tensors", batch_size=64),
        Workload("images_tar", "tar", ".tar", "images", batch_size=64, needs=("PIL",)),
    ]
}
