"""What `score` and `data select` share: inputs that can be read again, and whole rows written as JSON Lines."""

import base64
import json
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from megalm.config.preprocess import ReadFlags
from megalm.data.text.formats import COMPRESSED, EXTENSIONS
from megalm.data.text.inputs import Input, list_inputs
from megalm.errors import UserError


def checked_inputs(names: Sequence[str], flags: ReadFlags, output: Path, overwrite: bool) -> list[Input]:
    """The inputs, once it is sure that writing `output` loses nothing."""
    inputs, suffix = list_inputs(names, flags), output.suffix.lower()
    if output.exists() and not output.is_file():
        raise UserError(f"--output {output} is a folder or a device. Name a file, such as rows.jsonl.")
    if suffix in COMPRESSED or EXTENSIONS.get(suffix, "jsonl") != "jsonl":
        raise UserError(f"--output is written as plain JSON Lines, not {suffix}. End its name with .jsonl.")
    for source in inputs:
        if not source.on_hub and source.size() is None:
            raise UserError(f"{source.name} is a pipe, but the input is read more than once. Save it as a file.")
        if not source.on_hub and output.exists() and os.path.samefile(source.name, output):
            raise UserError(f"--output {output} is also an input. Name another file, outside the input's folder.")
    if output.exists() and not overwrite:
        raise UserError(f"{output} already exists. Add --overwrite to replace it.")
    return inputs


def line_of(fields: dict[str, Any]) -> bytes:
    try:
        return json.dumps(fields, ensure_ascii=False, default=_as_text).encode() + b"\n"
    except UnicodeEncodeError:  # Half of a surrogate pair can only be written as an escape.
        return json.dumps(fields, default=_as_text).encode() + b"\n"


def _as_text(value: Any) -> str:
    """For what a table has and JSON has not: dates, decimals and bytes."""
    if not isinstance(value, bytes):
        return str(value.isoformat() if hasattr(value, "isoformat") else value)
    try:
        return value.decode()
    except UnicodeDecodeError:
        return base64.b64encode(value).decode()
