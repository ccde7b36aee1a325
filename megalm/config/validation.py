"""Refuses what cannot work, and fills in the defaults that depend on other settings."""

import importlib.util
import math
from collections.abc import Iterable
from typing import TypeVar

from megalm.config.context_parallel import check_context_parallel, splits_heads
from megalm.config.deepspeed import apply_deepspeed_config, shard_size_in
from megalm.config.experts import check_balancing
from megalm.config.flags import flag_name, flag_values, non_default, with_flags_set
from megalm.config.hybrid_sharding import fitting_group_size
from megalm.config.micro_batch import DEFAULT_TOKENS, gpu_tokens
from megalm.config.settings import LayoutFlags, OptimizerFlags, RunFlags, Settings, SpeedFlags
from megalm.errors import UserError
from megalm.models.config import ModelConfig

S = TypeVar("S", bound=Settings)


def resolve_settings(settings: S, model: ModelConfig, seq_length: int, world: int | None, on_gpu: bool = False) -> S:
    """Validates a training run's flags and fills in defaults. `world` is the launcher's rank count, if any."""
    settings = resolve_layout(settings, model, world, trains=True)
    _check_training(settings)
    _check_muon(settings.optimizer)
    check_balancing(settings.balancing, model)
    layout = settings.layout
    tokens = gpu_tokens(settings, model, seq_length) if on_gpu else DEFAULT_TOKENS
    micro_batch_size = resolve_micro_batch_size(settings.training, layout.dp or 1, layout.pp, seq_length, tokens)
    return with_flags_set(settings, micro_batch_size=micro_batch_size)


def resolve_layout(settings: S, model: ModelConfig, world: int | None, trains: bool) -> S:
    """Validates and resolves the layout and the precision, which is all that a forward pass needs."""
    dp = _dp_size(settings.layout, world)
    settings = apply_deepspeed_config(settings, dp if trains else None)
    layout = settings.layout
    stage, deepspeed = _zero(layout, dp)
    group_size = _zero_group_size(layout, dp, stage)
    _check_heads(layout, model)
    _check_ep(layout, model, dp, world is None and layout.dp is None, deepspeed)
    chunks = _chunks(layout, model)
    precisions = [flag_name(name) for name in ("bf16", "fp16", "fp32") if flag_values(settings.training)[name]]
    if len(precisions) > 1:
        raise UserError(f"{' and '.join(precisions)} exclude each other. Give one.")
    _check_speed(settings.speed, layout)
    settings = with_flags_set(settings, zero_group_size=group_size, num_distributed_optimizer_instances=None)
    return with_flags_set(settings, dp=dp, pipeline_chunks=chunks, zero_stage=stage, deepspeed=deepspeed)


def check_backend(settings: Settings) -> None:
    """Refuses resolved settings that need DeepSpeed where it is not installed, or cannot work."""
    if settings.layout.deepspeed and settings.layout.ep > 1:
        raise _deepspeed_with_ep(settings.layout.ep)
    if settings.layout.deepspeed and importlib.util.find_spec("deepspeed") is None:
        raise UserError(
            "--deepspeed, --zero-stage 2 and 3 and offload need the deepspeed package, which is not installed. Run "
            "`pip install '.[deepspeed]'` in the checkout, or use --zero-stage 1 without them."
        )


def _either(values: Iterable[int]) -> str:
    *others, last = values
    return f"{', '.join(map(str, others))} or {last}" if others else str(last)


def _nearest_multiples(value: int, unit: int) -> str:
    return _either(n for n in (value // unit * unit, (value // unit + 1) * unit) if n)


def _dp_size(layout: LayoutFlags, world: int | None) -> int:
    replica = layout.tp * layout.pp * layout.cp
    if world is None:
        return layout.dp_without_launcher
    words = f"--tp {layout.tp} x --pp {layout.pp}" + (f" x --cp {layout.cp}" if layout.cp > 1 else "")
    if world % replica:
        raise UserError(f"{world} ranks are not a multiple of {words}. Start {_nearest_multiples(world, replica)}.")
    if layout.dp not in (None, world // replica):
        raise UserError(f"{words} x --dp {layout.dp} is not the {world} ranks started. Use --dp {world // replica}.")
    return world // replica


def _zero(layout: LayoutFlags, dp: int) -> tuple[int, bool]:
    """The ZeRO stage, and whether DeepSpeed is the back end."""
    least = 3 if layout.offload_parameters else int(layout.offload_optimizer)
    stage = max(least, int(dp * layout.cp > 1)) if layout.zero_stage is None else layout.zero_stage
    if stage < least:
        offload = flag_name("offload_parameters" if layout.offload_parameters else "offload_optimizer")
        raise UserError(f"{offload} cannot work at ZeRO stage {stage}. Use --zero-stage {least}, or no offload.")
    deepspeed = bool(layout.deepspeed or layout.deepspeed_config or least or stage > 1)
    if deepspeed and layout.pipeline_schedule == "zero-bubble":
        raise UserError(
            "DeepSpeed (--deepspeed, --zero-stage 2 and 3, offload) cannot defer weight gradients, as zero-bubble "
            "must. Use --pipeline-schedule 1f1b or interleaved."
        )
    return stage, deepspeed


def _zero_group_size(layout: LayoutFlags, dp: int, stage: int) -> int | None:
    """The ranks in a ZeRO group, from whichever flag gives them. None leaves all of DP x CP in one group."""
    replicas = dp * layout.cp
    size, groups = layout.zero_group_size, layout.num_distributed_optimizer_instances
    if layout.deepspeed_config and (from_file := shard_size_in(layout.deepspeed_config)):
        # A size that does not divide is not refused, since a file outlives the cluster that it was written for.
        return fitting_group_size(from_file, replicas) if stage else None
    for name, value in (("--zero-group-size", size), ("--num-distributed-optimizer-instances", groups)):
        if not value or value == 1:
            continue
        if replicas % value:
            options = _either(n for n in range(1, replicas + 1) if replicas % n == 0)
            raise UserError(f"{name} {value} does not divide DP {dp} x CP {layout.cp}. Use {options}, or more ranks.")
        if not stage:
            raise UserError(f"{name} has no effect at ZeRO stage 0, which shards nothing. Use --zero-stage 1 or more.")
    if size and groups and size * groups != replicas:
        raise UserError(
            f"--num-distributed-optimizer-instances {groups} x --zero-group-size {size} is not DP {dp} x CP "
            f"{layout.cp}. Give one of them."
        )
    if not stage:
        return None
    return replicas // groups if groups and groups > 1 else size


def _check_heads(layout: LayoutFlags, model: ModelConfig) -> None:
    heads = f"--num-attention-heads {model.num_attention_heads}"
    if model.num_query_groups != model.num_attention_heads:
        heads += f" in --num-query-groups {model.num_query_groups}"
    fitting = [n for n in range(1, model.num_attention_heads + 1) if splits_heads(model, n)]
    if layout.tp not in fitting:
        raise UserError(f"--tp {layout.tp} does not divide {heads}. Use --tp {_either(fitting)}.")
    check_context_parallel(layout, model)


def _check_ep(layout: LayoutFlags, model: ModelConfig, dp: int, dp_grows: bool, deepspeed: bool) -> None:
    ep, experts, ranks = layout.ep, model.num_experts, layout.tp * layout.cp * dp
    if ep == 1:
        return
    if not experts:
        raise UserError(f"--ep {ep} has no experts to spread: the model is dense. Use --ep 1, or add --num-experts.")
    divisors = [n for n in range(1, experts + 1) if experts % n == 0]
    fitting = _either(n for n in divisors if ranks % n == 0)
    if experts % ep:
        options = _either(divisors) if dp_grows else fitting
        raise UserError(f"--ep {ep} does not divide --num-experts {experts}. Use --ep {options}.")
    if ranks % ep:
        raise UserError(
            f"--ep {ep} does not divide a stage's {ranks} ranks (TP {layout.tp} x CP {layout.cp} x DP {dp}). "
            f"Use --ep {fitting}."
        )
    if deepspeed:
        raise _deepspeed_with_ep(ep)


def _deepspeed_with_ep(ep: int) -> UserError:
    return UserError(
        "DeepSpeed (--deepspeed, --zero-stage 2 and 3, offload, --shard-frozen) shards all parameters over one group "
        f"of ranks, but with --ep {ep} those ranks hold different experts. Use --ep 1, or --zero-stage 1 without it."
    )


def _chunks(layout: LayoutFlags, model: ModelConfig) -> int:
    interleaved = layout.pipeline_schedule == "interleaved"
    chunks = layout.pipeline_chunks or 1 + interleaved
    if layout.pipeline_schedule != "1f1b" and layout.pp == 1:
        raise UserError(f"--pipeline-schedule {layout.pipeline_schedule} needs a pipeline. Use --pp 2 or more.")
    if interleaved != (chunks > 1):
        raise UserError("--pipeline-schedule interleaved and --pipeline-chunks of 2 or more go together.")
    stages, layers = layout.pp * chunks, model.num_layers
    words = f"--pp {layout.pp}" + (f" x --pipeline-chunks {chunks}" if interleaved else "")
    if stages > layers:
        cure = f"--pp {layers // chunks} or less" if layers // chunks > interleaved else "--pipeline-schedule 1f1b"
        raise UserError(f"{words} is more stages than --num-layers {layers}. Use {cure}.")
    counts = layout.pipeline_layers
    if counts and (len(counts) != stages or sum(counts) != layers or 0 in counts[1:-1]):
        example = " ".join(str(layers // stages + (stage < layers % stages)) for stage in range(stages))
        raise UserError(
            f"--pipeline-layers needs {stages} numbers ({words}) that add up to --num-layers {layers}, and only the "
            f"first and last may be 0. Use {example}, say."
        )
    return chunks


def resolve_micro_batch_size(run: RunFlags, dp: int, pp: int, seq_length: int, tokens: int) -> int:
    sizes = [("--global-batch-size", run.global_batch_size)]
    if run.rampup_batch_size:
        if len(run.rampup_batch_size) != 3:
            raise UserError("--rampup-batch-size takes three numbers: START INCREMENT SAMPLES.")
        start, increment, _ = run.rampup_batch_size
        rises, rest = divmod(run.global_batch_size - start, increment)
        if rises < 0 or rest:
            raise UserError(
                f"--rampup-batch-size from {start} in steps of {increment} never meets --global-batch-size "
                f"{run.global_batch_size}. Use a global batch of {start + max(1, rises) * increment}."
            )
        sizes += [("--rampup-batch-size's start", start), ("--rampup-batch-size's increment", increment)]
    unit = (run.micro_batch_size or 1) * dp
    for name, size in sizes:
        if size % unit:
            replicas = f"{dp} replicas" if dp > 1 else "1 replica"
            words = f"--micro-batch-size {run.micro_batch_size} x {replicas}" if run.micro_batch_size else replicas
            raise UserError(f"{name} {size} is not a multiple of {words}. Use {_nearest_multiples(size, unit)}.")
    per_rank = math.gcd(*(size for _, size in sizes)) // dp
    # More micro-batches make the pipeline bubble smaller, so aim for at least two for each stage.
    most = min(DEFAULT_TOKENS // seq_length, per_rank // (1 if pp == 1 else 2 * pp))
    # A GPU's larger default is not worth a larger bubble, so it leaves eight for each stage.
    most = max(most, min(tokens // seq_length, per_rank // (1 if pp == 1 else 8 * pp)))
    return run.micro_batch_size or max((n for n in range(1, most + 1) if per_rank % n == 0), default=1)


def _check_training(settings: Settings) -> None:
    run, start = settings.training, settings.start
    scaling = non_default(settings.scaling)
    if scaling and not run.fp16:
        raise UserError(f"{flag_name(scaling[0])} has no effect without --fp16. Drop it, or add --fp16.")
    if settings.scaling.loss_scale and len(scaling) > 1:
        raise UserError(f"--loss-scale is constant, so {flag_name(scaling[1])} has no effect. Drop one of them.")
    if "skip_grad_norm_window" in non_default(settings.optimizer) and not settings.optimizer.skip_grad_norm_ratio:
        raise UserError("--skip-grad-norm-window needs --skip-grad-norm-ratio, such as 5.")
    if run.train_iters and run.train_samples:
        raise UserError("--train-iters and --train-samples both set the run's length. Give one.")
    first = (run.rampup_batch_size or (run.global_batch_size,))[0]
    if run.train_samples and run.train_samples < first:
        raise UserError(f"--train-samples {run.train_samples} is less than one batch. Use {first} or more.")
    if run.skip_train and run.eval_iters == 0:
        raise UserError("--skip-train with --eval-iters 0 leaves nothing to do. Use --eval-iters 100, say.")
    if start.init_from and start.model_config:
        raise UserError("--init-from and --model-config both give the architecture. Give one.")
    if start.init_optimizer and not start.init_from:
        raise UserError("--init-optimizer needs --init-from, to take the optimizer state from.")
    for name in non_default(settings.saving):
        if name in ("save_interval", "keep_last", "keep_every") and not settings.saving.save:
            raise UserError(f"{flag_name(name)} needs --save, the folder to save in.")


def _check_muon(flags: OptimizerFlags) -> None:
    given = non_default(flags.muon)
    if given and flags.optimizer != "muon":
        raise UserError(f"{flag_name(given[0])} has no effect without --optimizer muon. Drop it, or add that flag.")
    steps = flags.muon.muon_num_ns_steps
    if flags.muon.muon_coefficient_type == "quintic" and steps % 5:
        raise UserError(
            f"--muon-coefficient-type quintic is a sequence of 5 iterations, and --muon-num-ns-steps {steps} would cut "
            f"it short. Use --muon-num-ns-steps {max(5, steps // 5 * 5)}, or --muon-coefficient-type simple."
        )


def _check_speed(speed: SpeedFlags, layout: LayoutFlags) -> None:
    if speed.checkpoint_activations and speed.recompute_granularity == "selective":
        raise UserError("--checkpoint-activations is --recompute-granularity full, not selective. Give one.")
    if speed.offload_activations and speed.recompute != "full":
        raise UserError("--offload-activations moves what recomputation keeps. Add --checkpoint-activations.")
    if speed.compile and speed.recompute == "selective":
        raise UserError("--compile makes its own choice of what to keep. Drop --recompute-granularity selective.")
    if speed.compile and layout.pipeline_schedule == "zero-bubble":
        raise UserError("--compile cannot defer weight gradients, as zero-bubble must. Use --pipeline-schedule 1f1b.")
    if speed.tp_comm_chunks and not speed.tp_comm_overlap:
        raise UserError("--tp-comm-chunks has no effect with --no-tp-comm-overlap. Drop one of them.")
    details = [name for name in non_default(speed) if name.startswith("profile_")]
    if details and not speed.profile:
        raise UserError(f"{flag_name(details[0])} needs --profile.")
    if speed.profile_step_end < speed.profile_step_start:
        raise UserError(f"--profile-step-end is before the start. Use {speed.profile_step_start} or more.")
