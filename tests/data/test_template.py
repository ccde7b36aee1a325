"""Rendering is held to transformers, and the scored part to text that is written out here."""

import argparse
import json
from dataclasses import replace
from itertools import groupby

import pytest
import tokenizers
import transformers

from megalm.cli.main import main
from megalm.config.settings import TokenizerFlags
from megalm.data.rows.conversation import Conversation, Message, ToolCall
from megalm.data.rows.encode import MalformedRow
from megalm.data.rows.template import ChatTemplate, encode_prefix, read_template, special_tokens_of
from megalm.errors import UserError
from megalm.tokenizer.backends import JsonTokenizer
from megalm.tokenizer.load import load_tokenizer, tokenizer_in
from support.chat_templates import STYLES, untagged
from support.finetuning import END, byte_tokenizer

CHATML = read_template("chatml")
CHATML_TOKENS = ("<|im_start|>", "<|im_end|>")
# The user says what the assistant will, and one answer holds the word that heads it.
MESSAGES = [
    {"role": "system", "content": "Be <b>brief</b>."},
    {"role": "user", "content": "the café"},
    {"role": "assistant", "content": "the café"},
    {"role": "user", "content": "and?"},
    {"role": "assistant", "content": "assistant 日本"},
]
TURN = "<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n"
LOOP = "{%% for m in messages %%}%s{%% endfor %%}"
PROMPT = "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
TAGGED_TURN = (
    "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}"
)
TAGGED = LOOP % TAGGED_TURN
CHATML_TURNS = ["the café<|im_end|>", "assistant 日本<|im_end|>"]
TEMPLATES = {
    "chatml": (CHATML, CHATML_TURNS),
    "tagged": (TAGGED, CHATML_TURNS),
    "no generation prompt": (LOOP % TURN, CHATML_TURNS),
    "a last end token": (
        LOOP % TURN + PROMPT + "{% if not add_generation_prompt %}{{ eos_token }}{% endif %}",
        [CHATML_TURNS[0], f"{CHATML_TURNS[1]}\n{END}"],
    ),
    "thinks in the last turn only": (
        LOOP % TURN.replace("{{ m.content }}", "{{ '<think>' if loop.last and m.role == 'assistant' }}{{ m.content }}")
        + PROMPT,
        [CHATML_TURNS[0], f"<think>{CHATML_TURNS[1]}"],
    ),
    "instructions": (
        LOOP
        % "{{ ' ' + m.content + eos_token if m.role == 'assistant' else '[INST]' + m.content|tojson + '[/INST]' }}",
        [f" the café{END}", f" assistant 日本{END}"],
    ),
    "always prompts": (LOOP % TURN + "<|im_start|>assistant\n\n", CHATML_TURNS),
    "prompts inside the loop": (LOOP % (TURN + PROMPT.replace(" if ", " if loop.last and ")), CHATML_TURNS),
    "the next turn writes the end token": (
        LOOP % "{{ '<|im_end|>' if not loop.first }}{{ m.role }}:\n{{ m.content }}" + "<|im_end|>",
        CHATML_TURNS,
    ),
    "loops over indices": (
        "{% for i in range(messages|length) %}{% set m = messages[i] %}" + TURN + "{% endfor %}" + PROMPT,
        CHATML_TURNS,
    ),
    "continues": (LOOP % ("{% if m.role == 'system' %}{% continue %}{% endif %}" + TURN) + PROMPT, CHATML_TURNS),
    "loops in a macro": ("{% macro all() %}" + LOOP % TURN + "{% endmacro %}{{ all() }}" + PROMPT, CHATML_TURNS),
    "tags in a macro": ("{% macro turn(m) %}" + TAGGED_TURN + "{% endmacro %}" + LOOP % "{{ turn(m) }}", CHATML_TURNS),
    "trims the loop's text": ("{% filter trim %}" + LOOP % TURN + "{% endfilter %}", CHATML_TURNS),
    "rebuilds the messages": (
        "{% set new = namespace(all=[]) %}"
        + LOOP % "{% set new.all = new.all + [{'role': m.role, 'content': m.content}] %}"
        + LOOP.replace("messages", "new.all") % TURN,
        CHATML_TURNS,
    ),
    "joins a string": (
        "{% set all = namespace(text='') %}"
        + LOOP % "{% set all.text = all.text ~ '<|im_start|>' ~ m.role ~ ' \\n' ~ m.content ~ '<|im_end|>\\n' %}"
        + "{{ all.text }}",
        CHATML_TURNS,
    ),
    "the last turn after the loop": (
        LOOP.replace("messages", "messages[:-1]") % TURN + "{% set m = messages[-1] %}" + TURN + PROMPT,
        CHATML_TURNS,
    ),
}

TOOL = {"type": "function", "function": {"name": "lamp", "parameters": {"type": "object"}}}
CALL = ToolCall("lamp", {"room": "café"})
QUESTION = Message("user", "On?")
TOOL_CHAT = Conversation(
    (QUESTION, Message("assistant", tool_calls=(CALL,)), Message("tool", "off"), Message("assistant", "No.")), (TOOL,)
)
EVERYTHING = Conversation(
    (
        Message("system", "Be brief."),
        Message("developer", "Be kind."),
        QUESTION,
        Message("assistant", "Looking.", "Ask both.", (CALL, ToolCall("fan", "not JSON"))),
        Message("tool", "off"),
        Message("tool", "on"),
        Message("assistant", "No."),
    ),
    (TOOL,),
)


def conversation_of(messages):
    return Conversation(tuple(Message(**message) for message in messages))


CHAT = conversation_of(MESSAGES)


def chat_with(template, folder=None, **arguments):
    return ChatTemplate(byte_tokenizer(folder, (END, *CHATML_TOKENS), chat_template=template), arguments)


def styled(name, **arguments):
    style = STYLES[name]
    tokenizer = byte_tokenizer(
        None, (END, *style.special_tokens), bos_token=END, chat_template=untagged(style.template)
    )
    return ChatTemplate(tokenizer, arguments)


def turns_of(chat, conversation):
    encoded = chat.encode(conversation)
    stretches = groupby(zip(encoded.tokens, encoded.turns, strict=True), lambda pair: pair[1])
    return [chat.tokenizer.decode([token for token, _ in pairs]) for turn, pairs in stretches if turn]


def dropped_by(chat, conversation, add_generation_prompt=False):
    return {dropped.field for dropped in chat.dropped(conversation, add_generation_prompt)}


@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_are_transformers_and_answers_are_scored_with_their_end(tmp_path, name):
    template, answers = TEMPLATES[name]
    chat = chat_with(template, tmp_path)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert chat.encode(CHAT).tokens == theirs.apply_chat_template(MESSAGES).input_ids
    assert chat.prompt_tokens(CHAT) == theirs.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids
    assert turns_of(chat, CHAT) == answers
    assert [turn for turn, _ in groupby(chat.encode(CHAT).turns) if turn] == [1, 2]
    assert chat.tokenizer.token(chat.stop_token()) == (END if name == "instructions" else "<|im_end|>")


def test_generation_tags_outrank_the_usual_rule():
    content_only = TAGGED.replace("<|im_end|>{% endgeneration %}", "{% endgeneration %}<|im_end|>")
    assert turns_of(chat_with(content_only), CHAT) == ["the café", "assistant 日本"]
    last_only = chat_with(TAGGED.replace("m.role == 'assistant'", "loop.last"))
    assert set(last_only.encode(CHAT).turns) == {0, 2}


def test_an_empty_opening_or_repeated_answer_is_scored():
    messages = (Message("assistant", "one"), QUESTION, Message("assistant"), Message("assistant", "two"))
    assert turns_of(chat_with(CHATML), Conversation(messages)) == ["one<|im_end|>", "<|im_end|>", "two<|im_end|>"]


def test_tool_calls_are_scored_under_a_template_that_rewrites_earlier_turns():
    call = '<tool_call>\n{"name": "lamp", "arguments": {"room": "café"}}\n</tool_call><|im_end|>'
    assert turns_of(styled("qwen3"), TOOL_CHAT) == [call, "<think>\n\n</think>\n\nNo.<|im_end|>"]


def test_what_the_generation_prompt_supplies_is_not_scored():
    assert turns_of(styled("qwen3", enable_thinking=False), CHAT) == CHATML_TURNS


@pytest.mark.parametrize(("given", "used"), [(None, "call00001"), ("call_too_long", "call00001"), ("abcDEF123",) * 2])
def test_tool_calls_are_scored_under_a_template_with_no_header_and_short_ids(given, used):
    call = Message("assistant", tool_calls=(replace(CALL, id=given),))
    result = Message("tool", "off", extra={"tool_call_id": given})
    conversation = Conversation((QUESTION, call, result, Message("assistant", "No.")))
    chat = styled("mistral")
    assert turns_of(chat, conversation) == [
        f'[TOOL_CALLS] [{{"name": "lamp", "arguments": {{"room": "café"}}, "id": "{used}"}}]{END}',
        f" No.{END}",
    ]
    assert f'{{"content": "off", "id": "{used}"}}' in chat.render(conversation)


def test_results_find_their_calls_when_ids_are_made_up():
    calls = Message("assistant", tool_calls=(replace(CALL, id="first"), CALL, replace(CALL, id="third")))
    results = [Message("tool", "x", extra={"tool_call_id": given}) for given in ("third", "first", None)]
    template = LOOP % (
        "{% for c in m.tool_calls %}{{ ' ' + c.id }}={{ c.function.arguments.values()|first }}{% endfor %}"
        "{{ ' ' + m.tool_call_id if m.role == 'tool' }}"
    )
    text = chat_with(template).render(Conversation((calls, *results)))
    assert text == " first=café call00001=café third=café third first call00001"


@pytest.mark.parametrize(
    "calls",
    [
        "{% for c in m.tool_calls %}{{ c.function.arguments|tojson }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ '' + c.function.arguments }}{% endfor %}",
        "{% for c in m.tool_calls %}{{ c.function.arguments }}{% endfor %}",
        "{% if m.content is none %}{{ '' + m.tool_calls[0].function.arguments }}{% endif %}",
    ],
)
def test_arguments_are_written_as_json_once_whichever_form_the_template_needs(calls):
    assert chat_with(LOOP % calls).render(TOOL_CHAT) == '{"room": "café"}'


def test_a_result_gets_its_functions_name_only_if_the_template_needs_one():
    calls = "{% for c in m.tool_calls %}{{ c.function.arguments|tojson }}{% endfor %}"
    needed = chat_with(LOOP % (calls + "{{ ' from ' + m.name if m.role == 'tool' }}"))
    optional = chat_with(LOOP % (calls + "{{ m.name }}{{ m.tool_call_id }}"))
    assert needed.render(TOOL_CHAT) == '{"room": "café"} from lamp'
    assert optional.render(TOOL_CHAT) == '{"room": "café"}'


def test_chatml_renders_a_plain_chat_as_released_models_saw_it():
    expected = "".join(f"<|im_start|>{m['role']}\n{m['content']}<|im_end|>\n" for m in MESSAGES)
    assert chat_with(CHATML).render(CHAT) == expected
    assert chat_with(CHATML).render(CHAT, add_generation_prompt=True) == expected + "<|im_start|>assistant\n"
    assert special_tokens_of(CHATML) == CHATML_TOKENS
    assert special_tokens_of(TAGGED) == ()


def test_chatml_renders_tools_calls_results_and_reasoning():
    chat = chat_with(CHATML)
    assert turns_of(chat, EVERYTHING) == [
        "<think>\nAsk both.\n</think>\n\nLooking.\n"
        '<tool_call>\n{"name": "lamp", "arguments": {"room": "café"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "fan", "arguments": not JSON}\n</tool_call><|im_end|>',
        "No.<|im_end|>",
    ]
    for conversation in (EVERYTHING, TOOL_CHAT):
        text = chat.render(conversation)
        assert text.count("<|im_start|>system") == text.count(json.dumps(TOOL)) == 1
        assert "<|im_start|>tool\noff<|im_end|>" in text
        assert chat.dropped(conversation) == []


@pytest.mark.parametrize(
    ("template", "fields"),
    [
        (LOOP % TURN, {"tools", "tool calls", "reasoning"}),
        (CHATML.replace("in messages", "in messages if message.role != 'tool'"), {"tool results"}),
        (CHATML.replace("in messages", "in messages if message.role != 'developer'"), {"developer messages"}),
        (CHATML.replace("in messages", "in messages[1:]"), {"system prompt", "tools"}),
        (CHATML.replace("in messages", "in messages[:-1]"), {"assistant messages"}),
        (
            CHATML.replace("or [] %}", "or [] if call.function.name.startswith('lamp') %}"),
            {"tool calls"},
        ),
        (CHATML.replace("call.function.arguments", "''"), {"tool calls"}),
        (
            CHATML.replace("message.content or ''", "message.content if not message.tool_calls"),
            {"text beside tool calls"},
        ),
        (CHATML.replace("message.content or ''", "message.content | trim | upper | tojson"), set()),
    ],
)
def test_each_kind_of_thing_that_a_template_leaves_out_is_found(template, fields):
    assert dropped_by(chat_with(template), EVERYTHING) == fields


def test_a_dropped_message_is_found_although_another_has_its_text():
    assert dropped_by(chat_with(LOOP.replace("messages", "messages[2:]") % TURN), CHAT) == {
        "system prompt",
        "user messages",
    }


@pytest.mark.parametrize(
    "answer", [Message("assistant", "<think>6 x 7</think>42"), Message("assistant", "42", "6 x 7")]
)
def test_stripped_reasoning_is_found(answer):
    last = Conversation((QUESTION, answer))
    earlier = Conversation((QUESTION, answer, QUESTION))
    assert dropped_by(styled("deepseek"), last) == {"reasoning"}
    assert dropped_by(styled("qwen3"), last) == set()
    assert dropped_by(styled("qwen3"), earlier, add_generation_prompt=True) == {"reasoning"}
    assert dropped_by(chat_with(CHATML), earlier) == set()


def test_an_empty_think_block_is_no_loss():
    conversation = Conversation((QUESTION, Message("assistant", "<think>\n\n</think>\n\n42", "")))
    assert dropped_by(styled("deepseek"), conversation) == set()


def test_template_arguments_reach_the_template_and_a_conversations_own_win(tmp_path):
    chat = chat_with(untagged(STYLES["qwen3"].template), tmp_path, enable_thinking=False)
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for own, thinking in (({}, False), ({"enable_thinking": True}, True)):
        prompt = replace(conversation_of(MESSAGES[:2]), template_arguments=own)
        expected = theirs.apply_chat_template(MESSAGES[:2], add_generation_prompt=True, enable_thinking=thinking)
        assert chat.prompt_tokens(prompt) == expected.input_ids
        assert chat.render(prompt, True).endswith("</think>\n\n") != thinking
        assert chat.dropped(prompt) == []


def test_template_arguments_that_have_no_effect_are_found():
    conversation = replace(CHAT, template_arguments={"enable_thinkng": False, "messages": []})
    assert dropped_by(styled("qwen3", date_string="today"), conversation) == {
        f"template argument {name!r}" for name in ("enable_thinkng", "messages", "date_string")
    }


def test_the_tool_use_template_is_chosen_when_there_are_tools(tmp_path):
    named = {"default": "\n" + LOOP % TURN + " \n", "tool_use": "  {% if true %}" + CHATML + "{% endif %}\n  "}
    entries = [{"name": name, "template": text} for name, text in named.items()]
    (tmp_path / "named.json").write_text(json.dumps({"chat_template": entries}))
    chats = [chat_with(entries, tmp_path), chat_with(named), chat_with(read_template(str(tmp_path / "named.json")))]
    theirs = transformers.AutoTokenizer.from_pretrained(tmp_path)
    for chat in chats:
        for tools in ((), (TOOL,)):
            expected = theirs.apply_chat_template(MESSAGES, list(tools) or None, tokenize=False)
            assert chat.render(replace(CHAT, tools=tools)) == expected
        assert chat.dropped(TOOL_CHAT) == []


def test_a_sentencepiece_model_takes_a_template_and_tokens(tmp_path):
    flags = f"--input {argparse.__file__} --vocab-size 500 --kind sentencepiece --output {tmp_path}"
    assert main(["train-tokenizer", *flags.split()]) == 0
    tokenizer = tokenizer_in(tmp_path).with_special_tokens(CHATML_TOKENS)
    tokenizer.config["chat_template"] = CHATML
    assert turns_of(ChatTemplate(tokenizer), CHAT) == CHATML_TURNS
    for name, content in tokenizer.files().items():
        (tmp_path / name).write_bytes(content)
    assert ChatTemplate(tokenizer_in(tmp_path)).encode(CHAT).tokens == ChatTemplate(tokenizer).encode(CHAT).tokens
    check_prefixes(tokenizer)


def check_prefixes(tokenizer):
    for text in (argparse.__doc__ * 3, "the" * 3000, "日本" * 2000, " " * 5000 + "x", f"a {END}\n\n" * 500, "a", ""):
        ids = tokenizer.encode_batch([text])[0]
        for length in (0, 1, 7, 100, len(ids) // 2, len(ids), len(ids) + 1, None):
            truncated = length is not None and length < len(ids)
            assert encode_prefix(tokenizer, text, length) == (ids[:length], truncated)


def test_a_prefix_has_the_whole_texts_first_ids():
    check_prefixes(byte_tokenizer())


@pytest.mark.parametrize("unit", ["the cat ", "x"])
def test_only_the_start_of_a_huge_message_is_tokenized(monkeypatch, unit):
    chat = chat_with(CHATML)
    expected = chat.encode(Conversation((QUESTION, Message("assistant", unit * 1000))))
    encode = chat.tokenizer.encode_with_places

    def bounded(text):
        assert len(text) < 100_000
        return encode(text)

    monkeypatch.setattr(chat.tokenizer, "encode_with_places", bounded)
    huge = Conversation((QUESTION, Message("assistant", unit * (30_000_000 // len(unit)))))
    encoded = chat.encode(huge, 128)
    assert (encoded.tokens, encoded.truncated) == (expected.tokens[:128], True)
    assert encoded.turns.tolist() == expected.turns[:128].tolist()
    with pytest.raises(MalformedRow, match="at most 2,000,000 are tokenized"):
        chat.encode(huge)


def test_a_huge_text_of_few_tokens_is_refused():
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, "a"))
    with pytest.raises(MalformedRow, match="has 3,000,000 characters"):
        encode_prefix(JsonTokenizer(backend, {}), "a" * 3_000_000, 8)


def test_a_long_chat_is_rendered_a_fixed_number_of_times():
    visits = []
    chat = chat_with(LOOP % ("{{ visit() }}" + TURN) + PROMPT, visit=lambda: visits.append(1) or "")
    long = Conversation((QUESTION, Message("assistant", "No.")) * 1000)
    assert chat.encode(long).turns.max() == 1000
    assert chat.dropped(long) == []
    assert len(visits) < 2 * len(long.messages) + 20


@pytest.mark.parametrize(
    ("template", "words"),
    [
        (LOOP % (LOOP % "" + TURN), "more than 300,000 loop iterations"),
        (LOOP % ("{{ messages|selectattr('role')|first|length }}" + TURN), "more than 300,000 loop iterations"),
        (TEMPLATES["joins a string"][0], "put {% generation %} tags"),
    ],
)
def test_a_long_chat_is_refused_where_its_cost_would_be_quadratic(template, words):
    with pytest.raises(MalformedRow, match=words):
        chat_with(template).encode(Conversation((QUESTION, Message("assistant", "No.")) * 1000), 128)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{% set ns = namespace(a=1) %}{{ ns.a }}{{ ns.__class__.__mro__ }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_its_failure_is_the_rows(template, words):
    with pytest.raises(MalformedRow, match=words):
        chat_with(template).render(CHAT)


def test_a_chat_of_too_many_messages_is_refused():
    with pytest.raises(MalformedRow, match=r"has 50,001 messages.* the limit is 50,000"):
        chat_with(CHATML).dropped(Conversation((QUESTION,) * 50_001))


def test_half_a_surrogate_pair_is_the_rows_failure():
    with pytest.raises(MalformedRow, match="not valid Unicode"):
        chat_with(CHATML).encode(Conversation((Message("user", "\ud800"),)))


def test_templates_that_cannot_be_used_are_refused(tmp_path):
    with pytest.raises(UserError, match="not valid Jinja at line 2"):
        chat_with("one\n{% for %}").stop_token()
    with pytest.raises(UserError, match="nested too deeply"):
        chat_with("{% if x %}" * 500 + "{% endif %}" * 500).stop_token()
    with pytest.raises(UserError, match="Give --chat-template"):
        chat_with(None).render(CHAT)
    with pytest.raises(UserError, match="Give a file, or chatml"):
        read_template(str(tmp_path / "absent"))


@pytest.mark.parametrize(
    ("content", "words"),
    [("\n", "is empty"), ('{"chat_template": "x"\n]', "not valid JSON at line 2"), ("{}", "JSON with a chat_template")],
)
def test_a_bad_template_file_is_refused_with_the_cause(tmp_path, content, words):
    (tmp_path / "a.json").write_text(content)
    with pytest.raises(UserError, match=words):
        read_template(str(tmp_path / "a.json"))


def test_a_template_file_is_read_as_it_was_saved(tmp_path):
    (tmp_path / "a.jinja").write_bytes(TAGGED.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": [{"name": "default", "template": TAGGED}]}))
    assert read_template(str(tmp_path / "a.jinja")) == read_template(str(tmp_path / "a.json")) == TAGGED


@pytest.mark.hub
def test_smollm2_chats_match_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        chat = ChatTemplate(load_tokenizer(TokenizerFlags(tokenizer_model=name)))
    except UserError as error:
        pytest.skip(str(error))
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    spaced = [MESSAGES[1], {"role": "assistant", "content": "  indented\n\n👩‍💻 12345 "}]
    for messages in (MESSAGES, MESSAGES[1:], spaced):
        assert chat.encode(conversation_of(messages)).tokens == theirs.apply_chat_template(messages).input_ids
        prompt = theirs.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids
        assert chat.prompt_tokens(conversation_of(messages[:-1])) == prompt
    assert turns_of(chat, conversation_of(MESSAGES[1:])) == CHATML_TURNS
    check_prefixes(chat.tokenizer)
