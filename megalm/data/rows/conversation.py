"""A chat in one typed form, whichever form its row had."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: Any  # Parsed JSON, normally an object. Text only if the row's text was not JSON.
    id: str | None = None


@dataclass(frozen=True)
class Message:
    role: str  # system, developer, user, assistant or tool.
    content: str = ""
    reasoning: str | None = None
    tool_calls: tuple[ToolCall, ...] = ()
    trained: bool = True  # False for an assistant turn that is only context, as with "weight": 0.
    extra: Mapping[str, Any] = field(default_factory=dict)  # Other keys for the template, such as tool_call_id.


@dataclass(frozen=True)
class Conversation:
    messages: tuple[Message, ...]
    tools: tuple[Any, ...] = ()  # The tools' JSON schemas.
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # Such as enable_thinking.
