"""Tells an unused column that holds content from one that holds metadata, such as an id or a source."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Any

from megalm.data.rows.conversation import Conversation, Message
from megalm.data.rows.fields import is_missing
from megalm.data.rows.messages import spells_messages

# Names of columns that belong in a prompt, and of those that belong in an answer or change its loss.
PROMPT_NAMES = re.compile(
    r"(prompt|instruction|input|context|question|query|problem|text|content|system|history|message|conversation|dialog"
    r"|dialogue|chat|tool|function|chat_template_kwarg|document|passage|paragraph|article|background|hint|choice"
    r"|option|image|audio|video|system_prompt|system_message)s?"
)
ANSWER_NAMES = re.compile(
    r"(completion|output|response|answer|reply|chosen|rejected|solution|target|summary|reasoning|reasoning_content"
    r"|thinking|thought|cot|analysis|rationale|explanation|refusal|tool_call|function_call|weight|margin)s?"
)
METADATA_WORDS = re.compile(
    r"(id|uid|uuid|hash|source|origin|dataset|url|link|path|file|title|author|licen[cs]e|copyright|citation|note"
    r"|comment|meta|metadata|info|tag|topic|category|keyword)s?"
)
PROSE_WORDS = 20  # Text with more words is content, unless its column's name says that it is metadata.
# A space, or two characters of Thai, Japanese or Chinese, which are written without spaces.
WORD_BREAK = re.compile(" |[\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff]{2}")
# Values that ask for what happens anyway.
NEUTRAL = {"weight": ("1", "1.0"), "margin": ("0", "0.0")}
EMPTY = ("", "[]", "{}", "null")
QUOTED_NAME = re.compile(r"""["']name["']\s*:\s*["']([^"']*)""")


def looks_like_content(name: str, value: Any, prompts_only: bool) -> bool:
    """With `prompts_only`, a column that holds an answer does not count."""
    if is_missing(value) or value in ([], {}) or (isinstance(value, str) and value.strip() in EMPTY):
        return False
    words = re.split(r"[\W_]+", name.lower())
    name = "_".join(words)
    # `user_prompt` is content, but `score_chosen` and `model_response`, with a number or a name, are not.
    names = [name, words[-1]] if isinstance(value, str) and WORD_BREAK.search(value) else [name]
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
        is_prose = any(islice(WORD_BREAK.finditer(value), PROSE_WORDS - 1, None)) and value[0] not in "[{"
        return is_prose or spells_messages(value)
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
    roles = ("assistant",) if name in ("input", "context", "system", "system_prompt") else ()
    text = value.strip()
    return any(text in part for m in messages if m.role not in roles for part in (m.content, m.reasoning or ""))


def system_lists_tools(conversation: Conversation) -> bool:
    """Whether the system message spells out every tool's schema itself, as in the Hermes data sets."""
    first = conversation.messages[0]
    if not (conversation.tools and first.role == "system" and "parameters" in first.content):
        return False
    functions = (tool["function"] if isinstance(tool.get("function"), dict) else tool for tool in conversation.tools)
    quoted = set(QUOTED_NAME.findall(first.content))
    return all(str(function.get("name")) in quoted for function in functions)
