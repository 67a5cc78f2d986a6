"""`ringfeed demo`: write some click data, and train a small model on it through the loader."""

import argparse
import tempfile
import time
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch import nn

import ringfeed

_DENSE = ["price", "position", "dwell", "visits"]
_IDS = ["site", "ad"]
_VOCABULARY = 1000
_WIDTH = 4  # of an embedding
_SHARDS = 8
_BATCH_SIZE = 4096


def run(options: argparse.Namespace) -> int:
    """Print each epoch's loss and speed, and then the loader's speed with no model to wait for."""
    rows, epochs = options.rows, options.epochs
    device = "cuda" if torch.cuda.is_available() else None
    torch.manual_seed(0)
    torch.set_num_threads(1)  # the model is tiny, and the workers need the other cores
    model = _ClickModel().to(device or "cpu")
    optimizer = torch.optim.Adam(model.parameters(), lr=0.005)

    with tempfile.TemporaryDirectory(prefix="ringfeed-demo-") as folder:
        print(f"Writing {rows:,} clicks as Parquet to {folder}", flush=True)
        _write_clicks(Path(folder), rows)
        loader = ringfeed.Loader(
            ringfeed.read(folder),
            batch_size=_BATCH_SIZE,
            shuffle=True,
            device=device,
            tensors={
                "label": "label",
                "dense": ringfeed.Stack(_DENSE, fill=0),
                "ids": ringfeed.Stack(_IDS),
                "tags": "tags:0",
                "tag_offsets": "tags:1",
            },
        )
        with loader:
            print(f"Training on the {'GPU' if device else 'CPU'}", flush=True)
            for epoch in range(1, epochs + 1):
                start = time.perf_counter()
                loss = _train_epoch(model, optimizer, loader)
                rate = rows / (time.perf_counter() - start)
                print(f"epoch {epoch}  loss {loss:.4f}  {rate:>12,.0f} rows/s", flush=True)

            for _ in loader:  # this epoch was prepared during the last steps, so it isn't timed
                pass
            start = time.perf_counter()
            delivered = sum(len(batch["label"]) for batch in loader)
            rate = delivered / (time.perf_counter() - start)
            print(f"The loader alone: {delivered:,} shuffled rows at {rate:,.0f} rows/s")
    return 0


class _ClickModel(nn.Module):
    """Embeds a row's ids and tags, and scores them together with its dense columns."""

    def __init__(self) -> None:
        super().__init__()
        self.ids = nn.ModuleList(nn.Embedding(_VOCABULARY, _WIDTH) for _ in _IDS)
        self.tags = nn.EmbeddingBag(_VOCABULARY, _WIDTH, mode="sum", include_last_offset=True)
        self.score = nn.Linear(len(_DENSE) + (len(_IDS) + 1) * _WIDTH, 1)
        for table in (*self.ids.parameters(), self.tags.weight):
            nn.init.normal_(table, std=0.01)  # the default's noise takes many steps to unlearn

    def forward(self, batch: dict[str, torch.Tensor]) -> torch.Tensor:
        ids = [embed(batch["ids"][:, column]) for column, embed in enumerate(self.ids)]
        tags = self.tags(batch["tags"], batch["tag_offsets"])
        logits: torch.Tensor = self.score(torch.cat([batch["dense"], *ids, tags], dim=1))
        return logits.squeeze(1)


def _write_clicks(folder: Path, rows: int) -> None:
    """Write seeded shards, in which every column moves the odds of a click."""
    rng = np.random.default_rng(0)
    dense_effects = rng.normal(size=len(_DENSE))
    id_effects = rng.normal(size=(len(_IDS), _VOCABULARY))
    tag_effects = rng.normal(size=_VOCABULARY)
    for shard in range(min(_SHARDS, rows)):
        count = len(range(shard, rows, _SHARDS))
        dense = rng.standard_normal((len(_DENSE), count), np.float32)
        missing = rng.random(dense.shape) < 0.1
        ids = rng.integers(_VOCABULARY, size=(len(_IDS), count))
        lengths = rng.integers(5, size=count)
        tags = rng.integers(_VOCABULARY, size=lengths.sum())

        logits = np.where(missing, 0, dense * dense_effects[:, None]).sum(axis=0)
        logits += np.take_along_axis(id_effects, ids, axis=1).sum(axis=0)
        logits += np.bincount(np.repeat(np.arange(count), lengths), tag_effects[tags], count)
        columns = {
            "label": (rng.logistic(size=count) < logits).astype(np.float32),
            **{name: pa.array(dense[n], mask=missing[n]) for n, name in enumerate(_DENSE)},
            **{name: ids[n] for n, name in enumerate(_IDS)},
            "tags": pa.LargeListArray.from_arrays(np.append(0, lengths.cumsum()), tags),
        }
        pq.write_table(pa.table(columns), folder / f"clicks-{shard}.parquet", row_group_size=16384)


def _train_epoch(model: nn.Module, optimizer: torch.optim.Adam, loader: ringfeed.Loader) -> float:
    """Return the mean loss. It is read only at the end, so that no step waits for the GPU."""
    losses = []
    for batch in loader:
        loss = nn.functional.binary_cross_entropy_with_logits(model(batch), batch["label"])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.detach())
    return torch.stack(losses).mean().item()
