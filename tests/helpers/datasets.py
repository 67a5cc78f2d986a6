"""Map-style Datasets, and a comparison of whatever batches they give."""

import dataclasses
import random

import numpy as np
import torch


class Numbers:
    """Each sample is its index, with a draw from each global generator."""

    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        if not 0 <= index < self.length:
            raise IndexError(index)
        return index, random.random(), np.random.random(), torch.rand(()).item()


class Samples(torch.utils.data.Dataset):
    def __init__(self, length, sample):
        self.length, self.sample = length, sample

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(index)


def plain(value):
    """Something that `==` compares, types and dtypes included."""
    if isinstance(value, torch.Tensor):
        dense = value if value.layout is torch.strided else value.to_dense()
        data = dense.contiguous().reshape(-1).view(torch.uint8).numpy().tobytes()
        return type(value), value.dtype, value.layout, tuple(value.shape), data, plain(vars(value))
    if isinstance(value, np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    if dataclasses.is_dataclass(value):
        return type(value), plain(vars(value))
    if hasattr(value, "items"):
        return type(value), [(key, plain(item)) for key, item in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(item) for item in value]
    return type(value), value
