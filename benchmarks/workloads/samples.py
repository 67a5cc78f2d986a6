"""The map-style Dataset that ringfeed and DataLoader are both given."""

import numpy as np
import torch
from torch.utils.data import Dataset

from .common import SAMPLE_REPEATS


class Samples(Dataset):
    """The rows of one tensor in memory, several times over. Fetching one costs next to nothing."""

    def __init__(self, path: str) -> None:
        self.values = torch.from_numpy(np.load(path))
        self.stored = len(self.values)

    def __len__(self) -> int:
        return self.stored * SAMPLE_REPEATS

    def __getitem__(self, index: int) -> torch.Tensor:
        return self.values[index % self.stored]
