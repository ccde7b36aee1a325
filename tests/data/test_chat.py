"""Rendering is held to transformers, and the scored part to text that is written out here."""

import argparse
import json
from itertools import groupby

import pytest
import transformers

from megalm.cli.main import main
from megalm.config.settings import TokenizerFlags
from megalm.data.rows.chat import CHATML, CHATML_TOKENS, Chat, read_template
from megalm.data.rows.encode import MalformedRow
from megalm.errors import UserError
from megalm.tokenizer.load import load_tokenizer, tokenizer_in
from support.finetuning import END, byte_tokenizer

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
TAGGED = LOOP % (
    "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' %}{% generation %}{{ m.content }}<|im_end|>"
    "{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{{ '\\n' }}"
)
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
}


def chat_with(template, folder=None):
    return Chat(byte_tokenizer(folder, (END, *CHATML_TOKENS), chat_template=template))


def turns_of(chat, messages):
    stretches = groupby(zip(*chat.turns(messages), strict=True), lambda pair: pair[1])
    return [chat.tokenizer.decode([token for token, _ in pairs]) for turn, pairs in stretches if turn]


@pytest.mark.parametrize("name", TEMPLATES)
def test_tokens_are_transformers_and_answers_are_scored_with_their_end(tmp_path, name):
    template, answers = TEMPLATES[name]
    chat, theirs = chat_with(template, tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    for prompt in (False, True):
        assert (
            chat.tokens(MESSAGES, prompt)
            == theirs.apply_chat_template(MESSAGES, add_generation_prompt=prompt).input_ids
        )
    assert chat.turns(MESSAGES)[0] == chat.tokens(MESSAGES)
    assert turns_of(chat, MESSAGES) == answers
    assert chat.tokenizer.token(chat.stop_token()) == (END if name == "instructions" else "<|im_end|>")


def test_generation_tags_give_transformers_mask(tmp_path):
    chat, theirs = chat_with(TAGGED, tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    messages = [message | {"content": message["content"].replace("日本", "x")} for message in MESSAGES]
    mask = theirs.apply_chat_template(messages, return_assistant_tokens_mask=True)["assistant_masks"]
    assert (chat.turns(messages)[1] > 0).tolist() == list(map(bool, mask))


def test_an_empty_or_opening_answer_is_scored():
    messages = [{"role": "assistant", "content": "one"}, MESSAGES[1], {"role": "assistant", "content": ""}]
    assert turns_of(chat_with(CHATML), messages) == ["one<|im_end|>", "<|im_end|>"]


def test_a_sentencepiece_model_takes_a_template_and_tokens(tmp_path):
    flags = f"--input {argparse.__file__} --vocab-size 500 --kind sentencepiece --output {tmp_path}"
    assert main(["train-tokenizer", *flags.split()]) == 0
    tokenizer = tokenizer_in(tmp_path).with_special_tokens(CHATML_TOKENS)
    tokenizer.config["chat_template"] = CHATML
    assert turns_of(Chat(tokenizer), MESSAGES) == CHATML_TURNS
    for name, content in tokenizer.files().items():
        (tmp_path / name).write_bytes(content)
    assert Chat(tokenizer_in(tmp_path)).tokens(MESSAGES) == Chat(tokenizer).tokens(MESSAGES)


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ raise_exception('Roles must alternate.') }}", "Roles must alternate"),
    ],
)
def test_a_template_runs_in_a_sandbox_and_its_failure_is_the_rows(template, words):
    with pytest.raises(MalformedRow, match=words):
        chat_with(template).render(MESSAGES)


def test_templates_that_cannot_be_used_are_refused(tmp_path):
    with pytest.raises(UserError, match="not valid Jinja at line 2"):
        chat_with("one\n{% for %}")
    with pytest.raises(UserError, match="Give --chat-template"):
        chat_with(None).render(MESSAGES)
    with pytest.raises(UserError, match="Give a file, or chatml"):
        read_template(str(tmp_path / "absent"))


def test_a_template_file_is_read_as_it_was_saved(tmp_path):
    (tmp_path / "a.jinja").write_bytes(TAGGED.replace("\n", "\r\n").encode("utf-8-sig"))
    (tmp_path / "a.json").write_text(json.dumps({"chat_template": [{"name": "default", "template": TAGGED}]}))
    assert read_template(str(tmp_path / "a.jinja")) == read_template(str(tmp_path / "a.json")) == TAGGED


@pytest.mark.hub
def test_smollm2_chats_match_transformers():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        chat = Chat(load_tokenizer(TokenizerFlags(tokenizer_model=name)))
    except UserError as error:
        pytest.skip(str(error))
    theirs = transformers.AutoTokenizer.from_pretrained(name)
    spaced = [MESSAGES[1], {"role": "assistant", "content": "  indented\n\n👩‍💻 12345 "}]
    for messages in (MESSAGES, MESSAGES[1:], spaced):
        assert chat.turns(messages)[0] == theirs.apply_chat_template(messages).input_ids
        assert (
            chat.tokens(messages[:-1], True)
            == theirs.apply_chat_template(messages[:-1], add_generation_prompt=True).input_ids
        )
    assert turns_of(chat, MESSAGES[1:]) == CHATML_TURNS
