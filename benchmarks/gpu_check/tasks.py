"""Runs a few steps of every task on one device, through the commands that a user would type."""

import io
import json
import math
import shlex
import sys
import tempfile
import time
import traceback
from contextlib import chdir, redirect_stdout
from pathlib import Path
from unittest.mock import patch

from benchmarks.compare import table
from benchmarks.gpu_check import on_cpu
from megalm.cli.demo.pretrain import write_rows
from megalm.cli.demo.rlhf import make_rows
from megalm.cli.main import main as run_command

ROWS = 200
EXAMPLES = Path(__file__).resolve().parents[2] / "examples"
STEPS = "--train-iters 4 --global-batch-size 8 --lr 1e-4"
PREPARATION = (
    "train-tokenizer --input text.jsonl --vocab-size 400 --output tokenizer",
    "preprocess --input text.jsonl --output-prefix data --tokenizer-model tokenizer --append-eod --workers 1",
)
# Later tasks start from the checkpoints of earlier ones.
TRAINING = {
    "pretrain": "--arch llama --num-layers 2 --hidden-size 128 --num-attention-heads 2 --num-query-groups 1 "
    "--seq-length 128 --tokenizer-model tokenizer --data-path data_text_document --split 80,20,0 --eval-iters 1",
    "sft": "--init-from pretrain --train-data answers.jsonl",
    "reward": "--init-from sft --train-data pairs.jsonl",
    "rater": "--init-from pretrain --train-data judged.jsonl --label-field quality",
    "dpo": "--init-from sft --train-data pairs.jsonl --loss-type sigmoid sft",
    "custom": f"--task {shlex.quote(str(EXAMPLES))}/simpo.py:SimPO --init-from sft --train-data pairs.jsonl",
    "ppo": "--init-from sft --reward-model reward --train-data prompts.jsonl --max-new-tokens 8",
    "grpo": "--init-from sft --reward-model reward --train-data prompts.jsonl --max-new-tokens 8 --kl-coef 0.04",
}
INFERENCE = {
    "generate": "--init-from sft --input prompts.jsonl --max-new-tokens 8",
    "eval": "--init-from sft --eval-choices quiz.jsonl",
    "chat": "--init-from sft --chat-template chatml --seq-length 512 --max-new-tokens 20",
    "score": "--init-from rater --input text.jsonl",
}
# Some of the tasks again, as VARIANT-TASK: on a sparse model, with the diagnostics, and with LoRA.
VARIANTS = {
    "sparse-sft": "--num-experts 8 --moe-aux-loss-coeff 0.01 --optimizer muon",
    "sparse-generate": "--init-from sparse-sft",
    "diagnosed-pretrain": "--log-layer-norms --log-loss-by-source --skip-grad-norm-ratio 5 --skip-grad-norm-window 3",
    "lora-sft": "--lora-rank 8 --lora-dropout 0.1 --add-special-tokens <new>",
    "lora-generate": "--init-from lora-sft",
}


def write_inputs() -> None:
    """Writes every task's data, and a tokenizer, into the working folder."""
    files = {name: rows[:ROWS] for name, rows in make_rows(seed=0).items()}
    judgment = [[0.5, 0.9], [0.1, 0.5]]
    files["judged"] = [{"texts": [row["rejected"], row["chosen"]], "quality": judgment} for row in files["pairs"]]
    files["quiz"] = [row | {"choices": [row["rejected"], row["chosen"]], "answer": 1} for row in files["pairs"]]
    for name, rows in files.items():
        write_rows(Path(f"{name}.jsonl"), rows)
    for command in PREPARATION:
        if status := run_command(shlex.split(command)):
            raise RuntimeError(f"`megalm {command}` exited with status {status}")


def command_for(name: str) -> list[str]:
    """The command of `TASK` or `VARIANT-TASK`. It writes its metrics, or its results, to `NAME.out`."""
    task = name.rpartition("-")[2]
    more = VARIANTS.get(name, "")
    if task in INFERENCE:
        return shlex.split(f"{task} {INFERENCE[task]} {more} --output {name}.out")
    return shlex.split(f"{task} {TRAINING[task]} {more} {STEPS} --save {name} --metrics-file {name}.out")


def run_task(task: str) -> str:
    """Runs the task, and describes its output. Raises if it failed, or if a Triton kernel failed its check."""
    device = ["--cpu"] if on_cpu() else ["--kernels", "triton"]
    if task == "chat":
        return run_chat(device)
    if status := run_command(command_for(task) + device):
        raise RuntimeError(f"exit status {status}")
    lines = [json.loads(line) for line in Path(f"{task}.out").read_text().splitlines()]
    if task.rpartition("-")[2] in INFERENCE:
        if len(lines) != ROWS:
            raise RuntimeError(f"{len(lines)} results for {ROWS} rows")
        return f"{len(lines)} rows"
    last = [line for line in lines if "loss" in line][-1]
    if not all(math.isfinite(last[name] or math.nan) for name in ("loss", "grad_norm")):
        raise RuntimeError(f"the loss is {last['loss']} and the gradient norm {last['grad_norm']}")
    return f"loss {last['loss']:.4f} at step {last['step']}"


def run_chat(device: list[str]) -> str:
    Path("messages.txt").write_text("Tell Ann some foods:\nTell Ben some colors:\n")
    with open("messages.txt") as messages, patch("sys.stdin", messages), redirect_stdout(io.StringIO()) as answers:
        status = run_command(["chat", *shlex.split(INFERENCE["chat"]), *device])
    if status or answers.getvalue().count("\n") < 2:
        raise RuntimeError(f"exit status {status}, after the answers {answers.getvalue()!r}")
    return "2 answers"


def main() -> int:
    failed = False
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        write_inputs()
        rows = []
        for task in (*TRAINING, *INFERENCE, *VARIANTS):
            start = time.monotonic()
            try:
                result = run_task(task)
            except Exception:
                traceback.print_exc()
                failed = True
                result = "FAILED"
            rows.append([task, result, f"{time.monotonic() - start:.1f}"])
    print(table(["Task", "Result", "Seconds"], rows))
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
