"""What `verify` adds for a sparse model.

Rounding can flip a near tie between two experts, which would change the gradients by far more than rounding. The plain
model therefore follows the layout's picks, and each pick is checked to be one that rounding could have made.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example
from megalm.distributed.collectives import all_reduce
from megalm.models.moe.router import Routing
from megalm.training.model import Model
from megalm.training.step import run_schedule
from megalm.verify.plain_balance import Picks

Read = Callable[[Sequence[int]], list[Example]]


def numbered(read: Read, size: int, length: int) -> Read:
    """Gives each token its row in the table of a global batch of `size` examples, as the extra `row`."""

    def with_rows(index: int, example: Example) -> Example:
        return replace(example, extras={"row": index % size * length + np.arange(len(example.tokens))})

    return lambda indices: list(map(with_rows, indices, read(indices)))


class PickRecorder:
    """Records the experts that each token picks in a model's passes."""

    def __init__(self, model: Model, length: int) -> None:
        self.model = model
        self.length = length
        # By layer, and then by micro-batch in the order of their first passes. Keeping a Routing keeps its id unique.
        self.seen: dict[int, dict[int, tuple[Routing, Tensor]]] = {}
        for name, module in model.backend.module.named_modules():
            if name.endswith(".mlp.router"):
                module.register_forward_hook(partial(self._record, int(name.split(".")[1])))

    def _record(self, layer: int, _: object, inputs: tuple[Tensor, Routing], outputs: tuple[Tensor, Tensor]) -> None:
        self.seen.setdefault(layer, {}).setdefault(id(inputs[1]), (inputs[1], outputs[0].cpu()))

    def picks_without_training(self, batches: Sequence[Batch], examples: Sequence[Example]) -> list[Picks]:
        """What `gather` gives after a forward pass over `batches`."""
        run_schedule(self.model, "forward", batches, lambda _head, hidden, _batch: hidden.sum())
        return self.gather(batches, examples)

    def gather(self, batches: Sequence[Batch], examples: Sequence[Example]) -> list[Picks]:
        """For each example of the last passes, each sparse layer's picks [tokens, k]. All ranks call this together."""
        config, mesh = self.model.config, self.model.mesh
        layers = list(self.model.spec.sparse_layers)
        table = torch.zeros((len(layers), len(examples) * self.length, config.moe_router_topk), dtype=torch.int64)
        for layer, passes in self.seen.items():
            # Earlier passes only counted the experts' load, or belong to a step that overflowed.
            for batch, (_, picks) in zip(batches, list(passes.values())[-len(batches) :], strict=True):
                real = picks[:, 0] < config.num_experts
                rows = batch.extras["row"].cpu().chunk(mesh.tp.size)[mesh.tp.rank]
                table[layers.index(layer), rows[real]] = picks[real]
        self.seen.clear()
        by_example = all_reduce(table, mesh.host).wait().to(mesh.device).split(self.length, 1)
        return [
            {f"layers.{layer}": picks[: len(example.tokens)] for layer, picks in zip(layers, part, strict=True)}
            for example, part in zip(examples, by_example, strict=True)
        ]
