"""`megalm data inspect --load RUN --step N` shows what training read, and a spike can be traced with it."""

import ast
import json
import re
import shutil
from pathlib import Path

import pytest

from megalm.tokenizer.load import tokenizer_in
from support.commands import TINY, fails, logged, succeeds, texts, write_corpus
from support.corpora import counting, write_mds
from support.finetuning import END

BLEND = f"pretrain {TINY} --data-path 3 web_text_document 1 code_text_document --split 9,1 --log-interval 1 "
# This loss function records what each step trains on.
SPY = """
import json
def record(log_probs, targets):
    if not log_probs.requires_grad:
        with open("targets.jsonl", "a") as file:
            print(json.dumps(targets.tolist()), file=file)
    return -log_probs
"""
EXCERPT = re.compile(r"^sample (\d+): (\S+), (.*), [\d,]+ tokens\n  (.*)$", re.MULTILINE)


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus("web", texts(60, 0))
    write_corpus("code", texts(30, 1, ["if", "else", "x = 1", "(y)"]))


def excerpts(run, step):
    output = succeeds(f"data inspect --load {run} --step {step}", ranks=0)
    return [(int(n), source, place, ast.literal_eval(text)) for n, source, place, text in EXCERPT.findall(output)]


def assert_shows_what_was_trained(run, steps):
    tokenizer = tokenizer_in(Path("tokenizer"))
    targets = [token for line in Path("targets.jsonl").read_text().splitlines() for token in json.loads(line)]
    samples = {}
    for step in steps:
        for number, source, place, text in excerpts(run, step):
            samples[number] = samples.get(number, "") + text
            document, first = map(int, re.fullmatch(r"document (\d+), from its token (\d+)", place).groups())
            row = Path(source.replace("_text_document", ".jsonl")).read_text().splitlines()[document]
            (whole,) = tokenizer.encode_batch([json.loads(row)["text"] + END])
            assert tokenizer.decode(whole[first:]).startswith(text)
    rows = [tokenizer.decode(targets[start : start + 16]) for start in range(0, len(targets), 16)]
    assert all(text.endswith(row) for text, row in zip(samples.values(), rows, strict=True))


def test_the_samples_are_those_that_were_trained_on_whatever_changed_since():
    Path("spy.py").write_text(SPY)
    flags = f"{BLEND} --loss-function spy.py:record --eval-iters 0 --save run"
    succeeds(f"{flags} --train-iters 4 --rampup-batch-size 2 2 4 --iterations-to-skip 2")
    succeeds(f"{flags} --train-iters 6 --global-batch-size 3 --data-path code_text_document --allow-data-change")
    Path("spy.py").write_text("raise SystemExit('inspecting a run imports none of its code')")
    assert_shows_what_was_trained("run", [1, 3, 4, 5, 6])
    assert "passes over" in succeeds("data inspect --load run --step 2", ranks=0)
    assert [sample for sample, *_ in excerpts("run", 7)][:1] == [logged("run")[-1]["samples"]]
    shutil.rmtree("run/step-00000004")
    assert "other data or another batch size" in fails("data inspect --load run --step 3")


def test_a_run_that_died_before_its_first_checkpoint_can_be_inspected():
    succeeds(f"{BLEND} --train-iters 3 --save run")
    expected = excerpts("run", 3)
    shutil.rmtree("run/step-00000003")
    assert excerpts("run", 3) == expected
    write_corpus("other", texts(60, 5))
    succeeds(f"{BLEND} --train-iters 3 --save again")
    for suffix in ("bin", "idx"):
        shutil.copy(f"other_text_document.{suffix}", f"web_text_document.{suffix}")
    assert "the data is not the checkpoint's" in fails("data inspect --load again --step 3")


def test_mds_rows_and_fine_tuning_examples_are_named():
    rows = counting(12, longest=10)
    write_mds(Path("mds"), [{"input_ids": ids} for ids in rows])
    succeeds(f"pretrain {TINY} --vocab-size 300 --data-path mds --split 1 --train-iters 2 --save ids")
    for _, _, place, text in excerpts("ids", 2):
        assert text == ", ".join(map(str, rows[int(place.removeprefix("row "))]))
    succeeds(f"{BLEND} --train-iters 1 --save base")
    succeeds(
        "sft --init-from base --train-data code.jsonl --seq-length 99 --train-iters 2 --global-batch-size 3 --save sft"
    )
    lines = Path("code.jsonl").read_text().splitlines()
    found = excerpts("sft", 2)
    assert [sample for sample, *_ in found] == [3, 4, 5]
    for _, _, place, text in found:
        assert text == json.loads(lines[int(place.removeprefix("example ")) - 1])["text"] + END


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("", "PATH is required"),
        ("--load run", "go together"),
        ("--load tokenizer --step 1", "holds no megalm run"),
        ("web_text_document --load run --step 1", "Drop PATH"),
        ("--load run --step 1 --seed 3", "Drop --seed"),
    ],
)
def test_refusals(words, cause):
    assert cause in fails(f"data inspect {words}")


def test_a_planted_document_is_seen_traced_and_skipped():
    """With default logging, as docs/spikes.md describes."""
    documents = texts(300, 2)
    documents[140] = "#!" * 70
    write_corpus("crawl", documents)
    flags = "--data-path 1 crawl_text_document 1 code_text_document --seq-length 64 --lr-decay-style constant"
    succeeds(f"pretrain {TINY} {flags} --split 1 --eval-iters 0 --train-iters 60 --save-interval 10 --save run")
    spike = max(logged("run")[1:], key=lambda record: record["loss_max"] - record["loss_mean"])
    step = spike["loss_max_step"]
    assert spike["grad_norm_max_step"] == step and spike["loss"] < spike["loss_max"]
    output = succeeds(f"data inspect --load run --step {step}", ranks=0)
    assert re.search(r"most repetitive \(\d+%\): sample \d+: crawl_text_document, document 140,", output)
    assert "#!#!#!#!" in output
    before = spike["step"] - 10
    succeeds(f"pretrain --config run --load run/step-{before} --save again --iterations-to-skip {step}")
    assert logged("again")[0]["step"] == spike["step"] and logged("again")[0]["loss_max"] < spike["loss_max"]


def test_a_step_that_the_run_has_not_taken_is_not_shown_as_taken():
    succeeds(f"{BLEND} --train-iters 4 --exit-interval 2 --save run")
    assert "may not have come this far" in succeeds("data inspect --load run --step 4", ranks=0)
    assert "ends at step 4" in succeeds("data inspect --load run --step 40", ranks=0)
