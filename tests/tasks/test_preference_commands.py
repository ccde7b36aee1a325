"""`megalm reward` and `megalm rater`, from rows to an export."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

from megalm.checkpoint.load import open_model
from megalm.cli.main import main
from megalm.data.rows.template import read_template, special_tokens_of
from megalm.errors import UserError
from megalm.tasks.reward.data import texts_of
from support.finetuning import END, WORDS, finetune, finetune_run, write_rows
from support.preferences import CLASSIFIER, RATER, REWARD, their_scores, tiny_folder

CHATML = read_template("chatml")
USER, GOOD, BAD = ({"role": r, "content": c} for r, c in (("user", "q"), ("assistant", "a"), ("assistant", "b")))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return folder, tiny_folder(folder, special=(END, *special_tokens_of(CHATML), "<unk>"), chat_template=CHATML)


def flags_for(base, folder, rows):
    data = write_rows(folder / "train.jsonl", rows)
    return f"--init-from {base[0]} --train-data {data} --data-cache-path {folder}/cache --global-batch-size 1 "


def encoded(base, folder, rows, flags=""):
    train = finetune_run(flags_for(base, folder, rows) + flags, *REWARD).data.train
    return [[text.tolist() for text in texts_of(arrays)] for arrays in train.read(range(len(train)))], train.rows.notes


def test_every_form_of_a_chat_gives_the_same_pair(base, tmp_path):
    rows = [
        {"prompt": [USER], "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": [USER], "chosen": "a", "rejected": "b"},
        {"prompt": "q", "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": "q", "chosen": [USER, GOOD], "rejected": [USER, BAD]},
        {"chosen": [USER, GOOD], "rejected": [USER, BAD]},
    ]
    theirs = transformers.AutoTokenizer.from_pretrained(base[0])
    pair = [theirs.apply_chat_template([USER, answer], return_dict=False) for answer in (GOOD, BAD)]
    assert encoded(base, tmp_path, rows)[0] == [pair] * 5


@pytest.mark.parametrize("pad", [319, 0])
def test_padding_is_stripped_from_either_side_and_end_tokens_stay(base, tmp_path, pad):
    chosen, rejected = [5, 0, 6, 0], [5, 7, 0]
    left, right = [pad, pad, *chosen], [*rejected, pad, pad, pad]
    rows = [
        {"query_chosen_token": left, "query_rejected_token": right},
        {"query_response0_token": left, "query_response1_token": right, "choice": 0},
        {"query_response0_token": right, "query_response1_token": left, "choice": 1},
    ]
    assert encoded(base, tmp_path, rows, f"--pad-token-id {pad}")[0] == [[chosen, rejected]] * 3
    with pytest.raises(UserError, match="Give --pad-token-id"):
        encoded(base, tmp_path, rows)


def test_cut_answers_keep_their_end_token_or_are_counted(base, tmp_path):
    rows = [{"prompt": prompt, "chosen": "123456", "rejected": "7"} for prompt in ("?", "?!?!?!")]
    pairs, notes = encoded(base, tmp_path, rows, "--seq-length 4")
    assert pairs == [[[*ids, 0] for ids in base[1].encode_batch(["?12", "?7"])]]
    assert notes["truncated"] == 1 and notes["dropped"] == {"the answers differ only after --seq-length 4": 1}
    with pytest.raises(UserError, match="nothing to learn"):
        encoded(base, tmp_path, rows[1:], "--seq-length 4")


@pytest.mark.parametrize(
    ("task", "row", "message"),
    [
        (REWARD, {"prompt": "q", "chosen": "a"}, "no key 'rejected'"),
        (REWARD, {"chosen": None, "rejected": "b"}, "'chosen' holds null"),
        (REWARD, {"query_response0_token": [1], "query_response1_token": [2], "choice": 2}, "'choice' must be"),
        (RATER, {"texts": ["a", "b"], "y": [0.1, 0.9]}, "'y' must be a 2 x 2"),
        (RATER, {"texts": ["a", "b"], "y": [[-100, 75], [25, -100]]}, "'y' holds '75'"),
        (RATER, {"texts": ["a"], "y": [[-100]]}, "'texts' needs two"),
    ],
)
def test_a_malformed_row_is_named(base, tmp_path, task, row, message):
    with pytest.raises(UserError, match=f"train.jsonl, line 1: {message}"):
        finetune_run(flags_for(base, tmp_path, [row]) + "--label-field y" * (task is RATER), *task)


def outputs(folder):
    return f"--save {folder}/run --export-to {folder}/out --metrics-file {folder}/metrics.jsonl --lr 1e-2 "


def test_a_reward_run_is_evaluated_normalized_and_exported(base, tmp_path):
    rows = [
        {"prompt": " ".join(WORDS[:n]), "chosen": WORDS[n], "rejected": WORDS[-n], "extra": {"kind": n % 2}}
        for n in range(1, 10)
    ]
    references = write_rows(tmp_path / "sft.jsonl", [{"prompt": "of", "completion": word} for word in WORDS[:5]])
    lines = finetune(
        flags_for(base, tmp_path, rows) + outputs(tmp_path) + f"--eval-data {tmp_path}/train.jsonl --accuracy-by "
        f"extra.kind --reference-data {references} --global-batch-size 4 --dp 2 --pp 2",
        *REWARD,
    )

    def tokens(prompt, answer):
        return [*sum(base[1].encode_batch([prompt, answer]), []), 0]  # noqa: RUF017

    texts = [tokens(row["prompt"], row[side]) for row in rows for side in ("chosen", "rejected")]
    scores = their_scores(tmp_path / "out", texts)
    wins = scores[::2] > scores[1::2]
    assert lines[-1]["eval_accuracy"] == pytest.approx(wins.mean())
    assert lines[-1]["eval_accuracy/extra.kind=0"] == pytest.approx(wins[1::2].mean())
    assert lines[-1]["eval_loss"] == pytest.approx(np.logaddexp(0, scores[1::2] - scores[::2]).mean(), abs=1e-5)
    offset = their_scores(tmp_path / "out", [tokens("of", word) for word in WORDS[:5]]).mean()
    for name in ("out", "run"):
        assert open_model(str(tmp_path / name)).config.score_offset == pytest.approx(offset, abs=1e-5)

    # The model that it started from padded with its end token, at which transformers would not look.
    theirs = getattr(transformers, CLASSIFIER).from_pretrained(tmp_path / "out")
    padded = transformers.AutoTokenizer.from_pretrained(tmp_path / "out").pad({"input_ids": texts}, return_tensors="pt")
    with torch.no_grad():
        np.testing.assert_allclose(theirs(**padded).logits, scores, atol=1e-5)


def test_scoring_opens_texts_as_training_did(base, tmp_path):
    rows = [{"prompt": "of", "chosen": word, "rejected": WORDS[0]} for word in WORDS[1:5]]
    (tmp_path / "words").mkdir()
    for name, content in base[1].files().items():
        entries = json.loads(content) | ({"bos_token": END} if name == "tokenizer_config.json" else {})
        (tmp_path / "words" / name).write_text(json.dumps(entries))
    opening = f"--tokenizer-model {tmp_path}/words --prepend-bos --global-batch-size 4"
    finetune(flags_for(base, tmp_path, rows) + outputs(tmp_path) + opening, *REWARD)
    answers = write_rows(tmp_path / "answers.jsonl", [{"prompt": "of", "completion": row["chosen"]} for row in rows])
    assert (
        main(["score", "--init-from", f"{tmp_path}/out", "--input", str(answers), "--output", f"{tmp_path}/s.jsonl"])
        == 0
    )
    scores = [json.loads(line)["score"] for line in (tmp_path / "s.jsonl").read_text().splitlines()]
    assert np.mean(scores) == pytest.approx(0, abs=1e-5) and np.std(scores) > 1e-3


def test_a_raters_heads_are_known_by_name(base, tmp_path):
    chances = [[-100, 0.9], [0.1, -100]]
    flags = flags_for(base, tmp_path, [{"texts": WORDS[:2], "a": chances, "b": chances}]) + " --global-batch-size 1 "
    finetune(flags + outputs(tmp_path) + "--label-field a b", *RATER)
    with pytest.raises(AssertionError, match="Give --label-field a b"):
        finetune(flags + f"--init-from {tmp_path}/out --label-field b a", *RATER)


def test_rate_select_preprocess(base, tmp_path):
    def row(text, chance):
        return {"texts": [text, "the of"], "y": [[-100, chance], [1 - chance, -100]], "z": [[None, 0.5], [0.5, None]]}

    rows = [row(word, chance) for word, chance in zip(WORDS, (0.25, 0.9, 0.6, 0, 0.45), strict=False)]
    flags = flags_for(base, tmp_path, rows) + outputs(tmp_path) + f"--eval-data {tmp_path}/train.jsonl "
    lines = finetune(flags + "--label-field y z --confidence-threshold 0.5 --keep-best accuracy", *RATER)
    scores = their_scores(tmp_path / "out", base[1].encode_batch([*WORDS[:5], "the of"]))
    right = (scores[-1, 0] >= scores[:-1, 0]) == [False, True, True, False, False]
    assert lines[-1]["step"] == 3  # The two unconfident rows are evaluated, but not trained on.
    assert lines[-1]["eval_accuracy/y"] == pytest.approx(right.mean())
    assert "eval_accuracy_confidence50/z" not in lines[-1]

    corpus = write_rows(tmp_path / "corpus.jsonl", [{"text": word} for word in WORDS[:5]])
    for command in (
        f"score --init-from {tmp_path}/run --input {corpus} --output {tmp_path}/rated.jsonl",
        f"data select --input {tmp_path}/rated.jsonl --output {tmp_path}/best.jsonl --score-field z "
        "--token-budget 1 --temperature 0",
        f"preprocess --input {tmp_path}/best.jsonl --output-prefix {tmp_path}/best --tokenizer-model {base[0]} "
        "--workers 1",
    ):
        assert main(command.split()) == 0
    best = WORDS[scores[:-1, 1].argmax()]
    assert json.loads((tmp_path / "best.jsonl").read_text())["text"] == best
    assert np.fromfile(tmp_path / "best_text_document.bin", "<u2").tolist() == base[1].encode_batch([best])[0]


@pytest.mark.parametrize(("command", "name", "batch"), [("reward", "tldr-reward", 64), ("rater", "qurater", 512)])
def test_the_recipes_resolve(base, capsys, command, name, batch):
    config = Path(__file__).parents[2] / "configs" / f"{name}.yaml"
    assert main([command, "--config", str(config), "--init-from", str(base[0]), "--dp", "8", "--print-config"]) == 0
    assert f"global-batch-size: {batch}\n" in capsys.readouterr().out
