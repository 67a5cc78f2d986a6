"""Files of token lists, whose rows have ids."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq


def length_of(row):
    """Between 1 and 100, and mostly short."""
    return 1 + (row * 7919 % 1000) ** 2 // 10_000


def write_sequences(folder, sizes, first=0, lengths=length_of):
    """Each row's `tokens` repeat its `id`."""
    folder.mkdir(exist_ok=True)
    for shard, size in enumerate(sizes):
        ids = np.arange(first, first + size)
        counts = np.array([lengths(row) for row in ids], np.int32)
        offsets = np.cumsum([0, *counts], dtype=np.int32)
        tokens = pa.ListArray.from_arrays(offsets, np.repeat(ids, counts).astype(np.int32))
        table = pa.table({"id": ids, "tokens": tokens, "seconds": counts / 8})
        pq.write_table(table, folder / f"{shard:03}.parquet", row_group_size=100)
        first += size
    return folder


def in_whole_passes(batches, ids):
    """Whether none of these rows comes again before all have come. A batch may span two passes."""
    counts = dict.fromkeys(ids, 0)
    for batch in batches:
        for row in batch:
            if row in counts:
                counts[row] += 1
        if max(counts.values()) - min(counts.values()) > 1:
            return False
    return True


def tiny_llama(vocabulary):
    import torch
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=vocabulary, num_hidden_layers=2, **sizes)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.LlamaForCausalLM(config)
