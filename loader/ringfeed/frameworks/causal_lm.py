"""`for_causal_lm`, which lays packed rows out so that a model keeps their documents apart.

A layout is a function of `position_ids` and the other columns. Workers run it, so only the code
that tries a layout on the model imports torch.
"""

import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from ..batch.results import arrays_of
from ..records.pack import IGNORED
from ..runtime.dtypes import Array

_Layout: TypeAlias = Callable[[dict[str, Array]], dict[str, Any]]

_NEEDED = {"input_ids", "position_ids"}
_ATTENTION_LAYERS = {"full_attention", "sliding_attention", "chunked_attention", "attention"}
_LEAK_TOLERANCE = 1e-6
_ALONE_TOLERANCE = 0.1  # other shapes take other kernels, which round in other ways
_HYBRID_LENGTH = 126  # the last document then starts at 256, where a scan's rounding starts afresh


def for_causal_lm(model: Any) -> "CausalBatches":
    """A transform that makes packed rows into the arguments of a Hugging Face model.

    It makes `labels` if there are none. The model runs now on a few tokens, to check that packed
    documents get the logits that they have alone, and it is a `ValueError` if they don't.

    >>> loader = Loader(packed, 4, transform=for_causal_lm(model))  # doctest: +SKIP
    >>> model(**next(iter(loader))).loss  # doctest: +SKIP
    """
    config = getattr(model, "module", model).config.get_text_config()
    layers = getattr(config, "layer_types", None) or getattr(config, "layers_block_type", None)
    is_hybrid = not _ATTENTION_LAYERS.issuperset(layers or ())
    is_flash = "flash" in (config._attn_implementation or "")
    if not is_hybrid:
        # Any other attention makes a mask of `position_ids`, whose size is the square of a row's
        # length. So its rows stay as they are.
        return _checked(model, _flat if is_flash else dict, is_flash=is_flash)
    with suppress(ValueError):  # which transformers raises too, if it lacks the kernels
        return _checked(model, _flat, is_flash=is_flash, length=_HYBRID_LENGTH)
    warnings.warn(
        "This model's recurrent layers can't keep packed documents apart here, so each gets a "
        "padded row of its own, which is slower and takes more memory. Install the model's GPU "
        "kernels, such as causal-conv1d and flash-linear-attention, or use bucket_by=.",
        stacklevel=2,
    )
    return _checked(model, _row_each, is_flash=is_flash)


def is_causal_lm(model: Any) -> bool:
    bare = getattr(model, "module", model)
    return (
        hasattr(bare, "can_generate") and bare.can_generate() and not bare.config.is_encoder_decoder
    )


def is_packed(batch: Any) -> bool:
    """Whether a batch of packed rows is still in their form, and no transform has laid it out."""
    if isinstance(batch, pa.RecordBatch):
        return set(batch.schema.names) >= _NEEDED
    if not isinstance(batch, Mapping) or {"use_cache", "cu_seq_lens_q"} & batch.keys():
        return False
    return batch.keys() >= _NEEDED and getattr(batch.get("attention_mask"), "ndim", 0) <= 2


@dataclass(frozen=True)
class CausalBatches:
    """Takes a worker's RecordBatch, or the dict of tensors that `tensors=True` makes of one."""

    layout: _Layout

    def __call__(self, batch: pa.RecordBatch | Mapping[str, Any]) -> Any:
        if not isinstance(batch, pa.RecordBatch):
            return self.tensors(batch)
        arguments = self._arguments(batch)
        return {k: _Plain(v) if isinstance(v, int) else v for k, v in arguments.items()}

    def tensors(self, batch: pa.RecordBatch | Mapping[str, Any], device: Any = None) -> Any:
        import torch

        if isinstance(batch, Mapping):
            device = device or getattr(batch.get("input_ids"), "device", None)
            batch = {k: v.cpu().numpy() if torch.is_tensor(v) else v for k, v in batch.items()}
        return {
            name: torch.tensor(value, device=device) if isinstance(value, np.ndarray) else value
            for name, value in self._arguments(batch).items()
        }

    def _arguments(self, batch: pa.RecordBatch | Mapping[str, Any]) -> dict[str, Any]:
        if isinstance(batch, pa.RecordBatch):
            batch = arrays_of(dict(zip(batch.schema.names, batch.columns, strict=True)))
        if not batch.keys() >= _NEEDED:
            raise ValueError(
                f"for_causal_lm needs input_ids and position_ids, not {list(batch)}. Give it the "
                'rows of pack("input_ids", ...), or of pack(["input_ids", "labels"], ...).'
            )
        ids = batch["input_ids"].astype(np.int64)
        columns = {k: v for k, v in batch.items() if getattr(v, "shape", None) == ids.shape}
        others = {name: value for name, value in batch.items() if name not in columns}
        # Given a mask or a cache, a model ignores the bounds in `position_ids`.
        is_target = (columns["position_ids"] > 0) & (columns.pop("attention_mask", 1) > 0)
        labels = np.where(is_target, columns.get("labels", ids).astype(np.int64), IGNORED)
        columns |= {"input_ids": ids, "labels": labels}
        return self.layout(columns) | others | {"use_cache": False}


@dataclass(frozen=True)
class _Plain:
    """A number that reaches the loop as itself, though a transform's numbers become tensors."""

    value: int

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self.value), (self.value,)


def _unpadded(columns: dict[str, Array]) -> tuple[dict[str, Array], Array]:
    """Each column's values end to end, and the documents' lengths.

    Padding looks like documents of one token. Those predict nothing, so all of them are left out.
    """
    starts = columns["position_ids"].ravel() == 0
    is_kept = ~(starts & np.append(starts[1:], True))
    is_kept[0] |= not is_kept.any()  # a model takes no empty batch
    lengths = np.diff(np.flatnonzero(starts[is_kept]), append=is_kept.sum())
    return {name: column.ravel()[is_kept] for name, column in columns.items()}, lengths


def _flat(columns: dict[str, Array]) -> dict[str, Any]:
    """One row, with the bounds in the forms that flash attention and recurrent kernels read."""
    values, lengths = _unpadded(columns)
    bounds, longest = np.cumsum([0, *lengths], dtype=np.int32), int(lengths.max())
    values["seq_idx"] = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    return {name: column[None] for name, column in values.items()} | {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds,
        "max_length_q": longest,
        "max_length_k": longest,
    }


def _row_each(columns: dict[str, Array]) -> dict[str, Any]:
    """A row for each document. It needs no mask, as no token sees the padding after it."""
    values, lengths = _unpadded(columns)
    del values["position_ids"]
    is_used, rows = np.arange(lengths.max()) < lengths[:, None], {}
    for name, column in values.items():
        rows[name] = np.full(is_used.shape, IGNORED if name == "labels" else 0, column.dtype)
        rows[name][is_used] = column
    return rows


def _checked(model: Any, layout: _Layout, *, is_flash: bool, length: int = 4) -> CausalBatches:
    """Raise unless a document has the same logits after others of some length as it has alone.

    Two other documents change places, so shapes and the experts' loads stay as they are. Without a
    leak, the logits then differ no more than those of two runs on the same batch.
    """
    import torch

    bare, batches = getattr(model, "module", model), CausalBatches(layout)
    weight, size = bare.get_input_embeddings().weight, bare.config.get_text_config().vocab_size
    first, other, own = np.split((np.arange(2 * length + 4) * 7 + 5) % size, [length, 2 * length])
    is_cast = is_flash and weight.dtype == torch.float32  # flash attention takes no float32

    def logits_of(*rows: list[Array]) -> Any:
        ids = [np.concatenate(row) for row in rows]
        positions = [np.concatenate([np.arange(len(one)) for one in row]) for row in rows]
        batch = {"input_ids": np.array(ids), "position_ids": np.array(positions)}
        with torch.no_grad(), torch.autocast(weight.device.type, torch.bfloat16, enabled=is_cast):
            logits = model(**batches.tensors(batch, weight.device)).logits
        return logits.flatten(0, 1)[-len(own) :].float()

    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        packed, again = (logits_of([first, own], [other, own]) for _ in range(2))
        swapped, alone = logits_of([other, own], [first, own]), logits_of([own])
    finally:
        for module, mode in modes.items():
            module.training = mode
    noise, leak, drift = ((packed - one).norm() / packed.norm() for one in (again, swapped, alone))
    if leak > _LEAK_TOLERANCE + 4 * noise or drift > _ALONE_TOLERANCE:
        raise ValueError(
            f"{type(bare).__name__} can't keep packed documents apart: one's logits differ by "
            f"{max(leak, drift):.2g} of their size from those that it has alone. Leave out pack, "
            "and give the Loader bucket_by= and max_tokens=, with a Pad for each column."
        )
    return batches
