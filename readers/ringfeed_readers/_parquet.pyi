import numpy as np
import numpy.typing as npt

def read_footer(footer: bytes, facts: npt.NDArray[np.int64]) -> bool:
    """Fill `facts[group, column]` in the order of parquet.h's `Fact`. False if it is malformed."""
