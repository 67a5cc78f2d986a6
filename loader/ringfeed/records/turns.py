"""Finding the assistant's turns in a rendered chat.

A turn is what the model must write itself: it starts where the template's prompt for a reply ends,
and stops with its end token. What a template puts there is learnt by rendering a few small chats.
"""

import re
from contextlib import suppress
from itertools import pairwise
from typing import Any, TypeAlias

from .rendering import Message, Renderer, Span

Turn: TypeAlias = list[tuple[int, int]]  # its stretches of the text. Tools' results may part them

_PIECES = re.compile(r"<[^<>]*>|[^<\s]+|.", re.DOTALL)  # a prompt is matched by tags and words
_FORMS = ("text", "a list of one part", "a list of several parts")
_ROLES = ("system", "user", "assistant")
_PROBE_ROLES = ("user", "assistant", "user", "assistant")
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
        forms = [form for form in _FORMS if self._shows(_probe(_PROBE_ROLES, form), tools)]
        if not forms:
            raise _unproved("it doesn't write each message of a plain chat in a loop over them")
        self._forms = {
            (role, form)
            for role in _ROLES
            for form in _FORMS
            if self._shows(_probe(_ROLES[role != "system" :], forms[0], {role: form}), tools)
        }
        self._form = forms[0]
        chat = self.probe()
        text, spans = render(chat, tools)
        (words,) = _words_of(chat[1])[:1]
        replies = [(before, span) for before, span in pairwise(spans) if span.role == "assistant"]
        (_, first), (before, _) = replies[0], replies[-1]
        opening, _, closing = text[first.start : first.stop].partition(words)
        prompt = self._prompt(chat[:-1], tools, text[before.start : before.stop])
        # A template with no prompt of its own leaves it to its user to write the opening.
        self._user_prompt = opening if opening.strip() and not prompt.strip() else prompt
        self._header = _shared_start(self._user_prompt, opening, 0)
        self._has_end = bool(closing.strip())
        end = re.search(f"(?:{token})+", closing)
        stop = closing.index(eos) + len(eos) if eos and eos in closing else end and end.end()
        self._trailer = closing[stop:].strip() if stop else ""  # what leads on to the next turn
        self._open_call = ""  # the text of a chat that ends with a call
        with suppress(Exception):
            self._open_call = render([chat[0], _CALL], tools)[0]

    def __call__(self, chat: list[Message], tools: Any) -> tuple[str, list[Turn]]:
        """A chat's text, and the turns of the assistant in it. Raises `BadChat`."""
        self._check_forms(chat)
        try:
            text, spans = self._render(chat, tools)
        except Exception as error:
            raise BadChat(f"makes its template fail with {error!r}", "Mend it") from error
        turns, prompts, message = list[Turn](), {"user": self._user_prompt}, None
        for number, span in enumerate(spans):
            if span.role != "assistant" or text[span.start : span.stop].isspace():
                continue
            start = span.start
            if span.message is not message:
                message = span.message
                start = self._start(chat, tools, text, spans[max(number - 1, 0)], span, prompts)
                turns.append([])
            calls = number + 1 < len(spans) and spans[number + 1].role == "tool"
            turns[-1].append((start, self._stop(text, start, span.stop, calls=calls)))
        _check_shown(chat, text, spans, turns)
        return text, turns

    def probe(self, words: str = "") -> list[Message]:
        """A plain chat that this template takes, each of whose messages ends with some words."""
        return _probe(_PROBE_ROLES, self._form, words=words)

    def _shows(self, chat: list[Message], tools: Any) -> bool:
        """Whether a probe's words all come out, as plain text, and the replies' in their spans."""
        with suppress(Exception):  # a template may raise anything at a form that it doesn't know
            text, spans = self._render(chat, tools)
            replies = "".join(text[s.start : s.stop] for s in spans if s.role == "assistant")
            return not re.search(r"""['"]text['"]""", text) and all(
                words in text and (words in replies) == (message["role"] == "assistant")
                for message in chat
                for words in _words_of(message)
            )
        return False

    def _check_forms(self, chat: list[Message]) -> None:
        for message in chat:
            role, content = message["role"], message.get("content")
            if role in _ROLES and content:
                form = _FORMS[min(len(content), 2) if isinstance(content, list) else 0]
                if (role, form) not in self._forms:
                    raise BadChat(
                        f"has {form} as the {role}'s content, which its template can't show",
                        "Change that with map_batches",
                    )

    def _prompt(self, chat: list[Message], tools: Any, last_span: str) -> str:
        """What the template writes after a chat's last span, to ask for a reply."""
        with suppress(Exception):
            text, _ = self._render(chat, tools, prompts=True)
            if text.endswith(last_span.rstrip()):
                return ""
            return text[text.rindex(last_span) + len(last_span) :]
        raise _unproved("its prompt for a reply isn't how it writes the chat up to that reply")

    def _start(
        self,
        chat: list[Message],
        tools: Any,
        text: str,
        before: Span,
        span: Span,
        prompts: dict[Any, str],
    ) -> int:
        """Where a turn starts. `prompts` keeps the chat's prompt after each role."""
        start, role = span.start, before.role
        if span.message is chat[0]:  # a default system prompt may be written with it
            start = text.find(self._header, start, span.stop)
            if start < 0 or not self._header.strip():
                raise _unproved("nothing marks the start of a reply that comes first")
        if self._header.strip() and text.startswith(self._header, start):
            role = "user"
        if role not in prompts:
            pairs = [(one["role"], other["role"]) for one, other in pairwise(chat)]
            place = pairs.index((role, "assistant")) + 1 if (role, "assistant") in pairs else 0
            prompts[role] = self._prompt(chat[:place], tools, text[before.start : before.stop])
        shared = _shared_start(prompts[role], text, start)
        # A prompt may go on with tags that open or close reasoning, which this turn doesn't have.
        rest = prompts[role][len(shared) :].strip()
        if rest and not (rest[0] in "<[" and (shared.strip() or "think" in rest)):
            raise _unproved("it opens a reply in another way than it prompts for one")
        return start + len(shared)

    def _stop(self, text: str, start: int, stop: int, *, calls: bool) -> int:
        """Where a turn stops. Some templates end it by the first token of the next message."""
        end = (calls or not self._has_end) and self._next_token.match(text, stop)
        if end and (not self._has_end or self._open_call.endswith(end[0])):
            return end.end()
        return start + len(text[start:stop].rstrip().removesuffix(self._trailer).rstrip())


def _check_shown(chat: list[Message], text: str, spans: list[Span], turns: list[Turn]) -> None:
    """Refuse a chat of which the template drops replies or calls, or hides tools' results."""
    roles = [message["role"] for message in chat]
    runs = sum(b == "assistant" != a for a, b in zip([None, *roles], roles, strict=False))
    if len(turns) < runs:
        raise _unproved("it doesn't write each reply by itself")
    if "tool" in roles and not any(span.role == "tool" for span in spans):
        raise _unproved("it doesn't write a tool's result by itself")
    replies = "".join(text[start:stop] for turn in turns for start, stop in turn)
    at = 0
    for call in (call for message in chat for call in message.get("tool_calls") or ()):
        name = call.get("function", call).get("name", "")
        if (at := replies.find(name, at)) < 0:
            raise BadChat(
                f"calls {name}, which its template leaves out",
                "Set tokenizer.chat_template to one that writes calls",
            )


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


def _probe(
    roles: tuple[str, ...], form: str, forms: dict[str, str] | None = None, words: str = ""
) -> list[Message]:
    """A chat in which no words recur. Its contents have one form, but for the roles in `forms`."""
    chat: list[Message] = []
    for number, role in enumerate(roles):
        count = _FORMS.index((forms or {}).get(role, form))
        parts = [{"type": "text", "text": f"Probe{number}x{part}{words}"} for part in range(count)]
        chat.append({"role": role, "content": parts or f"Probe{number}x{words}"})
    return chat


def _words_of(message: Message) -> list[str]:
    content = message["content"]
    return [content] if isinstance(content, str) else [part["text"] for part in content]
