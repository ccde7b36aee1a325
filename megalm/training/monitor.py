"""Reads the steps' losses and gradient norms from the device, ends a diverged run, and measures throughput."""

import math
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict

import torch

from megalm.distributed.host import host_all_reduce, host_barrier
from megalm.errors import UserError
from megalm.metrics.hardware import peak_flops, peak_memory_bytes
from megalm.training.interval import Interval
from megalm.training.objective import Metrics
from megalm.training.progress import Progress
from megalm.training.start import State
from megalm.training.step import Outcome, read_sums
from megalm.training.task import StepOutput, Task

MOST_SKIPS_IN_A_ROW = 10
RESUME = "Nothing has been saved since; resume from the last save"


class Monitor:
    """Reads the steps' losses and norms from the device, and stops a diverged run. All ranks call it together."""

    def __init__(self, task: Task, progress: Progress, stored: State | None, say: Callable[[str], None]) -> None:
        """`stored` is what `stored()` gave for the checkpoint that the run resumes from, if that has it."""
        self.task = task
        self.say = say
        self.mesh = task.model.mesh
        self.progress = progress
        # The unread outcomes, by step. Reading them makes the host wait for the device.
        self.unread: dict[int, Outcome] = {}
        self.latest: Metrics = {}
        self.overflowed = False  # Whether the last checked step had a gradient that is not finite.
        self.totals: Counter[str] = Counter()  # The work and the time since the last logged step.
        self.interval = Interval(**stored["interval"]) if stored else Interval()
        models = {"model": task.model, **task.other_models}
        self.guards = {name: guard for name, model in models.items() if (guard := model.backend.spike_guard)}
        for name, guard in self.guards.items():
            guard.restore(stored["grad_norms"].get(name, []) if stored else [])
        self.unread_skips: list[torch.Tensor] = []  # The guards' count of skips after each unread step.
        self.read_skips = 0
        self.spikes = stored["spikes"] if stored else 0  # The updates that the guards have skipped in the whole run.

    def stored(self) -> State:
        """What a checkpoint keeps. Call `check` first."""
        grad_norms = {name: guard.stored() for name, guard in self.guards.items()}
        return {"interval": asdict(self.interval), "grad_norms": grad_norms, "spikes": self.spikes}

    def start(self) -> None:
        host = self.mesh.host
        host_barrier(host)  # Ranks that share cores must measure their peak at the same time.
        self.peak_flops = float(host_all_reduce([peak_flops(self.mesh.device, self.task.model.dtype)], host)[0])
        self.restart_clock()

    def restart_clock(self) -> None:
        """Leaves the time since the last `check` out of the step time."""
        self.started = time.perf_counter()

    def add(self, output: StepOutput, lr: float, batch_size: int) -> None:
        self.unread[self.progress.step] = output.outcome
        self.latest = {"step": self.progress.step, "lr": lr, "batch_size": batch_size, **output.metrics}
        self.totals.update(dict(steps=1, tokens=output.tokens, flops=output.flops, data_seconds=output.data_seconds))
        if self.guards:
            self.unread_skips.append(torch.stack([guard.skips for guard in self.guards.values()]).sum())

    def check(self) -> None:
        """Waits for the unread steps, updates the loss scale, and raises a UserError if the run has diverged."""
        unread, self.unread = self.unread, {}
        if not unread:
            return
        sums = read_sums([outcome.sums for outcome in unread.values()], self.task, self.mesh)
        norms = torch.stack([outcome.grad_norm for outcome in unread.values()]).tolist()
        self.totals.update({"seconds": time.perf_counter() - self.started})
        self.restart_clock()
        for step, step_sums, norm in zip(unread, sums, norms, strict=True):
            self.latest |= self.task.metrics(step_sums) | {"grad_norm": norm}
            self._check_step(step, self.latest["loss"], norm)
            self.interval.add(step, self.latest["loss"], norm, self.task.interval_means(step_sums))
        if self.guards:
            self._report_spikes(dict(zip(unread, norms, strict=True)))
        balancer, router_sums = self.task.model.balancer, unread[max(unread)].router_sums
        if balancer and router_sums is not None:
            self.latest |= balancer.metrics(router_sums)

    def _report_spikes(self, grad_norms: dict[int, float]) -> None:
        counts, self.unread_skips = torch.stack(self.unread_skips).int().tolist(), []
        for (step, norm), count in zip(grad_norms.items(), counts, strict=True):
            if count > self.read_skips:
                self.say(f"--skip-grad-norm-ratio skipped an update at step {step}, with gradient norm {norm:.4g}")
            self.spikes += count - self.read_skips
            self.read_skips = count

    def _check_step(self, step: int, loss: float, grad_norm: float) -> None:
        progress, flags = self.progress, self.task.settings.scaling
        if not math.isfinite(loss):
            cure = "--bf16 or a lower --lr" if progress.scale else f"a lower --lr or --iterations-to-skip {step}"
            raise UserError(f"the loss at step {step} is {loss}. {RESUME} with {cure}.")
        overflow = self.overflowed = not math.isfinite(grad_norm)
        curable = progress.scale is not None and progress.scale.can_fall(flags)
        progress.skipped += overflow
        progress.skipped_in_a_row = progress.skipped_in_a_row + (not curable) if overflow else 0
        progress.scale = progress.scale and progress.scale.after(overflow, flags)
        if progress.skipped_in_a_row >= MOST_SKIPS_IN_A_ROW:
            cure = f"--bf16, or a loss scale below {progress.scale.value:g}" if progress.scale else "a lower --lr"
            raise UserError(
                f"the gradients were not finite in {MOST_SKIPS_IN_A_ROW} steps in a row, up to step {step}, so the "
                f"run only skips. {RESUME} with {cure}."
            )

    def interval_metrics(self) -> Metrics:
        """The last step's metrics, and the throughput, means and maxima since the previous call."""
        self.check()
        progress, host = self.progress, self.mesh.host
        timed = self.mesh.stopwatch.read()
        total, self.totals = self.totals, Counter()
        interval, self.interval = self.interval, Interval()
        seconds = total["seconds"]
        waits = [total["data_seconds"] / seconds, timed["comm"] / timed["step"], timed["pipeline"] / timed["step"]]
        data_wait, comm_wait, pipeline_wait = (host_all_reduce(waits, host) / host.size).tolist()
        metrics = self.latest | {
            **interval.metrics(),
            "samples": progress.samples,
            "tokens": progress.tokens,
            "step_time": seconds / total["steps"],
            "tokens_per_s": total["tokens"] / seconds,
            "peak_memory_bytes": int(host_all_reduce([peak_memory_bytes(self.mesh.device)], host, largest=True)[0]),
            "tflops": total["flops"] / seconds / host.size / 1e12,
            "data_wait": data_wait,
        }
        if math.isfinite(self.peak_flops):
            metrics["mfu"] = total["flops"] / seconds / self.peak_flops
        if host.size > 1:
            metrics["comm_wait"] = comm_wait
        if self.mesh.pp.size > 1:
            metrics["pipeline_wait"] = pipeline_wait
        if progress.scale:
            metrics["loss_scale"] = progress.scale.value
        if progress.scale or progress.skipped:
            metrics["skipped"] = progress.skipped
        if self.guards:
            metrics["skipped_spikes"] = self.spikes
        return metrics
