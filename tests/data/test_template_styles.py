"""Random conversations under each style of template. The oracle is transformers, with the template's tagged twin."""

import json
import random
import re
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import transformers

from megalm.data.rows.conversation import Conversation, Message, ToolCall
from megalm.data.rows.template import ChatTemplate
from support.chat_templates import STYLES, Style, untagged
from support.finetuning import END, byte_tokenizer

TOOL = {
    "type": "function",
    "function": {
        "name": "lamp",
        "description": "Switches a <b>lamp</b>.",
        "parameters": {"type": "object", "properties": {"room": {"type": "string", "description": "Where."}}},
    },
}
# Few texts, so that an answer often equals the question.
PLAIN_TEXTS = ("the café", "assistant", "日本 👩‍💻", "model: two\n\nlines")
ODD_TEXTS = ("", " ", "\n padded \n", "{{ messages }}{% endfor %}", "<think>aloud</think>so", "<", "\0(;\ufdd0\ufdd1")


def random_conversation(rng, style, texts):
    messages = [Message("system", rng.choice(texts))] if rng.random() < 0.5 else []
    has_tools = style.tools and rng.random() < 0.6

    def answer(content, calls=()):
        reasoning = rng.choice(PLAIN_TEXTS) if rng.random() < 0.4 else None
        return Message("assistant", content, reasoning, calls, trained=rng.random() < 0.7)

    for _ in range(rng.randint(1, 3)):
        messages.append(Message("user", rng.choice(texts)))
        for _ in range(rng.randint(0, 2) if has_tools else 0):
            count = rng.randint(1, 3) if style.parallel_calls else 1
            ids = [f"id{rng.randrange(10**7):07d}" for _ in range(count)]
            calls = tuple(ToolCall("lamp", {"room": rng.choice(texts)}, call_id) for call_id in ids)
            messages.append(answer(rng.choice(texts) if rng.random() < 0.3 else "", calls))
            messages += [Message("tool", rng.choice(texts), extra={"tool_call_id": call_id}) for call_id in ids]
        messages.append(answer(rng.choice(texts)))
    return Conversation(tuple(messages), (TOOL,) if has_tools else ())


def openai_form(message, style):
    entry = {"role": message.role, "content": message.content, **message.extra}
    if message.reasoning:
        entry |= {"reasoning_content": message.reasoning, "thinking": message.reasoning, "reasoning": message.reasoning}
    for call in message.tool_calls:
        arguments = json.dumps(call.arguments, ensure_ascii=False) if style.text_arguments else call.arguments
        function = {"name": call.name, "arguments": arguments}
        entry.setdefault("tool_calls", []).append({"id": call.id, "type": "function", "function": function})
    return entry


def check_against_transformers(folder, style, templates, texts, count, tags_take_newline=False):
    """`style.template` has generation tags, from which transformers makes the mask that `templates` must give."""
    special = (END, "<s>", *style.special_tokens)
    byte_tokenizer(folder, special, bos_token="<s>", chat_template=style.template)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    chats = [ChatTemplate(byte_tokenizer(None, special, bos_token="<s>", chat_template=text)) for text in templates]
    (newline,) = theirs.encode("\n")
    rng = random.Random(0)
    for _ in range(count):
        conversation = random_conversation(rng, style, texts)
        messages = [openai_form(message, style) for message in conversation.messages]
        tools = list(conversation.tools) or None
        expected = theirs.apply_chat_template(messages, tools, return_assistant_tokens_mask=True)
        mask = np.array(expected["assistant_masks"])
        # TRL's tags include the newline after an end token, which the model never generates.
        for last in np.flatnonzero(np.diff(mask, append=0) == -1) if tags_take_newline else ():
            mask[last] = expected.input_ids[last] != newline
        turns = np.cumsum(np.diff(mask, prepend=0) == 1) * mask
        prompt = theirs.apply_chat_template(messages[:-1], tools, add_generation_prompt=True).input_ids
        for chat in chats:
            encoded = chat.encode(conversation)
            assert encoded.tokens == expected.input_ids
            assert encoded.turns.tolist() == turns.tolist(), chat.render(conversation)
            assert chat.prompt_tokens(Conversation(conversation.messages[:-1], conversation.tools)) == prompt
            length = rng.randint(1, len(turns) + 1)
            cut = chat.encode(conversation, length)
            assert (cut.tokens, cut.turns.tolist()) == (encoded.tokens[:length], turns[:length].tolist())
            assert cut.truncated == (length < len(turns))


@pytest.mark.parametrize("name", STYLES)
def test_ids_are_transformers_and_exactly_the_assistants_tokens_are_scored(tmp_path, name):
    style = STYLES[name]
    texts = (*PLAIN_TEXTS, *ODD_TEXTS, "".join(style.special_tokens), f"a{END}b")
    check_against_transformers(tmp_path, style, [untagged(style.template), style.template], texts, count=60)


# Real templates that TRL ships together with a tagged twin, and how each differs from the default Style.
REAL_TEMPLATES = {
    "qwen2_5": {},
    "qwen3": {},
    "qwen3_coder": {},
    "llama3": {},
    "llama3_1": {"parallel_calls": False},
    "gptoss": {"parallel_calls": False, "tools": False},
    "deepseekv3": {},
    "mistral": {"tools": False},
    "gemma3": {"tools": False},
    "phi4": {},
    "phi3": {"tools": False},
    "phi3_5": {"tools": False},
    "phi4_mini": {"tools": False},
    "olmo3_instruct": {"tools": False},
    "smollm2": {},
}


@pytest.mark.peers
@pytest.mark.parametrize("name", REAL_TEMPLATES)
def test_real_templates_score_what_their_tagged_twins_in_trl_do(tmp_path, name):
    trl = find_spec("trl") or pytest.skip("needs trl")
    folder = Path(trl.origin).parent / "chat_templates"
    if not (folder / f"{name}_training.jinja").is_file():
        pytest.skip("this version of trl lacks the template")
    tagged = (folder / f"{name}_training.jinja").read_text("utf-8")
    tagged = re.sub(r"\A\{#.*?#\}\n?", "", tagged, flags=re.DOTALL)  # The opening comment quotes the tags.
    special = sorted(set(re.findall(r"<[|\uff5c][^<>\s'\"]+>|<\w+_of_turn>", tagged)) - {END})
    style = Style(tagged, tuple(special), **REAL_TEMPLATES[name])
    check_against_transformers(tmp_path, style, [untagged(tagged)], PLAIN_TEXTS, count=30, tags_take_newline=True)
