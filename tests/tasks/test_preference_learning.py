"""Preferences that a rule makes over real text are learned, and an export scores alike here and in transformers."""

import json

import numpy as np
import pytest
import transformers

from megalm.data.builtin_corpus import documents
from support.finetuning import byte_tokenizer, finetune, write_rows
from support.preferences import RATER, REWARD, run_score, their_scores

pytestmark = pytest.mark.slow

PAIRS = 4000
MODEL = (
    "--arch llama --num-layers 1 --hidden-size 48 --num-attention-heads 4 --seq-length 96 --lr 3e-3 "
    "--lr-warmup-iters 10 --eval-share 0.1"
)


def shares(text):
    """Of vowels, and of what is neither a letter nor a space."""
    return np.mean([[letter in "aeiou", not (letter.isalpha() or letter == " ")] for letter in text], 0)


@pytest.fixture(scope="module")
def pairs():
    """No line is in two pairs, so the held-out ones are new text."""
    lines = sorted({" ".join(line.split())[:60] for text in documents() for line in text.splitlines()})
    lines = [line for line in lines if len(line) > 20 and line.isascii()]
    return np.random.default_rng(0).permutation(lines)[: 2 * PAIRS].reshape(-1, 2).tolist()


def trained(folder, rows, flags, task):
    byte_tokenizer(folder)
    lines = finetune(
        f"{MODEL} --tokenizer-model {folder} --train-data {write_rows(folder / 'rows.jsonl', rows)} {flags} "
        f"--save {folder}/run --export-to {folder}/out --metrics-file {folder}/log --data-cache-path {folder}/cache",
        *task,
    )
    print({name: round(value, 3) for name, value in lines[-1].items() if "accuracy" in name})
    return lines[-1], transformers.AutoTokenizer.from_pretrained(folder / "out")


def scored(folder, rows):
    source = write_rows(folder / "in.jsonl", rows)
    return run_score(f"--init-from {folder}/out --input {source} --output {folder}/scored.jsonl")


def test_a_reward_model_learns_a_rule(pairs, tmp_path):
    ranked = [sorted(pair, key=lambda text: shares(text)[0]) for pair in pairs]
    rows = [{"prompt": "Say:", "chosen": b, "rejected": a} for a, b in ranked if shares(b)[0] > shares(a)[0]]
    metrics, tokenizer = trained(tmp_path, rows, "", REWARD)
    assert metrics["eval_accuracy"] > 0.9

    answers = [row["chosen"] for row in rows[:20]]
    ours = [row["score"] for row in scored(tmp_path, [{"prompt": "Say:", "completion": text} for text in answers])]
    texts = [[*tokenizer.encode("Say:"), *tokenizer.encode(text), tokenizer.eos_token_id] for text in answers]
    offset = json.loads((tmp_path / "out/config.json").read_text())["score_offset"]
    np.testing.assert_allclose(ours, their_scores(tmp_path / "out", texts)[:, 0] - offset, atol=1e-4)


def test_a_rater_learns_two_rules(pairs, tmp_path):
    rows = []
    for a, b in pairs:
        chances = 1 / (1 + np.exp(40 * (shares(a) - shares(b))))
        matrices = [[[-100, chance], [1 - chance, -100]] for chance in chances.tolist()]
        rows.append({"texts": [a, b], "vowels": matrices[0], "signs": matrices[1]})
    metrics, tokenizer = trained(tmp_path, rows, "--label-field vowels signs", RATER)
    assert metrics["eval_accuracy/vowels"] > 0.9 and metrics["eval_accuracy/signs"] > 0.9

    texts = [a for a, _ in pairs[:20]]
    ours = [[row["vowels"], row["signs"]] for row in scored(tmp_path, [{"text": text} for text in texts])]
    np.testing.assert_allclose(ours, their_scores(tmp_path / "out", tokenizer(texts).input_ids), atol=1e-4)
