import numpy as np
import numpy.typing as npt

from .memory import Bytes

_Numbers = npt.NDArray[np.int64]

def widen_uint16(ids: Bytes, starts: _Numbers, places: _Numbers, out: _Numbers) -> None: ...
def widen_uint32(ids: Bytes, starts: _Numbers, places: _Numbers, out: _Numbers) -> None: ...
def widen_int32(ids: Bytes, starts: _Numbers, places: _Numbers, out: _Numbers) -> None: ...
