"""`megalm demo`: from raw text to a trained model, through the commands that a user would type."""

import itertools
import json
import shlex
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from megalm.cli.main import main as run_command
from megalm.config.flags import flag
from megalm.data.builtin_corpus import documents
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.launch.devices import choose_device
from megalm.launch.slurm.sbatch import shell_lines

RANKS = 4
VOCAB_SIZE = 2048
TRAINING = """
    --arch llama --num-layers 4 --hidden-size 128 --ffn-hidden-size 352 --num-attention-heads 4 --num-query-groups 2
    --seq-length 128 --micro-batch-size 4 --global-batch-size 16 --tp 2 --pp 2
    --lr 3e-3 --min-lr 3e-4 --lr-decay-style cosine --split 98,2,0 --eval-interval 50 --eval-iters 4 --log-interval 5
"""
PROMPT = "def main("
SAMPLING = "--max-new-tokens 100 --temperature 0.8 --top-k 40"


@dataclass(frozen=True)
class DemoFlags:
    """Demo."""

    output: str = flag("runs/demo", "folder for the demo's outputs; gets a numeric suffix if it is in use")
    train_iters: int = flag(300, "optimizer steps to train for", least=1)
    cpu: bool = flag(False, "train on the CPU even if there are enough GPUs")


def main(flags: DemoFlags) -> int:
    """Trains a tokenizer and a small Llama on the text that ships with Python."""
    folder = unused_folder(Path(flags.output))
    cpu = choose_device(flags.cpu, RANKS, demo=True, backend=None).kind == "cpu"
    if cpu and not flags.cpu:
        print(f"This machine has fewer than {RANKS} GPUs, so the demo's {RANKS} ranks train on the CPU (--cpu).")
    path = folder / "text.jsonl"
    write_rows(path, ({"text": text} for text in documents()))
    print(f"Wrote {path}: {path.stat().st_size / 1e6:.1f} MB of Python's own documentation and source.")
    *training, generation = commands(folder, cpu, flags.train_iters)
    for command in training:
        if status := echo_and_run(command):
            return status
    print(f"\nThe model is in {folder / 'checkpoints'} and its loss curve in {folder / 'loss.png'}.")
    print('To train on your own text, repeat these commands on a file with one {"text": "..."} line per document.')
    if not shutil.which("megalm"):
        print(f"`megalm` is {shlex.quote(sys.executable)} -m megalm.")
    return echo_and_run(generation)


def echo_and_run(command: list[str]) -> int:
    print("\n$", " \\\n    ".join(shell_lines(["megalm", *command])), flush=True)
    return run_command(command)


def commands(folder: Path, cpu: bool, train_iters: int) -> list[list[str]]:
    names = ("text.jsonl", "tokenizer", "data", "checkpoints", "metrics.jsonl", "loss.png")
    text, tokenizer, data, saved, metrics, plot = (str(folder / name) for name in names)
    length = ["--train-iters", str(train_iters), "--lr-warmup-iters", str(train_iters // 15)]
    device = ["--cpu"] if cpu else []
    inputs = ["--data-path", f"{data}_text_document", "--tokenizer-model", tokenizer]
    return [
        ["train-tokenizer", "--input", text, "--vocab-size", str(VOCAB_SIZE), "--output", tokenizer],
        ["preprocess", "--input", text, "--output-prefix", data, "--tokenizer-model", tokenizer, "--append-eod"],
        ["pretrain", *inputs, *TRAINING.split(), *length, "--save", saved, "--metrics-file", metrics, *device],
        ["plot", metrics, "--output", plot],
        ["generate", "--init-from", saved, "--prompt", PROMPT, *SAMPLING.split(), *device],
    ]


def unused_folder(wanted: Path) -> Path:
    """`wanted`, or the first free one of `wanted-2`, `wanted-3`, ...: an earlier demo is never overwritten."""
    if wanted.exists() and not wanted.is_dir():
        raise UserError(f"--output {wanted} is a file. Name a folder.")
    base = wanted if wanted.name not in ("", "..") else wanted / "demo"
    numbered = (base.with_name(f"{base.name}-{number}") for number in itertools.count(2))
    candidates = itertools.chain([base], numbered)
    folder = next(path for path in candidates if not path.exists() or (path.is_dir() and not any(path.iterdir())))
    if folder != base:
        print(f"{base} is in use, so this demo writes to {folder}.")
    return folder


def write_rows(path: Path, rows: Iterable[object]) -> None:
    with atomic_write(path) as temporary:
        temporary.write_text("".join(json.dumps(row) + "\n" for row in rows), encoding="ascii")
