"""--log-layer-norms: the norms of each layer's gradient, weights and update, at each logged step."""

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.linalg import vector_norm

from megalm.distributed.collectives import all_reduce
from megalm.distributed.sharding import WEIGHT, TensorShard
from megalm.training.loop import Callback, Trainer
from megalm.training.objective import Metrics

BAND = 1 << 24  # Elements at a time, which bounds the temporary memory.


class LogLayerNorms(Callback):
    """Covers the trained parameters of the main model. Each element counts on the one rank that owns it."""

    def on_train_start(self, trainer: Trainer) -> None:
        self.model = model = trainer.task.model
        trained = (spec for spec in model.spec.unsharded().values() if spec.param.trainable)
        units = {part.param.name: spec.unit for spec in trained if not spec.param.buffer for part in spec.slices}
        self.labels = list(dict.fromkeys(units.values()))
        self.rows = {name: self.labels.index(unit) for name, unit in units.items()}

    def on_step_start(self, trainer: Trainer) -> None:
        if not trainer.logged:
            return
        self.gradient_squares = self._zeros()  # A step of reinforcement learning may leave this model alone.
        self.model.backend.on_gradients = self._measure_gradients
        with trainer.paused():  # The copy is on the host, where it takes none of a GPU's memory.
            self.before = [band.to("cpu", copy=True) for _, band in self._weights()]

    def step_metrics(self, trainer: Trainer, so_far: Metrics) -> Metrics:
        self.model.backend.on_gradients = None
        with trainer.paused():
            weights, before, self.before = self._weights(), self.before, []
            updates = ((row, band - old.to(band.device)) for (row, band), old in zip(weights, before, strict=True))
            squares = torch.stack([self.gradient_squares, self._squares(weights), self._squares(updates)])
            norms = all_reduce(squares, self.model.mesh.world).wait().sqrt().tolist()
        labels = [unit.removeprefix("layers.") for unit in self.labels]
        return {
            f"{kind}_norm_by_layer": [list(pair) for pair in zip(labels, values, strict=True)]
            for kind, values in zip(("grad", "weight", "update"), norms, strict=True)
        }

    def _measure_gradients(self, shards: Iterable[TensorShard], loss_scale: float) -> None:
        self.gradient_squares = self._squares(self._bands(shards)) / loss_scale**2

    def _weights(self) -> list[tuple[int, Tensor]]:
        return self._bands(shard for shard in self.model.backend.shards() if shard.kind == WEIGHT)

    def _bands(self, shards: Iterable[TensorShard]) -> list[tuple[int, Tensor]]:
        """The owned shards in parts of bounded size, each with its layer's row."""
        counted = (shard for shard in shards if shard.owned and shard.name in self.rows and shard.view.numel())
        return [
            (self.rows[shard.name], band)
            for shard in counted
            for band in shard.view.detach().split(max(1, BAND // shard.view[0].numel()))
        ]

    def _squares(self, bands: Iterable[tuple[int, Tensor]]) -> Tensor:
        squares = self._zeros()
        for row, band in bands:
            squares[row] += vector_norm(band, dtype=torch.float64).square().to(squares.device)
        return squares

    def _zeros(self) -> Tensor:
        return torch.zeros(len(self.labels), dtype=torch.float64, device=self.model.mesh.device)
