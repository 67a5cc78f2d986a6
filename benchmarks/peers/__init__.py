"""What people would use instead. Each module here has `build(workload, files) -> Epoch`."""

from dataclasses import dataclass
from importlib import import_module

from ..common import Epoch
from ..workloads import Workload


@dataclass(frozen=True)
class Peer:
    name: str
    workloads: dict[str, tuple[str, ...]]
    """The workloads that it can do, and the modules that it needs for each."""
    is_loader: bool = True

    def build(self, workload: Workload, files: list[str]) -> Epoch:
        return import_module(f".{self.name}", __package__).build(workload, files)


_TABLES = ["lines", "docs_jsonl", "clicks_csv", "clicks_parquet"]
_ARROW = dict.fromkeys([*_TABLES, "tensors_arrow"], ())

PEERS = {
    peer.name: peer
    for peer in [
        Peer(
            "torch_plain",
            {**_ARROW, "clicks_tfrecord": ("tfrecord",), "images_tar": ("webdataset",)},
        ),
        Peer("torch_tuned", {**_ARROW}),
        Peer("arrow_inline", {**_ARROW}, is_loader=False),
        Peer("hf_streaming", dict.fromkeys(_TABLES, ("datasets",))),
        Peer("tf_data", dict.fromkeys(["lines", "clicks_csv", "clicks_tfrecord"], ("tensorflow",))),
        Peer("polars_stream", dict.fromkeys(_TABLES, ("polars",)), is_loader=False),
    ]
}
