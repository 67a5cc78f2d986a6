"""DataLoader, on tar shards, class folders or a table. It stacks straight into shared memory."""

from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet
from torch.utils.data import Dataset

from ...workloads import Workload
from ...workloads.common import Epoch
from ..dataloader import over_dataset
from .common import Crop, crop_of


def build(workload: Workload, files: list[str], library: str) -> Epoch:
    crop = crop_of(workload, library)
    if workload.format == "files":
        return over_dataset(_ClassFolders(*files, crop), workload.batch_size, shuffle=True)
    if workload.format == "parquet":
        return over_dataset(_InMemory(files, crop), workload.batch_size, shuffle=True)
    from webdataset import WebDataset

    samples = WebDataset(files, shardshuffle=len(files)).shuffle(1000, initial=100)
    return over_dataset(samples.map(partial(_cropped, crop)), workload.batch_size)


def _cropped(crop: Crop, sample: dict[str, bytes]) -> dict[str, Any]:
    return {"image": crop(sample["jpg"]), "label": int(sample["cls"])}


class _ClassFolders(Dataset):
    """As torchvision's ImageFolder."""

    def __init__(self, root: str, crop: Crop) -> None:
        classes = enumerate(sorted(Path(root).iterdir()))
        self.photos = [(path, label) for label, folder in classes for path in folder.iterdir()]
        self.crop = crop

    def __len__(self) -> int:
        return len(self.photos)

    def __getitem__(self, index: int) -> dict[str, Any]:
        path, label = self.photos[index]
        return {"image": self.crop(path.read_bytes()), "label": label}


class _InMemory(Dataset):
    """A table's encoded images as Python's bytes, whose reading isn't timed."""

    def __init__(self, files: list[str], crop: Crop) -> None:
        self.rows, self.crop = pyarrow.parquet.read_table(files).to_pylist(), crop

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> dict[str, Any]:
        row = self.rows[index]
        return {"image": self.crop(row["img"]["bytes"]), "label": row["label"]}
