"""A tokenizer's chat template, as the tasks use it."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from megalm.data.rows.conversation import Conversation
from megalm.data.rows.encode import MalformedRow
from megalm.data.rows.template.dropped import Dropped, dropped_fields
from megalm.data.rows.template.prefix import encode_prefix, encode_prefix_with_offsets
from megalm.data.rows.template.renderer import RESERVED_VARIABLES, Renderer
from megalm.data.rows.template.sources import named_templates
from megalm.data.rows.template.spans import SpanFinder
from megalm.errors import UserError
from megalm.tokenizer.backends import NAMED_TOKENS, Tokenizer

# The limit on a chat's messages, tool calls and tools together, which bounds the time that one row takes.
MAX_ITEMS = 50_000


@dataclass(frozen=True)
class EncodedChat:
    tokens: list[int]
    turns: np.ndarray  # Each token's assistant message, counted from 1 whether it is trained or not, or else 0.
    truncated: bool


class ChatTemplate:
    """Renders and tokenizes conversations as transformers' `apply_chat_template` does. Thread-safe.

    `arguments` are variables for the template, such as `enable_thinking`; a conversation's own outrank them.
    A conversation with tools uses the tokenizer's template named `tool_use`, if it has one.
    A missing template is a UserError, but only once a chat is rendered. An error about one chat is a MalformedRow.
    A chat is refused if it has more than 50,000 messages, tool calls and tools, or if one rendering of it takes more
    than 300,000 loop iterations.
    """

    def __init__(self, tokenizer: Tokenizer, arguments: Mapping[str, Any] = MappingProxyType({})) -> None:
        self.tokenizer = tokenizer
        self.arguments = dict(arguments)
        self.sources = named_templates(tokenizer.config.get("chat_template"))  # Empty if there is no template.

    @cached_property
    def _finders(self) -> dict[str, SpanFinder]:
        """Compiled on first use, so that a broken template does not stop a command on plain text."""
        named = {name: token for name in NAMED_TOKENS if (token := self.tokenizer.config.get(name))}
        special = {*self.tokenizer.special_tokens(), *named.values()}
        return {
            name: SpanFinder(Renderer(source, named | self.arguments), special, named.get("eos_token"))
            for name, source in self.sources.items()
        }

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        return self._finder(conversation).renderer.render(conversation, add_generation_prompt)

    def prompt_tokens(self, conversation: Conversation, max_tokens: int | None = None) -> list[int]:
        """The ids of the conversation with the generation prompt, or the first `max_tokens` of them."""
        return encode_prefix(self.tokenizer, self.render(conversation, add_generation_prompt=True), max_tokens)[0]

    def encode(self, conversation: Conversation, max_tokens: int | None = None) -> EncodedChat:
        """The conversation's first `max_tokens` ids, and the assistant turn of each.

        With `{% generation %}` tags, a turn is exactly the text inside them. Otherwise it runs from the end of the
        generation prompt through the end token, with its reasoning and tool calls, and without tool results.
        A token that lies partly in a turn belongs to it.
        """
        text, spans = self._finder(conversation).find(conversation)
        tokens, offsets, truncated = encode_prefix_with_offsets(self.tokenizer, text, max_tokens)
        starts, ends, turns = np.array([(-1, -1, 0), *spans], np.int64).T
        # The last span that starts before each token's end.
        nearest = np.searchsorted(starts, offsets[:, 1]) - 1
        return EncodedChat(tokens, np.where(ends[nearest] > offsets[:, 0], turns[nearest], 0), truncated)

    def dropped(self, conversation: Conversation, add_generation_prompt: bool = False) -> list[Dropped]:
        """Each kind of thing in the conversation that leaves no trace in the rendered text, once."""
        renderer = self._finder(conversation).renderer
        dropped = dropped_fields(conversation, lambda marked: renderer.render(marked, add_generation_prompt))
        for name, value in {**conversation.template_arguments, **self.arguments}.items():
            if name in RESERVED_VARIABLES:
                dropped.append(Dropped(f"template argument {name!r}", "Remove it: the row itself sets that variable"))
            elif name not in renderer.template.variables and (name in self.arguments or value not in (None, "", [])):
                remedy = "Correct or remove it, or give a --chat-template that reads it"
                dropped.append(Dropped(f"template argument {name!r}", remedy))
        return dropped

    def written_end_token(self, conversation: Conversation) -> str | None:
        """An end token that an assistant's content ends with, although the template writes one after the content."""
        finder = self._finder(conversation)
        ends = [token for token in (finder.stop_token, finder.eos_token) if token in finder.special_tokens and token]
        answers = (message.content.rstrip() for message in conversation.messages if message.role == "assistant")
        written = (token for answer in answers for token in ends if answer.endswith(token))
        return next(written, None) if finder.stop_token else None

    def stop_token(self) -> int | None:
        """The special token that ends the assistant's turn, if there is a template and such a token."""
        finder = next(iter(self._finders.values()), None)
        return self.tokenizer.vocabulary.get(finder.stop_token) if finder and finder.stop_token else None

    def _finder(self, conversation: Conversation) -> SpanFinder:
        """The conversation's template. Refuses a conversation that is too large to render."""
        items = len(conversation.tools) + sum(1 + len(message.tool_calls) for message in conversation.messages)
        if items > MAX_ITEMS:
            raise MalformedRow(
                f"the chat has {items:,} messages, tool calls and tools, and the limit is {MAX_ITEMS:,}. "
                "Split it into shorter chats"
            )
        name = "tool_use" if conversation.tools and "tool_use" in self._finders else "default"
        if name not in self._finders:
            raise UserError(
                "the rows are chats, but the tokenizer has no template. Give --chat-template chatml or FILE."
            )
        return self._finders[name]
