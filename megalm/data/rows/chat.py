"""Chat templates: sandboxed rendering that matches transformers, and the token spans of assistant turns."""

import json
import re
from collections.abc import Sequence
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from megalm.data.rows.encode import MalformedRow
from megalm.data.rows.fields import Message, text_of
from megalm.errors import UserError
from megalm.tokenizer.backends import NAMED_TOKENS, Tokenizer

CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
CHATML = (
    "{% for message in messages %}{{ '<|im_start|>' + message.role + '\\n' + message.content + '<|im_end|>\\n' }}"
    "{% endfor %}{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
TAG = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")
# Unicode noncharacters, which mark the start and end of an assistant turn in rendered text.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
MARKED = re.compile(f"{OPEN}(.*?){CLOSE}", re.DOTALL)
Span = tuple[int, int]


def read_template(name: str) -> str:
    """Reads --chat-template: chatml, a Jinja file, or a JSON file with a `chat_template`."""
    if name.lower() == "chatml":
        return CHATML
    try:
        content = Path(name).expanduser().read_bytes()
        text = content.decode(json.detect_encoding(content)).replace("\r\n", "\n")
        return _default(json.loads(text)["chat_template"]) if name.lower().endswith(".json") else text
    except OSError as error:
        raise UserError(f"cannot read --chat-template {name}: {error.strerror}. Give a file, or chatml.") from None
    except (ValueError, KeyError, TypeError):
        raise UserError(f"--chat-template {name} is neither Jinja in UTF-8 nor JSON with a chat_template.") from None


class Chat:
    """A tokenizer's chat template. A missing template is an error only when a chat is rendered."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer = tokenizer
        self.source = _default(tokenizer.config.get("chat_template") or "")
        self.template = _compile(self.source) if self.source else None
        self.variables = {name: token for name in NAMED_TOKENS if (token := tokenizer.config.get(name))}
        self.special = {*tokenizer.special_tokens(), *self.variables.values()}
        self.ending = re.compile("|".join(map(re.escape, sorted(self.special, key=len, reverse=True))) or "(?!)")

    def render(self, messages: Sequence[Message], add_generation_prompt: bool = False, tools: Any = None) -> str:
        return self._render(messages, add_generation_prompt, tools, marks=("", ""))

    def tokens(self, messages: Sequence[Message], add_generation_prompt: bool = False, tools: Any = None) -> list[int]:
        return self.tokenizer.encode_batch([self.render(messages, add_generation_prompt, tools)])[0]

    def turns(self, messages: Sequence[Message], tools: Any = None) -> tuple[list[int], np.ndarray]:
        """The token ids, and each token's assistant turn, counted from 1. Tokens outside assistant turns get 0."""
        text = self.render(messages, tools=tools)
        spans = self._tagged(messages, tools, text) if TAG.search(self.source) else self._found(messages, tools, text)
        tokens, places = self.tokenizer.encode_with_places(text)
        numbers = np.zeros(len(tokens), np.int64)
        for number, (start, end) in enumerate(spans, 1):
            numbers[(places[:, 0] < end) & (places[:, 1] > start)] = number
        return tokens, numbers

    def stop_token(self) -> int | None:
        """The special token that ends the assistant's turn, if one does."""
        exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": CLOSE}]
        try:
            _, found, after = self.render(exchange).partition(CLOSE)
        except MalformedRow:
            return None
        ending = self.ending.search(after) if found else None
        return self.tokenizer.vocabulary.get(ending[0]) if ending else None

    def _render(self, messages: Sequence[Message], prompt: bool, tools: Any, marks: tuple[str, str]) -> str:
        if self.template is None:
            raise UserError(
                "the rows are chats, but the tokenizer has no template. Give --chat-template chatml or FILE."
            )
        try:
            text = self.template.render(
                self.variables,
                messages=messages,
                add_generation_prompt=prompt,
                tools=tools,
                documents=None,
                _marks=marks,
            )
        except Exception as error:  # A Jinja template can raise anything.
            raise MalformedRow(f"the chat template failed: {str(error).rstrip('.') or repr(error)}") from None
        return text_of(text, "the chat")

    def _tagged(self, messages: Sequence[Message], tools: Any, text: str) -> list[Span]:
        marked = self._render(messages, False, tools, marks=(OPEN, CLOSE))
        if MARKED.sub(r"\1", marked) != text:
            raise MalformedRow("the chat has the character U+FDD0 or U+FDD1, or the template alters a generation block")
        return [(turn.start() - 2 * n, turn.end() - 2 * n - 2) for n, turn in enumerate(MARKED.finditer(marked))]

    def _found(self, messages: Sequence[Message], tools: Any, text: str) -> list[Span]:
        """A turn runs from where generation would start, through the token that ends it."""
        answers = [number for number, message in enumerate(messages) if message["role"] == "assistant"]
        spans = []
        for number in answers:
            start, end = self._between_renderings(messages, number, tools, text) or self._by_content(
                messages, number, tools, text
            )
            # The last special token ends the turn; what follows it only separates turns.
            endings = list(self.ending.finditer(text, start, end))
            spans.append((start, endings[-1].end() if endings and text[endings[-1].end() : end].isspace() else end))
        return spans

    def _between_renderings(self, messages: Sequence[Message], number: int, tools: Any, text: str) -> Span | None:
        """A turn's span, by rendering the chat without and with it. None if those renderings are not prefixes."""
        if not number:
            return None
        try:
            bare, before = (self.render(messages[:number], prompt, tools) for prompt in (False, True))
            through = self.render(messages[: number + 1], tools=tools)
        except MalformedRow:
            return None
        if not (text.startswith(through) and through.startswith(before)):
            return None
        header = through[len(before) :].partition(messages[number]["content"].strip() or OPEN)[0]
        if header.strip() and before == bare:
            return None
        return len(before), len(through)

    def _by_content(self, messages: Sequence[Message], number: int, tools: Any, text: str) -> Span:
        """A turn's span, by replacing its content and comparing. It extends through the next special token."""
        other = self.render(
            [*messages[:number], messages[number] | {"content": OPEN}, *messages[number + 1 :]], tools=tools
        )
        if OPEN not in other:
            raise MalformedRow(f"the chat template leaves out the content of message {number + 1}")
        start = _common_prefix(text, other)
        end = len(text) - _common_prefix(text[start:][::-1], other[start:][::-1])
        ending = self.ending.search(text, end)
        return start, ending.end() if ending and not text[end : ending.start()].strip() else end


def _common_prefix(one: str, other: str) -> int:
    """The length of the strings' common prefix."""
    pairs = enumerate(zip(one, other, strict=False))
    return next((place for place, (mine, theirs) in pairs if mine != theirs), min(len(one), len(other)))


def _default(template: Any) -> str:
    """The default template: tokenizer_config.json may list several by name."""
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), "")
    return str(template)


def _compile(source: str) -> Any:
    import jinja2
    from jinja2 import ext, nodes, sandbox

    class Generation(ext.Extension):
        """`{% generation %}...{% endgeneration %}` puts the rendering's two marks around its text."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            line = next(parser.stream).lineno
            body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
            marks = nodes.Name("_marks", "load")
            opening, closing = (nodes.Output([nodes.Getitem(marks, nodes.Const(side), "load")]) for side in (0, 1))
            return nodes.Scope([opening, *body, closing]).set_lineno(line)

    def raise_exception(message: str) -> NoReturn:
        raise jinja2.TemplateError(message)

    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[Generation, ext.loopcontrols]
    )
    # Jinja's own filter escapes HTML.
    environment.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    environment.globals |= {"raise_exception": raise_exception, "strftime_now": datetime.now().strftime}
    try:
        return environment.from_string(source)
    except jinja2.TemplateSyntaxError as error:
        raise UserError(f"the chat template is not valid Jinja at line {error.lineno}: {error.message}") from None
