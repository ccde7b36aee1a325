"""Finds what a template leaves out, by rendering a copy of the conversation with a unique marker in every field."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from megalm.data.rows.conversation import Conversation, Message, ToolCall

# A marker is these digits and eight more. Digits survive `tojson`, `trim`, `lower` and escaping.
MARKER_PREFIX = "80417296350271"
MARKER = re.compile(MARKER_PREFIX + r"(\d{8})")
THINK_TAG = re.compile("(</?think>)")
# A marker goes after a text's leading spaces and tags, which templates trim and test.
LEADING_TAGS = re.compile(r"(?:\s+|<[^<>]{1,40}>){0,16}")
MAX_THINK_TAGS = 16  # Text after this many tags in one message shares a marker.

OTHER_TEMPLATE = "Give a --chat-template that renders them, such as chatml"
REMEDIES = {
    "system prompt": "Move it into the first user message, or give a --chat-template that renders it, such as chatml",
    "reasoning": (
        "Give a --chat-template that keeps all reasoning, such as chatml. If the template keeps only the reasoning "
        "after the last user message, as Qwen3's does, you can also write one row for each answer"
    ),
}


@dataclass(frozen=True)
class Dropped:
    """A kind of thing in a conversation that leaves no trace in the rendered text."""

    field: str  # Such as "tool calls", "reasoning" or "template argument 'enable_thinking'".
    remedy: str  # A sentence without its final full stop.


def dropped_fields(conversation: Conversation, render: Callable[[Conversation], str]) -> list[Dropped]:
    markers = _Markers()
    tools = tuple(markers.in_tool(tool) for tool in conversation.tools)
    messages = tuple(map(markers.in_message, conversation.messages))
    found = set(map(int, MARKER.findall(render(replace(conversation, messages=messages, tools=tools)))))
    missing = dict.fromkeys(field for number, field in enumerate(markers.fields) if number not in found)
    return [Dropped(field, REMEDIES.get(field, OTHER_TEMPLATE)) for field in missing]


class _Markers:
    """Adds markers, and remembers the field of each. Blank text gets none, since it has nothing to lose."""

    def __init__(self) -> None:
        self.fields: list[str] = []

    def new(self, field: str) -> str:
        self.fields.append(field)
        return f"{MARKER_PREFIX}{len(self.fields) - 1:08d}"

    def in_text(self, text: str, field: str) -> str:
        if not text or text.isspace():
            return text
        start = match.end() if (match := LEADING_TAGS.match(text)) else 0
        return text[:start] + self.new(field) + text[start:]

    def in_message(self, message: Message) -> Message:
        return replace(
            message,
            content=self.in_content(message),
            reasoning=message.reasoning and self.in_text(message.reasoning, "reasoning"),
            tool_calls=tuple(map(self.in_call, message.tool_calls)),
        )

    def in_content(self, message: Message) -> str:
        """Templates split content at `<think>` tags and keep some of the parts, so each part gets its own marker."""
        field = {"system": "system prompt", "tool": "tool results"}.get(message.role, f"{message.role} messages")
        if message.role == "assistant" and message.tool_calls:
            field = "text beside tool calls"
        parts = THINK_TAG.split(message.content, MAX_THINK_TAGS)
        for index in range(0, len(parts), 2):
            is_reasoning = message.role == "assistant" and "</think>" in parts[index + 1 :: 2]
            parts[index] = self.in_text(parts[index], "reasoning" if is_reasoning else field)
        return "".join(parts)

    def in_call(self, call: ToolCall) -> ToolCall:
        arguments = call.arguments
        if isinstance(arguments, str):
            arguments = self.in_text(arguments, "tool calls")
        elif isinstance(arguments, Mapping) and arguments:
            # A template may write all arguments, or only one that it knows by name, such as `code`.
            marker = self.new("tool calls")
            arguments = {key: value + marker if isinstance(value, str) else value for key, value in arguments.items()}
            arguments[marker] = marker
        elif arguments:
            arguments = [arguments, self.new("tool calls")]
        return replace(call, name=call.name + self.new("tool calls"), arguments=arguments)

    def in_tool(self, tool: Any) -> Any:
        if not isinstance(tool, Mapping):
            return f"{tool}{self.new('tools')}"
        if isinstance(tool.get("function"), Mapping):
            return {**tool, "function": self.in_tool(tool["function"])}
        return {**tool, "name": f"{tool.get('name', '')}{self.new('tools')}"}
