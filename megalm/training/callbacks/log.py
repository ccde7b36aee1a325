"""Logs a run on rank 0: its opening summary, its metrics and its messages."""

import sys
from collections.abc import Iterator, Sequence

import torch

from megalm.config.flags import flag_values
from megalm.metrics.hardware import cpu_has_bf16
from megalm.metrics.reporter import Reporter
from megalm.models.spec import active_parameter_count, parameter_count
from megalm.training.finished import finished_message
from megalm.training.loop import Callback, Trainer
from megalm.training.lora import describe_lora
from megalm.training.objective import Metrics
from megalm.training.ownership import Use, mark_of, record_uses
from megalm.training.progress import Progress
from megalm.training.start import State
from megalm.training.task import Task

DTYPES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Log(Callback):
    def __init__(self, task: Task, progress: Progress, state: State | None, notices: Sequence[str]) -> None:
        """`state` is that of the checkpoint that the run resumes from. `notices` follow the opening summary."""
        run, step = task.run, progress.step
        last_step, last_sample, _ = run.schedule(step, progress.samples)
        # The records are checked again, since another run may have started while this one's ranks were starting.
        replaced = [flag for flag, use in record_uses(run, state).items() if use is Use.REPLACE]
        last_kept = sys.maxsize if run.settings.training.skip_train else step
        flags = flag_values(run.settings)
        self.reporter = Reporter(run.settings.reports, last_kept, last_step, mark_of(run, state), replaced, flags)
        self.opening = [*run.notices, *_summary(task, last_step), *task.describe(last_sample), *notices]

    def on_train_start(self, trainer: Trainer) -> None:
        for line in self.opening:
            trainer.say(line)
        if trainer.finished and not trainer.run.settings.training.skip_train:
            trainer.say(finished_message(trainer.progress.step))

    def on_log(self, trainer: Trainer, metrics: Metrics) -> None:
        self.reporter.step(metrics)

    def on_step_end(self, trainer: Trainer) -> None:
        self.reporter.console.tick(trainer.progress.step)

    def on_evaluate(self, trainer: Trainer, metrics: Metrics) -> None:
        self.reporter.evaluation(metrics)

    def on_message(self, line: str) -> None:
        self.reporter.console.say(line)

    def close(self) -> None:
        self.reporter.close()


def _summary(task: Task, last_step: int) -> Iterator[str]:
    run, model, settings = task.run, task.model, task.settings
    config, layout, device = run.config, run.layout, model.mesh.device
    heads = f"{config.num_attention_heads} heads"
    if config.num_query_groups != config.num_attention_heads:
        heads += f" ({config.num_query_groups} KV)"
    sliding = config.num_layers - len(config.full_attention_layers)
    window = f", window {config.sliding_window:,} in {sliding} of the layers" if config.sliding_window else ""
    mlp = f"MLP {config.ffn_hidden_size}, " if len(model.spec.sparse_layers) < config.num_layers else ""
    yield (
        f"model: {config.arch}, {parameter_count(config):,} parameters: {config.num_layers} layers, width "
        f"{config.hidden_size}, {mlp}{heads}, vocabulary {config.vocab_size:,}{window}"
    )
    if config.num_experts:
        yield (
            f"experts: top {config.moe_router_topk} of {config.num_experts}, {config.moe_ffn_hidden_size} wide, in "
            f"{len(model.spec.sparse_layers)} layers; {active_parameter_count(config):,} parameters are active"
        )
    if config.lora:
        yield describe_lora(config)

    axes = {"TP": layout.tp, "PP": layout.pp, **({"CP": layout.cp} if layout.cp > 1 else {}), "DP": layout.dp}
    stages = "+".join(map(str, settings.layout.pipeline_layers))
    groups = f" in groups of {layout.shards}" if layout.hybrid else ""
    details = {
        layout.cp_strategy: layout.cp > 1,
        f"EP {layout.ep}": layout.ep > 1,
        "sequence parallel": layout.sequence_parallel,
        f"{settings.layout.pipeline_schedule} with layers {stages}": layout.pp > 1,
        f"ZeRO-{settings.layout.zero_stage}{groups}": settings.layout.zero_stage,
        f"{settings.speed.recompute} recomputation": settings.speed.recompute,
    }
    hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else "CPU"
    yield (
        f"layout: {' x '.join(f'{axis} {size}' for axis, size in axes.items())} = {layout.world} "
        f"{'ranks' if layout.world > 1 else 'rank'} on {hardware}, "
        + ", ".join([DTYPES[model.dtype], *(detail for detail, applies in details.items() if applies)])
    )

    flags = settings.training
    accumulation = flags.global_batch_size // (run.micro_batch_size * layout.dp)
    yield (
        f"batch: {flags.global_batch_size} {task.batch_unit} {run.seq_length:,} tokens = micro-batch "
        f"{run.micro_batch_size} x {accumulation} x DP {layout.dp}"
        + ("" if flags.skip_train else f", for {last_step:,} steps")
    )

    attention = model.attention.describe(-(-run.seq_length // layout.ring), task.packed)
    yield f"kernels: {model.kernels.summary}; attention: {attention}"
    yield from model.notices
    if device.type == "cpu" and cpu_has_bf16() and not (flags.bf16 or flags.fp16 or flags.fp32):
        yield "note: this processor has bf16 units, so --bf16 should be faster."
    if device.type == "cpu" and flags.bf16 and not cpu_has_bf16():
        yield "note: this processor has no bf16 units, so --bf16 is slower here than fp32."
    if settings.layout.sequence_parallel and layout.tp == 1:
        yield "note: --sequence-parallel does nothing at --tp 1."
    if settings.speed.tp_comm_chunks and layout.tp == 1:
        yield "note: --tp-comm-chunks does nothing at --tp 1."
