"""Logs a run: its opening summary, and each interval's metrics."""

import math
import time
from typing import Any

import torch

from megalm.distributed.collectives import host_all_reduce
from megalm.errors import UserError
from megalm.metrics.hardware import cpu_has_bf16, peak_flops, peak_memory_bytes
from megalm.models.spec import parameter_count
from megalm.training.model import Model
from megalm.training.progress import Progress
from megalm.training.run import Run
from megalm.training.step import read_sums
from megalm.training.task import Outcome, StepOutput, Summed
from megalm_kernels.attention import describe

DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


def opening_lines(job: Run, model: Model, last_step: int, packed: bool) -> list[str]:
    config, layout, flags, run, device = (
        job.config,
        job.layout,
        job.settings.layout,
        job.settings.run,
        model.mesh.device,
    )
    heads = f"{config.num_attention_heads} heads"
    if config.num_query_groups != config.num_attention_heads:
        heads += f" ({config.num_query_groups} KV)"
    axes = {"TP": layout.tp, "PP": layout.pp, **({"CP": layout.cp} if layout.cp > 1 else {}), "DP": layout.dp}
    details = {
        "sequence parallel": layout.sequence_parallel,
        f"{flags.pipeline_schedule} with layers {'+'.join(map(str, flags.pipeline_layers))}": layout.pp > 1,
        f"ZeRO-{flags.zero_stage}": flags.zero_stage,
        f"{job.settings.speed.recompute} recomputation": job.settings.speed.recompute,
    }
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    accumulation = run.global_batch_size // (run.micro_batch_size * layout.dp)
    attention = describe(device, model.dtype, config.attention_dropout, packed, config.kv_channels)
    unit = "examples, of texts up to" if job.data else "samples of"
    lines = [
        f"model: {config.arch}, {parameter_count(config):,} parameters: {config.num_layers} layers, width "
        f"{config.hidden_size}, MLP {config.ffn_hidden_size}, {heads}, vocabulary {config.vocab_size:,}",
        f"layout: {' x '.join(f'{axis} {size}' for axis, size in axes.items())} = {layout.world} "
        f"rank{'s' * (layout.world > 1)} on {hardware}, "
        + ", ".join([DTYPES[model.dtype], *(words for words, applies in details.items() if applies)]),
        f"batch: {run.global_batch_size} {unit} {job.seq_length:,} tokens = micro-batch {run.micro_batch_size} x "
        f"{accumulation} x DP {layout.dp}" + f", for {last_step:,} steps" * (not run.skip_train),
        f"kernels: {model.kernels.summary}; attention: {attention}",
        *model.kernels.notices,
    ]
    if device.type == "cpu" and cpu_has_bf16() and not (run.bf16 or run.fp16 or run.fp32):
        lines.append("note: this processor has bf16 units, so --bf16 should be faster.")
    if device.type == "cpu" and run.bf16 and not cpu_has_bf16():
        lines.append("note: this processor has no bf16 units, so --bf16 is slower here than fp32.")
    if flags.sequence_parallel and layout.tp == 1:
        lines.append("note: --sequence-parallel does nothing at --tp 1.")
    return lines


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
