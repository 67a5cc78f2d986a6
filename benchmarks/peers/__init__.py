"""What people would use instead. Each module here has `build(workload, files) -> Epoch`."""

from dataclasses import dataclass
from importlib import import_module

from ..workloads import Workload
from ..workloads.common import Epoch


@dataclass(frozen=True)
class Peer:
    name: str
    title: str
    workloads: dict[str, tuple[str, ...]]
    """The workloads that it can do, and the modules that it needs for each."""
    is_loader: bool = True

    def build(self, workload: Workload, files: list[str]) -> Epoch:
        return import_module(f".{self.name}", __package__).build(workload, files)


_TABLES = ["lines", "docs_jsonl", "clicks_csv", "clicks_parquet"]
_ARROW = dict.fromkeys([*_TABLES, "tensors_arrow"], ())
_VARIED = dict.fromkeys(
    [
        *("messy_csv", "ragged_parquet", "lines_gzip", "docs_zstd"),
        *("lines_shuffled", "docs_fifo", "clicks_s3"),
    ],
    (),
)
_EXAMPLES = ["clicks_tfrecord", "ragged_tfrecord"]

_PLAIN = _ARROW | _VARIED | dict.fromkeys(_EXAMPLES, ("tfrecord",))
_PLAIN["docs_zstd"] = ("zstandard",)
_DATASETS = dict.fromkeys([*_TABLES, *_VARIED], ("datasets",))
_DATASETS["docs_zstd"] = ("datasets", "zstandard")
del _DATASETS["docs_fifo"]  # it takes only regular files
_TENSORFLOW = ["lines", "lines_gzip", "lines_shuffled", "clicks_csv", "messy_csv", *_EXAMPLES]

PEERS = {
    peer.name: peer
    for peer in [
        Peer("torch_plain", "Plain DataLoader", _PLAIN | {"images_tar": ("webdataset",)}),
        Peer("torch_tuned", "Tuned DataLoader", _ARROW | _VARIED),
        Peer("arrow_inline", "pyarrow on threads", _ARROW, is_loader=False),
        Peer("hf_streaming", "HF datasets", _DATASETS | {"clicks_s3": ("datasets", "s3fs")}),
        Peer("tf_data", "tf.data", dict.fromkeys(_TENSORFLOW, ("tensorflow",))),
        Peer(
            "polars_stream",
            "Polars",
            dict.fromkeys([*_TABLES, *_VARIED], ("polars",)),
            is_loader=False,
        ),
    ]
}
