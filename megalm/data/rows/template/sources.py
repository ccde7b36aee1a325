"""Where a chat template's text comes from: this package, a file, or a tokenizer's configuration."""

import json
from collections.abc import Mapping
from importlib.resources import files
from pathlib import Path
from typing import Any

from megalm.errors import UserError

# The templates that this package ships as NAME.jinja, each with the special tokens that it needs.
SHIPPED = {"chatml": ("<|im_start|>", "<|im_end|>")}


def read_template(name: str) -> str:
    """Reads --chat-template: chatml, a Jinja file, or a JSON file with a `chat_template`."""
    if name.lower() in SHIPPED:
        return (files(__package__) / f"{name.lower()}.jinja").read_text("utf-8")
    try:
        content = Path(name).expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
        if not text.strip():
            raise UserError(f"--chat-template {name} is empty. Give a Jinja template, or chatml.")
        return _combined(named_templates(json.loads(text)["chat_template"])) if name.lower().endswith(".json") else text
    except OSError as error:
        raise UserError(f"cannot read --chat-template {name}: {error.strerror}. Give a file, or chatml.") from None
    except json.JSONDecodeError as error:
        raise UserError(f"--chat-template {name} is not valid JSON at line {error.lineno}: {error.msg}.") from None
    except (ValueError, KeyError, TypeError, RecursionError):
        raise UserError(f"--chat-template {name} is neither Jinja in UTF-8 nor JSON with a chat_template.") from None


def special_tokens_of(template_text: str) -> tuple[str, ...]:
    """The special tokens that a tokenizer needs for a shipped template. Other templates get none."""
    return next((tokens for name, tokens in SHIPPED.items() if read_template(name) == template_text), ())


def named_templates(setting: Any) -> dict[str, str]:
    """The `default` and `tool_use` templates in a tokenizer's `chat_template`, which may hold several by name."""
    if isinstance(setting, list):
        setting = {entry["name"]: entry["template"] for entry in setting}
    named = setting if isinstance(setting, Mapping) else {"default": setting}
    return {name: str(named[name]) for name in ("default", "tool_use") if named.get(name)}


def _combined(templates: Mapping[str, str]) -> str:
    """One template that renders as `tool_use` when there are tools, and as `default` otherwise."""
    if "tool_use" not in templates:
        return templates["default"]
    # Jinja drops a template's last newline, and the newline after a block tag. `+` keeps the spaces before a tag.
    tool_use, default = (templates[name].removesuffix("\n") for name in ("tool_use", "default"))
    return "{% if tools %}\n" + tool_use + "{%+ else %}\n" + default + "{%+ endif %}"
