"""Prints training progress: a line for each logged step and, on a terminal, a progress bar below those."""

import re
import sys
import threading
from collections.abc import Callable
from typing import Any

from megalm.metrics.jsonl import Record, kind_of

CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
BAR = "{percentage:3.0f}%|{bar}| step {n}/{total}{postfix}, {remaining} left"
IN_BAR = ("loss", "grad_norm", "lr", "tokens_per_s")

# The metrics on a training step's line, in order. Any that a record lacks are left out.
FIELDS: dict[str, Callable[[Any], str]] = {
    "loss": "loss {:.4f}".format,
    "loss_mean": "mean {:.4f}".format,
    "custom_loss": "custom loss {:.4f}".format,
    "z_loss": "z-loss {:.2f}".format,
    "aux_loss": "aux loss {:.3f}".format,
    "expert_load_max": "fullest expert {:.2f}x".format,
    "idle_experts": "{:d} idle".format,
    "rewards/margins": "margin {:.3f}".format,
    "rewards/accuracies": "accuracy {:.2f}".format,
    "score": "score {:.3f}".format,
    "frac_reward_zero_std": "tied groups {:.0%}".format,
    "kl": "KL {:.3f}".format,
    "grad_norm": "grad norm {:.3f}".format,
    "grad_norm_max": lambda pair: "max {:.3f} at step {}".format(*pair),
    "lr": "lr {:.2e}".format,
    "batch_size": "batch {:,}".format,
    "tokens_per_s": "{:,.0f} tokens/s".format,
    "tflops": "{:.3g} TFLOP/s".format,
    "mfu": "MFU {:.1%}".format,
    "data_wait": "data wait {:.0%}".format,
    "comm_wait": "comm wait {:.0%}".format,
    "pipeline_wait": "pipeline wait {:.0%}".format,
    "loss_scale": "loss scale {:g}".format,
    "skipped": "skipped {:d}".format,
    "skipped_spikes": "skipped spikes {:d}".format,
    "peak_memory_bytes": lambda size: f"peak {size / 2**30:.2f} GiB",
}


class Console:
    def __init__(self, last_step: int) -> None:
        self.last_step = last_step
        self.wants_bar = sys.stdout.isatty()
        self.bar: Any = None

    def say(self, line: str) -> None:
        # Lines quote file names, so escape control characters and whatever the terminal's encoding lacks.
        encoding = sys.stdout.encoding or "utf-8"
        line = CONTROL.sub(lambda found: ascii(found[0])[1:-1], line)
        line = line.encode(encoding, "backslashreplace").decode(encoding)
        if self.bar is None:
            print(line, flush=True)
        else:
            self.bar.write(line, file=sys.stdout)

    def tick(self, step: int) -> None:
        if not self.wants_bar:
            return
        if self.bar is None:  # The bar starts after a step, so that start-up does not inflate the time left.
            from tqdm import tqdm

            tqdm.set_lock(threading.RLock())  # tqdm's default lock is a semaphore, which a killed rank would leak.
            self.bar = tqdm(
                initial=step, total=self.last_step, file=sys.stdout, bar_format=BAR, dynamic_ncols=True, smoothing=0.05
            )
        self.bar.update(step - self.bar.n)

    def step(self, record: Record) -> None:
        if record.get("grad_norm_max") is not None:
            record = record | {"grad_norm_max": (record["grad_norm_max"], record["grad_norm_max_step"])}
        shown = {name: render(record[name]) for name, render in FIELDS.items() if record.get(name) is not None}
        self.tick(record["step"])
        if self.bar is not None:
            self.bar.set_postfix_str(self._fitted([shown[name] for name in IN_BAR if name in shown]), refresh=False)
        left = (self.last_step - record["step"]) * (record.get("step_time") or 0)
        position = f"step {record['step']:>{len(str(self.last_step))}}/{self.last_step}"
        self.say(" | ".join([position, *shown.values(), *([f"{duration(left)} left"] if left else [])]))

    def _fitted(self, fields: list[str]) -> str:
        """As many of the fields as leave room for the time left, which a narrow terminal would cut off."""
        width = self.bar.format_dict["ncols"] or sys.maxsize
        rest = BAR.format(
            percentage=0, bar=" ", n=self.last_step, total=self.last_step, postfix=", ", remaining="00:00:00"
        )
        while fields and len(rest) + len(", ".join(fields)) > width:
            fields = fields[:-1]
        return ", ".join(fields)

    def evaluation(self, record: Record) -> None:
        kind = kind_of(record)
        scores = (
            f"{_spoken(name.removeprefix(f'{kind}_'))} {value:{'.4f' if abs(value) < 100 else '.5g'}}"
            for name, value in record.items()
            if name.startswith(f"{kind}_") and isinstance(value, int | float)
        )
        self.say(" | ".join([f"{'test' if kind == 'test' else 'validation'} at step {record['step']}", *scores]))

    def close(self) -> None:
        if self.bar is not None:
            self.bar.close()
        self.bar = None
        self.wants_bar = False


def _spoken(metric: str) -> str:
    """`loss/test` is the loss on the set `test`. TRL's names, such as `rewards/chosen`, stay as they are."""
    return metric if metric.startswith(("rewards/", "logps/")) else metric.replace("/", " on ", 1)


def duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    return f"{days}d {hours:02}h" if days else f"{hours}h {minutes:02}m" if hours else f"{minutes}m {seconds:02}s"
