"""Renders conversations with one template."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from megalm.data.rows.conversation import Conversation, Message
from megalm.data.rows.encode import MalformedRow
from megalm.data.rows.template.messages import PROBE_TOOL, CallForm, find_call_form, template_messages

# The conversation supplies these variables, so a template argument cannot.
RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt")


class Renderer:
    """`defaults` has the variables that a conversation's template arguments outrank, such as `eos_token`."""

    def __init__(self, source: str, defaults: Mapping[str, Any]) -> None:
        from megalm.data.rows.template.sandbox import SandboxedTemplate  # Imported here, because it imports Jinja.

        self.template = SandboxedTemplate(source)
        self.defaults = {"documents": None, **defaults}

    @cached_property
    def call_form(self) -> CallForm:
        return find_call_form(lambda probe, form: self.template.render(self._variables(probe, False, form)))

    @cached_property
    def wraps_tools(self) -> bool:
        """Whether the template takes a tool's schema only inside `{"type": "function", "function": ...}`."""

        def accepts(tool: Any) -> bool:
            variables = self.variables(Conversation((Message("user", "?"),)))
            try:
                self.template.render(variables | {"tools": [tool]})
            except MalformedRow:
                return False
            return True

        return accepts(PROBE_TOOL) and not accepts(PROBE_TOOL["function"])

    def render(self, conversation: Conversation, add_generation_prompt: bool = False) -> str:
        return self.template.render(self.variables(conversation, add_generation_prompt))

    def variables(self, conversation: Conversation, add_generation_prompt: bool = False) -> dict[str, Any]:
        uses_tools = any(message.tool_calls or message.role == "tool" for message in conversation.messages)
        return self._variables(conversation, add_generation_prompt, self.call_form if uses_tools else CallForm())

    def _variables(self, conversation: Conversation, add_generation_prompt: bool, form: CallForm) -> dict[str, Any]:
        tools = [
            {"type": "function", "function": tool} if "function" not in tool and self.wraps_tools else tool
            for tool in conversation.tools
        ]
        return {
            **self.defaults,
            **conversation.template_arguments,
            "messages": template_messages(conversation.messages, form),
            "tools": tools or None,
            "add_generation_prompt": add_generation_prompt,
        }
