"""Chats, and a small tokenizer that takes any chat template."""

import json
from functools import cache

CHATML = (
    "{% for m in messages %}<|start|>{{ m.role }}\n{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|start|>assistant\n{% endif %}"
)
_SPECIAL = ["<|start|>", "<|end|>", "<|user|>", "<|bot|>", "<|result|>", "<think>", "</think>"]


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def talk(*contents):
    """The user and the assistant take turns."""
    return [said(("user", "assistant")[n % 2], content) for n, content in enumerate(contents)]


def write_rows(path, rows):
    path.write_text("".join(f"{json.dumps(row)}\n" for row in rows))
    return path


@cache
def _saved():
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers

    bytewise, tokenizer = pre_tokenizers.ByteLevel, Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = bytewise(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    options = {"initial_alphabet": bytewise.alphabet(), "show_progress": False}
    trainer = trainers.BpeTrainer(special_tokens=["<s>", "</s>", *_SPECIAL], **options)
    tokenizer.train_from_iterator(["system user assistant yes no Hello Say"], trainer)
    # `apply_chat_template` leaves out what this adds.
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 0)])
    return tokenizer.to_str()


def chat_tokenizer(template=CHATML, **options):
    import pytest

    transformers = pytest.importorskip("transformers")
    backend = pytest.importorskip("tokenizers").Tokenizer.from_str(_saved())
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
        **options,
    )
