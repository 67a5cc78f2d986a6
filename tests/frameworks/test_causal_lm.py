"""Packed rows as Hugging Face's models see them. The oracle is each document by itself."""

from itertools import pairwise

import numpy as np
import pyarrow as pa
import pytest
import torch

from ringfeed import Loader, read
from ringfeed.frameworks import TrainerMixin, for_causal_lm

transformers = pytest.importorskip("transformers")
pytestmark = [
    pytest.mark.filterwarnings("ignore:This model's recurrent layers"),
    pytest.mark.usefixtures("one_thread"),
]

_rng = np.random.default_rng(0)
DOCUMENTS = [_rng.integers(3, 100, size).tolist() for size in _rng.integers(3, 20, 12)]
LABELS = [[ids[0], -100, *ids[2:]] for ids in DOCUMENTS]
MODELS = {
    "llama": {},
    "qwen3": {"head_dim": 8},
    "gpt2": {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0},
    "lfm2": {"layer_types": ["conv", "full_attention"]},  # a hybrid
}


def tiny(name, **options):
    """Its weights are large, so that what a token sees shows in the loss."""
    sizes = {"vocab_size": 100, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": 0.3}
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(name, **sizes, **ends, **MODELS.get(name, {}))
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return transformers.AutoModelForCausalLM.from_config(config, **options)


def packed(columns=("input_ids", "labels"), **options):
    table = pa.table({"input_ids": DOCUMENTS, "labels": LABELS})
    narrow = table.cast(pa.schema(dict.fromkeys(table.schema.names, pa.list_(pa.int32()))))
    return read(narrow).pack(list(columns), 40, split=False, **options)


@torch.no_grad()
def unpacked_loss(model, labels=LABELS):
    logits = [model(torch.tensor([ids])).logits[0, :-1] for ids in DOCUMENTS]
    targets = torch.tensor([label for own in labels for label in own[1:]])
    return torch.nn.functional.cross_entropy(torch.cat(logits), targets).item()


def batch_for(model, records, **options):
    (batch,) = Loader(records, 99, transform=for_causal_lm(model), **{"num_workers": 0} | options)
    return batch


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("name", MODELS)
def test_a_packed_batch_has_its_documents_loss(name, attention):
    model = tiny(name, attn_implementation=attention)
    for records, labels in [
        (packed(), LABELS),
        (packed(["input_ids"]), DOCUMENTS),
        (packed(["input_ids"], attention_mask=True), DOCUMENTS),
    ]:
        loss = model(**batch_for(model, records, shuffle=True)).loss
        assert loss.item() == pytest.approx(unpacked_loss(model, labels), rel=1e-5)
    assert model.training and loss.requires_grad


@pytest.mark.parametrize(
    ("name", "form"),
    [*((name, "tensors") for name in MODELS), ("llama", "Arrow"), ("llama", "transform")],
)
def test_the_trainer_keeps_documents_apart(tmp_path, name, form):
    pytest.importorskip("accelerate")

    class Trainer(TrainerMixin, transformers.Trainer):
        pass

    model = tiny(name)
    records, labels = (packed(["input_ids"]), DOCUMENTS) if form == "Arrow" else (packed(), LABELS)
    options = {"transform": for_causal_lm(model)} if form == "transform" else {}
    options |= {"tensors": True} if form == "tensors" else {}
    train, check = (Loader(records, size, num_workers=0, **options) for size in (2, 3))
    quiet = {"report_to": "none", "disable_tqdm": True, "save_strategy": "no", "use_cpu": True}
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, gradient_accumulation_steps=len(list(train)), **quiet
    )
    due = pytest.approx(unpacked_loss(model, labels), rel=1e-5)
    trainer = Trainer(model, arguments, train_dataset=train, eval_dataset=check)
    assert trainer.evaluate()["eval_loss"] == due
    assert trainer.train().training_loss == due


def test_a_model_that_mixes_documents_is_refused_before_training(tmp_path):
    model = tiny("bloom")
    with pytest.raises(ValueError, match=r"BloomForCausalLM can't keep .* bucket_by="):
        for_causal_lm(model)

    class Trainer(TrainerMixin, transformers.Trainer):
        pass

    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, report_to="none", use_cpu=True
    )
    trainer = Trainer(model, arguments, train_dataset=Loader(packed(), 2, num_workers=0))
    with pytest.raises(ValueError, match="can't keep packed documents apart"):
        trainer.train()
    assert trainer.state.global_step == 0


def test_flash_attention_gets_one_row_and_the_keys_that_transformers_makes_for_it():
    """The kernel is stood in for by attention within the bounds that a layer is handed."""

    def within_bounds(module, query, key, value, mask, *, cu_seq_lens_q=None, **options):
        bounds = [0, query.shape[2]] if cu_seq_lens_q is None else cu_seq_lens_q.tolist()
        parts = (one.split(np.diff(bounds).tolist(), 2) for one in (query, key, value))
        attend = torch.nn.functional.scaled_dot_product_attention
        seen = [attend(*one, is_causal=True, enable_gqa=True) for one in zip(*parts, strict=True)]
        return torch.cat(seen, 2).transpose(1, 2), None

    transformers.AttentionInterface.register("flash_stand_in", within_bounds)
    model = tiny("llama")
    model.config._attn_implementation = "flash_stand_in"
    batch = batch_for(model, packed(), num_workers=1)
    assert model(**batch).loss.item() == pytest.approx(unpacked_loss(model), rel=1e-5)

    (flat,), bounds = batch["input_ids"].tolist(), batch["cu_seq_lens_q"].tolist()
    documents = [flat[start:stop] for start, stop in pairwise(bounds)]
    assert sorted(documents) == sorted(DOCUMENTS)
    collate = transformers.DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    )
    due = collate([{"input_ids": ids, "labels": LABELS[DOCUMENTS.index(ids)]} for ids in documents])
    assert batch.pop("use_cache") is False
    assert {key: type(value) for key, value in batch.items()} == {
        key: type(value) for key, value in due.items()
    }
    torch.testing.assert_close(batch, due, rtol=0, atol=0)


def test_columns_for_each_token_follow_their_tokens_and_others_stay():
    def more(batch):
        return {"doubled": 2 * np.array(batch["input_ids"].to_pylist()), "row": range(len(batch))}

    records = packed().map_batches(more, keep=True)
    batch = batch_for(tiny("lfm2"), records)
    assert len(batch["input_ids"]) == len(DOCUMENTS) > len(batch["row"]) == records.count()
    assert batch["doubled"].tolist() == (2 * batch["input_ids"]).tolist()


def test_rows_that_are_not_packed_are_refused():
    with pytest.raises(ValueError, match="Give it the rows of pack"):
        batch_for(tiny("llama"), read(pa.table({"input_ids": [[1, 2]]})))
