"""The configuration that DeepSpeed is really given."""

from collections import Counter
from typing import Any

import torch

from megalm.config.deepspeed_file import tuning_in
from megalm.layout.shards import unit_of
from megalm.optim.backend import BackendConfig

LARGEST_BUCKET = 200_000_000


def options_for(plan: BackendConfig) -> dict[str, Any]:
    """The batch, the rate, the loss scale and clipping are the trainer's, so DeepSpeed's own are all neutral."""
    return {
        "train_micro_batch_size_per_gpu": 1,
        "gradient_accumulation_steps": 1,
        "managed_gradient_accumulation": False,
        "gradient_clipping": 0.0,
        "fp16": {"enabled": plan.dtype == torch.float16, "loss_scale": 1.0},
        "bf16": {"enabled": plan.dtype == torch.bfloat16},
        "data_types": {"grad_accum_dtype": "fp32"},
        "communication_data_type": "fp32",
        "zero_force_ds_cpu_optimizer": False,  # Its own CPU Adam compiles for minutes; torch's is fused too.
        "timers": {"throughput": {"enabled": False}},  # They would wait for the device.
        "zero_optimization": _zero(plan),
    }


def _zero(plan: BackendConfig) -> dict[str, Any]:
    layout, on_gpu = plan.settings.layout, plan.mesh.device.type == "cuda"
    stage = layout.zero_stage or 1  # Stage 0 is stage 1 with nobody to share with.
    units: Counter[str] = Counter()
    for name, spec in plan.specs.items():
        units[unit_of(name)] += spec.numel
    layer = max((size for unit, size in units.items() if unit.startswith("layers")), default=max(units.values()))
    vectors = [spec.numel for spec in plan.specs.values() if not spec.decays]
    zero: dict[str, Any] = {
        "stage": stage,
        "overlap_comm": on_gpu,
        "reduce_bucket_size": min(layer, LARGEST_BUCKET),
        "stage3_prefetch_bucket_size": min(layer, LARGEST_BUCKET),
        "stage3_max_live_parameters": 2 * max(units.values()),  # Or its prefetching runs ever further ahead.
        "stage3_max_reuse_distance": 0,
        "stage3_param_persistence_threshold": max(vectors, default=0),
        "memory_efficient_linear": False,  # It would replace torch's `linear` for the whole process.
    }
    tuning = tuning_in(layout.deepspeed_config) if layout.deepspeed_config else {}
    for key, wanted in (
        ("offload_optimizer", layout.offload_optimizer and not plan.frozen),
        ("offload_param", layout.offload_parameters),
    ):
        pinned = tuning.pop(f"{key}.pin_memory", True)
        zero |= {key: {"device": "cpu", "pin_memory": pinned and on_gpu}} if wanted else {}
    zero |= tuning
    zero["reduce_bucket_size"] = min(zero["reduce_bucket_size"], units.total())  # It is allocated whole.
    # Stage 1 reduces once, at the end. Stage 2's overlap waits for the whole device after each backward pass, and so
    # for a pipeline's pending transfers, which may themselves be waiting for this rank.
    zero["overlap_comm"] &= stage == 3 or (stage == 2 and layout.pp == 1)
    return zero
