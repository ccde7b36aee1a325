"""`python -m benchmarks.time_to_loss [FOLDER]`: the small recipe races an AdamW Llama to its final validation loss.

The tuning runs are kept in FOLDER, if one is given, and reused. FOLDER also gets the curves, as `time-to-loss.png`.
"""

import shlex
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, product
from pathlib import Path
from typing import NamedTuple

from benchmarks.compare import table
from megalm.cli.demo.pretrain import write_rows
from megalm.data.builtin_corpus import documents
from megalm.metrics.jsonl import read_metrics

RECIPE = Path(__file__).resolve().parents[1] / "configs/pretrain/small.yaml"
LEARNING_RATES = (2e-3, 4e-3, 8e-3, 1.6e-2)
SEEDS = (1, 2)
# Every evaluation is one pass over the validation split.
DATA = "--data-path data_text_document --split 97,3,0 --eval-iters 1000 --log-interval 1"
BASELINE = (
    "--arch llama --num-layers 3 --hidden-size 96 --ffn-hidden-size 256 --num-attention-heads 3 --seq-length 128 "
    "--global-batch-size 16 --train-iters 500 --lr-warmup-iters 50 --lr-decay-style cosine --adam-beta2 0.95 "
    "--weight-decay 0.1"
)


@dataclass(frozen=True)
class Contender:
    name: str
    flags: str
    final_lr_share: float  # Of the peak learning rate.

    def command(self, lr: float, seed: int) -> str:
        return f"pretrain {self.flags} {DATA} --lr {lr} --min-lr {lr * self.final_lr_share} --seed {seed}"


CONTENDERS = (
    Contender("AdamW Llama", BASELINE, 0.1),
    Contender("small recipe", f"--config {shlex.quote(str(RECIPE))}", 0.0),
)


class Point(NamedTuple):
    """One evaluation. The seconds are those of the training steps so far."""

    tokens: int
    seconds: float
    loss: float


def megalm(command: str, folder: Path) -> None:
    words = [sys.executable, "-m", "megalm", *shlex.split(command)]
    subprocess.run(words, cwd=folder, check=True, stdout=subprocess.DEVNULL)


def prepare_data(folder: Path) -> None:
    write_rows(folder / "text.jsonl", ({"text": text} for text in documents()))
    megalm("train-tokenizer --input text.jsonl --vocab-size 1024 --output tokenizer", folder)
    megalm("preprocess --input text.jsonl --tokenizer-model tokenizer --append-eod --output-prefix data", folder)


def curve(command: str, metrics: Path) -> list[Point]:
    """Runs the command, unless an earlier run of it left its metrics."""
    if not metrics.exists():
        unfinished = metrics.with_suffix(".part")
        unfinished.unlink(missing_ok=True)
        megalm(f"{command} --metrics-file {shlex.quote(unfinished.name)}", metrics.parent)
        unfinished.rename(metrics)
    lines = list(read_metrics(metrics))
    steps = [line for line in lines if "step_time" in line]
    seconds = list(accumulate(line["step_time"] for line in steps))
    return [
        Point(steps[line["step"] - 1]["tokens"], seconds[line["step"] - 1], line["eval_loss"])
        for line in lines
        if "eval_loss" in line
    ]


def tune(contender: Contender, folder: Path) -> dict[float, list[float]]:
    """The final validation loss of each seed, by learning rate."""
    return {
        lr: [
            curve(contender.command(lr, seed), folder / f"{contender.name} {lr} {seed}.jsonl")[-1].loss
            for seed in SEEDS
        ]
        for lr in LEARNING_RATES
    }


def draw(curves: dict[tuple[int, str], list[Point]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(9, 3.5), layout="constrained")
    by_tokens, by_time = figure.subplots(1, 2, sharey=True)
    for (number, contender), seed in product(enumerate(CONTENDERS), SEEDS):
        tokens, seconds, losses = zip(*curves[seed, contender.name], strict=True)
        label = contender.name if seed == SEEDS[0] else None
        by_tokens.plot([count / 1e6 for count in tokens], losses, ".-", color=f"C{number}", label=label)
        by_time.plot(seconds, losses, ".-", color=f"C{number}")
    target = statistics.mean(curves[seed, CONTENDERS[0].name][-1].loss for seed in SEEDS)
    for axes, label in ((by_tokens, "millions of tokens"), (by_time, "seconds of training steps")):
        axes.axhline(target, color="grey", linewidth=0.8)
        axes.set_xlabel(label)
    by_tokens.set_ylabel("validation loss")
    by_tokens.legend()
    figure.savefig(path, dpi=90)


def result_row(seed: int, baseline: Sequence[Point], recipe: Sequence[Point]) -> list[object]:
    """The recipe's first evaluation that is at least as good as the baseline's last, as shares of the baseline's."""
    target = baseline[-1]
    reached = next((point for point in recipe if point.loss <= target.loss), None)
    if reached is None:
        return [seed, f"{target.loss:.3f}", "not reached", ""]
    shares = (reached.tokens / target.tokens, reached.seconds / target.seconds)
    return [seed, f"{target.loss:.3f}", *(f"{share:.0%}" for share in shares)]


def run(folder: Path) -> str:
    if not (folder / "data_text_document.idx").exists():
        prepare_data(folder)
    grids = {contender.name: tune(contender, folder) for contender in CONTENDERS}
    curves = {}
    for seed, contender in product(SEEDS, CONTENDERS):  # The timed runs take turns.
        grid = grids[contender.name]
        best = min(grid, key=lambda lr: statistics.mean(grid[lr]))
        metrics = folder / "timed.jsonl"
        metrics.unlink(missing_ok=True)
        curves[seed, contender.name] = curve(f"{contender.command(best, seed)} --eval-interval 50", metrics)
    draw(curves, folder / "time-to-loss.png")
    tuning = [
        [name, *(", ".join(f"{loss:.3f}" for loss in losses) for losses in grid.values())]
        for name, grid in grids.items()
    ]
    results = [result_row(seed, *(curves[seed, contender.name] for contender in CONTENDERS)) for seed in SEEDS]
    return "\n\n".join(
        [
            table(["Final validation loss of each seed", *(f"--lr {lr}" for lr in LEARNING_RATES)], tuning),
            table(["Seed", "AdamW's final loss", "The recipe's share of the tokens", "And of the time"], results),
        ]
    )


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        kept = Path(sys.argv[1] if len(sys.argv) > 1 else temporary)
        kept.mkdir(parents=True, exist_ok=True)
        print(run(kept.resolve()))
