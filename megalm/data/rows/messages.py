"""Reads chat messages as OpenAI, ShareGPT and transformers write them."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

from megalm.data.readers.json import kind_of
from megalm.data.rows.conversation import Message, ToolCall
from megalm.data.rows.encode import MalformedRow
from megalm.data.rows.fields import decoded, list_of, text_of

CALL_ROLES = ("function_call", "tool_call")  # ShareGPT's assistant turns whose text is a tool call, as JSON.
ROLES = {
    "system": "system",
    "developer": "developer",
    **dict.fromkeys(("user", "human"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model", "ai", *CALL_ROLES), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "function_response", "tool_response"), "tool"),
}
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
# The keys that keep a message out of the loss, each with the value that does so.
MASK_KEYS = {"weight": 0, "loss": 0, "train": 0, "training": 0, "masked": 1}
READ_KEYS = {"role", "from", "content", "value", "tool_calls", "function_call", *REASONING_KEYS, *MASK_KEYS}

QUOTE = "[\"'\u201c\u201d\u2018\u2019]"  # Python writes single quotes, and a spreadsheet may curl them.
OBJECT_START = re.compile(r"\s*+\[?\s*+\{")
KNOWN_ROLE = re.compile(rf"{QUOTE}(?:role|from){QUOTE}\s*:\s*{QUOTE}(?:{'|'.join(ROLES)}){QUOTE}", re.IGNORECASE)
BODY_KEY = re.compile(rf"{QUOTE}(?:content|value|tool_calls|function_call){QUOTE}\s*:")
Warn = Callable[[str], None]


class Turn(NamedTuple):
    message: Message
    entry: dict[str, Any]  # The row's own object, with a standard role and text content. A reward function gets it.


def text_turn(role: str, text: str) -> Turn:
    return Turn(Message(role, text), {"role": role, "content": text})


def spells_messages(text: str) -> bool:
    """Whether the text is a message or a list of messages in JSON, or a broken attempt at that."""
    if not (OBJECT_START.match(text) and KNOWN_ROLE.search(text) and BODY_KEY.search(text)):
        return False
    try:
        value = json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return True
    entries = value if isinstance(value, list) else [value]
    return all(isinstance(entry, dict) and ("role" in entry or "from" in entry) for entry in entries)


def read_messages(value: Any, column: str, warn: Warn) -> list[Turn]:
    """`value` is a list of messages or one message, or JSON text of either."""
    turns = []
    for number, entry in enumerate(objects_of(value, column), 1):
        try:
            turns.append(_read_message(entry, warn))
        except MalformedRow as error:
            raise MalformedRow(f"message {number} of {column!r} {error}") from None
    if not turns:
        raise MalformedRow(f"{column!r} has no messages")
    return turns


def objects_of(value: Any, name: str) -> list[Any]:
    """A list, in which one object may stand alone."""
    value = decoded(value, name)
    return [value] if isinstance(value, dict) else list_of(value, name)


def _read_message(given: Any, warn: Warn) -> Turn:
    """Reads one message. The caller puts "message 2 of 'messages'" before any error's text."""
    if not isinstance(given, dict):
        raise MalformedRow("is not an object with a role and content")
    entry = {key: value for key, value in given.items() if value is not None}
    name = entry.get("role", entry.get("from"))
    content = entry.get("content", entry.get("value"))
    calls = entry.get("tool_calls") or entry.get("function_call") or []
    if not isinstance(name, str) or (content is None and not entry.keys() & {"tool_calls", "function_call"}):
        raise MalformedRow("needs text under both 'role' and 'content'")
    spelling = name.strip().lower()
    role = ROLES.get(spelling, name)
    if spelling not in ROLES:
        remedy = "Rename it to system, developer, user, assistant or tool"
        warn(f"the role {name[:40]!r} is unknown, so its messages are context and never an answer. {remedy}")
    if spelling in CALL_ROLES and not calls:
        calls, content = content, None
    if calls and role != "assistant":
        raise MalformedRow(f"has tool calls and the role {name[:40]!r}. Only the assistant calls tools")
    try:
        text, thoughts = _read_content(content, role)
        thoughts += [text_of(entry[key], key) for key in REASONING_KEYS if key in entry]
        tool_calls = tuple(_read_call(call, warn) for call in objects_of(calls, "tool_calls"))
    except MalformedRow as error:
        raise MalformedRow(f"cannot be read: {error}") from None
    reasoning = "\n".join(dict.fromkeys(filter(None, thoughts))) if thoughts else None
    extra = {key: value for key, value in entry.items() if key not in READ_KEYS}
    message = Message(role, text, reasoning, tool_calls, _is_trained(entry, role, warn), extra)
    if "role" not in entry:
        entry = {"role": role, "content": text} | ({"tool_calls": decoded(calls, "tool_calls")} if calls else {})
    return Turn(message, entry | {"role": role, "content": text})


def _read_content(content: Any, role: str) -> tuple[str, list[str]]:
    """The content's text, and any reasoning among its parts."""
    if content is None or isinstance(content, str):
        return text_of(content or "", "content"), []
    parts = content if isinstance(content, list) else [content]
    is_text = [isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts]
    if role == "tool" and not (isinstance(content, list) and any(is_text)):  # A tool's result may be any JSON value.
        return text_of(json.dumps(content, ensure_ascii=False, default=str), "content"), []
    texts: list[str] = []
    thoughts: list[str] = []
    for part, has_text in zip(parts, is_text, strict=True):
        kind = part.get("type") if isinstance(part, dict) else None
        if kind in REASONING_KEYS:
            thoughts.append(text_of(part.get(kind) or part.get("text") or "", kind))
        elif has_text and (part["text"] or kind in (None, "text", "input_text", "output_text")):
            texts.append(text_of(part["text"], "content"))
        else:
            found = f"a part of the type {str(kind)[:40]!r}" if kind else kind_of(part)
            raise MalformedRow(f"'content' holds {found}, and only text can be used. Remove it, or write it as text")
    return "".join(texts), thoughts


def _read_call(call: Any, warn: Warn) -> ToolCall:
    call = decoded(call, "tool_calls")
    function = decoded(call.get("function") or call, "function") if isinstance(call, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise MalformedRow("a tool call needs a 'name', and its 'arguments'")
    given = (function[key] for key in ("arguments", "parameters", "args", "input") if function.get(key) is not None)
    arguments: Any = next(given, {})
    if isinstance(arguments, str):
        try:
            arguments = decoded(arguments.strip() or "{}", "arguments")
        except MalformedRow:
            warn("a tool call's 'arguments' are text that is not JSON, and stay text. Write them as a JSON object")
    return ToolCall(function["name"], arguments, None if call.get("id") is None else str(call["id"]))


def _is_trained(entry: dict[str, Any], role: str, warn: Warn) -> bool:
    marks = {key: entry[key] for key in MASK_KEYS if key in entry}
    for key, value in marks.items():
        if value not in (0, 1):
            raise MalformedRow(f"has the {key!r} {value!r:.40}. Use 0 or 1: a turn is either in the loss or not")
        if value != MASK_KEYS[key] and role != "assistant":
            remedy = "Remove it; --loss-on all trains on every token"
            warn(f"{key!r} has no effect on a message that is not the assistant's. {remedy}")
    return all(value != MASK_KEYS[key] for key, value in marks.items())
