"""What people would use instead. A peer's module has `build(workload, files) -> Epoch`."""

from dataclasses import dataclass, field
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
    module: str | None = None
    """Where its `build` is, unless that bears the peer's name."""
    options: dict[str, str] = field(default_factory=dict)
    """More arguments for `build`."""
    warms_up: bool = False
    """Whether it is given a whole first epoch however long that takes, as a close rival must be."""

    def build(self, workload: Workload, files: list[str]) -> Epoch:
        module = import_module(f".{self.module or self.name}", __package__)
        return module.build(workload, files, **self.options)


_LIBRARIES = {"pillow": "Pillow", "wheels": "the best wheels", "spng": "libspng"}


def _for_photos(
    name: str, title: str, module: str, workloads: list[str], library: str, *needs: str
) -> Peer:
    """A loader, with the library that decodes and resizes for it."""
    if library == "wheels":
        needs += ("simplejpeg", "cykooz_resizer", "cv2")
    return Peer(
        f"{name}_{library}",
        f"{title} with {_LIBRARIES[library]}",
        dict.fromkeys(workloads, needs),
        module=f"photos.{module}",
        options={"library": library},
    )


_TABLES = ["lines", "docs_jsonl", "clicks_csv", "clicks_parquet"]
_PARQUETS = ["mixed_parquet", "vectors_parquet", "docs_parquet", "ids_parquet", "jpegs_parquet"]
_ARROW = dict.fromkeys([*_TABLES, "tensors_arrow"], ())
_ON_THREADS = ["clicks_parquet", "docs_jsonl", *_PARQUETS]
_VARIED = dict.fromkeys(
    [
        *("messy_csv", "ragged_parquet", "lines_gzip", "docs_gzip", "docs_zstd"),
        *("lines_shuffled", "docs_fifo", "clicks_s3"),
    ],
    (),
)
_EXAMPLES = ["clicks_tfrecord", "ragged_tfrecord"]

_PLAIN = _ARROW | _VARIED | dict.fromkeys(_EXAMPLES, ("tfrecord",))
_PLAIN |= dict.fromkeys(["dataset_small", "dataset_large"], ())
_DATASETS = dict.fromkeys([*_TABLES, *_VARIED], ("datasets",))
del _DATASETS["docs_fifo"]  # it takes only regular files
_TENSORFLOW = ["lines", "lines_gzip", "lines_shuffled", "clicks_csv", "messy_csv", *_EXAMPLES]
_TARS = ["photos_tar", "photos_large", "photos_centre"]
_FOLDERS = ["photos_folders", "photos_augment", "photos_webp"]

PEERS = {
    peer.name: peer
    for peer in [
        Peer("torch_plain", "Plain DataLoader", _PLAIN | {"images_tar": ("webdataset",)}),
        Peer("torch_tuned", "Tuned DataLoader", _ARROW | _VARIED | dict.fromkeys(_PARQUETS, ())),
        Peer(
            "arrow_inline",
            "pyarrow on threads",
            _ARROW | dict.fromkeys(_PARQUETS, ()),
            is_loader=False,
            warms_up=True,
        ),
        Peer("hf_streaming", "HF datasets", _DATASETS | {"clicks_s3": ("datasets", "s3fs")}),
        Peer("tf_data", "tf.data", dict.fromkeys(_TENSORFLOW, ("tensorflow",))),
        Peer(
            "polars_stream",
            "Polars",
            dict.fromkeys([*_TABLES, *_VARIED, *_PARQUETS, "messy_hashed"], ("polars",)),
            is_loader=False,
            warms_up=True,
        ),
        Peer(
            "grain",
            "Grain",
            dict.fromkeys(_ON_THREADS, ("grain",)),
            module="tables.grain_threads",
            warms_up=True,
        ),
        Peer(
            "spdl",
            "SPDL",
            dict.fromkeys(_ON_THREADS, ("spdl",)),
            module="tables.spdl_threads",
            warms_up=True,
        ),
        Peer(
            "daft",
            "Daft",
            dict.fromkeys(_ON_THREADS, ("daft",)),
            is_loader=False,
            module="tables.daft_native",
            warms_up=True,
        ),
        Peer(
            "lance",
            "Lance",
            {"clicks_cache": ("lance",)},
            is_loader=False,
            module="tables.lance_copy",
            warms_up=True,
        ),
        Peer(
            "hf_padded",
            "DataLoader on HF datasets",
            {"chats_parquet": ("datasets",)},
            module="sequences.hf_padded",
        ),
        Peer(
            "numpy_gather",
            "A NumPy gather",
            {"tokens_bin": ()},
            is_loader=False,
            module="sequences.numpy_gather",
        ),
        *(
            Peer(
                f"litdata_{backend}",
                f"litdata ({backend})",
                {"tokens_bin": ("litdata",)},
                module="sequences.litdata_tokens",
                options={"backend": backend},
            )
            for backend in ("process", "thread")
        ),
        _for_photos("webdataset", "WebDataset", "torch_loaders", _TARS, "pillow", "webdataset"),
        _for_photos("webdataset", "WebDataset", "torch_loaders", _TARS, "wheels", "webdataset"),
        _for_photos("spdl", "SPDL", "spdl_threads", _TARS, "wheels", "spdl"),
        _for_photos("grain", "Grain", "grain_threads", _TARS, "wheels", "grain", "array_record"),
        _for_photos("folders", "DataLoader", "torch_loaders", _FOLDERS, "pillow"),
        _for_photos("folders", "DataLoader", "torch_loaders", ["photos_folders"], "wheels"),
        _for_photos("table", "DataLoader", "torch_loaders", ["pngs_parquet"], "pillow"),
        _for_photos("table", "DataLoader", "torch_loaders", ["pngs_parquet"], "spng"),
    ]
}
