"""Feed PyTorch from files as they are."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringfeed_readers import Reader, ReadError, register, registry

    from .errors import WorkerError
    from .images.spec import Image
    from .loader.loader import Loader
    from .records.mixing import mix
    from .records.reading import read
    from .records.records import Records
    from .records.sagemaker import read_channel
    from .stats.stats import Stats
    from .tensors.ids import TensorId
    from .tensors.specs import Hash, Pad, Stack

__version__ = "0.2.0"

# Names load on first use: workers and the command line never pay for importing torch.
_HOMES = {
    "Hash": ".tensors.specs",
    "Image": ".images.spec",
    "Loader": ".loader.loader",
    "Pad": ".tensors.specs",
    "ReadError": "ringfeed_readers",
    "Reader": "ringfeed_readers",
    "Records": ".records.records",
    "Stack": ".tensors.specs",
    "Stats": ".stats.stats",
    "TensorId": ".tensors.ids",
    "WorkerError": ".errors",
    "mix": ".records.mixing",
    "read_channel": ".records.sagemaker",
    "read": ".records.reading",
    "register": "ringfeed_readers",
    "registry": "ringfeed_readers",
}

__all__ = [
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
    "WorkerError",
    "__version__",
    "mix",
    "read",
    "read_channel",
    "register",
    "registry",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ringfeed' has no attribute {name!r}")
    globals()[name] = getattr(import_module(_HOMES[name], __name__), name)
    return globals()[name]


def __dir__() -> list[str]:
    return list(__all__)
