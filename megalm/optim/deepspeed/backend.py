"""Training with ZeRO. DeepSpeed reduces, shards, offloads and steps; the sums across the other axes are ours."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.linalg import vector_norm

from megalm.layout.shards import ShardSpec
from megalm.optim.backend import BackendConfig
from megalm.optim.deepspeed.partitions import GroupPartitions, ParameterPartitions
from megalm.optim.deepspeed.weights import DeepSpeedWeights
from megalm.optim.gradients import global_norm
from megalm.parallel.collectives import all_reduce
from megalm.parallel.mesh import Group
from megalm.parallel.pieces import EXP_AVG, EXP_AVG_SQ, WEIGHT, TensorShard, rectangles, shards_of
from megalm.parallel.sinks import Work


class _Seed(torch.autograd.Function):
    """A scalar whose gradient for `output` is `grad`: DeepSpeed starts a backward pass only from a scalar."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, grad: Tensor) -> Tensor:
        ctx.save_for_backward(grad)
        return output.new_zeros((), dtype=torch.float32)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor, None]:
        return ctx.saved_tensors[0], None


class DeepSpeedBackend(DeepSpeedWeights):
    def __init__(self, plan: BackendConfig) -> None:
        super().__init__(plan)
        zero = self.engine.optimizer
        self.offloaded = plan.settings.layout.offload_optimizer
        self.speaks_for_replicas = bool(self.stage) or plan.mesh.dp_cp.rank == 0
        self.partitions = (ParameterPartitions if self.stage == 3 else GroupPartitions)(zero, self.sharers.rank)
        # DeepSpeed's norm counts a parameter whole or not at all, but a fused QKV may hold copies of KV heads.
        self.partitions.measure_with(self._finish_gradients)
        zero.check_overflow = lambda *_, **__: None  # That norm already tells every rank.
        for master in self.partitions.masters:
            moments = {kind: torch.zeros_like(master) for kind in (EXP_AVG, EXP_AVG_SQ)}
            self.adam.state[master] = {"step": master.new_zeros(()), **moments}

    def _optimizer(self) -> torch.optim.Optimizer:
        flags = self.plan.settings.optimizer
        # A tied embedding is a group of its own, so that the first and last stage cut it at the same places.
        groups: dict[tuple[bool, bool], list[Tensor]] = {}
        for name, spec in self.plan.specs.items():
            groups.setdefault((spec.decays, spec.tied), []).append(self.parameters[name])
        self.adam: Any = torch.optim.AdamW(
            [{"params": held, "weight_decay": flags.decay_of(decays)} for (decays, _), held in groups.items()],
            betas=(flags.adam_beta1, flags.adam_beta2),
            eps=flags.adam_eps,
            fused=True,
        )
        return self.adam

    def backward(self, output: Tensor, grad: Tensor | None, finished: list[str], defer: bool) -> list[Work]:
        assert not defer, "ZeRO needs each weight's gradient within the backward pass"
        self.engine.backward(output if grad is None else _Seed.apply(output, grad), scale_wrt_gas=False)
        if self.gatherer:
            self.gatherer.end_backward()
        return []

    def step(self, lr: float, loss_scale: float) -> Tensor:
        for group in self.adam.param_groups:
            group["lr"] = lr
        self.factor = loss_scale / self.sharers.size  # DeepSpeed takes the mean over its ranks, not the sum.
        self.engine.step()
        return self.norm

    @torch.no_grad()
    def _finish_gradients(self) -> Tensor:
        """Called by DeepSpeed between its reduction and its update, which it skips if the result is not finite."""
        mesh, limit = self.mesh, self.plan.settings.optimizer.clip_grad
        if self.offloaded and mesh.device.type == "cuda":
            torch.cuda.synchronize(mesh.device)  # The gradients' copies to the host may still be under way.
        counted, tied = [], []
        partial_views: dict[int, list[Tensor]] = {}
        for spec, start, flat in self._gradients():
            if not self.stage:
                self._sum([flat], mesh.dp_cp)
            tied += [flat] * spec.tied
            for part, _, view in rectangles(spec, start, flat):
                if part.partial:
                    partial_views.setdefault(part.copies, []).append(view)
                if self.speaks_for_replicas and spec.owns(part, mesh.tp.rank):
                    counted.append(view)
        for copies, views in sorted(partial_views.items()):
            self._sum(views, mesh.copies[copies])
        self._sum(tied, mesh.embedding)
        if self.offloaded and counted:
            counted = [torch.cat([vector_norm(view, dim=-1).flatten() for view in counted]).to(mesh.device)[:, None]]
        self.norm = global_norm(counted, mesh) / self.factor
        excess = ((self.norm + 1e-6) / limit).clamp(min=1) if limit else torch.ones_like(self.norm)
        self.adam.grad_scale = (excess * self.factor).to(self.partitions.masters[0].device)  # The fused kernel divides.
        return self.norm

    def _gradients(self) -> Iterator[tuple[ShardSpec, int, Tensor]]:
        partitions = self.partitions
        for number, (master, fragments) in enumerate(zip(partitions.masters, partitions.fragments, strict=True)):
            for place, fragment in enumerate(fragments):
                if self.offloaded:
                    assert master.grad is not None
                    flat = fragment.of(master.grad)
                else:
                    flat = partitions.gradients(number)[place].view(-1).narrow(0, 0, fragment.size)
                if fragment.size:
                    yield self.specs[fragment.parameter], fragment.start, flat

    def _sum(self, views: list[Tensor], group: Group) -> None:
        """In place, with one collective. Offloaded gradients travel by way of the device, as NCCL needs."""
        if not views or group.size == 1:
            return
        joined = torch.cat([view.flatten() for view in views]) if len(views) > 1 else views[0].flatten()
        parts = all_reduce(joined.to(self.mesh.device), group).wait().split([view.numel() for view in views])
        for view, part in zip(views, parts, strict=True):
            if part.data_ptr() != view.data_ptr():
                view.copy_(part.view_as(view))

    def shards(self) -> Iterator[TensorShard]:
        for master, fragments in zip(self.partitions.masters, self.partitions.fragments, strict=True):
            state = self.adam.state[master]
            for kind in (WEIGHT, EXP_AVG, EXP_AVG_SQ):
                for fragment in fragments:
                    spec, flat = self.specs[fragment.parameter], fragment.of(state.get(kind, master))
                    yield from shards_of(kind, spec, fragment.start, flat, self.mesh.tp.rank, self.speaks_for_replicas)

    def optimizer_step(self) -> int:
        return int(self.adam.state[self.partitions.masters[0]]["step"])

    @torch.no_grad()
    def after_load(self, optimizer_step: int) -> None:
        super().after_load(optimizer_step)
        for master in self.partitions.masters:
            self.adam.state[master]["step"].fill_(optimizer_step)
        self.partitions.publish()
