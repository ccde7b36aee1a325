"""Reads a row, in any of the forms that data sets have, as a chat or as a pair of texts. Every task reads rows here."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from megalm.data.readers.row import missing_keys
from megalm.data.rows.conversation import Conversation, Message
from megalm.data.rows.encode import Fields, MalformedRow
from megalm.data.rows.fields import decoded, field_of, is_missing, list_of, object_of, text_of, without_nulls
from megalm.data.rows.messages import Turn, objects_of, read_messages, spells_messages, text_turn
from megalm.data.rows.template import ChatTemplate
from megalm.data.rows.unused import looks_like_content, repeats, system_lists_tools

CHAT_COLUMNS = ("messages", "conversations", "conversation")
PROMPT_COLUMNS = ("prompt", "instruction", *CHAT_COLUMNS)
INPUT_COLUMNS = ("input", "context")  # What an instruction refers to, in Alpaca's and in Dolly's rows.
ANSWER_COLUMNS = ("completion", "output", "response")
SYSTEM_COLUMNS = ("system", "system_prompt")
ARGUMENTS_COLUMN = "chat_template_kwargs"
# The columns that only a chat can use.
CHAT_SETTINGS = (*SYSTEM_COLUMNS, "history", "tools", "functions", ARGUMENTS_COLUMN)
PAIR_COLUMNS = ("chosen", "rejected")
OPENAI_PAIR_COLUMNS = ("preferred_output", "non_preferred_output")
KNOWN_COLUMNS = {*PROMPT_COLUMNS, *INPUT_COLUMNS, *ANSWER_COLUMNS, *CHAT_SETTINGS, *PAIR_COLUMNS, "text"}

# The sets of columns by which a CSV file's header is found.
PROMPT_HEADERS = tuple((name,) for name in (*PROMPT_COLUMNS, "text"))
EXAMPLE_HEADERS = (("prompt", "completion"), *PROMPT_HEADERS)
PAIR_HEADERS = (("prompt", *PAIR_COLUMNS), PAIR_COLUMNS)


class TextPair(NamedTuple):
    """Plain text, which no template wraps. A document is an answer with an empty prompt."""

    prompt: str
    answer: str


class Chat(NamedTuple):
    conversation: Conversation
    context_length: int  # Assistant turns among this many first messages are part of the prompt, and not answers.


class RowPrompt(NamedTuple):
    content: Conversation | str
    column: str
    original: list[dict[str, Any]] | str  # The text, or the messages as plain objects.
    reference: str | None  # The row's own answer.


class RowParser:
    """Reads one row. Call `example`, `pair`, `answers` or `prompt`, and then `warnings` for what that left out.

    `renamed` is --columns, which `fields` has already had applied.
    """

    def __init__(self, fields: Fields, template: ChatTemplate, renamed: Mapping[str, str] | None = None) -> None:
        self.format = fields.format
        self.fields = dict(fields)
        self.template = template
        self.renamed = renamed or {}
        self._used: set[str] = set()
        self._messages: list[Message] = []  # All the text that was read. A text pair counts as two messages.
        self._warnings: list[str] = []
        self._is_chat = False
        self._prompts_only = False
        for name in fields if fields.format == "csv" else ():
            if name.casefold() in KNOWN_COLUMNS and name.casefold() not in self.fields:
                self.fields[name.casefold()] = self.fields.pop(name)

    def first(self, *names: str) -> str | None:
        """The first of these columns in which the row has a value."""
        return next((name for name in names if not is_missing(self.fields.get(name))), None)

    def example(self, needs_prompt: bool = False) -> Chat | TextPair:
        """A chat, a prompt and its answer, or a document."""
        answer = self.first(*ANSWER_COLUMNS)
        is_pair = self.first("prompt") and "completion" in self.fields  # Of the chat columns, only one outranks these.
        if column := self.first("messages") if is_pair else self.first(*CHAT_COLUMNS):
            turns = self._read_messages(column)
            if answer is None or turns[-1].message.role == "assistant":
                return self._chat(turns, [])
            return self._answers(turns, [answer])[0]
        answer = answer or next((name for name in ANSWER_COLUMNS if name in self.fields), None)
        has_prompt = self.first(*PROMPT_COLUMNS)
        if "text" in self.fields and (answer is None or (self.first("text") and not has_prompt)):
            if self.format == "text":
                self._warnings.append("the file is read as plain text. If it is a table, give --input-format csv")
            return self._text_pair("", self._text("text"))
        if answer is None:
            raise MalformedRow(
                "a row needs 'messages', 'prompt' and 'completion', 'instruction' and 'output', or 'text', but has "
                f"{missing_keys(['messages', 'completion', 'text'], self.fields)}. --columns OURS=THEIRS renames them"
            )
        (example,) = self.answers([answer])
        if needs_prompt and not has_prompt and isinstance(example, TextPair):
            text_of(field_of(self.fields, "prompt"), "prompt")
        return example

    def pair(self) -> list[Chat | TextPair]:
        """The chosen and the rejected answer, each after the prompt."""
        if self.first(*OPENAI_PAIR_COLUMNS) and not self.first(*PAIR_COLUMNS):
            self.fields |= object_of(field_of(self.fields, "input"), "input")
            self._used.add("input")
            return self.answers(OPENAI_PAIR_COLUMNS)
        return self.answers(PAIR_COLUMNS)

    def answers(self, columns: Sequence[str]) -> list[Chat | TextPair]:
        """The answer in each of these columns, after the row's prompt if it has one."""
        column = self._prompt_column(PROMPT_COLUMNS)
        prompt = self._read_prompt(column, columns) if column else ""
        if column in CHAT_COLUMNS and isinstance(prompt, list) and prompt[-1].message.role == "assistant":
            self._used.remove(column)  # A finished chat is no prompt.
            prompt = ""
        return self._answers(prompt, columns, column)

    def prompt(
        self, columns: Sequence[str], named: bool = False, as_chat: bool = False, system: str | None = None
    ) -> RowPrompt:
        """The prompt in the first of `columns` that the row has, without a final assistant message.

        A column that the user has `named` is read alone. `system` replaces the row's system messages.
        """
        self._prompts_only = True
        column = self._prompt_column(columns) or next((name for name in columns if name in self.fields), None)
        if column is None:
            advice = "Name the prompts' column with --columns prompt=THEIRS, or --prompt-key in `megalm generate`"
            raise MalformedRow(f"{missing_keys(columns, self.fields)}. {advice}")
        prompt = self._text_or_messages(column, ()) if named else self._read_prompt(column, ())
        answers = (self.fields.get(name) for name in (ANSWER_COLUMNS if column == "instruction" else ["completion"]))
        reference = next((text for text in answers if isinstance(text, str) and not spells_messages(text)), None)
        if isinstance(prompt, str) and column == "chosen":
            raise MalformedRow("'chosen' is text, in which the prompt's end is unknown. Add a column 'prompt'")
        if isinstance(prompt, str) and not as_chat:
            return RowPrompt(self._text_pair(prompt, "").prompt, column, prompt, reference)
        turns = [text_turn("user", prompt)] if isinstance(prompt, str) else prompt
        if turns[-1].message.role == "assistant":
            self._messages.append(answer := turns.pop().message)
            reference = answer.content if reference is None else reference
        if not turns:
            raise MalformedRow(f"{column!r} has nothing before the assistant's answer")
        if system is not None:
            self._used.update(SYSTEM_COLUMNS)
            turns = [text_turn("system", system), *(turn for turn in turns if turn.message.role != "system")]
        turns = self._with_context(turns)
        return RowPrompt(self._conversation(turns), column, [turn.entry for turn in turns], reference)

    def warnings(self) -> list[str]:
        """What the row holds that the model does not get, each with its remedy and without a final full stop."""
        found = list(self._warnings)
        if self.template.arguments and not self._is_chat:
            found.append("--chat-template-kwargs has no effect on plain text. Write the rows as messages, or drop it")
        read = [self.fields.get(name) for name in self._used]
        for name, value in self.fields.items():
            if name in self._used or not looks_like_content(name, value, self._prompts_only):
                continue
            if self.format == "csv" and spells_messages(value):
                with suppress(MalformedRow):
                    value = objects_of(value, name)
            is_renamed = name in self.renamed.values() and self.fields[name] in read
            if not (is_renamed or repeats(name, value, self._messages)):
                found.append(f"the column {name[:40]!r} is not used. {self._remedy(name)}")
        return list(dict.fromkeys(found))

    def _remedy(self, column: str) -> str:
        if self._prompts_only and column in CHAT_COLUMNS:
            return f"To prompt with this chat, give --columns prompt={column}, or --prompt-key in `megalm generate`"
        lacks_prompt = "chosen" in self._used and not (self._is_chat or self.first(*PROMPT_COLUMNS))
        if lacks_prompt and column not in CHAT_SETTINGS:
            return f"If it is the prompt, give --columns instruction={column}, or prompt={column} for plain text"
        if self._is_chat or "prompt" not in self._used or column not in (*INPUT_COLUMNS, *CHAT_SETTINGS):
            return "If the model needs it, move it into the prompt, the answer or the messages; if not, remove it"
        if self.renamed.get("prompt") == "instruction":
            return "Drop --columns: Alpaca's and Dolly's rows are read as they are"
        source = self.renamed.get("prompt", "prompt")
        return f"To include it, read the prompt as an instruction, with --columns instruction={source}"

    def _take(self, column: str) -> Any:
        self._used.add(column)
        value = field_of(self.fields, column)
        return without_nulls(value) if self.format == "table" else value

    def _text(self, column: str) -> str:
        return text_of(self._take(column), column)

    def _read_messages(self, column: str) -> list[Turn]:
        return read_messages(self._take(column), column, self._warnings.append)

    def _text_or_messages(self, column: str, others: Sequence[str]) -> str | list[Turn]:
        """Text that spells messages is read as messages in CSV, and elsewhere if the `others` columns are chats too."""
        value = field_of(self.fields, column)
        if column in CHAT_COLUMNS or isinstance(value, list | dict):
            return self._read_messages(column)
        if isinstance(value, str) and column != "text" and spells_messages(value):
            beside = [self.fields.get(name) for name in others if name != column]
            is_plain = [isinstance(other, str) and not spells_messages(other) for other in beside]
            if self.format == "csv" or (beside and not any(is_plain)):
                return self._read_messages(column)
            remedy = "If it is a chat, write it as a list and not as a string"
            self._warnings.append(f"{column!r} is text that looks like messages, and is used as text. {remedy}")
        return self._text(column)

    def _prompt_column(self, columns: Sequence[str]) -> str | None:
        return self.first("instruction", *columns) if "instruction" in self.renamed else self.first(*columns)

    def _read_prompt(self, column: str, answer_columns: Sequence[str]) -> str | list[Turn]:
        """An instruction and its input are a user's message, or two paragraphs if the tokenizer has no template."""
        if column != "instruction":
            return self._text_or_messages(column, answer_columns)
        text = "\n\n".join(self._text(name) for name in (column, *INPUT_COLUMNS) if self.first(name))
        is_chat = self.template.sources or any(looks_like_content(n, self.fields.get(n), True) for n in CHAT_SETTINGS)
        return [text_turn("user", text)] if is_chat else f"{text}\n"

    def _answers(
        self, prompt: str | list[Turn], columns: Sequence[str], prompt_column: str | None = None
    ) -> list[Chat | TextPair]:
        others = [prompt_column, *columns] if prompt_column else columns
        answers = [self._text_or_messages(column, others) for column in columns]
        texts = [answer for answer in answers if isinstance(answer, str)]
        if isinstance(prompt, str) and len(texts) == len(answers):
            return [self._text_pair(prompt, text) for text in texts]
        asked = prompt if isinstance(prompt, list) else [text_turn("user", prompt)] if prompt else []
        chats: list[Chat | TextPair] = []
        for answer in answers:
            turns = [text_turn("assistant", answer)] if isinstance(answer, str) else answer
            # Some data sets have the whole chat in each answer, and the prompt again beside them.
            contents = {turn.message.content for turn in turns}
            has_prompt = all(turn.message.content in contents for turn in asked)
            if turns[0].message.role in ("assistant", "tool") or not (has_prompt or isinstance(prompt, str)):
                chats.append(self._chat([*asked, *turns], asked))
                continue
            if not has_prompt:
                self._used.discard(prompt_column or "")
            chats.append(self._chat(turns, asked if turns[: len(asked)] == asked else []))
        return chats

    def _text_pair(self, prompt: str, answer: str) -> TextPair:
        self._messages += [Message("user", prompt), Message("assistant", answer)]
        return TextPair(prompt, answer)

    def _chat(self, turns: list[Turn], prompt: list[Turn]) -> Chat:
        """`turns` start with `prompt`. The answers in `history` are trained on, unless the prompt's own follow them."""
        whole = self._with_context(turns)
        has_answers = any(turn.message.role == "assistant" for turn in prompt)
        return Chat(self._conversation(whole), len(whole) - len(turns) + len(prompt) if has_answers else 0)

    def _with_context(self, turns: list[Turn]) -> list[Turn]:
        """Puts the columns `system` and `history` before the messages, unless those have their own system message."""
        if turns[0].message.role in ("system", "developer"):
            return turns
        history = self._history() if self.first("history") else []
        if [turn.message for turn in turns[: len(history)]] != [turn.message for turn in history]:
            turns = [*history, *turns]
        column = self.first(*SYSTEM_COLUMNS)
        if column and turns[0].message.role != "system":
            turns = [text_turn("system", self._text(column)), *turns]
        return turns

    def _history(self) -> list[Turn]:
        """Earlier exchanges, as [question, answer] pairs or as messages."""
        entries = list_of(self._take("history"), "history")
        if not all(isinstance(entry, list) for entry in entries):
            return self._read_messages("history")
        if any(len(entry) != 2 for entry in entries):
            raise MalformedRow("each entry of 'history' must be a pair of a question and its answer")
        exchanges = (zip(("user", "assistant"), entry, strict=True) for entry in entries)
        return [text_turn(role, text_of(text, "history")) for exchange in exchanges for role, text in exchange]

    def _tools(self) -> list[Any]:
        tools: list[Any] = []
        for column in filter(self.first, ("tools", "functions")):
            listed = [decoded(tool, column) for tool in objects_of(decoded(self._take(column), column) or [], column)]
            if not all(isinstance(tool, dict) for tool in listed):
                raise MalformedRow(f"{column!r} must be a list of JSON schemas, one for each tool")
            tools += listed if column == "tools" else [{"type": "function", "function": tool} for tool in listed]
        return tools

    def _conversation(self, turns: Sequence[Turn]) -> Conversation:
        arguments = object_of(self._take(ARGUMENTS_COLUMN), ARGUMENTS_COLUMN) if self.first(ARGUMENTS_COLUMN) else {}
        conversation = Conversation(tuple(turn.message for turn in turns), tuple(self._tools()), arguments)
        self._is_chat = True
        self._messages += conversation.messages
        self._check_rendering(conversation)
        self._check_extra_keys(conversation)
        return conversation

    def _check_rendering(self, conversation: Conversation) -> None:
        """Warns of what the template leaves out, and of what it writes although the messages already have it."""
        remedies = {lost.field: lost.remedy for lost in self.template.dropped(conversation, self._prompts_only)}
        if system_lists_tools(conversation) and not remedies.pop("tools", None):
            remedy = "Remove the column 'tools', or the list in the system message"
            self._warnings.append(f"the system message lists the tools, and the template lists them again. {remedy}")
        self._warnings += [f"the chat template leaves out the {name}. {remedy}" for name, remedy in remedies.items()]
        if token := self.template.written_end_token(conversation):
            self._warnings.append(f"an answer ends with {token!r}, and the template ends it again. Remove that token")

    def _check_extra_keys(self, conversation: Conversation) -> None:
        """Warns of messages' other keys, such as a speaker's `name` or a `refusal`, that the template ignores."""
        extras = {
            key: value
            for message in conversation.messages
            for key, value in message.extra.items()
            if value and value != message.content
            if looks_like_content(key, value, False) or (key == "name" and message.role != "tool")
        }
        text = self.template.render(conversation, self._prompts_only) if extras else ""
        source = "".join(self.template.sources.values())
        for key, value in extras.items():
            if not (value.strip() in text if isinstance(value, str) else key in source):
                remedy = "Move it into the content, or give a --chat-template that renders it"
                self._warnings.append(f"the chat template leaves out the messages' {key[:40]!r}. {remedy}")
