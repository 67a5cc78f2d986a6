"""Feed PyTorch from files as they are."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ringfeed_readers import Reader, ReadError, register, registry

    from .loader import Loader
    from .mixing import mix
    from .records import Records, read
    from .sagemaker import read_channel
    from .tensor_id import TensorId
    from .tensors import Pad, Stack
    from .workbench import WorkerError

# Names load on first use: workers and the command line never pay for importing torch.
_HOMES = {
    "Loader": ".loader",
    "Pad": ".tensors",
    "ReadError": "ringfeed_readers",
    "Reader": "ringfeed_readers",
    "Records": ".records",
    "Stack": ".tensors",
    "TensorId": ".tensor_id",
    "WorkerError": ".workbench",
    "mix": ".mixing",
    "read_channel": ".sagemaker",
    "read": ".records",
    "register": "ringfeed_readers",
    "registry": "ringfeed_readers",
}

__all__ = [
    "Loader",
    "Pad",
    "ReadError",
    "Reader",
    "Records",
    "Stack",
    "TensorId",
    "WorkerError",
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
