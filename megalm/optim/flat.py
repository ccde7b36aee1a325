"""A bucket's flat buffers."""

from collections.abc import Iterator

import torch
from torch import Tensor

from megalm.layout.buckets import Bucket
from megalm.layout.shards import ShardSpec, Specs
from megalm.parallel.collectives import Pending, all_gather, all_reduce, reduce_scatter
from megalm.parallel.mesh import Group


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
