"""The native back end: flat gradient buckets, all-reduced (ZeRO-0) or reduce-scattered (ZeRO-1) over DP x CP.

Under hybrid sharding a bucket is reduce-scattered inside its ZeRO group, and each shard then all-reduced across groups.
The reductions overlap the last backward pass, and ZeRO-1's all-gathers overlap the next forward pass. The host never
waits for the device.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from megalm.distributed.collectives import Pending, all_gather, all_reduce, reduce_scatter
from megalm.distributed.main_grad import MainGrad, WeightGradStore, WgradWork
from megalm.distributed.sharding import VECTORS, WEIGHT
from megalm.optim.backend import Backend, BackendConfig, as_scalar, frozen_parameters
from megalm.optim.buckets import Bucket, buckets_of
from megalm.optim.grad_sync import Fragment, GradSync
from megalm.optim.muon.update import ShardedMuon
from megalm.optim.optimizers import EXP_AVG, EXP_AVG_SQ, HIDDEN, MOMENTUM, GradScale, Muon, optimizer_for


class FlatBucket:
    """A bucket's flat weights and gradients. Under ZeRO-1 a rank updates, and has state for, one shard of them."""

    def __init__(self, bucket: Bucket, config: BackendConfig) -> None:
        self.layout = bucket
        self.specs = config.specs
        self.owns = config.owns
        self.group, self.replicas, _ = config.zero_groups(bucket.reduce_over)
        self.optimizer = optimizer_for(bucket.optimizer_group, config.optimizer)
        size = bucket.size // self.group.size
        start = self.group.rank * size
        self.shard = slice(start, start + size)
        self.weights = torch.zeros(bucket.size, dtype=config.dtype, device=config.mesh.device)
        self.gradients = torch.zeros_like(self.weights, dtype=torch.float32)
        self.gradient_shard = self.gradients[self.shard]
        self.other_shards = [part for part in (self.gradients[:start], self.gradients[start + size :]) if len(part)]
        self.master = self.weights[self.shard].float()  # In an fp32 run this is a view of the weights, not a copy.
        self.cast_shard = None if config.dtype == torch.float32 else self.weights[self.shard]
        self.state = {name: torch.zeros_like(self.master) for name in self.optimizer.state_names}
        self.adamw = config.kernels.adamw
        self.pending: Pending | None = None

    def view(self, flat: Tensor, name: str) -> Tensor:
        """One parameter's part of the weights or gradients."""
        start = self.layout.starts[name]
        spec = self.specs[name]
        # `.data` has a version counter of its own, so that autograd does not see a write to a neighbour as a change.
        return flat[start : start + spec.numel].view(spec.shape).data

    def fragments(self, shard: Tensor) -> Iterator[Fragment]:
        """Cuts a tensor of the shard's size at the parameters' boundaries."""
        first = self.shard.start
        for name, start in self.layout.starts.items():
            spec = self.specs[name]
            low = max(start, first)
            high = min(start + spec.numel, self.shard.stop)
            if low < high:
                yield Fragment(spec, low - start, shard[low - first : high - first], self.owns(spec))

    def start_reduction(self) -> None:
        self.wait()
        if self.group.size > 1:
            self.pending = reduce_scatter(self.gradients, self.group, self.gradient_shard)
        else:
            self.pending = all_reduce(self.gradients, self.replicas)

    @property
    def reduces_twice(self) -> bool:
        return self.group.size > 1 and self.replicas.size > 1

    def start_reduction_across_groups(self) -> None:
        """The second step of a bucket that `reduces_twice`. It waits for the first."""
        self.wait()
        self.pending = all_reduce(self.gradient_shard, self.replicas)

    def step(self, lr: float, number: Tensor, scale: GradScale) -> None:
        """Updates this rank's shard of the weights, starts to share it, and clears the gradients."""
        if isinstance(self.optimizer, Muon):  # It has already updated the master weights, of all buckets together.
            self.cast()
            self.start_all_gather()
            self.gradients.zero_()
            return
        moments = self.state[EXP_AVG], self.state[EXP_AVG_SQ]
        step = self.optimizer.step(lr, number, scale)
        self.adamw(self.master, self.gradient_shard, *moments, step, self.cast_shard, zero_grad=True)
        self.start_all_gather()
        for others in self.other_shards:
            others.zero_()

    def cast(self) -> None:
        """Copies the master weights to the weights in the compute dtype."""
        if self.cast_shard is not None:
            self.cast_shard.copy_(self.master)

    def start_all_gather(self) -> None:
        if self.group.size > 1:
            self.pending = all_gather(self.weights[self.shard], self.group, self.weights)

    def wait(self) -> None:
        if self.pending:
            self.pending.wait()
            self.pending = None


class NativeBackend(Backend):
    def __init__(self, config: BackendConfig) -> None:
        layouts = buckets_of(config.specs, config.mesh.layout, config.optimizer.optimizer)
        self.buckets = [FlatBucket(bucket, config) for bucket in layouts]
        self.gradients: dict[str, Tensor] = {}
        self.vectors: list[tuple[nn.Parameter, Tensor]] = []  # Norm weights and biases, each with its fp32 gradient.
        parameters = frozen_parameters(config)
        for bucket in self.buckets:
            for name in bucket.layout.starts:
                parameters[name] = nn.Parameter(bucket.view(bucket.weights, name))
                self.gradients[name] = bucket.view(bucket.gradients, name)
                if bucket.layout.optimizer_group == VECTORS:
                    self.vectors.append((parameters[name], self.gradients[name]))
                else:
                    parameters[name].register_post_accumulate_grad_hook(partial(_move_gradient, self.gradients[name]))
        super().__init__(config, parameters)
        fragments = [fragment for bucket in self.buckets for fragment in bucket.fragments(bucket.gradient_shard)]
        self.grad_sync = GradSync(fragments, config.mesh)
        hidden = [bucket for bucket in self.buckets if bucket.layout.optimizer_group == HIDDEN]
        masters = [fragment for bucket in hidden for fragment in bucket.fragments(bucket.master)]
        momenta = [fragment for bucket in hidden for fragment in bucket.fragments(bucket.state[MOMENTUM])]
        self.muon = ShardedMuon(config, masters, momenta) if hidden else None
        self.muon_gradients = [part.flat for bucket in hidden for part in bucket.fragments(bucket.gradient_shard)]
        self.steps = torch.zeros((), dtype=torch.float32, device=config.mesh.device)  # The updates made so far.
        self.wgrad_store = WeightGradStore()
        # A single replica has no gradient reduction to start during the backward pass.
        self.watches_backward = config.mesh.dp_cp.size > 1
        self.unreduced = list(self.buckets)
        self.half_reduced: list[FlatBucket] = []  # Buckets whose all-reduce across ZeRO groups has yet to start.
        self.finishing: list[str] = []  # The units whose last backward pass of this step is running.
        self.finished: set[str] = set()
        self.module = config.build_module(self)

    def main_grad(self, name: str) -> MainGrad | None:
        return MainGrad(self.gradients[name], self.wgrad_store) if name in self.gradients else None

    def before_forward(self, unit: str) -> None:
        for bucket in self.buckets:
            if bucket.pending and unit in bucket.layout.units and bucket in self.unreduced:
                bucket.wait()

    def after_backward(self, unit: str) -> None:
        if unit in self.finishing:
            self.wgrad_store.flush()
            self.wgrad_store.run(partial(self._start_reductions, unit))

    def _start_reductions(self, finished_unit: str) -> None:
        """Reduces the buckets that are complete, strictly from the last to the first: all ranks need one order."""
        if finished_unit in self.finished:
            return
        self.finished.add(finished_unit)
        self._reduce_across_groups()
        while self.unreduced and self.unreduced[-1].layout.units <= self.finished:
            bucket = self.unreduced.pop()
            if bucket.layout.optimizer_group == VECTORS:
                self._move_vector_gradients()
            bucket.start_reduction()
            if bucket.reduces_twice:
                self.half_reduced.append(bucket)

    def _reduce_across_groups(self) -> None:
        """Follows up the reduce-scatters that began a unit ago, so that waiting for them rarely stalls the device."""
        for bucket in self.half_reduced:
            bucket.start_reduction_across_groups()
        self.half_reduced.clear()

    def _move_vector_gradients(self) -> None:
        """Adds the vectors' gradients from autograd to their buffers in one call, which costs less than a hook each."""
        buffers, gradients = [], []
        for parameter, buffer in self.vectors:
            if parameter.grad is not None:
                buffers.append(buffer)
                gradients.append(parameter.grad)
                parameter.grad = None
        if gradients:
            torch._foreach_add_(buffers, gradients)

    def backward(self, output: Tensor, grad: Tensor | None, finished: list[str], defer: bool) -> list[WgradWork]:
        work: list[WgradWork] = []
        self.finishing = finished
        self.wgrad_store.deferred = work if defer else None
        if output.requires_grad:  # A stage may have nothing but a frozen embedding.
            as_scalar(output, grad).backward()
        self._move_vector_gradients()
        self.wgrad_store.flush()
        for unit in finished:
            self.after_backward(unit)
        self.finishing = []
        self.wgrad_store.deferred = None
        return work

    @torch.no_grad()
    def step(self, lr: float, loss_scale: float) -> Tensor:
        assert not self.unreduced, "a stage had no last backward pass"
        self._reduce_across_groups()
        self._wait()
        norm, scale = self._finalize(self.grad_sync, loss_scale)
        self.steps += 1 - scale.found_inf
        if self.muon:
            self.muon.step(self.muon_gradients, lr, scale)
        for bucket in self.buckets:
            bucket.step(lr, self.steps, scale)
        self.unreduced = list(self.buckets)
        self.finished = set()
        return norm

    @contextmanager
    def gathered(self) -> Iterator[None]:
        self._wait()
        yield

    def optimizer_step(self) -> int:
        return int(self.steps)

    def after_load(self, optimizer_step: int) -> None:
        self.steps.fill_(optimizer_step)
        for bucket in self.buckets:
            bucket.cast()
            bucket.start_all_gather()

    def _fragments(self) -> Iterator[tuple[str, Fragment]]:
        yield from super()._fragments()
        self._wait()
        for bucket in self.buckets:
            for kind, shard in {WEIGHT: bucket.master, **bucket.state}.items():
                yield from ((kind, fragment) for fragment in bucket.fragments(shard))

    def _wait(self) -> None:
        for bucket in self.buckets:
            bucket.wait()


def _move_gradient(main_grad: Tensor, parameter: nn.Parameter) -> None:
    """Adds a gradient that autograd computed to its fp32 buffer."""
    if parameter.grad is not None:
        main_grad.add_(parameter.grad)
        parameter.grad = None
