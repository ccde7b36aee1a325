"""What the diagnostics add to a step: those that every run has, and those that flags turn on."""

import statistics
import tempfile
import timeit
from pathlib import Path

from benchmarks.compare import ratio_range, table
from benchmarks.time_to_loss import BASELINE, megalm
from megalm.data.builtin_corpus import write_bytes
from megalm.metrics.jsonl import read_metrics
from megalm.training.interval import Interval
from megalm.training.loop import Callback
from megalm.training.objective import NextToken

OPTIONS = ("", "--log-loss-by-source", "--skip-grad-norm-ratio 5", "--log-layer-norms")
CALLBACKS = 9  # Those of a run with the default flags.


def seconds_when_off() -> float:
    """The code that the diagnostics add to every step, with a tenth of what they add to each logged one."""
    objective, callbacks = NextToken(128), [Callback()] * CALLBACKS

    def ten_steps() -> None:
        interval = Interval()
        for step in range(10):
            for callback in callbacks:
                callback.on_step_start(None)
            interval.add(step, 1.0, 1.0, objective.interval_means({}))
        metrics = interval.metrics()
        for callback in callbacks:
            metrics |= callback.step_metrics(None, metrics)

    return timeit.timeit(ten_steps, number=1000) / 10_000


def step_seconds(folder: Path, flags: str) -> float:
    data = "--data-path text --vocab-size 257 --eval-iters 0 --train-iters 60 --metrics-file m --overwrite"
    megalm(f"pretrain {BASELINE} {data} {flags}", folder)
    return statistics.median(record["step_time"] for record in read_metrics(folder / "m")[1:])


def run(repeats: int = 5) -> str:
    with tempfile.TemporaryDirectory() as name:
        write_bytes(Path(name, "text"))
        rounds = [[step_seconds(Path(name), flags) for flags in OPTIONS] for _ in range(repeats)]
    plain, *others = zip(*rounds, strict=True)
    step, added = statistics.median(plain), seconds_when_off()
    rows = [[f"`{flags}`", ratio_range(times, plain)] for flags, times in zip(OPTIONS[1:], others, strict=True)]
    about = (
        f"With no flag they add {added * 1e6:.1f} microseconds to a step of {step * 1e3:.0f} ms: {added / step:.3%}."
    )
    return f"{about}\n\n" + table(["Flag", "Step time, over that without it"], rows)


if __name__ == "__main__":
    print(run())
