"""Every form of a row is trained on as meant, or the user is told. The commands' --preview shows the tokens."""

import csv
import io
import json
import re
import subprocess
import sys
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest
import sentencepiece
import transformers
from xopen import xopen

from megalm.cli.main import main
from megalm.cli.parser import parse
from megalm.tasks.generate import data as generation
from megalm.tasks.generate.config import GenerateSettings
from megalm.tasks.rl.data import read_prompt
from support.finetuning import END, WORDS, byte_tokenizer, finetune, finetune_run, write_rows
from support.ppo import ppo_run
from support.preferences import REWARD, run_score, their_scores, tiny_folder
from support.preview import MODEL, preview

TEMPLATE = (
    "{% if tools %}tools:{{ tools | tojson }}<end>{% endif %}"
    "{% for m in messages if m.role in ['system', 'user', 'assistant', 'tool'] %}{{ m.role }}:"
    "{% if m.reasoning_content %}({{ m.reasoning_content }}){% endif %}{{ m.content }}"
    "{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}{% endfor %}"
    "<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}{% if brief %}!{% endif %}"
)
BARE_TEMPLATE = (
    "{% for m in messages if m.role != 'system' %}{{ m.role }}:{{ m.content.split('</think>')[-1] }}<end>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
TOKENIZER = {"special": (END, "<end>"), "chat_template": TEMPLATE}


def message(role, content, **others):
    return {"role": role, "content": content, **others}


def shared(*turns):
    return [{"from": role, "value": text} for role, text in turns]


def call(name, arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


SYSTEM, USER, GOOD, BAD = map(message, ["system", "user", "assistant", "assistant"], "sqab")
TOOL = {"type": "function", "function": {"name": "dim", "parameters": {"type": "object"}}}
TOOLS = f"tools:{json.dumps([TOOL])}<end>"
SCHEMA = TOOL["function"]
LISTING = message("system", f"<tools>{[TOOL]}</tools>")
CALLING = message("assistant", "", tool_calls=[call("dim", {"room": "hall"})])
PLAIN = "user:q<end>assistant:[[a<end>]]"
CALLED = 'user:q<end>assistant:[[<call>dim {"room": "hall"}<end>]]'
ANSWERED = f"{CALLED}tool:40<end>assistant:[[a<end>]]"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    byte_tokenizer(tmp_path, **TOKENIZER)
    Path("bare.jinja").write_text(BARE_TEMPLATE)


def write_csv(rows, name="rows.csv", title=(), **options):
    with open(name, "w", newline="", encoding="utf-8-sig") as file:
        cells = [[cell if isinstance(cell, str) else json.dumps(cell) for cell in row.values()] for row in rows]
        csv.writer(file, **options).writerows([*title, list(rows[0]), *cells])
    return name


def write_parquet(rows):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), "rows.parquet")
    return "rows.parquet"


FORMS = {
    "tool calls": ({"messages": [USER, CALLING, message("tool", "40"), GOOD], "tools": [TOOL]}, TOOLS + ANSWERED),
    "arguments as text": (
        {"messages": [USER, message("assistant", None, tool_calls=[call("dim", '{"room":"hall"}')])]},
        CALLED,
    ),
    "legacy function_call": (
        {
            "messages": [
                USER,
                message("assistant", None, function_call={"name": "dim", "arguments": '{"room": "hall"}'}),
                message("function", "40", name="dim"),
                GOOD,
            ],
            "functions": [TOOL["function"]],
        },
        TOOLS + ANSWERED,
    ),
    "content parts": ({"messages": [message("user", [{"type": "text", "text": "q"}]), GOOD]}, PLAIN),
    "thinking": ({"messages": [USER, GOOD | {"thinking": "hm"}]}, "user:q<end>assistant:[[(hm)a<end>]]"),
    "weight": (
        {"messages": [USER, BAD | {"weight": 0}, USER, GOOD | {"weight": 1}]},
        f"user:q<end>assistant:b<end>{PLAIN}",
    ),
    "ShareGPT's tools": (
        {
            "conversations": shared(
                ("human", "q"),
                ("function_call", '{"name": "dim", "arguments": {"room": "hall"}}'),
                ("observation", "40"),
                ("chatgpt", "a"),
            ),
            "system": "s",
            "tools": json.dumps([TOOL]),
        },
        f"{TOOLS}system:s<end>{ANSWERED}",
    ),
    "capitals": ({"messages": [message("User", "q"), message("Assistant", "a")]}, PLAIN),
    "Alpaca": (
        {"instruction": "q", "input": "goose", "output": "a", "history": [["x", "y"]], "system": "s"},
        "system:s<end>user:x<end>assistant:[[y<end>]]user:q\n\ngoose<end>assistant:[[a<end>]]",
    ),
    "Alpaca with its text": (
        {"instruction": "q", "input": "", "output": "a", "text": "### In:\nq\n### Out:\na"},
        PLAIN,
    ),
    "Dolly": (
        {"instruction": "q", "context": "goose", "response": "a", "category": "open_qa"},
        "user:q\n\ngoose<end>assistant:[[a<end>]]",
    ),
    "a prompt's answers": ({"prompt": [USER, BAD, USER], "completion": [GOOD]}, f"user:q<end>assistant:b<end>{PLAIN}"),
    "one message": ({"prompt": "q", "completion": GOOD}, PLAIN),
    "text": ({"text": "a for"}, f"a[[ for{END}]]"),
    "JSON as an answer": ({"prompt": "q", "completion": '{"role": "user"}'}, 'q[[{"role": "user"}' + END + "]]"),
    "an end token": ({"prompt": "one", "completion": f" for{END}"}, f"one[[ for{END}]]"),
    "an end token and a newline": ({"text": f"a for{END}\n"}, f"a[[ for{END}]]"),
    "a pair and its chat": (
        {"prompt": "q", "completion": "a", "conversations": shared(("human", "q"), ("gpt", "a"))},
        f"q[[a{END}]]",
    ),
    "an empty template argument": ({"messages": [USER, GOOD], "chat_template_kwargs": {"xml_tools": []}}, PLAIN),
    "metadata": (
        {"messages": [USER, GOOD], "prompt": "q", "prompt_id": "a1", "source": "a b " * 30, "score_chosen": 8.5},
        PLAIN,
    ),
}


@pytest.mark.parametrize("write", [list, write_csv, write_parquet])
@pytest.mark.parametrize("form", FORMS)
def test_a_form_is_trained_on_as_meant(form, write):
    row, expected = FORMS[form]
    if write is write_parquet and form == "content parts":  # A column of Arrow has one type.
        row = {"messages": [row["messages"][0], message("assistant", [{"type": "text", "text": "a"}])]}
    shown = preview(write([row]))
    assert (shown.texts, shown.warnings) == ([expected], []), shown.error


# As in Qwen3's template, an answer is rendered differently once another message follows it.
RERENDERING_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}:{% if loop.last and m.role == 'assistant' %}<think></think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}<call>{{ c.function.name }} {{ c.function.arguments | tojson }}"
    "{% endfor %}<end>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
# As in Mistral's templates, an answer has no header, and a turn with tool calls has no content.
HEADERLESS_TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}[Q]{{ m.content }}[/Q]"
    "{% elif m.role == 'tool' %}[R]{{ m.content }}[/R]"
    "{% elif m.tool_calls %}<call>{{ m.tool_calls[0].function | tojson }}{{ eos_token }}"
    "{% else %}{{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)
CALL_JSON = '{"name": "dim", "arguments": {"room": "hall"}}'


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (RERENDERING_TEMPLATE, f"{CALLED}tool:40<end>assistant:[[<think></think>a<end>]]"),
        (HEADERLESS_TEMPLATE, f"[Q]q[/Q][[<call>{CALL_JSON}{END}]][R]40[/R][[a{END}]]"),
    ],
    ids=["rerendering", "headerless"],
)
def test_a_tool_call_and_its_end_token_are_scored(template, expected):
    Path("calls.jinja").write_text(template)
    shown = preview([{"messages": [USER, CALLING, message("tool", "40"), GOOD]}], "--chat-template calls.jinja")
    assert (shown.texts, shown.warnings) == ([expected], []), shown.error


def test_ids_are_transformers():
    messages = [SYSTEM, USER, CALLING, message("tool", "40"), GOOD]
    theirs = transformers.AutoTokenizer.from_pretrained(".")
    expected = theirs.apply_chat_template(messages, tools=[TOOL], return_dict=False)
    assert preview([{"messages": messages[1:], "system": "s", "tools": [TOOL]}]).ids == [expected]


def test_parquet_adds_no_keys_of_other_rows_and_json_keeps_its_nulls():
    rows = [
        {"messages": [USER, message("assistant", "", tool_calls=[call("dim", arguments)])]}
        for arguments in ({"room": "hall"}, {"genre": "waltz"}, {"room": None})
    ]
    assert preview(write_parquet(rows[:2]), "--preview 1 2").ids == preview(rows, "--preview 1 2").ids
    assert '{"room": null}' in preview(rows, "--preview 3").texts[0]


@pytest.mark.parametrize("name", ["rows.csv", "rows.txt"])
def test_a_spreadsheet_may_have_a_title_and_capitals(name):
    rows = [{"Instruction": "q", "Input": "goose", "Output": "a"}]
    write_csv(rows, name, title=[["Our rows"], []] if name == "rows.csv" else [], delimiter="\t")
    assert preview(name).texts == ["user:q\n\ngoose<end>assistant:[[a<end>]]"]


def test_an_instruction_is_plain_text_without_a_template():
    byte_tokenizer(Path())
    assert preview([{"instruction": "q", "input": "goose", "output": "a"}]).texts == [f"q\n\ngoose\n[[a{END}]]"]


def test_a_turn_of_weight_zero_is_never_scored():
    rows = [{"messages": [USER, GOOD, USER, BAD | {"weight": 0}]}]
    assert preview(rows, "--loss-on last").texts == [PLAIN]
    assert preview(rows, "--loss-on all").texts == ["u[[ser:q<end>assistant:a<end>user:q<end>assistant:]]"]


@pytest.mark.parametrize(
    ("row", "flags", "words"),
    [
        ({"messages": [USER, CALLING]}, "--chat-template bare.jinja", "leaves out the tool calls. Give"),
        ({"messages": [USER, GOOD], "tools": [TOOL]}, "--chat-template bare.jinja", "leaves out the tools. Give"),
        ({"messages": [USER, GOOD], "system": "s"}, "--chat-template bare.jinja", "leaves out the system prompt"),
        ({"messages": [USER, GOOD | {"reasoning_content": "hm"}]}, "--chat-template bare.jinja", "the reasoning"),
        ({"messages": [USER, message("assistant", "<think>x</think>a")]}, "--chat-template bare.jinja", "reasoning"),
        ({"messages": [message("narrator", "x"), USER, GOOD]}, "--chat-template chatml", "'narrator' is unknown"),
        ({"messages": [USER | {"name": "Ann"}, GOOD]}, "", "leaves out the messages' 'name'"),
        ({"messages": [USER | {"weight": 1}, GOOD]}, "", "'weight' has no effect"),
        ({"messages": [USER, message("assistant", "", tool_calls=[call("dim", "{a")])]}, "", "not JSON"),
        ({"messages": [SYSTEM, USER, GOOD], "system": "other"}, "", "column 'system' is not used"),
        ({"messages": [USER, GOOD], "images": ["a.png"]}, "", "column 'images' is not used"),
        ({"messages": [USER, GOOD], "extra": "many words " * 20}, "", "column 'extra' is not used"),
        ({"messages": [USER, GOOD]}, """--chat-template-kwargs '{"breif": 1}'""", "argument 'breif'"),
        ({"prompt": "q", "completion": "a"}, """--chat-template-kwargs '{"brief": 1}'""", "no effect on plain text"),
        ({"prompt": "q", "completion": "a", "system": "s"}, "", "'system' is not used.* --columns instruction=prompt"),
        ({"prompt": "q", "completion": "a", "system_prompt": "s"}, "", "column 'system_prompt' is not used"),
        ({"prompt": "q", "completion": "a", "user_input": "\u4f60\u597d"}, "", "column 'user_input' is not used"),
        ({"messages": [USER, GOOD], "extra": "\u4f60\u597d" * 30}, "", "column 'extra' is not used"),
        ({"messages": [USER, message("assistant", "a<end>")]}, "", "an answer ends with '<end>'"),
        ({"instruction": "q", "output": f"a{END}"}, "", "and the template ends it again"),
        ({"messages": [LISTING, USER, GOOD], "tools": [SCHEMA]}, "", "the template lists them again"),
        ({"prompt": "q", "completion": "a", "label": False}, "", "column 'label' is not used"),
        ({"prompt": "q", "completion": json.dumps([GOOD])}, "", "looks like messages, and is used as text"),
        (
            {"instruction": "q", "input": "goose", "output": "goose"},
            "--columns prompt=instruction completion=output",
            "column 'input' is not used. Drop --columns",
        ),
    ],
)
def test_what_is_not_trained_on_is_counted_in_one_warning(row, flags, words):
    for _ in range(2):  # The second time, from the cache.
        (warning,) = preview([row] * 3, flags).warnings
        assert re.search(rf"--train-data: in 3 rows \(first: rows.jsonl, line 1\), .*{words}", warning)
    assert warning in finetune_run(f"{MODEL} --train-data rows.jsonl --global-batch-size 1 {flags}").data.lines


def test_a_bare_schema_is_wrapped_only_for_a_template_that_needs_it():
    rows = [{"messages": [USER, GOOD], "tools": [SCHEMA]}]
    assert preview(rows).texts == [f"tools:{json.dumps([SCHEMA])}<end>{PLAIN}"]
    Path("names.jinja").write_text("{% for t in tools or [] %}{{ t.function.name }}<end>{% endfor %}" + BARE_TEMPLATE)
    shown = preview(rows, "--chat-template names.jinja")
    assert (shown.texts, shown.warnings) == ([f"dim<end>{PLAIN}"], []), shown.error


def test_tools_that_the_system_message_lists_are_not_left_out():
    Path("system.jinja").write_text(BARE_TEMPLATE.replace(" if m.role != 'system'", ""))
    shown = preview([{"messages": [LISTING, USER, GOOD], "tools": [TOOL]}], "--chat-template system.jinja")
    assert (shown.texts, shown.warnings) == ([f"system:{LISTING['content']}<end>{PLAIN}"], [])


def test_the_remedy_for_a_chat_beside_a_plain_prompt_works():
    rows = [{"prompt": "q", "messages": [USER, GOOD]}]
    assert "give --columns prompt=messages" in preview(rows, command="ppo").warnings[0]
    shown = preview(rows, "--columns prompt=messages", "ppo")
    assert (shown.texts, shown.warnings) == (["user:q<end>assistant:"], [])


def test_the_remedy_for_an_unused_column_works():
    shown = preview([{"prompt": "q", "completion": "a", "system": "s"}], "--columns instruction=prompt")
    assert (shown.texts, shown.warnings) == ([f"system:s<end>{PLAIN}"], [])


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"messages": [USER, GOOD | {"weight": 0.5}]}, "message 2 of 'messages' has the 'weight' 0.5. Use 0 or 1"),
        ({"messages": [message("user", [{"type": "image_url", "image_url": "a"}]), GOOD]}, "type 'image_url'"),
        ({"conversations": shared(("human", "q"), ("function_call", "dim()"))}, "not valid JSON"),
        ({"messages": [USER, message("assistant", "", tool_calls=[{}])]}, "needs a 'name'"),
        ({"messages": [USER, GOOD], "chat_template_kwargs": [1]}, "not a JSON object"),
        ({"instruction": "q", "output": "a", "history": [["x"]]}, "a pair of a question"),
        ({"prompt": "q", "completion": str([GOOD])}, "'completion' holds text that is not valid JSON"),
        ({"completion": "a"}, "no key 'prompt'"),
        ({"messages": [USER, message("Bob", "a")]}, "the role 'Bob' is unknown"),
    ],
)
def test_what_cannot_be_trained_on_is_refused(row, words):
    shown = preview(write_csv([row]))
    assert shown.status == 2 and "rows.csv, line 2" in shown.error and words in shown.error


PAIR = ["user:q<end>assistant:a[[<end>]]", "user:q<end>assistant:b[[<end>]]"]


@pytest.mark.parametrize("write", [list, write_csv, write_parquet])
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ({"prompt": [USER], "chosen": [GOOD], "rejected": [BAD], "tools": [TOOL]}, [TOOLS + text for text in PAIR]),
        ({"prompt": [USER], "chosen": GOOD, "rejected": BAD}, PAIR),
        ({"prompt": "q", "chosen": [USER, GOOD], "rejected": [USER, BAD], "messages": [USER, GOOD]}, PAIR),
        ({"chosen": [USER, GOOD], "rejected": [USER, BAD]}, PAIR),
        ({"instruction": "q", "chosen": "a", "rejected": "b"}, PAIR),
        ({"conversations": shared(("human", "q")), "chosen": shared(("gpt", "a"))[0], "rejected": "b"}, PAIR),
        ({"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]}, PAIR),
        ({"prompt": "q", "chosen": f"a{END}", "rejected": "b"}, [f"qa[[{END}]]", f"qb[[{END}]]"]),
    ],
)
def test_the_forms_of_a_preference(row, expected, write):
    shown = preview(write([row]), command="reward")
    assert (shown.texts, shown.warnings) == (expected, []), shown.error


def test_a_preference_without_its_question_is_reported():
    (warning,) = preview([{"question": "why?", "chosen": "a", "rejected": "b"}], command="reward").warnings
    assert "the column 'question' is not used" in warning


def test_a_truncated_chat_keeps_its_last_token():
    rows = [{"prompt": [USER], "chosen": "a" * 9000, "rejected": "b" * 9000}]
    expected = [f"user:q<end>assistant:{letter * 2}[[<end>]]" for letter in "ab"]
    length = len(byte_tokenizer(**TOKENIZER).encode_batch(["user:q<end>assistant:aa<end>"])[0])
    assert preview(rows, f"--seq-length {length}", "reward").texts == expected


def generation_run(flags):
    tiny_folder(Path("model"), **TOKENIZER)
    return generation.prepare(parse(GenerateSettings, ["--init-from", "model", *flags], "generate", ""), None)


def test_ppo_and_generate_read_the_same_prompts():
    rows = [
        {"conversations": shared(("human", "q"), ("gpt", "a")), "system": "s"},
        {"instruction": "q", "input": "x", "output": "a"},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"prompt": "one", "context": "goose", "answer": "a"},
    ]
    asked = "user:q<end>assistant:"
    shown = preview(rows, "--preview 1 2 3 4", "ppo")
    assert shown.texts == [f"system:s<end>{asked}", "user:q\n\nx<end>assistant:", asked, "one"]
    run = generation_run(["--input", "rows.jsonl"])
    assert [prompt.tokens.tolist() for prompt in run.data.prompts] == shown.ids
    for warnings in (shown.warnings, [line for line in run.notices if line.startswith("warning")]):
        assert len(warnings) == 1 and "line 4), the column 'context' is not used" in warnings[0]


def test_a_reward_function_gets_the_rows_own_messages():
    """A checkpoint's digest of the data covers these bytes, so even the order of the keys must not change."""
    write_rows(Path("rows.jsonl"), [{"messages": [{"content": "q", "role": "user", "id": 1}, GOOD], "n": 2}])
    tiny_folder(Path("model"), **TOKENIZER)
    flags = "--init-from model --train-data rows.jsonl --data-cache-path cache --global-batch-size 1"
    run = ppo_run(f"{flags} --reward-function json:dumps --max-new-tokens 2")
    arrays = run.data.train.rows[0]
    assert arrays["notes"].tobytes() == b'[[], "a", [{"content": "q", "role": "user", "id": 1}], {"n": 2}]'
    assert read_prompt(arrays).reference == "a"


@pytest.mark.parametrize(
    ("column", "flag", "brief"),
    [({"brief": True}, None, True), (None, {"brief": True}, True), ({"brief": False}, {"brief": True}, False)],
)
def test_template_arguments_come_from_a_column_and_a_flag(column, flag, brief):
    byte_tokenizer(Path(), **TOKENIZER | {"chat_template": "{% if brief %}!{% endif %}" + BARE_TEMPLATE})
    words = ["--chat-template-kwargs", json.dumps(flag)] if flag else []
    flags = f"--chat-template-kwargs '{words[1]}'" if flag else ""
    start = "!user" if brief else "user"
    pair = {"prompt": [USER], "chosen": "a", "rejected": "b", "chat_template_kwargs": column}
    assert preview([pair], flags, "reward").texts[1].startswith(start)
    rows = [{"messages": [USER, GOOD], "chat_template_kwargs": column}]
    assert preview(rows, flags).texts[0].startswith(start) and preview(rows, flags, "ppo").texts[0].startswith(start)
    request = generation_run(["--input", "rows.jsonl", *words]).data
    assert request.tokenizer.decode(request.prompts[0].tokens).endswith("!" if brief else "assistant:")


def test_score_reads_every_form():
    tokenizer = tiny_folder(Path("model"), labels=1, **TOKENIZER)
    rows = [
        {"conversations": shared(("human", "q"), ("gpt", "a"))},
        {"instruction": "q", "output": "a", "chat_template_kwargs": {"brief": False}},
        {"prompt": "one th", "completion": f"at{END}"},
    ]
    write_rows(Path("rows.jsonl"), rows)
    scored = run_score("""--init-from model --input rows.jsonl --output out --chat-template-kwargs '{"brief": 1}'""")
    chat = "user:q<end>assistant:a<end>"
    *chats, prompt, answer = tokenizer.encode_batch([f"{chat}!", chat, "one th", f"at{END}"])
    expected = their_scores("model", [*chats, prompt + answer])[:, 0]
    assert [row["score"] for row in scored] == pytest.approx(expected, abs=1e-5)


@pytest.fixture
def pieces():
    """A SentencePiece tokenizer, which puts a space before any text that it is given."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([" ".join(WORDS)] * 9),
        model_writer=model,
        model_type="bpe",
        vocab_size=70,
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    for name in ("tokenizer.json", "tokenizer_config.json"):
        Path(name).unlink()
    Path("tokenizer.model").write_bytes(model.getvalue())
    return sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())


def test_sentencepiece_adds_no_space_between_prompt_and_completion(pieces):
    expected = [*pieces.encode("one for that"), pieces.eos_id()]
    for completion in (" that", " that</s>"):
        shown = preview([{"prompt": "one for", "completion": completion}], "--no-prepend-bos")
        assert (shown.ids, shown.texts, shown.warnings) == ([expected], [" one for[[ that</s>]]"], [])
    pair = {"prompt": "one for", "chosen": " that", "rejected": " the"}
    assert preview([pair], "--no-prepend-bos", "reward").ids[0] == expected


def test_a_token_that_spans_prompt_and_completion_is_scored_with_a_warning(pieces):
    shown = preview([{"prompt": "one for ", "completion": "that"}], "--no-prepend-bos")
    assert (shown.ids, shown.texts) == ([[*pieces.encode("one for that"), pieces.eos_id()]], [" one for[[ that</s>]]"])
    assert "one token spans the end of the prompt" in shown.warnings[0]


@pytest.mark.parametrize("ending", ["", END])
def test_a_byte_level_prompt_has_the_ids_that_it_has_in_generation(ending):
    prompt, answer, joined = byte_tokenizer(**TOKENIZER).encode_batch(["one ", "that", "one that"])
    assert prompt + answer != joined
    shown = preview([{"prompt": "one ", "completion": f"that{ending}"}])
    assert (shown.ids, shown.texts, shown.warnings) == ([[*prompt, *answer, 0]], [f"one [[that{END}]]"], [])
    pair = {"prompt": "one ", "chosen": f"that{ending}", "rejected": "the"}
    assert preview([pair], command="reward").ids[0] == [*prompt, *answer, 0]


def test_the_log_shows_every_space(pieces):
    write_rows(Path("rows.jsonl"), [{"prompt": "one for", "completion": "  that"}])
    run = finetune_run(f"{MODEL} --train-data rows.jsonl --global-batch-size 1 --prepend-bos")
    assert run.data.lines[-1].endswith(": <s> one for[[  that</s>]]")


def test_any_example_can_be_previewed_and_nothing_is_trained():
    write_rows(Path("test.jsonl"), [{"text": "a with"}])
    rows = [{"text": f"a {word}"} for word in WORDS]
    shown = preview(rows, "--preview 15 test:1 --eval-data test.jsonl --eval-share 0.5 --save run --dp 2")
    assert shown.texts == [f"a[[ what{END}]]", f"a[[ with{END}]]"] and not Path("run").exists()
    assert "Use a number from 1 to 15" in preview(rows, "--preview 16").error
    assert "Use N" in preview(rows, "--preview other:1").error


def test_a_preview_escapes_what_the_terminal_cannot_show(monkeypatch):
    write_rows(Path("rows.jsonl"), [{"text": "a that"}])
    monkeypatch.setattr(sys, "stdout", terminal := io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True))
    assert main(f"sft {MODEL} --train-data rows.jsonl --preview 1".split()) == 0
    assert rb"'\u0120that'" in terminal.buffer.getvalue()


def test_plain_prompts_need_no_valid_template():
    tokenizer = tiny_folder(Path("model"), chat_template="{% broken")
    settings = parse(GenerateSettings, ["--init-from", "model", "--prompt", "one"], "generate", "")
    assert generation.prepare(settings, None).data.prompts[0].tokens.tolist() == tokenizer.encode_batch(["one"])[0]


def test_accuracy_groups_are_safe_to_log():
    tiny_folder(Path("model"))
    rows = [{"chosen": "a", "rejected": "b", "topic": topic} for topic in ("x\ny", "\ud800")]
    write_rows(Path("rows.jsonl"), rows)
    flags = "--init-from model --train-data rows.jsonl --eval-data rows.jsonl --global-batch-size 2 --accuracy-by topic"
    last = finetune(f"{flags} --data-cache-path cache --save run --metrics-file metrics.jsonl", *REWARD)[-1]
    assert {r"eval_accuracy/topic=x\ny", r"eval_accuracy/topic=\ud800"} < set(last)


PEAK_MEMORY = """
import sys
from megalm.cli.main import main
status = main(sys.argv[1:])
print(next(line.split()[1] for line in open("/proc/self/status") if line.startswith("VmHWM")))
sys.exit(status)
"""
LONG_ROWS = {
    "text": ("sft", lambda text: {"prompt": "one", "completion": text}),
    "chat": ("sft", lambda text: {"messages": [USER, message("assistant", text)]}),
    "pair": ("reward", lambda text: {"prompt": [USER], "chosen": text, "rejected": "b"}),
}


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
@pytest.mark.parametrize(
    ("form", "count"), [*((form, 1) for form in LONG_ROWS), pytest.param("text", 130, marks=pytest.mark.slow)]
)
def test_rows_of_30_mb_are_encoded_within_1_gb(form, count):
    command, make_row = LONG_ROWS[form]
    line = json.dumps(make_row(" the of" * (30_000_000 // 7))).encode() + b"\n"
    with xopen("rows.jsonl.zst", "wb", threads=0) as file:
        file.writelines([line] * count)
    flags = f"{command} {MODEL} --train-data rows.jsonl.zst --seq-length 128 --preview {count}"
    printed = subprocess.run([sys.executable, "-c", PEAK_MEMORY, *flags.split()], capture_output=True, text=True)
    assert f"{count} truncated" in printed.stdout and ": 128 tokens" in printed.stdout, printed.stderr
    assert int(printed.stdout.split()[-1]) < 1_000_000  # In kB.
