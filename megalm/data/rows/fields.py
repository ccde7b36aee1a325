"""Reads and checks the fields of a row, for the tasks' encoders."""

import json
from typing import Any

import numpy as np

from megalm.data.readers.json import kind_of
from megalm.data.readers.row import missing_keys
from megalm.data.readers.streams import is_unicode
from megalm.data.rows.encode import Fields, MalformedRow

Message = dict[str, Any]
SHAREGPT_ROLES = {"human": "user", "gpt": "assistant"}
SHOWN_CHARACTERS = 300


def field_of(fields: Fields, name: str) -> Any:
    if name not in fields:
        raise MalformedRow(f"{missing_keys([name], fields)}. --columns {name}=THEIRS renames one")
    return fields[name]


def text_of(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise MalformedRow(f"{name!r} holds {kind_of(value)}, not text")
    if not is_unicode(value):
        raise MalformedRow(
            f"{name!r} is not valid Unicode: it has half of a surrogate pair, or bytes that are not UTF-8"
        )
    return value


def list_of(value: Any, name: str) -> list[Any]:
    """A list, or JSON text of one, which is how a CSV cell holds a list."""
    if isinstance(value, str):
        try:
            value = json.loads(value, strict=False)
        except (ValueError, RecursionError):
            raise MalformedRow(f"{name!r} holds text that is not a JSON list") from None
    if not isinstance(value, list):
        raise MalformedRow(f"{name!r} holds {kind_of(value)}, not a list")
    return value


def messages_of(value: Any, name: str) -> list[Message]:
    """Chat messages, each with a `role` and text `content`. Null keys, which Arrow tables add, are dropped."""
    messages = []
    for number, entry in enumerate(list_of(value, name), 1):
        where = f"message {number} of {name!r}"
        if not isinstance(entry, dict):
            raise MalformedRow(f"{where} is not an object with a role and content")
        message = {key: item for key, item in entry.items() if item is not None}
        if "role" not in message and isinstance(message.get("from"), str):
            message = {"role": SHAREGPT_ROLES.get(message["from"], message["from"]), "content": message.get("value")}
        content = message.get("content", "" if "tool_calls" in message else None)
        if isinstance(content, list) and all(isinstance(p, dict) and isinstance(p.get("text"), str) for p in content):
            content = "".join(part["text"] for part in content)
        if not (isinstance(message.get("role"), str) and isinstance(content, str)):
            raise MalformedRow(f"{where} needs text under both 'role' and 'content'")
        messages.append(message | {"content": content})
    if not messages:
        raise MalformedRow(f"{name!r} has no messages")
    return messages


def integers_of(fields: Fields, name: str) -> np.ndarray:
    entries = list_of(field_of(fields, name), name)
    if not set(map(type, entries)) <= {int, bool} or (entries and max(max(entries), -min(entries)) >= 2**31):
        raise MalformedRow(f"{name!r} must be a list of whole numbers below 2**31")
    return np.array(entries, np.int64)


def real_span(tokens: np.ndarray, pad: int | None, eod: int | None) -> slice:
    """The slice of `tokens` without left and right padding. A pad id in the middle is kept.

    If the pad token is also the end token, the first one on the right is kept as the text's end token.
    """
    real = np.flatnonzero(tokens != pad) if pad is not None else np.arange(len(tokens))
    if not len(real):
        return slice(0, 0)
    return slice(int(real[0]), int(real[-1]) + 1 + (pad is not None and pad == eod))


def shortened(text: str) -> str:
    """The start and end of `text` on one line, for the log."""
    half = SHOWN_CHARACTERS // 2
    return repr(text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]} ... {text[-half:]}")[1:-1]
