"""Runs a chat template in Jinja's sandbox, with transformers' variables and filters, and traces its output.

The template's syntax tree gets a mark before and after each loop, at the start of each iteration, and around each
`{% generation %}` block. One rendering then shows which text was written while which message was being visited.
"""

import json
import re
import secrets
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, NamedTuple, NoReturn, cast

import jinja2
from jinja2 import ext, nodes, sandbox, utils, visitor

from megalm.data.readers.streams import is_unicode
from megalm.data.rows.encode import MalformedRow
from megalm.errors import UserError

# Some templates scan all messages for each message. This limit on one rendering bounds their time.
MAX_ITERATIONS = 300_000
LOOPING_FILTERS = ("map", "select", "reject", "selectattr", "rejectattr")
# The kinds of marks. A visit's mark is the message's turn: its number among the assistant's messages, or else 0.
LOOP_START, LOOP_END, GENERATION_START, GENERATION_END = "(", ")", "[", "]"
REBUILT_TURN = "r"  # A visit to an assistant message that the template itself has built.


class Piece(NamedTuple):
    """A stretch of rendered text between two marks."""

    start: int
    end: int
    turn: int | None  # The turn of the message that the innermost loop visits. None outside loops over messages.
    generation: int  # The number of the `{% generation %}` block around the text, from 1, or else 0.


@dataclass
class Trace:
    text: str = ""
    pieces: list[Piece] = field(default_factory=list)
    visited: set[int] = field(default_factory=set)  # The turns that a loop with output has visited.
    rebuilt_turns: int = 0  # How many assistant messages of its own making the template has looped over.


class SandboxedTemplate:
    """A compiled template. Rendering is thread-safe, and any failure of it is a MalformedRow."""

    def __init__(self, source: str) -> None:
        environment = _environment()
        try:
            tree = environment.parse(source)
            self.variables = {name.name for name in tree.find_all(nodes.Name) if name.ctx == "load"}
            self.has_generation_tags = "_tracer" in self.variables
            tree = _Instrumenter().visit(tree)
            self.has_captured_marks = _separate_captured_marks(tree)
            self._template = environment.from_string(tree.set_lineno(1).set_environment(environment))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"the chat template is not valid Jinja at line {error.lineno}: {error.message}") from None
        except (RecursionError, SyntaxError):  # Jinja compiles a template to Python, whose limits then apply.
            raise UserError("the chat template is nested too deeply, or has a `break` outside a loop.") from None
        # The random part keeps a row's text from being taken for a mark.
        self._delimiter = f"\0{secrets.token_hex(6)}"

    def render(self, variables: Mapping[str, Any], tracer: Any = None, captured_tracer: Any = None) -> str:
        try:
            text = self._template.render(
                variables, _counter=_IterationCounter(), _tracer=tracer, _captured_tracer=captured_tracer
            )
        except MalformedRow:
            raise
        except Exception as error:  # A Jinja template can raise anything.
            raise MalformedRow(f"the chat template failed: {str(error)[:500].rstrip('.') or repr(error)}") from None
        if not is_unicode(text):
            raise MalformedRow("the chat is not valid Unicode: it has half of a surrogate pair, or bytes not in UTF-8")
        return text

    def trace(self, variables: Mapping[str, Any], mark_captured: bool = False) -> Trace:
        """Renders the chat, and finds the message that each piece of its text belongs to.

        Marks in direct output cannot change the text. `mark_captured` also marks what macros and `set` blocks
        write, which the template may then trim or test, so the caller must compare the text with the unmarked one.
        """
        answers = [message for message in variables["messages"] if message["role"] == "assistant"]
        turns = {id(message): str(turn) for turn, message in enumerate(answers, 1)}

        def tracer(kind: str | None, item: Any = None, *indexed: Any) -> str:
            if kind is None and (message := _visited_message(item, indexed)):
                kind = turns.get(id(message), REBUILT_TURN if message["role"] == "assistant" else "0")
            return f"{self._delimiter}{kind};" if kind else ""

        marked = self.render(variables, tracer, tracer if mark_captured else None)
        return _parse_marks(re.split(f"{self._delimiter}([^;]*);", marked))


def _visited_message(item: Any, indexed: Sequence[Any]) -> dict[str, Any] | None:
    """The message that an iteration is about: the loop's item, or what the item selects from a list as an index."""
    if type(item) is int:
        item = next((items[item] for items in indexed if isinstance(items, list) and 0 <= item < len(items)), None)
    return item if isinstance(item, dict) and "role" in item else None


@dataclass
class _Loop:
    turn: int | None
    rebuilt_turns: int = 0


def _parse_marks(parts: Sequence[str]) -> Trace:
    """`parts` alternates between text and the kind of a mark."""
    trace = Trace("".join(parts[::2]))
    loops = [_Loop(None)]
    position = blocks = generation = 0
    for text, kind in zip(parts[::2], [*parts[1::2], None], strict=True):
        loop = loops[-1]
        if text:
            trace.pieces.append(Piece(position, position + len(text), loop.turn, generation))
            position += len(text)
        if kind == LOOP_START:
            loops.append(_Loop(loop.turn))
        elif kind == LOOP_END and len(loops) > 1:
            loops.pop()
        elif kind == GENERATION_START:
            blocks = generation = blocks + 1
        elif kind == GENERATION_END:
            generation = 0
        elif kind == REBUILT_TURN:
            loop.turn = loop.rebuilt_turns = loop.rebuilt_turns + 1
            trace.rebuilt_turns = max(trace.rebuilt_turns, loop.rebuilt_turns)
            trace.visited.add(loop.turn)
        elif kind and kind.isdigit():
            loop.turn = int(kind)
            trace.visited.add(loop.turn)
    return trace


class _IterationCounter:
    def __init__(self) -> None:
        self.iterations = 0

    def add(self, iterations: int = 1) -> None:
        self.iterations += iterations
        if self.iterations > MAX_ITERATIONS:
            raise MalformedRow(
                f"the chat template needs more than {MAX_ITERATIONS:,} loop iterations for this chat. "
                "Split the chat into shorter ones"
            )

    def counted(self, items: Iterable[Any]) -> Iterable[Any]:
        """Counts all the items at once. A generator's were counted at the input of the filter that made it."""
        if isinstance(items, list | tuple | range | str):
            self.add(len(items))
        return items


def _hook(name: str, target: str, *arguments: nodes.Expr) -> nodes.Filter:
    """The expression `target | name(arguments)`. Filters bypass the sandbox's slow checks on calls."""
    return nodes.Filter(nodes.Name(target, "load"), name, list(arguments), [], None, None)


def _mark(kind: str | None, *arguments: nodes.Expr) -> nodes.Output:
    return nodes.Output([_hook("_mark", "_tracer", nodes.Const(kind), *arguments)])


class _Generation(ext.Extension):
    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Any) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope([_mark(GENERATION_START), *body, _mark(GENERATION_END)]).set_lineno(line)


class _Instrumenter(visitor.NodeTransformer):
    """Counts every loop's iterations, and marks the loops that write text."""

    def visit_Filter(self, node: nodes.Filter) -> nodes.Node:
        self.generic_visit(node)
        if node.name in LOOPING_FILTERS and node.node is not None:
            node.node = _hook("_counted", "_counter", node.node)
        return node

    def visit_For(self, node: nodes.For) -> list[nodes.Node]:
        self.generic_visit(node)
        if node.test:
            node.iter = _hook("_counted", "_counter", cast(nodes.Expr, node.iter))
        else:
            node.body.insert(0, nodes.ExprStmt(_hook("_count", "_counter")))
        if not (isinstance(node.target, nodes.Name) and node.find(nodes.Output)):
            return [node]
        names = [node.target.name, *_indexed_by(node.target.name, node)]
        node.body.insert(0, _mark(None, *(nodes.Name(name, "load") for name in names)))
        return [_mark(LOOP_START), node, _mark(LOOP_END)]


def _indexed_by(index: str, loop: nodes.For) -> Iterator[str]:
    """The variables that the loop reads as `variable[index]`."""
    for lookup in loop.find_all(nodes.Getitem):
        if isinstance(lookup.node, nodes.Name) and isinstance(lookup.arg, nodes.Name) and lookup.arg.name == index:
            yield lookup.node.name


def _separate_captured_marks(tree: nodes.Template) -> bool:
    """Gives the marks in output that the template captures their own tracer. Returns whether there are any."""
    capturing: list[nodes.Node] = [loop for loop in tree.find_all(nodes.For) if loop.recursive]
    capturing += tree.find_all((nodes.Macro, nodes.CallBlock, nodes.AssignBlock, nodes.FilterBlock))
    tracers = [name for block in capturing for name in block.find_all(nodes.Name) if name.name == "_tracer"]
    for name in tracers:
        name.name = "_captured_tracer"
    return bool(tracers)


class _Environment(sandbox.ImmutableSandboxedEnvironment):
    """Caches Jinja's check of each attribute of a namespace, which takes most of a template's time otherwise."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self._is_safe_in_namespace: dict[str, bool] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is not utils.Namespace:
            return super().is_safe_attribute(obj, attr, value)
        if attr not in self._is_safe_in_namespace:  # The check reads only the object's type and the name.
            self._is_safe_in_namespace[attr] = super().is_safe_attribute(obj, attr, value)
        return self._is_safe_in_namespace[attr]


def _environment() -> jinja2.Environment:
    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    def tojson(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
        """Replaces Jinja's own filter, which escapes HTML and sorts keys."""
        return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)

    def mark(tracer: Callable[..., str] | None, *arguments: Any) -> str:
        return tracer(*arguments) if tracer else ""

    environment = _Environment(trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols])
    environment.filters |= {"tojson": tojson, "_mark": mark}
    environment.filters |= {"_count": _IterationCounter.add, "_counted": _IterationCounter.counted}
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
    return environment
