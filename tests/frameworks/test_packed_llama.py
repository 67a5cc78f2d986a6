"""Packed rows as a Hugging Face model sees them."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from helpers.sequences import tiny_llama
from ringfeed import Loader, read

pytest.importorskip("transformers")


@torch.no_grad()
@pytest.mark.parametrize("attention", ["sdpa", "eager"])
def test_each_packed_document_has_its_own_logits_and_loss(tmp_path, attention):
    rng, model = np.random.default_rng(0), tiny_llama(vocabulary=100).eval()
    model.set_attn_implementation(attention)
    model.config.use_cache = False  # with a cache, it attends across documents
    documents = [[first, *rng.integers(1, 100, rng.integers(2, 20))] for first in range(1, 31)]
    labels = [[-100, -100, *ids[2:]] for ids in documents]
    pq.write_table(pa.table({"input_ids": documents, "labels": labels}), tmp_path / "a.parquet")
    alone = {
        ids[0]: model(torch.tensor([ids]), labels=torch.tensor([own]))
        for ids, own in zip(documents, labels, strict=True)
    }
    due = sum(alone[ids[0]].loss * (len(ids) - 2) for ids in documents)

    packed = read(tmp_path).pack(
        ["input_ids", "labels"], 48, pad={"labels": -100}, split=False, attention_mask=False
    )
    loss, rows = 0, 0
    for batch in Loader(packed, 3, shuffle=True, tensors=True, num_workers=0):
        output = model(**batch)
        loss += output.loss * (batch["labels"] != -100).sum()
        rows += len(batch["labels"])
        for row, start in ((batch["position_ids"] == 0) & (batch["input_ids"] > 0)).nonzero():
            (own,) = alone.pop(int(batch["input_ids"][row, start])).logits
            torch.testing.assert_close(output.logits[row, start : start + len(own)], own)
    assert not alone and rows < 12
    torch.testing.assert_close(loss, due)
