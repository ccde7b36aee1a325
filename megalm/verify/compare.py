"""Runs the trainer's steps on each rank. Rank 0 also runs the reference and compares the two."""

import math
from collections import defaultdict
from collections.abc import Iterable
from contextlib import closing
from functools import partial
from typing import Any

import torch
from torch import Tensor

from megalm.checkpoint.load import open_model
from megalm.checkpoint.lora import completed
from megalm.config.settings import Settings
from megalm.distributed.collectives import all_reduce
from megalm.distributed.host import host_all_reduce, on_rank_zero
from megalm.distributed.mesh import Group
from megalm.distributed.seeds import derive_seed
from megalm.distributed.sharding import LORA_B, WEIGHT, TensorShard
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.initialization import initialise
from megalm.models.spec import global_shapes, model_spec, stored_shapes
from megalm.optim.optimizers import EXP_AVG, MOMENTUM
from megalm.tasks.dpo.config import DpoSettings
from megalm.tasks.dpo.task import DPO
from megalm.training.loader import Loader
from megalm.training.model import Model
from megalm.training.run import Run
from megalm.training.step import read_sums, train_step
from megalm.training.task import Task
from megalm.training.trainer import mesh_for
from megalm.verify.experts import PickRecorder, numbered
from megalm.verify.plain_balance import PlainBalance
from megalm.verify.plain_dpo import PlainDpo
from megalm.verify.reference import Check, Observed, Reference
from megalm.verify.tasks import task_of
from megalm.verify.trial import Trial

JITTER = 0.05
REFERENCE_JITTER = 0.01
MOST_LISTED = 6


def load_start(model: Model, weights: str | None) -> None:
    if weights:
        _fill(model.weight_shards(), model.config, model.settings, weights)
    else:
        model.initialise()
        _jitter(model.weight_shards())
    model.backend.after_load(0)


def _load_reference(run: Run[Any, Trial], model: Model) -> None:
    load_start(model, run.data.weights)
    _set_apart(run, model.weight_shards())
    model.backend.after_load(0)


def _set_apart(run: Run, reference: Iterable[TensorShard]) -> None:
    """Adds noise to a reference model. A few steps move the policy too little to show that it took its place."""
    spec = model_spec(run.config)
    _jitter((shard for shard in reference if spec.trains(shard.name)), REFERENCE_JITTER, "reference")


def unsharded_start(run: Run, weights: str | None, device: torch.device, frozen: torch.dtype) -> dict[str, Tensor]:
    """The unsharded weights that one process would start from. Those that are not trained have the dtype `frozen`."""
    spec = model_spec(run.config)
    shards = [
        TensorShard(WEIGHT, name, shape, (0,) * len(shape), torch.zeros(shape, device=device), True)
        for name, shape in spec.global_shapes.items()
    ]
    _fill(shards, run.config, run.settings, weights)
    kept = {shard.name for shard in shards if spec.trains(shard.name) or shard.name.endswith("expert_bias")}
    return {shard.name: shard.view if shard.name in kept else shard.view.to(frozen).float() for shard in shards}


def _fill(shards: list[TensorShard], config: ModelConfig, settings: Settings, weights: str | None) -> None:
    """Loads what the folder `weights` has, and initialises the rest, such as new adapters."""
    if weights:
        base = settings.start.lora_base
        source = completed(open_model(weights, lora_base=base), config, base)
        source.read_into(shard for shard in shards if shard.name in source.weights)
        shards = [shard for shard in shards if shard.name not in source.weights]
    initialise(shards, model_spec(config).unsharded(), settings.training.seed)
    _jitter(shards)


def assemble(model: Model, *kinds: str) -> tuple[dict[str, Tensor], list[str]]:
    """The unsharded tensors, on rank 0 only, and on every rank the faults in how they are sharded.

    Each parameter, unless LoRA freezes it, must have exactly one of the `kinds`.
    """
    host = model.mesh.host
    mine = defaultdict(list)
    for shard in model.backend.shards():
        if shard.kind in kinds:
            mine[shard.name].append(shard)
    shapes, wholes, counts = (global_shapes if WEIGHT in kinds else stored_shapes)(model.config), {}, []
    for name, shape in shapes.items():
        whole = torch.zeros(shape)
        for shard in mine[name]:
            if shard.owned:
                _part(whole, shard).copy_(shard.view)
        whole = all_reduce(whole, host).wait()
        owned = sum(shard.view.numel() for shard in mine[name] if shard.owned)
        unequal = sum(
            not _part(whole, shard).allclose(shard.view.cpu().float(), 0, 0, equal_nan=True) for shard in mine[name]
        )
        counts.append((owned - whole.numel() * (host.rank == 0), unequal))
        if host.rank == 0:
            wholes[name] = whole.to(model.mesh.device)
    faults = [
        f"{name} is not held exactly once" if surplus else f"the ranks' copies of {name} differ"
        for name, (surplus, unequal) in zip(shapes, host_all_reduce(counts, host), strict=True)
        if surplus or unequal
    ]
    return wholes, faults


def _part(whole: Tensor, shard: TensorShard) -> Tensor:
    spans = zip(shard.global_offset, shard.view.shape, strict=True)
    return whole[tuple(slice(start, start + size) for start, size in spans)]


def _jitter(shards: Iterable[TensorShard], size: float = JITTER, key: str = "jitter") -> None:
    """Adds noise to biases and norm weights, whose zeros and ones would hide a doubled bias or a misplaced norm.

    So too to LoRA's B, whose zeros would hide its A.
    """
    for shard in shards:
        if len(shard.global_shape) == 1 or shard.name.endswith(LORA_B):
            generator = torch.Generator().manual_seed(derive_seed(key, shard.name))
            noise = torch.randn(shard.global_shape, generator=generator)
            shard.view.add_(_part(size * noise, shard).to(shard.view.device))


def compare(device: torch.device, run: Run[Any, Trial]) -> None:
    """Compares the layout with one process. If they disagree, every rank raises the same error."""
    with task_of(run, partial(_load_reference, run)) as task:
        model = Model(run.config, run.settings, mesh_for(run, device))
        load_start(model, run.data.weights)
        task.setup(model, None)
        with closing(task):
            _compare_steps(run, task)


def _compare_steps(run: Run[Any, Trial], task: Task) -> None:
    settings, layout, model = run.settings, run.layout, task.model
    host, device = model.mesh.host, model.mesh.device
    size = settings.training.global_batch_size
    longest = 2 * run.seq_length if run.task == "dpo" else run.seq_length
    recorder = PickRecorder(model, longest) if run.config.num_experts else None
    read = numbered(task.examples, size, longest) if recorder else task.examples
    weights, faults = assemble(model, WEIGHT)
    reference = None
    if host.rank == 0:
        sizes = f"TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}"
        sizes += f", {layout.cp_strategy}" if layout.cp > 1 else ""
        sizes += f", EP {layout.ep}" if layout.ep > 1 else ""
        precision = str(model.dtype).removeprefix("torch.")
        zero = f"ZeRO {settings.layout.zero_stage}" + (f" in groups of {layout.shards}" if layout.hybrid else "")
        title = f"{sizes}, {zero}, {precision} on {device.type}, against one process:"
        print(*run.notices, *model.notices, title, sep="\n", flush=True)
        start = unsharded_start(run, run.data.weights, device, model.dtype)
        faults += [f"the initial value of {name} differs" for name in start if not start[name].equal(weights[name])]
        balance = PlainBalance(run.config, settings.balancing)
        if run.task == "dpo":
            dpo = _plain_dpo(run, start, model.dtype)
            reference = Reference(run.config, settings.optimizer, model.dtype, start, balance, dpo=dpo)
        else:
            z_loss_coeff = settings.next_token.z_loss_coeff
            reference = Reference(run.config, settings.optimizer, model.dtype, start, balance, z_loss_coeff)
    _conclude(faults, "before the first step", host)

    scale = (settings.scaling.loss_scale or settings.scaling.initial_loss_scale) if settings.training.fp16 else 1.0
    with closing(Loader(model, task, read)) as loader:
        steps = {step: range((step - 1) * size, step * size) for step in range(1, run.data.steps + 1)}
        reference_picks = {}
        if recorder and isinstance(task, DPO):  # Until it is trained, a policy that precomputes is its own reference.
            frozen = PickRecorder(task.reference, longest) if task.reference else recorder
            for step, samples in steps.items():
                reference_picks[step] = frozen.picks_without_training(loader.load(samples).batches, read(samples))
        for step, samples in steps.items():
            load = task.annotate(loader.load(samples))
            while True:  # A step that overflows must change nothing, so it is simply tried again.
                outcome = train_step(model, task, load.batches, load.totals, step, settings.optimizer.lr, scale)
                norm = float(outcome.grad_norm)
                if not host_all_reduce([not math.isfinite(norm)], host)[0] or scale <= 1:
                    break
                scale /= 2
            loss = task.metrics(read_sums([outcome.sums], task, model.mesh)[0])["loss"]
            (weights, held), (moments, _) = assemble(model, WEIGHT), assemble(model, EXP_AVG, MOMENTUM)
            picks = recorder.gather(load.batches, read(samples)) if recorder else []
            faults = []
            if reference:
                observed = Observed(loss, norm, weights, moments, picks, reference_picks.get(step, ()))
                checks = reference.step(read(samples), scale, observed)
                print(_summary(step, loss, norm, checks), flush=True)
                faults = [_explain(check) for check in checks if not check.passed]
            _conclude(faults + held, f"at step {step}", host)
    if reference:
        print(f"The layout agrees with one process, in all {len(weights)} parameters.", flush=True)


def _plain_dpo(run: Run[DpoSettings, Trial], start: dict[str, Tensor], dtype: torch.dtype) -> PlainDpo:
    """New adapters start with noise here, which a reference model lacks unless it is the policy before training."""
    flags, asked = run.settings.dpo, run.settings.frozen.frozen_dtype
    adapted = run.data.starts_with_adapters or flags.precompute_ref_log_probs
    frozen = {name: weight.clone() for name, weight in start.items() if adapted or not name.endswith(LORA_B)}
    if not flags.precompute_ref_log_probs:
        _set_apart(run, (TensorShard(WEIGHT, name, w.shape, (0,) * w.dim(), w, True) for name, w in frozen.items()))
    frozen_dtype = {None: dtype, "bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}[asked]
    return PlainDpo(flags, run.config, frozen, None if frozen_dtype == dtype else frozen_dtype)


def _summary(step: int, loss: float, norm: float, checks: list[Check]) -> str:
    kinds = ("loss", "gradient norm", "gradient", "update")
    # A gradient that is zero but for rounding, as a key's bias has, has no relative error to speak of.
    worst = [max((c.relative for c in checks if c.what == kind and c.size > c.allowed), default=0) for kind in kinds]
    errors = ", ".join(f"{kind} {error:.0e}" for kind, error in zip(kinds, worst, strict=True))
    return f"step {step}: loss {loss:.6f}, norm {norm:.6f}; largest relative errors: {errors}"


def _explain(check: Check) -> str:
    subject = f"{check.what} of {check.parameter}" if check.parameter else check.what
    return f"the {subject} is off by {check.error:.2e} in {check.size:.2e}, where rounding explains {check.allowed:.1e}"


def _conclude(faults: list[str], when: str, host: Group) -> None:
    """Raises rank 0's `faults` on every rank."""
    lines = faults if len(faults) <= MOST_LISTED else [*faults[:MOST_LISTED], f"and {len(faults) - MOST_LISTED} more"]
    if found := on_rank_zero(host, lambda: "\n  ".join(lines)):
        raise UserError(f"the layout disagrees with one process {when}. First, {found}")
