"""Reads and checks the fields of a row, for the tasks' encoders."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from megalm.data.readers.json import kind_of
from megalm.data.readers.row import missing_keys
from megalm.data.readers.streams import is_unicode
from megalm.data.rows.encode import MalformedRow


def field_of(fields: Mapping[str, Any], name: str) -> Any:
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


def is_missing(value: Any) -> bool:
    """Null, an empty CSV cell, or the NaN that pandas writes for either."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def decoded(value: Any, name: str) -> Any:
    """Parses text as JSON, which is how a CSV cell holds a list or an object. Other values are returned as they are."""
    try:
        return json.loads(value, strict=False) if isinstance(value, str) else value
    except (ValueError, RecursionError):
        advice = "Write it as `json.dumps` does, with straight double quotes"
        raise MalformedRow(f"{name!r} holds text that is not valid JSON. {advice}") from None


def list_of(value: Any, name: str) -> list[Any]:
    if not isinstance(value := decoded(value, name), list):
        raise MalformedRow(f"{name!r} holds {kind_of(value)}, not a list")
    return value


def object_of(value: Any, name: str) -> dict[str, Any]:
    if not isinstance(value := decoded(value, name), dict):
        raise MalformedRow(f"{name!r} holds {kind_of(value)}, not a JSON object")
    return value


def without_nulls(value: Any) -> Any:
    """Removes the null keys of nested objects. Arrow gives each object every key that any row's has."""
    if isinstance(value, list):
        if value and all(isinstance(entry, tuple) for entry in value):  # An Arrow map is a list of pairs.
            return without_nulls(dict(value))
        return [without_nulls(entry) for entry in value]
    if isinstance(value, dict):
        return {key: without_nulls(entry) for key, entry in value.items() if entry is not None}
    return value


def integers_of(fields: Mapping[str, Any], name: str) -> np.ndarray:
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
