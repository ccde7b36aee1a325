"""Turns a conversation into the messages that Jinja gets: transformers' form, adapted where a template needs it."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import count, product
from typing import Any, NamedTuple

from megalm.data.rows.conversation import Conversation, Message, ToolCall
from megalm.data.rows.encode import MalformedRow

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
# Each pattern matches the tool call ids that are kept, and other ids are replaced. None leaves all ids alone.
ID_PATTERNS = (None, re.compile(".+", re.DOTALL), re.compile("[a-zA-Z0-9]{9}"))

PROBE_CALL = ToolCall("probe_function", {"probe_key": "probe_value"})
PROBE_TOOL = {
    "type": "function",
    "function": {
        "name": PROBE_CALL.name,
        "description": "A function.",
        "parameters": {
            "type": "object",
            "properties": {"probe_key": {"type": "string", "description": "A key."}},
            "required": ["probe_key"],
        },
    },
}


class CallForm(NamedTuple):
    """How a template needs tool calls. The defaults are transformers' form."""

    null_content: bool = False  # A turn with only tool calls has the content None, as for DeepSeek-R1's.
    text_arguments: bool = False  # Arguments are JSON text and not an object, as for DeepSeek's.
    id_pattern: re.Pattern[str] | None = None  # Every call and result has such an id, as for Mistral's.
    result_names: bool = False  # Every tool result has the name of its function. Needs an `id_pattern`.


def find_call_form(render: Callable[[Conversation, CallForm], str]) -> CallForm:
    """The first form in which a template writes a probe's tool calls, and not as Python's `repr` of the arguments."""
    messages = []
    for call_id, name in (("call_with_a_long_id", PROBE_CALL.name), (None, None)):
        messages += [
            Message("user", "Call it."),
            Message("assistant", tool_calls=(replace(PROBE_CALL, id=call_id),)),
            Message("tool", "Called.", extra={"name": name, "tool_call_id": call_id}),
            Message("assistant", "Done."),
        ]
    probe = Conversation(tuple(messages), (PROBE_TOOL,))
    for options in product((False, True), (False, True), ID_PATTERNS, (False, True)):
        form = CallForm(*options)
        try:
            text = render(probe, form)
        except MalformedRow:
            continue
        quoted_twice = json.dumps(json.dumps(PROBE_CALL.arguments)) in text
        if "probe_value" in text and repr(PROBE_CALL.arguments) not in text and not quoted_twice:
            return form
    return CallForm()


def template_messages(messages: Sequence[Message], form: CallForm) -> list[dict[str, Any]]:
    if form.id_pattern:
        messages = list(_with_ids(messages, form.id_pattern))
    if form.id_pattern and form.result_names:
        messages = list(_with_result_names(messages))
    entries = []
    for message in messages:
        entry: dict[str, Any] = {"role": message.role, "content": message.content}
        if message.reasoning is not None:
            entry |= dict.fromkeys(REASONING_KEYS, message.reasoning)
        if message.tool_calls:
            entry["tool_calls"] = [_template_call(call, form) for call in message.tool_calls]
            if form.null_content and not message.content:
                entry["content"] = None
        entries.append(entry | {key: value for key, value in message.extra.items() if _is_new(key, value, entry)})
    return entries


def _is_new(key: str, value: Any, entry: dict[str, Any]) -> bool:
    return value is not None and key not in entry


def _template_call(call: ToolCall, form: CallForm) -> dict[str, Any]:
    arguments = call.arguments
    if form.text_arguments and not isinstance(arguments, str):
        arguments = json.dumps(arguments, ensure_ascii=False)
    entry = {"type": "function", "function": {"name": call.name, "arguments": arguments}}
    return entry if call.id is None else {"id": call.id} | entry


def _with_ids(messages: Sequence[Message], pattern: re.Pattern[str]) -> Iterator[Message]:
    """Replaces ids that are missing or do not match. A result without an id answers the first unanswered call."""
    numbers = count(1)
    replaced: dict[str, str] = {}
    unanswered: deque[str] = deque()
    answered: set[str] = set()

    def valid_id(given: Any) -> str:
        if given is None or given == "":
            return f"call{next(numbers):05d}"
        given = str(given)
        if given not in replaced:
            replaced[given] = given if pattern.fullmatch(given) else valid_id(None)
        return replaced[given]

    for message in messages:
        if message.tool_calls:
            calls = tuple(replace(call, id=valid_id(call.id)) for call in message.tool_calls)
            unanswered = deque(str(call.id) for call in calls)
            answered = set()
            message = replace(message, tool_calls=calls)
        elif message.role == "tool":
            while unanswered and unanswered[0] in answered:
                unanswered.popleft()
            given = message.extra.get("tool_call_id")
            call_id = unanswered[0] if unanswered and str(given) not in replaced else valid_id(given)
            answered.add(call_id)
            message = replace(message, extra={**message.extra, "tool_call_id": call_id})
        yield message


def _with_result_names(messages: Sequence[Message]) -> Iterator[Message]:
    names: dict[str | None, str] = {}
    for message in messages:
        names |= {call.id: call.name for call in message.tool_calls}
        if message.role == "tool" and not message.extra.get("name"):
            message = replace(message, extra={**message.extra, "name": names.get(message.extra["tool_call_id"])})
        yield message
