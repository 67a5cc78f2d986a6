"""The step behind `tokenize_chat`, which replaces a column of messages by ids and labels."""

import json
import os
import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa

from ringfeed_readers.errors import Doubt, ReadError
from ringfeed_readers.forks import cached_property
from ringfeed_readers.json_value import JSON_VALUE

from ..order.rules import StepFacts, digest
from ..runtime.blocks import rows_at
from ..runtime.dtypes import Array
from ..source import Source, step_context
from .pack import IGNORED
from .plan import AddStep
from .rendering import Message, Renderer
from .sources import TakenSource
from .steps import Align
from .tokenize import Tokenizer, lists_of, tokenizer_of
from .turns import BadChat, Turn, TurnFinder
from .words import WordEncoder

_SPEAKERS = {"human": "user", "gpt": "assistant", "observation": "tool"} | {
    role: role for role in ("system", "user", "assistant", "tool")
}
_SAMPLE_TOOL = {"name": "probe", "description": "A probe.", "parameters": {"properties": {}}}
_SAMPLE_TOOLS = [{"type": "function", "function": _SAMPLE_TOOL}]
_MERGED = re.compile(r"\b(arguments|parameters): struct<")
_FORM = 'Give it a list of {"role": ..., "content": ...} or of {"from": ..., "value": ...}'


@dataclass(frozen=True, repr=False)
class ChatFormat:
    """All that workers need of a `transformers` tokenizer."""

    tokenizer: Tokenizer
    template: str
    tools_template: str | None  # a few tokenizers have another for chats that come with tools
    variables: str  # the names of the special tokens, as JSON
    now: datetime  # some templates print the date, which must be the same in all workers


@dataclass(frozen=True)
class TokenizeChat:
    column: str
    format: ChatFormat
    tools: str | None
    train_on: str
    prefix: str

    rowwise, random = True, False
    values = ()

    @property
    def facts(self) -> StepFacts:
        return StepFacts(uses=(self.column, self.tools) if self.tools else (self.column,))

    @cached_property
    def name(self) -> str:
        """It holds a probe's length, as another day's date could change which chats share a row."""
        form, length = self.format, len(_encoder(self.format).probe_ids())
        template = digest([form.template, form.tools_template, form.variables, length])
        options = f"{self.column}, {self.tools}, {self.train_on}, {self.prefix!r}"
        return f"tokenize_chat({options}, tokenizer {form.tokenizer.digest}, template {template})"

    @property
    def contents(self) -> object:
        return self.format.tokenizer.saved

    def __call__(self, batch: pa.RecordBatch, seed: int) -> pa.RecordBatch:
        names = f"{self.prefix}input_ids", f"{self.prefix}labels"
        if taken := [name for name in names if name != self.column and name in batch.schema.names]:
            raise ValueError(f'There is a column "{taken[0]}" already. Pass another prefix=.')
        chats, encoder, good = _values_of(batch, self.column), _encoder(self.format), {}
        tools = _values_of(batch, self.tools) if self.tools else [None] * len(batch)
        for row, chat in enumerate(chats):
            try:
                good[row] = self._tokenized(encoder, chat, tools[row])
            except BadChat as bad:
                cause, remedy = bad.args
                cause = f'the chat in "{self.column}" {cause}: {str(chat)[:80]}'
                step_context.get().trail.refuse(row, cause, remedy)
        if len(good) < len(batch):
            batch = rows_at(batch, np.array(list(good), np.int64))
        place = batch.schema.get_field_index(self.column)
        ids = lists_of([ids for ids, _ in good.values()], pa.int32())
        labels = lists_of([labels for _, labels in good.values()], pa.int64())
        return batch.set_column(place, names[0], ids).add_column(place + 1, names[1], labels)

    def _tokenized(self, encoder: "_Encoder", value: Any, tools: Any) -> tuple[Array, Array]:
        try:
            chat, tools = list(map(_message_of, _parsed(value) or ())), _parsed(tools)
            if any(message["role"] == "assistant" for message in chat):
                find = encoder.find if tools is None else encoder.find_with_tools
                text, turns = find(chat, tools)
                ids, labels = encoder.labelled(
                    text, turns[-1:] if self.train_on == "last" else turns
                )
                if labels[1:].max(initial=IGNORED) != IGNORED:
                    return ids, labels
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise BadChat(f"is no list of messages ({error!r})", _FORM) from error
        raise BadChat("has no reply of the assistant to train on", "Filter it out")


@dataclass(frozen=True)
class AddChats(AddStep):
    """Adds the step, and has its columns of JSON read as they were written.

    A struct would give a tool's arguments the keys, the order and the number types of all others.
    """

    step: TokenizeChat

    def __call__(self, source: Source) -> Source:
        scan, names = source.scan, self.step.facts.uses or ()
        if scan.format in ("json", "jsonl") and not _may_use(source, names):
            scan = scan.with_types({n: JSON_VALUE for n in names if n not in scan.source.types})
        elif scan.format in ("json", "jsonl", "cache") and scan.schema is not None:
            inferred = [field for field in scan.schema if field.name not in scan.source.types]
            merged = {field.name: "json" for field in inferred if _MERGED.search(str(field.type))}
            is_renamed = not set(names) <= set(scan.schema.names)
            if merged and (is_renamed or merged.keys() & names):
                cause = "after an earlier step, tools' arguments are not as they were written"
                remedy = f"Pass read schema={json.dumps(merged)}, or call tokenize_chat first."
                raise Doubt(source.name, cause, remedy=remedy)
        return super().__call__(replace(source, scan=scan))


def _may_use(source: Source, columns: tuple[str, ...]) -> bool:
    """Whether a source's steps may rely on some columns' types. A rowwise one names its own."""
    return isinstance(source, TakenSource) or any(
        not step.rowwise or isinstance(step, Align) or any(name in step.name for name in columns)
        for step in source.steps
    )


def _values_of(batch: pa.RecordBatch, name: str) -> list[Any]:
    if name not in batch.schema.names:
        raise ValueError(f'tokenize_chat finds no column "{name}" among {batch.schema.names}.')
    return [_without_absent(value, batch[name].type) for value in batch[name].to_pylist()]


def _without_absent(value: Any, kind: pa.DataType) -> Any:
    """Drop the nulls with which a struct stands for the keys that only other rows have."""
    if value is None or not kind.num_fields or pa.types.is_map(kind):
        return value
    if pa.types.is_struct(kind):
        present = (field for field in kind if value[field.name] is not None)
        return {field.name: _without_absent(value[field.name], field.type) for field in present}
    return [_without_absent(item, kind.field(0).type) for item in value]


def _parsed(value: Any) -> Any:
    return json.loads(value or "null") if isinstance(value, str) else value


def _message_of(given: dict[str, Any]) -> Message:
    """A message as transformers gives it to a template: with no nulls, and reasoning's aliases."""
    message = {key: value for key, value in given.items() if value is not None}
    if "role" not in message:
        message["role"], message["content"] = _SPEAKERS[message.pop("from")], message.pop("value")
    if message.get("tool_responses"):  # a template writes them as if the assistant had
        raise BadChat("has tool_responses in a reply", 'Give each a message with the role "tool"')
    for key in ("reasoning_content", "thinking", "reasoning"):
        if key in message:
            return {"thinking": message[key], **message, "reasoning_content": message[key]}
    return message


class _Encoder:
    """A format, loaded."""

    def __init__(self, form: ChatFormat) -> None:
        self._form, self._words = form, WordEncoder(form.tokenizer)
        added = self._words.backend.get_added_tokens_decoder().items()
        self._added = {number: token.content for number, token in added if token.content.strip()}
        self.find = self._finder(form.template, None)

    @cached_property
    def find_with_tools(self) -> TurnFinder:
        template = self._form.tools_template
        return self._finder(template, _SAMPLE_TOOLS) if template else self.find

    def _finder(self, template: str, tools: Any) -> TurnFinder:
        variables = json.loads(self._form.variables)
        render = Renderer(template, variables, self._form.now)
        return TurnFinder(render, tools, list(self._added.values()), variables.get("eos_token"))

    def labelled(self, text: str, turns: list[Turn]) -> tuple[Array, Array]:
        """Encode a text, and label each token that has any of its characters in a turn."""
        stretches = [stretch for turn in turns for stretch in turn]
        ids, offsets = self._words.encode(text, sorted(chain(*stretches)))
        labels = np.full(len(ids), IGNORED, np.int64)
        for start, stop in stretches:
            first = bisect_right(offsets, start, key=itemgetter(1))
            last = bisect_left(offsets, stop, first, key=itemgetter(0))
            if first < last and text[start : offsets[first][1]].isspace():
                first += ids[first] in self._added  # a header's token may swallow spaces after it
            labels[first:last] = ids[first:last]
        return ids, labels

    def probe_ids(self, words: str = "") -> list[int]:
        return list(self.labelled(*self.find(self.find.probe(words), None))[0])


_encoder = lru_cache(maxsize=4)(_Encoder)


def chat_format_of(given: Any) -> ChatFormat:
    """Copy a tokenizer, and check that the copy does what its `apply_chat_template` does."""
    if isinstance(given, str | os.PathLike) and os.path.isdir(given):
        from transformers import AutoTokenizer

        given = AutoTokenizer.from_pretrained(given)
    if not (hasattr(given, "get_chat_template") and hasattr(given, "backend_tokenizer")):
        raise TypeError(
            "tokenize_chat takes a fast tokenizer from transformers.AutoTokenizer, or the folder "
            f"that one was saved in, not {given if isinstance(given, str) else type(given)!r}."
        )
    template, for_tools = given.get_chat_template(), given.get_chat_template(tools=_SAMPLE_TOOLS)
    variables = json.dumps(given.special_tokens_map, sort_keys=True)
    templates = template, None if for_tools == template else for_tools
    form = ChatFormat(tokenizer_of(given, False), *templates, variables, datetime.now())
    words = given.eos_token or ""  # some tokenizers treat a special token in a message as text
    try:
        chat, ids = _encoder(form).find.probe(words), _encoder(form).probe_ids(words)
    except BadChat as bad:
        cause, remedy = bad.args
        raise ReadError("The tokenizer", f"a plain chat {cause}", remedy=f"{remedy}.") from bad
    if ids != given.apply_chat_template(chat, return_dict=False):
        raise ValueError(
            "This tokenizer's apply_chat_template does more than render its template and encode "
            "that. Set its sanitize_control_tokens to False, or call it in map_batches."
        )
    return form
