"""The lines that a run opens with."""

import torch

from megalm.engine.job import Run
from megalm.engine.model import Model
from megalm.layout.shards import parameter_count
from megalm.report.peak import cpu_has_bf16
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
