"""The native back end: flat gradient buckets, all-reduced (ZeRO-0) or reduce-scattered (ZeRO-1) over DP x CP."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from megalm.distributed.collectives import Pending, all_gather, all_reduce, reduce_scatter
from megalm.distributed.main_grad import MainGrad, WeightGradStore, Work
from megalm.distributed.mesh import Group
from megalm.distributed.sharding import (
    EXP_AVG,
    EXP_AVG_SQ,
    WEIGHT,
    ShardSpec,
    Specs,
    TensorShard,
    rectangles,
    shards_of,
)
from megalm.models.spec import unit_of
from megalm.optim.backend import BackendConfig
from megalm.optim.buckets import Bucket, buckets_of
from megalm.optim.grad_sync import SharedSum, global_norm


class FlatBucket:
    """Weights and gradients are whole on every replica. Under ZeRO-1 each updates one shard, and holds its state."""

    def __init__(
        self, bucket: Bucket, specs: Specs, replicas: Group, sharded: bool, dtype: torch.dtype, device: torch.device
    ) -> None:
        self.layout, self.specs, self.replicas, self.sharded = bucket, specs, replicas, sharded
        self.units = bucket.units
        size = bucket.size // replicas.size if sharded else bucket.size
        self.shard = slice(replicas.rank * size, (replicas.rank + 1) * size) if sharded else slice(0, size)
        self.weights = torch.zeros(bucket.size, dtype=dtype, device=device)
        self.gradients = torch.zeros(bucket.size, dtype=torch.float32, device=device)
        self.gradient = self.gradients[self.shard]
        self.master = self.weights[self.shard].float()  # In fp32, the weights themselves.
        self.first_moment, self.second_moment = torch.zeros_like(self.master), torch.zeros_like(self.master)
        self.updates = torch.zeros((), dtype=torch.float32, device=device)
        self.pending: Pending | None = None

    def view(self, flat: Tensor, name: str) -> Tensor:
        start, spec = self.layout.starts[name], self.specs[name]
        # `.data` has a version counter of its own: writing to a neighbour must not look like a change to this one.
        return flat[start : start + spec.numel].view(spec.shape).data

    def fragments(self, shard: Tensor) -> Iterator[tuple[ShardSpec, int, Tensor]]:
        """For each parameter in a tensor of the shard's size: its spec, its first element there, and the stretch."""
        for name, start in self.layout.starts.items():
            low, high = max(start, self.shard.start), min(start + self.specs[name].numel, self.shard.stop)
            if low < high:
                yield self.specs[name], low - start, shard[low - self.shard.start : high - self.shard.start]

    def start_reduction(self) -> None:
        self.wait()
        if self.sharded:
            self.pending = reduce_scatter(self.gradients, self.replicas, self.gradient)
        else:
            self.pending = all_reduce(self.gradients, self.replicas)

    def publish(self) -> None:
        """From the masters to every replica's weights."""
        if self.weights.dtype != torch.float32:
            self.weights[self.shard].copy_(self.master)
        if self.sharded:
            self.pending = all_gather(self.weights[self.shard], self.replicas, self.weights)

    def wait(self) -> None:
        if self.pending:
            self.pending.wait()
            self.pending = None


class NativeBackend:
    def __init__(self, plan: BackendConfig) -> None:
        mesh = self.mesh = plan.mesh
        self.flags, self.compiled = plan.settings.optimizer, plan.settings.speed.compile
        sharded = bool(plan.settings.layout.zero_stage)
        self.speaks_for_replicas = sharded or mesh.dp_cp.rank == 0
        self.buckets = [
            FlatBucket(bucket, plan.specs, mesh.dp_cp, sharded, plan.dtype, mesh.device)
            for bucket in buckets_of(plan.specs, mesh.dp_cp.size)
        ]
        self.wgrad_store = WeightGradStore()
        self.parameters: dict[str, nn.Parameter] = {}
        self.gradients: dict[str, Tensor] = {}
        for bucket in self.buckets:
            for name in bucket.layout.starts:
                self.parameters[name] = nn.Parameter(bucket.view(bucket.weights, name))
                self.gradients[name] = bucket.view(bucket.gradients, name)
                self.parameters[name].register_post_accumulate_grad_hook(partial(_collect, self.gradients[name]))
        self._sort_gradients()
        self.unreduced = list(self.buckets)
        self.finishing: list[str] = []
        self.finished: set[str] = set()
        self.module = plan.build(self)

    def _sort_gradients(self) -> None:
        """Which stretches of this rank's gradients other ranks add to, and which count in the norm."""
        mesh, self.counted, self.tied = self.mesh, [], []
        partial_views: dict[int, list[Tensor]] = {}
        for bucket in self.buckets:
            for spec, start, flat in bucket.fragments(bucket.gradient):
                self.tied += [flat] * spec.tied
                for part, _, view in rectangles(spec, start, flat):
                    if part.partial:
                        partial_views.setdefault(part.copies, []).append(view)
                    if self.speaks_for_replicas and spec.owns(part, mesh.tp.rank):
                        self.counted.append(view)
        self.shared = [SharedSum(views, mesh.copies[copies]) for copies, views in sorted(partial_views.items())]

    def parameter(self, name: str) -> nn.Parameter | None:
        return self.parameters.get(name)

    def main_grad(self, name: str) -> MainGrad | None:
        # A compiled layer cannot write to a buffer in its backward pass, so its gradients come through `_collect`.
        return (
            None
            if self.compiled and unit_of(name).startswith("layers")
            else MainGrad(self.gradients[name], self.wgrad_store)
        )

    def before_forward(self, unit: str) -> None:
        for bucket in self.buckets:
            if bucket.pending and unit in bucket.units and bucket in self.unreduced:
                bucket.wait()

    def after_backward(self, unit: str) -> None:
        if unit in self.finishing:
            self.wgrad_store.run(partial(self._finish, unit))

    def _finish(self, unit: str) -> None:
        """Starts the reductions that can start, last bucket first: every replica must keep the same order."""
        self.finished.add(unit)
        while self.unreduced and self.unreduced[-1].units <= self.finished:
            self.unreduced.pop().start_reduction()

    def forward(self, *inputs: Any) -> Any:
        return self.module(*inputs)

    def backward(self, output: Tensor, grad: Tensor | None, finished: list[str], defer: bool) -> list[Work]:
        work: list[Work] = []
        self.finishing, self.wgrad_store.deferred = finished, work if defer else None
        output.backward(grad)
        for unit in finished:
            self.after_backward(unit)
        self.finishing, self.wgrad_store.deferred = [], None
        return work

    @torch.no_grad()
    def step(self, lr: float, loss_scale: float) -> Tensor:
        assert not self.unreduced, "a stage had no last backward pass"
        for bucket in self.buckets:
            bucket.wait()
        for shared in self.shared:
            shared.run()
        for flat in self.tied:
            all_reduce(flat, self.mesh.embedding).wait()
        norm = global_norm(self.counted, self.mesh) / loss_scale
        excess = ((norm + 1e-6) / self.flags.clip_grad).clamp(min=1) if self.flags.clip_grad else torch.ones_like(norm)
        divisor, overflow = excess * loss_scale, (~norm.isfinite()).float()
        for bucket in self.buckets:
            adamw(
                [bucket.master],
                [bucket.gradient],
                [bucket.first_moment],
                [bucket.second_moment],
                [],
                [bucket.updates],
                fused=True,
                grad_scale=divisor,
                found_inf=overflow,
                amsgrad=False,
                beta1=self.flags.adam_beta1,
                beta2=self.flags.adam_beta2,
                lr=lr,
                weight_decay=self.flags.decay_of(bucket.layout.decays),
                eps=self.flags.adam_eps,
                maximize=False,
            )
            bucket.publish()  # The next forward pass waits for each bucket only when it gets there.
            bucket.gradients.zero_()
        self.unreduced, self.finished = list(self.buckets), set()
        return norm

    @contextmanager
    def gathered(self) -> Iterator[None]:
        for bucket in self.buckets:
            bucket.wait()
        yield

    def shards(self) -> Iterator[TensorShard]:
        for bucket in self.buckets:
            bucket.wait()
            shards = {WEIGHT: bucket.master, EXP_AVG: bucket.first_moment, EXP_AVG_SQ: bucket.second_moment}
            for kind, shard in shards.items():
                for spec, start, flat in bucket.fragments(shard):
                    yield from shards_of(kind, spec, start, flat, self.mesh.tp.rank, self.speaks_for_replicas)

    def optimizer_step(self) -> int:
        return int(self.buckets[0].updates)

    def after_load(self, optimizer_step: int) -> None:
        for bucket in self.buckets:
            bucket.updates.fill_(optimizer_step)
            bucket.publish()


def _collect(buffer: Tensor, parameter: nn.Parameter) -> None:
    if parameter.grad is not None:
        buffer.add_(parameter.grad)
        parameter.grad = None
