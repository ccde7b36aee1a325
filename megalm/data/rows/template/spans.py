"""Finds the text of each assistant turn in a rendered chat.

A turn is what the template writes while its loop visits the message, without the header and without the spaces after
the end token. The header is learnt from a short probe chat, so the row's own content is never searched for.
"""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from megalm.data.rows.conversation import Conversation, Message
from megalm.data.rows.encode import MalformedRow
from megalm.data.rows.template.messages import PROBE_CALL, PROBE_TOOL
from megalm.data.rows.template.renderer import Renderer

if TYPE_CHECKING:
    from megalm.data.rows.template.sandbox import Trace

# Unicode noncharacters, as the content of a probe's last prompt message and of its answer.
QUESTION, ANSWER = "\ufdd0", "\ufdd1"
# Headers are compared in these units, so that `<think>` and `</think>` have no prefix in common.
HEADER_UNIT = re.compile(r"<[^<>\s]*>|\[[^\[\]\s]*\]|\w+|.", re.DOTALL)
SPACES = re.compile(r"\s*")
# The limit on turns times messages when each turn needs a rendering. A thousand characters count as a message.
MAX_COMPARED_MESSAGES = 50_000


class Span(NamedTuple):
    start: int
    end: int
    turn: int  # The message's number among the assistant's messages, from 1.


class Header(NamedTuple):
    generation_prompt: str  # What a prompt supplies of a turn. It may go beyond the header, as with `<think>`.
    usual: str  # The header of a turn that does not start with the whole generation prompt.

    def length_in(self, text: str, span: Span) -> int:
        if self.generation_prompt and text.startswith(self.generation_prompt, span.start, span.end):
            return len(self.generation_prompt)
        if text.startswith(self.usual, span.start, span.end):
            return len(self.usual)
        units = zip(HEADER_UNIT.findall(self.usual), HEADER_UNIT.finditer(text, span.start, span.end), strict=False)
        return sum(len(unit) for unit, _ in takewhile(lambda pair: pair[0] == pair[1][0], units))


class SpanFinder:
    def __init__(self, renderer: Renderer, special_tokens: Collection[str], eos_token: str | None) -> None:
        self.renderer = renderer
        self.eos_token = eos_token
        self.special_tokens = tuple(special_tokens)
        self.special = re.compile("|".join(map(re.escape, sorted(special_tokens, key=len, reverse=True))) or "(?!)")
        self._header = lru_cache(maxsize=256)(self._probe_header)

    @cached_property
    def stop_token(self) -> str | None:
        """The first special token after the content of a chat's last answer."""
        exchange = Conversation((Message("user", "?"), Message("assistant", ANSWER)))
        try:
            after = self.renderer.render(exchange).partition(ANSWER)[2]
        except MalformedRow:
            return None
        return match[0] if (match := self.special.search(after)) else None

    def find(self, conversation: Conversation) -> tuple[str, list[Span]]:
        """The rendered text, and the assistant's spans in it, in order. One turn may have several spans, or none."""
        indices = [index for index, message in enumerate(conversation.messages) if message.role == "assistant"]
        text, turns = self._traced(conversation)
        spans = []
        untraced = []
        headers: dict[bool, Header | None] = {}
        for turn, index in enumerate(indices, 1):
            if turn not in turns:
                untraced.append((turn, index))
            elif self.renderer.template.has_generation_tags or not turns[turn]:
                spans += turns[turn]
            else:
                after_tool = index > 0 and conversation.messages[index - 1].role == "tool"
                if after_tool not in headers:
                    headers[after_tool] = self._header_in(conversation, after_tool)
                if header := headers[after_tool]:
                    spans += self._without_header(text, turns[turn], header)
                else:
                    untraced.append((turn, index))
        if len(untraced) * (len(conversation.messages) + len(text) // 1000) > MAX_COMPARED_MESSAGES:
            raise MalformedRow(
                "the chat is too long for a template that does not write each message in a loop over the messages. "
                "Split the chat, or put {% generation %} tags around the assistant's text in the template"
            )
        spans += [self._by_comparison(conversation, text, turn, index) for turn, index in untraced]
        return text, sorted(span for span in spans if span.start < span.end)

    def _traced(self, conversation: Conversation) -> tuple[str, dict[int, list[Span]]]:
        """The rendered text, and the spans, headers included, of each turn that tracing accounts for."""
        template = self.renderer.template
        variables = self.renderer.variables(conversation)
        count = sum(message.role == "assistant" for message in conversation.messages)
        spans_of = _tagged_spans if template.has_generation_tags else _visit_spans
        trace = template.trace(variables)
        spans = list(spans_of(trace, count))
        if template.has_captured_marks and len({span.turn for span in spans}) < count:
            deeper = template.trace(variables, mark_captured=True)
            if deeper.text == trace.text:
                trace = deeper
                spans = list(spans_of(trace, count))
        if not spans or trace.rebuilt_turns not in (0, count):  # The template has merged or added messages.
            return trace.text, {}
        turns: dict[int, list[Span]] = defaultdict(list, {turn: [] for turn in trace.visited})
        for span in spans:
            turns[span.turn].append(span)
        return trace.text, turns

    def _without_header(self, text: str, spans: list[Span], header: Header) -> list[Span]:
        first, *others = spans
        spans = [first._replace(start=first.start + header.length_in(text, first)), *others]
        return [*spans[:-1], spans[-1]._replace(end=self._end_of(text, spans[-1]))]

    def _end_of(self, text: str, span: Span) -> int:
        """Where a turn ends: after its end token, which the template may write after it has left the message."""
        stripped = text[span.start : span.end].rstrip()
        has_end_token = stripped.endswith(self.special_tokens)
        following = self.special.match(text, _after_spaces(text, span.end))
        if following and following[0] in (self.eos_token, self.stop_token):
            ends_chat = _after_spaces(text, following.end()) == len(text)
            if ends_chat or not has_end_token:
                return following.end()
        return span.start + len(stripped) if has_end_token else span.end

    def _header_in(self, conversation: Conversation, after_tool: bool) -> Header | None:
        arguments = json.dumps(dict(conversation.template_arguments), default=str)
        context = (conversation.messages[0].role == "system", bool(conversation.tools), arguments)
        return self._header(after_tool, *context) or self._header(False, *context)

    def _probe_header(self, after_tool: bool, has_system: bool, has_tools: bool, arguments: str) -> Header | None:
        """The header of an answer to a user or a tool, or None if the template does not render the probe."""
        messages = [Message("system", "Help.")] if has_system else []
        if after_tool:
            result = Message("tool", QUESTION, extra={"name": PROBE_CALL.name})
            messages += [Message("user", "?"), Message("assistant", tool_calls=(PROBE_CALL,)), result]
        else:
            messages.append(Message("user", QUESTION))
        prompt = Conversation(tuple(messages), (PROBE_TOOL,) if has_tools else (), json.loads(arguments))
        # The answer is not the last one, since some templates add to that, for example an empty `<think>` block.
        messages += [Message("assistant", ANSWER), Message("user", "?"), Message("assistant", "!")]
        try:
            prompt_text = self.renderer.render(prompt, add_generation_prompt=True)
            has_generation_prompt = prompt_text != self.renderer.render(prompt)
            text, turns = self._traced(replace(prompt, messages=tuple(messages)))
        except MalformedRow:
            return None
        spans = turns.get(2 if after_tool else 1)
        if not spans or ANSWER not in text[spans[0].start : spans[0].end]:
            return None
        before_answer = text[spans[0].start : text.index(ANSWER, spans[0].start)]
        # Both renderings are read from the question on, since a template may move the tools to the last user turn.
        question_end = text[: spans[0].start].rpartition(QUESTION)[2]
        prompt_end = prompt_text.rpartition(QUESTION)[2]
        generation_prompt = ""
        if has_generation_prompt and prompt_end.startswith(question_end):
            generation_prompt = prompt_end[len(question_end) :]
        if before_answer.isspace() or (generation_prompt.strip() and before_answer.startswith(generation_prompt)):
            return Header(generation_prompt, generation_prompt)
        return Header(generation_prompt if generation_prompt.strip() else "", before_answer)

    def _by_comparison(self, conversation: Conversation, text: str, turn: int, index: int) -> Span:
        """A turn that tracing missed: the text that changes when the message is replaced, and its end token."""
        messages = list(conversation.messages)
        messages[index] = Message("assistant", ANSWER)
        other = self.renderer.render(replace(conversation, messages=tuple(messages)))
        if other == text:
            return Span(0, 0, turn)
        start = _common_prefix(text, other)
        end = len(text) - _common_prefix(text[start:][::-1], other[start:][::-1])
        following = self.special.match(text, _after_spaces(text, end))
        return Span(start, following.end() if following else end, turn)


def _visit_spans(trace: "Trace", count: int) -> Iterator[Span]:
    """The stretches of text that were written during visits to assistant messages, except the blank ones."""
    spans: list[Span] = []
    for start, end, turn, _ in trace.pieces:
        if turn and spans and (spans[-1].end, spans[-1].turn) == (start, turn):
            spans[-1] = Span(spans[-1].start, end, turn)
        elif turn and turn <= count:
            spans.append(Span(start, end, turn))
    return (span for span in spans if _after_spaces(trace.text, span.start) < span.end)


def _tagged_spans(trace: "Trace", count: int) -> Iterator[Span]:
    """The `{% generation %}` blocks. One outside the loop is the next turn, and one in a user's visit the previous."""
    turn = block = 0
    for piece in trace.pieces:
        if piece.turn:
            turn = piece.turn
        elif piece.turn is None and piece.generation > block:
            turn += 1
        if piece.generation:
            block = piece.generation
            yield Span(piece.start, piece.end, min(max(turn, 1), count))


def _after_spaces(text: str, start: int) -> int:
    return match.end() if (match := SPACES.match(text, start)) else start


def _common_prefix(one: str, other: str) -> int:
    """The length of the strings' common prefix."""
    length = min(len(one), len(other))
    codes = [np.frombuffer(text[:length].encode("utf-32-le"), np.uint32) for text in (one, other)]
    differs = codes[0] != codes[1]
    return int(differs.argmax()) if differs.any() else length
