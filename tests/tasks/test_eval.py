"""`megalm eval` on multiple-choice rows against transformers, and the evaluations of a training run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from megalm.metrics.plots import draw
from support.commands import TINY, fails, logged, succeeds, texts, write_corpus
from support.finetuning import byte_tokenizer, write_rows
from support.manual_files import TEMPLATE
from support.models import tiny_model
from support.training import metrics_in

LENGTH = 40
ROWS = [
    *(
        {"prompt": a, "choices": [f" {b[:9]}", " the", f" {c[:20]}"], "answer": 1}
        for a, b, c in [texts(3, 0), texts(3, 1)]
    ),
    {"prompt": "the of ", "choices": ["and", "with was", "and", "x"], "answer": 3},
    {"prompt": "", "choices": ["the of", "x"], "answer": 0},
    {"prompt": "x", "choices": [" caf\u00e9", " \u4e2d"], "answer": 1},
    {"prompt": " ".join(texts(9, 2)), "choices": [" the", " of and to"], "answer": 0},
]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    model = tiny_model("llama", folder, vocab_size=320, eos_token_id=0, max_position_embeddings=LENGTH)
    return folder, model, byte_tokenizer(folder, chat_template=TEMPLATE)


@pytest.fixture(autouse=True)
def workplace(saved, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(saved[0], "model")
    write_rows(Path("quiz.jsonl"), ROWS)


@torch.no_grad()
def expected(saved, prompt, choice):
    _, model, tokenizer = saved
    context, whole = tokenizer.encode_batch([prompt.rstrip(), prompt + choice])
    assert whole[: len(context)] == context
    count, tokens = len(whole) - len(context), torch.tensor(whole if context else [0, *whole])[-LENGTH - 1 :]
    log_probs = model(tokens[None, :-1]).logits[0].log_softmax(1)
    return float(log_probs.gather(1, tokens[1:, None])[-count:].sum())


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ""),
        (4, "--tp 2 --pp 2 --micro-batch-tokens 6"),
        pytest.param(4, "--cp 2 --dp 2 --micro-batch-tokens 50", marks=pytest.mark.slow),
    ],
)
def test_the_log_likelihoods_are_those_of_transformers(saved, ranks, flags):
    output = succeeds(f"eval --init-from model --eval-choices quiz.jsonl --output out --metrics-file m {flags}", ranks)
    lines = metrics_in("out")
    assert [line["input"] for line in lines] == ROWS
    hits = {"acc": [], "acc_norm": []}
    for line, row in zip(lines, ROWS, strict=True):
        theirs = np.array([expected(saved, row["prompt"], choice) for choice in row["choices"]])
        assert line["log_likelihoods"] == pytest.approx(theirs, abs=1e-4) and line["prediction"] == theirs.argmax()
        hits["acc"].append(theirs.argmax() == row["answer"])
        hits["acc_norm"].append((theirs / list(map(len, row["choices"]))).argmax() == row["answer"])
    scores = {f"eval_{name}/quiz": pytest.approx(np.mean(values)) for name, values in hits.items()}
    assert metrics_in("m") == [{"step": 0, **scores, "version": 1}]
    for name, values in hits.items():
        error = np.std(values, ddof=1) / len(values) ** 0.5
        assert ["quiz", name, f"{np.mean(values):.4f}", f"{error:.4f}"] in map(str.split, output.splitlines())
    assert "loses its start" in output


def scored(flags):
    output = succeeds(f"eval --init-from model --output out --overwrite {flags}")
    return [value for line in metrics_in("out") for value in line["log_likelihoods"]], output


def test_other_forms_of_the_rows_give_the_same_scores(saved):
    values = [expected(saved, "the of", choice) for choice in (" and", " x y")]
    Path("sheet.csv").write_bytes(
        b'\xef\xbb\xbfquestion,choices,label\r\nthe of,"[""and"", ""x y""]",1\r\nz,"[""a"", ""b""]",0\r\n'
    )
    flags = "--eval-choices sheet.csv --columns prompt=question answer=label --eval-limit 1"
    assert scored(f"{flags} --eval-choice-delimiter ' '")[0] == pytest.approx(values, abs=1e-4)
    assert "no space between" in scored(flags)[1]

    chat = [{"role": "user", "content": "the of"}]
    write_rows(Path("chat.jsonl"), [{"prompt": p, "choices": ["?", "!!"], "answer": 0} for p in (chat, "the of")])
    found, _ = scored("--eval-choices chat.jsonl --eval-chat")
    assert found[:2] == found[2:] and found[0] > found[1]


def test_a_token_that_spans_the_prompts_end_is_scored_with_every_choice(saved):
    write_rows(Path("parts.jsonl"), [{"prompt": "of th", "choices": ["at", "x"], "answer": 0}])
    values = [expected(saved, "of", choice) for choice in (" that", " thx")]
    assert scored("--eval-choices parts.jsonl")[0] == pytest.approx(values, abs=1e-4)


@pytest.mark.parametrize(
    ("changes", "flags", "cause"),
    [
        ({"answer": "D"}, "", "line 1: 'answer' is 'D'"),
        ({"choices": [" B", " A"], "answer": "A"}, "", "one choice's letter and another's text"),
        ({}, "--columns prompt=a --eval-choice-columns answer=b", "Give one of them"),
        ({}, "--eval-choice-columns question=prompt", "--eval-choice-columns renames prompt, choices, answer"),
        ({"answer": 3}, "", "from 0 to 2"),
        ({"answer": True}, "", "'answer' is True"),
        ({"choices": ["a", ""]}, "", "none of them empty"),
        ({"choices": ["a", "x " * 50]}, "", "from 1 to 40 tokens"),
        ({}, "--output quiz.jsonl", "also an input"),
        ({}, "--eval-num-fewshot 2", "without --eval-tasks"),
        ({}, "--chat-template chatml", "Add --eval-chat"),
        ({}, "--metrics-file quiz.jsonl", "not a metrics file"),
    ],
)
def test_refusals(changes, flags, cause):
    write_rows(Path("quiz.jsonl"), [ROWS[0] | changes])
    assert cause in fails(f"eval --init-from model --eval-choices quiz.jsonl {flags}")


def test_training_scores_the_same_and_trains_as_without():
    write_corpus("web", texts(40, 0))
    flags = (
        f"pretrain {TINY} --data-path web_text_document --split 9,1 --train-iters 4 --eval-interval 2 --save-interval 2"
    )
    flags += " --max-position-embeddings 40 --hidden-dropout 0.1 --pp 2"
    succeeds(f"{flags} --save run --eval-choices quiz.jsonl", ranks=2)
    succeeds(f"{flags} --save plain", ranks=2)
    assert logged("run")[-1]["loss"] == logged("plain")[-1]["loss"]
    for step in (2, 4):
        succeeds(f"eval --init-from run/step-{step} --eval-choices quiz.jsonl --metrics-file curve")
    curve = metrics_in("curve")
    assert [{name: record[name] for name in curve[0]} for record in logged("run", "eval_loss")] == curve
    assert draw({"curve": curve}).axes[0].lines[0].get_xydata().tolist() == [
        [r["step"], r["eval_acc/quiz"]] for r in curve
    ]
    assert "belongs to a training run" in fails(
        "eval --init-from run --eval-choices quiz.jsonl --metrics-file run/metrics.jsonl"
    )

    tuning = "sft --init-from run --train-data web.jsonl --train-iters 2 --eval-choices quiz.jsonl --save tuned"
    assert "Use acc/quiz, acc_norm/quiz" in fails(f"{tuning} --keep-best acc", ranks=1)
    assert "best: step 2, with eval_acc/quiz" in succeeds(f"{tuning} --keep-best acc/quiz")


def test_a_sources_validation_loss_depends_on_neither_the_weights_nor_a_held_out_set():
    for number, name in enumerate(("a", "b", "c", "news")):
        write_corpus(name, texts(100, number))
    flags = f"pretrain {TINY} --split 50,50 --skip-train --eval-iters 4 --data-path"

    def losses(words):
        succeeds(f"{flags} {words.replace('@', '_text_document')} --metrics-file m --overwrite")
        return json.loads(Path("m").read_text().splitlines()[-1])

    even, uneven = losses("1 a@ 1 b@"), losses("9 a@ 1 b@ --valid-data-path news@")
    wider = losses("1 a@ 1 b@ 5 c@ --eval-iters-per-source 2")
    assert all(even[name] == uneven[name] == wider[name] for name in ("eval_loss/a", "eval_loss/b"))
    assert uneven["eval_loss"] == pytest.approx(0.9 * even["eval_loss/a"] + 0.1 * even["eval_loss/b"])
    alone = losses("a@ --split 1 --valid-data-path news@ --eval-iters 2")
    assert alone["eval_loss"] == uneven["eval_loss/news"]
    assert "Drop its weights" in fails(f"{flags} a_text_document --valid-data-path 1 news_text_document")


def test_an_answer_may_be_a_label_even_one_that_counts_from_one():
    choices = [{"text": [" the", " of and to"], "label": list(labels)} for labels in ("AB", "12", "12")]
    rows = [{"prompt": "x", "choices": each, "answer": key} for each, key in zip(choices, "A12", strict=True)]
    write_rows(Path("arc.jsonl"), [*rows, rows[0] | {"choices": json.dumps(choices[0])}])
    scored("--eval-choices arc.jsonl")
    assert [line["acc"] for line in metrics_in("out")] == [1, 1, 0, 1]


def test_training_reads_a_sheet_of_lettered_choices_as_eval_does(saved):
    best, other, worst = sorted([" the", " of and to", " was with"], key=lambda choice: -expected(saved, "x", choice))
    Path("mmlu.csv").write_text(f"question,A,B,C,key\nx,{best},{other},{worst},A\nx,{other},{worst},{best},C \n")
    sheet = "--eval-choices mmlu.csv --eval-choice-columns prompt=question choices=A,B,C answer=key"
    write_rows(Path("pairs.jsonl"), [{"prompt": "the", "completion": " of"}] * 2)
    succeeds(f"sft --init-from model --train-data pairs.jsonl --global-batch-size 2 --lr 0 {sheet} --save run")
    scored(sheet)
    assert [(line["prediction"], line["acc"]) for line in metrics_in("out")] == [(0, 1), (2, 1)]
    assert logged("run", "eval_acc/mmlu")[-1]["eval_acc/mmlu"] == 1


def test_a_sheet_may_have_short_questions_and_letters_as_choices():
    Path("sheet.csv").write_text("prompt,A,B,C,answer\nx,B,A,,A\nx,B,A,,B\nx,a,b,c,C\n")
    scored("--eval-choices sheet.csv --columns choices=A,B,C")
    lines = metrics_in("out")
    assert [len(line["log_likelihoods"]) for line in lines] == [2, 2, 3]
    assert [line["acc"] for line in lines] == [line["prediction"] == answer for answer, line in enumerate(lines)]
    Path("sheet.csv").write_text("prompt,A,B,C,answer\nx,a,,c,C\n")
    assert "'B' is blank" in fails("eval --init-from model --eval-choices sheet.csv --columns choices=A,B,C")


def test_answers_that_count_from_one_cannot_be_skipped():
    write_rows(Path("quiz.jsonl"), [ROWS[0], ROWS[0] | {"answer": 3}])
    assert "subtract 1" in fails("eval --init-from model --eval-choices quiz.jsonl --skip-bad-lines")


def test_each_choice_may_have_its_own_column(saved):
    Path("piqa.csv").write_text("goal,sol1,sol2,label\nthe of,and,x y,1\n")
    flags = "--eval-choices piqa.csv --columns prompt=goal choices=sol1,sol2 answer=label --eval-choice-delimiter ' '"
    assert scored(flags)[0] == pytest.approx([expected(saved, "the of", each) for each in (" and", " x y")], abs=1e-4)


def test_training_advises_no_flag_that_does_not_reach_its_benchmarks():
    write_corpus("web", texts(40, 0))
    output = fails(
        f"pretrain {TINY} --data-path web_text_document --split 9,1 --train-iters 1 --eval-choices web.jsonl"
    )
    assert "--eval-choice-columns" in output and "--skip-bad-lines" not in output
    Path("quiz.csv").write_text('prompt,choices,answer\nBogot\u00e1 x,"[""a"",""b""]",0\n', encoding="cp1252")
    output = fails(f"pretrain {TINY} --data-path web_text_document --split 9,1 --train-iters 1 --eval-choices quiz.csv")
    assert "cp1252. Only `megalm eval` applies that flag" in output
