"""Tells an unused column that holds content from one that holds metadata, such as an id or a source."""

import re
from collections.abc import Sequence
from typing import Any

from megalm.data.rows.conversation import Message
from megalm.data.rows.fields import is_missing
from megalm.data.rows.messages import spells_messages

# Names of columns that belong in a prompt, and of those that belong in an answer or change its loss.
PROMPT_NAMES = re.compile(
    r"(prompt|instruction|input|context|question|query|problem|text|content|system|history|message|conversation|dialog"
    r"|dialogue|chat|tool|function|chat_template_kwarg|document|passage|paragraph|article|background|hint|choice"
    r"|option|image|audio|video)s?"
)
ANSWER_NAMES = re.compile(
    r"(completion|output|response|answer|reply|chosen|rejected|solution|target|summary|reasoning|reasoning_content"
    r"|thinking|thought|cot|analysis|rationale|explanation|refusal|tool_call|function_call|weight|margin)s?"
)
METADATA_WORDS = re.compile(
    r"(id|uid|uuid|hash|source|origin|dataset|url|link|path|file|title|author|licen[cs]e|copyright|citation|note"
    r"|comment|meta|metadata|info|tag|topic|category|keyword)s?"
)
PROSE_SPACES = 20  # Text with this many spaces is content, unless its column's name says that it is metadata.
# Values that ask for what happens anyway.
NEUTRAL = {"weight": ("1", "1.0"), "margin": ("0", "0.0")}
EMPTY = ("", "[]", "{}", "null")


def looks_like_content(name: str, value: Any, prompts_only: bool) -> bool:
    """With `prompts_only`, a column that holds an answer does not count."""
    if is_missing(value) or value in ([], {}) or (isinstance(value, str) and value.strip() in EMPTY):
        return False
    words = re.split(r"[\W_]+", name.lower())
    name = "_".join(words)
    # `user_prompt` is content, but `score_chosen` and `model_response`, with a number or a name, are not.
    names = [name, words[-1]] if isinstance(value, str) and " " in value else [name]
    if any(map(PROMPT_NAMES.fullmatch, names)):
        return True
    if prompts_only:
        return False
    if any(map(ANSWER_NAMES.fullmatch, names)):
        return name not in NEUTRAL or str(value) not in NEUTRAL[name]
    if name == "label":  # TRL's unpaired preferences mark a bad completion as false.
        return value is False or (isinstance(value, str) and value.lower() == "false")
    if any(map(METADATA_WORDS.fullmatch, (words[0], words[-1]))):
        return False
    if isinstance(value, str):
        return spells_messages(value) or (value.count(" ") >= PROSE_SPACES and value[0] not in "[{")
    return isinstance(value, list) and isinstance(value[0], dict) and ("role" in value[0] or "from" in value[0])


def repeats(name: str, value: Any, messages: Sequence[Message]) -> bool:
    """Whether a column only repeats text of the messages. Many data sets have the prompt or the answer twice."""
    if isinstance(value, list):
        contents = {message.content for message in messages}
        texts = (entry.get("content", entry.get("value")) if isinstance(entry, dict) else entry for entry in value)
        return all(isinstance(text, str) and text in contents for text in texts)
    if not isinstance(value, str) or name in NEUTRAL:
        return False
    if name == "text" and all(message.content.strip() in value for message in messages if message.role != "user"):
        # Alpaca's `text` is the whole row in a prompt format. A user's message may be two columns, joined.
        return all(message.content.strip().partition("\n")[0] in value for message in messages)
    # An `input` that the answer happens to quote is still missing from the prompt.
    roles = ("assistant",) if name in ("input", "context", "system") else ()
    text = value.strip()
    return any(text in part for m in messages if m.role not in roles for part in (m.content, m.reasoning or ""))
