"""Feed PyTorch from files as they are."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringfeed_readers import Reader, ReadError, register, registry

    from .batch.audio import Audio
    from .batch.columns import TensorId
    from .batch.hash import Hash
    from .batch.image import Image
    from .batch.pad import Pad
    from .batch.stack import Stack
    from .batch.video import Video
    from .dataloader.loader import DataLoader, patch_torch
    from .errors import WorkerError
    from .loader import Loader
    from .records.records import Records, mix, read
    from .records.sagemaker import read_channel
    from .report.stats import Stats

__version__ = "0.2.0"

# Names load on first use: workers and the command line never pay for importing torch.
_HOMES = {
    "Audio": ".batch.audio",
    "DataLoader": ".dataloader.loader",
    "Hash": ".batch.hash",
    "Image": ".batch.image",
    "Loader": ".loader",
    "Pad": ".batch.pad",
    "ReadError": "ringfeed_readers",
    "Reader": "ringfeed_readers",
    "Records": ".records.records",
    "Stack": ".batch.stack",
    "Stats": ".report.stats",
    "TensorId": ".batch.columns",
    "Video": ".batch.video",
    "WorkerError": ".errors",
    "mix": ".records.records",
    "patch_torch": ".dataloader.loader",
    "read_channel": ".records.sagemaker",
    "read": ".records.records",
    "register": "ringfeed_readers",
    "registry": "ringfeed_readers",
}

__all__ = [
    "Audio",
    "DataLoader",
    "Hash",
    "Image",
    "Loader",
    "Pad",
    "ReadError",
    "Reader",
    "Records",
    "Stack",
    "Stats",
    "TensorId",
    "Video",
    "WorkerError",
    "__version__",
    "mix",
    "patch_torch",
    "read",
    "read_channel",
    "register",
    "registry",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ringfeed' has no attribute {name!r}")
    import_module("numpy")  # under conda, pyarrow would first load too old a libstdc++ for torch
    globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
