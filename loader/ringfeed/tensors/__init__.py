"""Making tensors of columns."""

from .ids import TensorId
from .specs import Pad, Stack

__all__ = ["Pad", "Stack", "TensorId"]
