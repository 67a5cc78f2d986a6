"""Rendering a chat template as transformers does, while noting which message wrote which text.

Each loop of the template is made to emit an empty *mark* that holds its present item. So a
message's text is known from the template's own run, and nothing that a message says can pass for
the bound of a turn. Importing transformers' own renderer would load torch in every worker.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NoReturn, TypeAlias

import jinja2.ext
from jinja2 import nodes
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

Message: TypeAlias = dict[str, Any]


@dataclass(slots=True)
class Span:
    """A stretch of the text, and the message that the template was at when it wrote it."""

    start: int
    stop: int
    message: Message | None
    role: Any


class Renderer:
    def __init__(self, template: str, variables: dict[str, Any], now: datetime) -> None:
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters.update(tojson=_to_json, ringfeed_mark=_mark)
        environment.globals.update(
            variables, raise_exception=_raise, strftime_now=now.strftime, documents=None
        )
        # A template is a stranger's code. The class `dict` and hidden names lead out of a sandbox.
        environment.globals.update(dict=lambda *args, **items: dict(*args, **items))
        environment.globals.update(namespace=_Namespace)
        tree = _Marking().visit(environment.parse(template))
        self._template = environment.from_string(tree.set_environment(environment))
        self._template.globals = dict(environment.globals)  # each call copies them, a chain slowly

    def __call__(
        self, messages: list[Message], tools: Any, *, prompts: bool = False
    ) -> tuple[str, list[Span]]:
        """The text of a chat and its spans. With `prompts`, it ends by asking for a reply."""
        pieces = list(
            self._template.generate(messages=messages, tools=tools, add_generation_prompt=prompts)
        )
        return "".join(pieces), _spans_of(pieces, messages)


def _spans_of(pieces: Iterable[str], messages: list[Message]) -> list[Span]:
    own, spans, at = set(map(id, messages)), list[Span](), 0
    open_loops: list[tuple[int, Message]] = []  # the depth of each loop that is at a message
    for piece in pieces:
        if type(piece) is _Mark:
            if open_loops and open_loops[-1][0] == piece.depth:
                open_loops.pop()
            # A template may loop over messages that it has rebuilt. Within a message, though, a
            # dict with a role may be a tool's argument.
            item = piece.item
            if id(item) in own or (not open_loops and type(item) is dict and "role" in item):
                open_loops.append((piece.depth, item))
        elif piece:
            message = open_loops[-1][1] if open_loops else None
            if not spans or spans[-1].message is not message:
                spans.append(Span(at, at, message, message and message["role"]))
            spans[-1].stop = at = at + len(piece)
    return spans


class _Mark(str):
    """Empty output that tells which item a loop has come to. It is None after the loop."""

    depth: int
    item: Any

    def __str__(self) -> str:
        return self


@jinja2.pass_context  # or Jinja would work a constant's mark out ahead, as plain text
def _mark(context: Any, item: Any, depth: int, indexed: Any) -> _Mark:
    is_index = type(item) is int and type(indexed) is list and 0 <= item < len(indexed)
    mark = _Mark()
    mark.depth, mark.item = depth, indexed[item] if is_index else item
    return mark


class _Marking(NodeTransformer):
    """Puts a mark at the start of each loop's body, and another after the loop."""

    depth = 0

    def visit_For(self, loop: nodes.For) -> list[nodes.Node]:
        self.depth += 1
        self.generic_visit(loop)
        self.depth -= 1
        if not isinstance(loop.target, nodes.Name):
            return [loop]
        item, none = nodes.Name(loop.target.name, "load"), nodes.Const(None)
        lookups = (lookup for lookup in loop.find_all(nodes.Getitem) if lookup.arg == item)
        indexed = (lookup.node for lookup in lookups if isinstance(lookup.node, nodes.Name))
        loop.body.insert(0, self._output(item, next(indexed, none)))
        return [loop, self._output(none, none)]

    def _output(self, item: nodes.Expr, indexed: nodes.Expr) -> nodes.Node:
        arguments = [nodes.Const(self.depth), indexed]
        call = nodes.Filter(item, "ringfeed_mark", arguments, [], None, None)
        return nodes.Output([call]).set_lineno(1)


class _Generation(jinja2.ext.Extension):
    """Lets a template have transformers' `generation` blocks, which add nothing to the text."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _Namespace(jinja2.utils.Namespace):
    def __getattribute__(self, name: str) -> Any:
        if name.startswith("_") and name not in ("_Namespace__attrs", "__class__"):
            raise AttributeError(name)
        return super().__getattribute__(name)


def _to_json(value: Any, ensure_ascii: bool = False, indent: Any = None, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
