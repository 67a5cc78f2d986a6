from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

def fill(
    schema: object,
    array: object,
    indices: Sequence[int],
    seed: int,
    buckets: int,
    out: npt.NDArray[np.int64],
) -> None:
    """Hashes some columns of a batch in the C data interface, into `out[row, column]`."""
