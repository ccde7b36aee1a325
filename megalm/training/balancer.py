"""Balances a sparse model's experts from step to step, and reports their load.

The balance loss over the global batch needs each expert's load before the first backward pass. Early in a run the
routing swings from step to step, so the step's own batch is counted first. Later the previous step's load serves, and
costs nothing. Neither depends on the layout.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from megalm.config.experts import BalanceFlags
from megalm.data.batch import Batch, to_device
from megalm.distributed.collectives import all_reduce
from megalm.distributed.context_parallel import local_tokens
from megalm.distributed.mesh import Mesh
from megalm.distributed.sharding import WEIGHT, Specs, TensorShard
from megalm.models.moe.router import AuxLoss, RouterSums, Routing
from megalm.models.spec import ModelSpec
from megalm.training.objective import Metrics

EXPERT_LOAD = "expert_load"  # The kind under which checkpoints store a router's load, beside the optimizer state.


class Balancer:
    """Holds the routers' state. Every rank has a row for each sparse layer, and its routers use theirs."""

    def __init__(self, spec: ModelSpec, specs: Specs, flags: BalanceFlags, mesh: Mesh) -> None:
        self.flags = flags
        self.mesh = mesh
        self.trainable = spec.trainable
        self.updates_bias = spec.lora is None  # Under LoRA the expert bias is one of the frozen weights.
        self.layers = list(spec.sparse_layers)
        self.router = spec.sparse_layers[self.layers[0]].router
        shape = (len(self.layers), self.router.experts)
        self.expert_bias = torch.zeros(shape, dtype=torch.float32, device=mesh.device)
        self.load = torch.zeros_like(self.expert_bias)
        self.sums = torch.zeros((shape[0], 2 * shape[1] + 2), dtype=torch.float64, device=mesh.device)
        names = {row: f"layers.{number}.mlp.router" for row, number in enumerate(self.layers)}
        self.own_routers = {row: name for row, name in names.items() if f"{name}.weight" in specs}

    def buffers(self) -> dict[str, Tensor]:
        """What this rank's routers read and write, by module name."""
        tables = {"expert_bias": self.expert_bias, "load": self.load, "sums": self.sums}
        return {f"{name}.{key}": table[row] for row, name in self.own_routers.items() for key, table in tables.items()}

    def shards(self) -> Iterator[TensorShard]:
        """The state that checkpoints hold. A stage's ranks all have the same, and the first saves it."""
        owned = self.mesh.tp.rank == self.mesh.dp_cp.rank == 0
        shape = (self.router.experts,)
        for row, name in self.own_routers.items():
            if self.router.expert_bias:
                yield TensorShard(WEIGHT, f"{name}.expert_bias", shape, (0,), self.expert_bias[row], owned)
            if self.trainable:
                yield TensorShard(EXPERT_LOAD, f"{name}.weight", shape, (0,), self.load[row], owned)

    def routings(self, batches: Sequence[Batch], counting: bool = False, loss: AuxLoss | None = None) -> list[Routing]:
        routings = []
        for batch in batches:
            count, total = len(batch.lengths), len(batch.tokens) * self.mesh.cp.size
            numbers = np.repeat(np.arange(count + 1), [*batch.lengths, total - sum(batch.lengths)])
            own = np.split(numbers[local_tokens(total, self.mesh)], self.mesh.tp.size)[self.mesh.tp.rank]
            sequences = to_device(own, self.mesh.device)
            padding = (sequences == count)[:, None] if (own == count).any() else None
            routings.append(Routing(sequences, count, padding, set() if counting else None, loss))
        return routings

    def start_step(
        self, batches: Sequence[Batch], step: int, loss_scale: float, forward: Callable[[list[Routing]], None]
    ) -> list[Routing]:
        """The routings of a training step. `forward` runs the micro-batches without gradients, to count them."""
        flags = self.flags
        exact = flags.balances_global_batch and step <= flags.moe_aux_loss_exact_iters
        if exact and len(batches) > 1:
            forward(self.routings(batches, counting=True))
            self.load.copy_(_shares(RouterSums.of(self._reduced_sums()).picks))
        tokens = to_device(np.array([sum(sum(batch.lengths) for batch in batches)], np.int64), self.mesh.device)
        # On the DP x CP group, this would hold the forward pass until all of ZeRO-1's all-gathers had ended.
        tokens = all_reduce(tokens, self.mesh.world).wait()
        copies = self.mesh.world.size // self.mesh.dp.size  # All the ranks of a replica count its whole examples.
        scale = loss_scale / (tokens // copies).clamp(min=1)
        loss = AuxLoss(flags.moe_aux_loss_coeff, flags.balances_sequences, flags.moe_z_loss_coeff, scale)
        loss = loss._replace(counts_load=exact and len(batches) == 1)
        return self.routings(batches, counting=True, loss=loss)

    def end_step(self, taken: Tensor) -> Tensor:
        """Updates the load and the expert bias if the update was `taken` and not empty. Returns the batch's sums."""
        sums = self._reduced_sums()
        picks = RouterSums.of(sums).picks
        self.load.copy_(torch.where(taken & picks.any(), _shares(picks), self.load))
        if self.router.expert_bias and self.updates_bias:
            direction = (picks.mean(1, keepdim=True) - picks).sign()
            self.expert_bias += (self.flags.moe_router_bias_update_rate * direction * taken).float()
        return sums

    def metrics(self, step_sums: Tensor) -> Metrics:
        """What is logged for a step. The losses are means over the sparse layers, without their coefficients."""
        sums = RouterSums.of(step_sums.cpu())
        tokens = (sums.picks.sum(1, keepdim=True) / self.router.top_k).clamp(min=1)
        loads = self.router.experts * _shares(sums.picks)
        balance = (loads * sums.probabilities).sum(1, keepdim=True)
        fullest = loads.amax(1).tolist()
        metrics: Metrics = {
            "aux_loss": float(((sums.sequence_balance if self.flags.balances_sequences else balance) / tokens).mean()),
            "expert_load_max": max(fullest),
            "idle_experts": int((sums.picks == 0).sum()),
            "expert_load_by_layer": [list(pair) for pair in zip(self.layers, fullest, strict=True)],
        }
        if self.flags.moe_z_loss_coeff:
            metrics["router_z_loss"] = float((sums.z_loss / tokens).mean())
        return metrics

    def _reduced_sums(self) -> Tensor:
        """The sums of all ranks, each of which routes other tokens or other layers. This rank's start again at zero."""
        sums = all_reduce(self.sums.clone(), self.mesh.world).wait()
        self.sums.zero_()
        return sums


def _shares(picks: Tensor) -> Tensor:
    return F.normalize(picks, p=1, dim=1)
