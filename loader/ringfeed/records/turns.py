"""Finding the assistant's turns in a rendered chat.

A turn is what the model must write itself: it starts where the template's prompt for a reply ends,
and stops with its end token. What a template puts there is learnt by rendering a few small chats.
"""

import json
import re
from contextlib import suppress
from functools import lru_cache
from itertools import groupby, pairwise
from typing import Any, TypeAlias

from .rendering import Message, Renderer

Turn: TypeAlias = list[tuple[int, int]]  # its stretches of the text. Tools' results may part them

_PIECES = re.compile(r"<[^<>]*>|[^<\s]+|.", re.DOTALL)  # a prompt is matched by tags and words
_STAND_IN = re.compile(r"Probe(\d+)(text|part|result|call)(\d+)x")  # for a piece of a message
# A list of parts, written as its repr or as JSON. JSON is a fair way to write a tool's result.
_PRINTED = re.compile(r"""text(?:': '|": "(?=Probe\d+part))Probe(\d+)(part|result)(\d+)x""")
_CALL = {"role": "assistant", "tool_calls": [{"function": {"name": "probe", "arguments": {}}}]}


class BadChat(Exception):
    """A chat that can't be trained on. Its arguments are the cause and the remedy."""


class TurnFinder:
    def __init__(
        self, render: Renderer, tools: Any, added_tokens: list[str], eos: str | None
    ) -> None:
        """Learn a template's ways. `tools` is a sample of them, for a template that needs some."""
        self._render = render
        tokens = sorted(added_tokens, key=len, reverse=True)
        token = "|".join(map(re.escape, tokens)) or "(?!)"
        self._next_token = re.compile(rf"\s*(?:{token})")
        self._check_shown = lru_cache(maxsize=64)(self._check_stand_ins)
        self._takes_text = self._shows(_probe(as_text=True), tools)
        if not (self._takes_text or self._shows(_probe(as_text=False), tools)):
            raise _unproved("it doesn't write each message of a plain chat in a loop over them")
        chat = self.probe()
        text, spans = render(chat, tools)
        replies = [(before, span) for before, span in pairwise(spans) if span.role == "assistant"]
        (_, first), (before, _) = replies[0], replies[-1]
        opening, _, closing = text[first.start : first.stop].partition("Reply")
        question = text[before.start : before.stop]
        prompt = self._prompt(chat[:-1], tools, question)
        # A template with no prompt of its own leaves it to its user to write the opening.
        self._user_prompt = opening if opening.strip() and not prompt.strip() else prompt
        self._header = _shared_start(self._user_prompt, opening, 0)
        # A space that the prompt lacks is the model's to write, though it comes with the question.
        owed = not opening and render(chat[:-1], tools, prompts=True)[0].endswith(question.rstrip())
        self._space = question[len(question.rstrip()) :] if owed else ""
        self._has_end = bool(closing.strip())
        end = re.search(f"(?:{token})+", closing)
        stop = closing.index(eos) + len(eos) if eos and eos in closing else end and end.end()
        self._trailer = closing[stop:].strip() if stop else ""  # what leads on to the next turn
        self._open_call = ""  # the text of a chat that ends with a call
        with suppress(Exception):
            self._open_call = render([chat[0], _CALL], tools)[0]

    def __call__(self, chat: list[Message], tools: Any) -> tuple[str, list[Turn]]:
        """A chat's text, and the turns of the assistant in it. Raises `BadChat`."""
        try:
            text, spans = self._render(chat, tools)
            self._check_shown(_disguised(chat, tools))
        except BadChat:
            raise
        except Exception as error:
            raise BadChat(f"makes its template fail with {error!r}", "Mend it") from error
        prompts: dict[Any, str] = {"user": self._user_prompt}  # the chat's prompt after each role
        turns, message = list[Turn](), None
        for number, span in enumerate(spans):
            if span.role != "assistant" or text[span.start : span.stop].isspace():
                continue
            start = span.start
            if span.message is not message:
                message, before = span.message, spans[number - 1] if number else None
                has_header = self._header.strip() and text.startswith(self._header, start)
                role = "user" if has_header else before and before.role
                if role not in prompts and role in (None, "system", "assistant"):
                    prompts[role] = self._opening(chat, tools, len(turns))
                elif before and role not in prompts:
                    pairs = [(one["role"], other["role"]) for one, other in pairwise(chat)]
                    place = pairs.index(pair) + 1 if (pair := (role, "assistant")) in pairs else 0
                    last_span = text[before.start : before.stop]
                    prompts[role] = self._prompt(chat[:place], tools, last_span)
                start = self._start(text, start, prompts[role])
                turns.append([])
            calls = number + 1 < len(spans) and spans[number + 1].role == "tool"
            turns[-1].append((start, self._stop(text, start, span.stop, calls=calls)))
        if len(turns) < [role for role, _ in groupby(m["role"] for m in chat)].count("assistant"):
            raise _unproved("it doesn't write each reply by itself")
        return text, turns

    def probe(self, words: str = "") -> list[Message]:
        """A plain chat that this template takes, each of whose messages ends with some words."""
        return _probe(words, as_text=self._takes_text)

    def _shows(self, chat: list[Message], tools: Any) -> bool:
        with suppress(Exception):  # a template may raise anything at a form that it doesn't know
            self._check_shown(_disguised(chat, tools))
            return True
        return False

    def _check_stand_ins(self, disguised: str) -> None:
        """Refuse a chat unless each stand-in comes out, and only the assistant's in its spans."""
        chat, tools = json.loads(disguised)
        text, spans = self._render(chat, tools)
        replies = "".join(text[s.start : s.stop] for s in spans if s.role == "assistant")
        shown, trained = set(_STAND_IN.findall(text)), set(_STAND_IN.findall(replies))
        printed = set(_PRINTED.findall(text))
        for stand_in in _STAND_IN.findall(disguised):
            number, kind, _ = stand_in
            role = chat[int(number)]["role"]
            if stand_in not in shown and kind != "call" and chat[int(number)].get("tool_calls"):
                continue  # many templates leave out the text beside calls
            if stand_in not in shown or stand_in in printed:
                raise BadChat(
                    f"has a {kind} in message {number}, the {role}'s, that its template can't show",
                    "Change that with map_batches, or set tokenizer.chat_template to one that can",
                )
            if (stand_in in trained) != (role == "assistant"):
                raise _unproved(f"it doesn't write the {role}'s message by itself")

    def _prompt(self, chat: list[Message], tools: Any, last_span: str) -> str:
        """What the template writes after a chat's last span, to ask for a reply."""
        with suppress(Exception):
            text, _ = self._render(chat, tools, prompts=True)
            if text.endswith(last_span.rstrip()):
                return ""
            return text[text.rindex(last_span) + len(last_span) :]
        raise _unproved("its prompt for a reply isn't how it writes the chat up to that reply")

    def _opening(self, chat: list[Message], tools: Any, number: int) -> str:
        """The prompt of a reply that answers no one: what precedes a plain reply in its place."""
        with suppress(Exception):
            place = [n for n, message in enumerate(chat) if message["role"] == "assistant"][number]
            text, spans = self._render([*chat[:place], *self.probe()[1:3]], tools)
            reply = next(span for span in reversed(spans) if span.role == "assistant")
            opening = text[reply.start : text.rindex("Reply", reply.start, reply.stop)]
            if self._header.strip() and self._header in opening:  # after a default system prompt
                return opening[: opening.rindex(self._header)] + self._user_prompt
            return opening
        raise _unproved("nothing marks the start of a reply that answers no message")

    def _start(self, text: str, start: int, prompt: str) -> int:
        """Where a turn starts, given where its span does."""
        shared = _shared_start(prompt, text, start)
        # A prompt may go on with tags that open or close reasoning, which this turn doesn't have.
        rest = prompt[len(shared) :].strip()
        if rest and not (rest[0] in "<[" and (shared.strip() or "think" in rest)):
            raise _unproved("it opens a reply in another way than it prompts for one")
        owed = self._space if text.endswith(self._space, 0, start) else ""
        return start + len(shared) - len(owed)

    def _stop(self, text: str, start: int, stop: int, *, calls: bool) -> int:
        """Where a turn stops. Some templates end it by the first token of the next message."""
        end = (calls or not self._has_end) and self._next_token.match(text, stop)
        if end and (not self._has_end or self._open_call.endswith(end[0])):
            return end.end()
        return start + len(text[start:stop].rstrip().removesuffix(self._trailer).rstrip())


def _disguised(chat: list[Message], tools: Any) -> str:
    """A chat and its tools as JSON, with a stand-in for each text and for each call's name.

    Real words prove nothing by coming out, as another message may hold them too.
    """
    messages = [dict(message) for message in chat]
    for number, message in enumerate(messages):
        content, kind = message.get("content"), "result" if message["role"] == "tool" else "part"
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [
                _renamed(call, f"Probe{number}call{n}x") for n, call in enumerate(calls)
            ]
        if isinstance(content, list) and (kind == "part" or any(map(_is_text_part, content))):
            message["content"] = [
                {**part, "text": f"Probe{number}{kind}{n}x"} if "text" in part else part
                for n, part in enumerate(content)
            ]
        elif content:
            message["content"] = _filled(content, f"Probe{number}text0x")
    return json.dumps([messages, tools], default=str)


def _is_text_part(item: Any) -> bool:
    return isinstance(item, dict) and item.get("type") == "text" and "text" in item


def _filled(value: Any, word: str) -> Any:
    """A tool's result may be any JSON. Its form is kept, as a template may show only some forms."""
    if isinstance(value, dict):
        return {key: item if key == "type" else _filled(item, word) for key, item in value.items()}
    return [_filled(item, word) for item in value] if isinstance(value, list) else word


def _renamed(call: dict[str, Any], name: str) -> dict[str, Any]:
    if "function" in call:
        return call | {"function": call["function"] | {"name": name}}
    return call | {"name": name}


def _unproved(reason: str) -> BadChat:
    return BadChat(
        f"has turns whose bounds can't be proved with this template, as {reason}",
        "Set tokenizer.chat_template to another",
    )


def _shared_start(prompt: str, text: str, start: int) -> str:
    """The longest start of a prompt, in whole pieces, that the text has at `start`."""
    shared = ""
    for piece in [prompt] if text.startswith(prompt, start) else _PIECES.findall(prompt):
        if not text.startswith(piece, start + len(shared)):
            break
        shared += piece
    return shared


def _probe(words: str = "", *, as_text: bool) -> list[Message]:
    texts = (f"{text}{words}" for text in ("Question", "Reply", "Sequel", "Answer"))
    return [
        {"role": role, "content": text if as_text else [{"type": "text", "text": text}]}
        for role, text in zip(("user", "assistant") * 2, texts, strict=True)
    ]
