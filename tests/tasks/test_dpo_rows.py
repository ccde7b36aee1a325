"""Where `megalm dpo` ends a row's prompt, and which rows it drops."""

import pytest
import transformers

from megalm.cli.main import main
from megalm.tasks.reward.data import texts_of
from support.dpo import base_model, dpo_run, flags_for
from support.finetuning import END


def said(role, content, **more):
    return {"role": role, "content": content, **more}


USER, GOOD, BAD = said("user", "q"), said("assistant", "a"), said("assistant", "b")
PLAIN = {"prompt": "one of", "chosen": " the that", "rejected": " the this"}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    base_model(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture
def encode(base, tmp_path):
    """Each row's prompt, chosen and rejected answer as text, and the log's lines."""
    decode = transformers.AutoTokenizer.from_pretrained(base).decode

    def encoded(rows, flags=""):
        data = dpo_run(flags_for(base, tmp_path, rows) + flags).data
        examples = data.train.read(range(len(data.train)))
        return [[decode(text) for text in texts_of(arrays)] for arrays in examples], "\n".join(data.lines)

    return encoded


def test_every_form_of_a_chat_gives_the_same_prompt_and_answers(encode):
    rows = [
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [USER], "chosen": "a", "rejected": "b"},
        {"prompt": "q", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"input": {"messages": [USER]}, "preferred_output": [GOOD], "non_preferred_output": [BAD]},
    ]
    examples, log = encode(rows)
    prompt = "<|im_start|>user\nq<|im_end|>\n<|im_start|>assistant\n"
    assert examples == [[prompt, "a<|im_end|>\n", "b<|im_end|>\n"]] * 5
    assert "warning" not in log


def test_turns_that_both_chats_have_are_the_prompt(encode):
    examples, log = encode([{"chosen": [USER, BAD, USER, GOOD], "rejected": [USER, BAD, USER, BAD]}])
    assert examples[0][1:] == ["a<|im_end|>\n", "b<|im_end|>\n"]
    assert "warning" not in log


@pytest.mark.parametrize("chosen", [[GOOD, USER, GOOD], [said("assistant", "a", weight=0)]])
def test_scored_turns_that_are_no_answers_get_a_warning(encode, chosen):
    assert "DPO scores every token" in encode([{"prompt": [USER], "chosen": chosen, "rejected": [BAD]}])[1]


def test_a_text_s_prompt_is_its_column_or_else_the_common_tokens(encode):
    examples, _ = encode([PLAIN, {"chosen": "one of the that", "rejected": "one of the this"}])
    assert examples == [["one of", f" the that{END}", f" the this{END}"], ["one of the", f" that{END}", f" this{END}"]]


def test_token_ids_lose_their_padding_and_keep_a_token_for_each_answer(base, tmp_path):
    rows = [
        {"query_chosen_token": [319, 5, 6, 7, 0], "query_rejected_token": [5, 6, 8, 319]},
        {"query_response0_token": [5, 6], "query_response1_token": [5, 6, 7], "choice": 1},
    ]
    examples = dpo_run(flags_for(base, tmp_path, rows) + "--pad-token-id 319").data.train.read([0, 1])
    parts = [[text.tolist() for text in texts_of(arrays)] for arrays in examples]
    assert parts == [[[5, 6], [7, 0], [8]], [[5], [6, 7], [6]]]


@pytest.mark.parametrize(
    ("row", "reason"),
    [
        (PLAIN | {"rejected": PLAIN["chosen"]}, "the answers are the same"),
        (PLAIN | {"prompt": "one of " * 40}, "the answers differ only after --seq-length 40"),
        ({"chosen": "one", "rejected": "the"}, "the answers share no prompt"),
        ({"chosen": [USER, GOOD], "rejected": [said("user", "?"), BAD]}, "the answers share no prompt"),
    ],
)
def test_pairs_with_nothing_to_compare_are_dropped_and_counted(encode, row, reason):
    examples, log = encode([PLAIN, row], "--seq-length 40")
    assert len(examples) == 1
    assert f"1 dropped: {reason}" in log


def test_the_preview_marks_each_answer(base, tmp_path, capsys):
    assert main(["dpo", *flags_for(base, tmp_path, [PLAIN]).split(), "--preview", "1"]) == 0
    output = capsys.readouterr().out
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    prompt, chosen, rejected = (len(tokenizer(text).input_ids) for text in PLAIN.values())
    assert f"example 1, chosen: {prompt + chosen + 1} tokens, {chosen + 1} scored" in output
    assert f"example 1, rejected: {prompt + rejected + 1} tokens, {rejected + 1} scored" in output


def test_a_question_beside_bare_answers_is_offered_as_the_prompt(encode):
    rows = [{"system": "Be brief.", "question": "What is one of them?", "chosen": "the that", "rejected": "the this"}]
    assert "give --columns instruction=question" in encode(rows)[1]
    ((prompt, *_),), log = encode(rows, " --columns instruction=question")
    assert "Be brief." in prompt and "What is one of them?" in prompt and "warning" not in log
