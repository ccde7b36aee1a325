"""Reads the steps' outcomes off the device, only when they are needed, and stops a run that has gone wrong."""

import math
import time
from typing import Any

import torch

from megalm.engine.model import Model
from megalm.engine.progress import Progress
from megalm.engine.step import Outcome, read_sums
from megalm.engine.task import Summed
from megalm.engine.update import StepOutput
from megalm.errors import UserError
from megalm.parallel.collectives import host_all_reduce
from megalm.report.memory import peak_memory_bytes
from megalm.report.peak import peak_flops

MOST_SKIPS_IN_A_ROW = 10
KEPT = "Nothing has been saved since; resume from the last save"


class Monitor:
    def __init__(self, model: Model, objective: Summed, progress: Progress) -> None:
        self.model, self.mesh, self.objective, self.progress = model, model.mesh, objective, progress
        host_all_reduce([0], self.mesh.host)  # Ranks that share cores must measure them at the same time.
        self.peak = float(host_all_reduce([peak_flops(self.mesh.device, model.dtype)], self.mesh.host)[0])
        self.unread: list[tuple[int, Outcome]] = []
        self.latest: dict[str, Any] = {}
        self.since_report = dict.fromkeys(("steps", "tokens", "flops", "seconds", "data"), 0.0)
        self.start_clock()

    def start_clock(self) -> None:
        """Time since the last `check`, spent on saving and evaluating, is not a step's."""
        self.started = time.perf_counter()

    def add(self, taken: StepOutput, lr: float, size: int) -> None:
        self.unread.append((self.progress.step, taken.outcome))
        self.latest = {"step": self.progress.step, "lr": lr, "batch_size": size}
        for name, amount in dict(steps=1, tokens=taken.tokens, flops=taken.flops, data=taken.data_seconds).items():
            self.since_report[name] += amount

    def check(self) -> None:
        """All ranks must call this together, and come to the same verdict."""
        if not self.unread:
            return
        steps, outcomes = zip(*self.unread, strict=True)
        sums = read_sums([outcome.sums for outcome in outcomes], self.objective, self.mesh)
        norms = torch.stack([outcome.grad_norm for outcome in outcomes]).tolist()
        self.unread.clear()
        self.since_report["seconds"] += time.perf_counter() - self.started
        self.start_clock()
        for step, step_sums, norm in zip(steps, sums, norms, strict=True):
            self.latest |= self.objective.metrics(step_sums) | {"grad_norm": norm}
            self._judge(step, self.latest["loss"], norm)

    def _judge(self, step: int, loss: float, norm: float) -> None:
        progress, flags = self.progress, self.model.settings.scaling
        if not math.isfinite(loss):
            advice = (
                "with --bf16 or a lower --lr" if progress.scale else f"with a lower --lr or --iterations-to-skip {step}"
            )
            raise UserError(f"the loss at step {step} is {loss}. {KEPT} {advice}.")
        overflow = not math.isfinite(norm)
        curable = progress.scale is not None and progress.scale.can_fall(flags)
        progress.skipped += overflow
        progress.skipped_in_a_row = progress.skipped_in_a_row + (not curable) if overflow else 0
        progress.scale = progress.scale and progress.scale.after(overflow, flags)
        if progress.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            advice = (
                f"with --bf16, or a loss scale below {progress.scale.value:g}"
                if progress.scale
                else "with a lower --lr"
            )
            raise UserError(
                f"the gradients were not finite in {MOST_SKIPS_IN_A_ROW} steps in a row, up to step {step}, so the "
                f"run only skips. {KEPT} {advice}."
            )

    @property
    def overflowed(self) -> bool:
        """In the last step that was checked."""
        return not math.isfinite(self.latest["grad_norm"])

    def record(self) -> dict[str, Any]:
        """The last step's metrics, and the speed since the last record. All ranks must call this together."""
        self.check()
        progress, host, timed, done = self.progress, self.mesh.host, self.mesh.stopwatch.read(), self.since_report
        self.since_report = dict.fromkeys(done, 0.0)
        shares = [done["data"] / done["seconds"], *(timed[name] / timed["step"] for name in ("comm", "pipeline"))]
        data, comm, pipeline = (host_all_reduce(shares, host) / host.size).tolist()
        optional = {
            "mfu": (math.isfinite(self.peak), done["flops"] / done["seconds"] / self.peak),
            "comm_wait": (host.size > 1, comm),
            "pipeline_wait": (self.mesh.pp.size > 1, pipeline),
            "loss_scale": (progress.scale, progress.scale and progress.scale.value),
            "skipped": (progress.scale or progress.skipped, progress.skipped),
        }
        return {
            **self.latest,
            "samples": progress.samples,
            "tokens": progress.tokens,
            "step_time": done["seconds"] / done["steps"],
            "tokens_per_s": done["tokens"] / done["seconds"],
            "peak_memory_bytes": int(host_all_reduce([peak_memory_bytes(self.mesh.device)], host, largest=True)[0]),
            "tflops": done["flops"] / done["seconds"] / host.size / 1e12,
            "data_wait": data,
            **{name: value for name, (applies, value) in optional.items() if applies},
        }
