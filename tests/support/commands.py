"""Runs whole commands on ranks that start at once, and gives what they printed."""

import io
import shlex
from contextlib import redirect_stderr, redirect_stdout
from pathlib import Path

import numpy as np

from megalm.cli.main import main
from support.finetuning import WORDS, byte_tokenizer, write_rows
from support.ranks import run_ranks
from support.training import metrics_in

PRELOAD = ("megalm.training.trainer", "megalm.cli.train", "megalm.cli.task", "megalm.tasks.evaluate.scorer")
TINY = (
    "--arch llama --num-layers 2 --hidden-size 16 --num-attention-heads 2 --ffn-hidden-size 24 --seq-length 16 "
    "--global-batch-size 4 --lr 1e-2 --adam-eps 1e-3 --eval-iters 2 --data-cache-path cache "
)


def _captured(words):
    with redirect_stdout(io.StringIO()) as text, redirect_stderr(text):
        return main(words), text.getvalue()


def outcome(line, ranks=1):
    """The exit status and the output of rank 0. With no ranks, the command runs in this process."""
    words = shlex.split(line)
    preload = (*PRELOAD, "deepspeed") if "--zero-stage" in words else PRELOAD
    results = run_ranks(ranks, _captured, words, preload=preload) if ranks else [_captured(words)]
    assert len({status for status, _ in results}) == 1, results
    return results[0]


def succeeds(line, ranks=1):
    status, text = outcome(line, ranks)
    assert status == 0, text
    return text


def fails(line, ranks=0):
    status, text = outcome(line, ranks)
    assert status == 2 and f"\n{text}".count("\nerror: ") == 1, text
    return text


def logged(folder, field="loss"):
    """The records of a run's own metrics file that have the field."""
    return [record for record in metrics_in(Path(folder, "metrics.jsonl")) if field in record]


def texts(count, seed, words=WORDS):
    generator = np.random.default_rng(seed)
    return [" ".join(generator.choice(words, generator.integers(8, 20))) for _ in range(count)]


def write_corpus(name, documents):
    """Writes NAME_text_document in the current folder, with the tokenizer in `tokenizer`."""
    if not Path("tokenizer").exists():
        Path("tokenizer").mkdir()
        byte_tokenizer(Path("tokenizer"))
    write_rows(Path(f"{name}.jsonl"), [{"text": text} for text in documents])
    flags = "--tokenizer-model tokenizer --append-eod --workers 1"
    succeeds(f"preprocess --input {name}.jsonl --output-prefix {name} {flags}", ranks=0)
