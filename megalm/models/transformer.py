"""The transformer layer, and the part of the model that one pipeline rank holds."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.config.settings import SpeedFlags
from megalm.distributed.pipeline.stages import Stage
from megalm.distributed.seeds import derive_seed
from megalm.distributed.tensor_parallel import (
    BuildContext,
    VocabParallelEmbedding,
    sequence_parallel_part,
)
from megalm.models.attention import Attend, Attention, AttentionContext
from megalm.models.config import ModelConfig
from megalm.models.heads import LMHead, ScalarHead
from megalm.models.mlp import MLP
from megalm.models.norm import Norm
from megalm.models.recompute import checkpoint_activations, in_tiles, on_host, rebuilt
from megalm.models.rope import Rotary
from megalm_kernels import Segments


class TransformerLayer(nn.Module):
    def __init__(self, config: ModelConfig, build: BuildContext, speed: SpeedFlags) -> None:
        super().__init__()
        self.config, self.tiles = config, speed.mlp_tiles
        self.selective = speed.recompute == "selective"
        self.attention_norm, self.attention = (
            Norm(config, build / "attention_norm"),
            Attention(config, build / "attention"),
        )
        self.mlp_norm, self.mlp = Norm(config, build / "mlp_norm"), MLP(config, build / "mlp", self.selective)

    def forward(self, hidden: Tensor, context: AttentionContext) -> Tensor:
        normed, _ = self.attention_norm(hidden)
        with rebuilt(normed, lambda: self.attention_norm(hidden)[0], self.selective):
            attended = self._drop(self.attention(normed, context))
        if self.config.parallel_residual:
            (normed, mlp_input), stream = self.mlp_norm(hidden), hidden + attended
        else:
            normed, stream = self.mlp_norm(attended, hidden)
            mlp_input = stream
        with rebuilt(normed, lambda: self.mlp_norm(mlp_input)[0], self.selective):
            return stream + self._drop(in_tiles(self.mlp, normed, self.tiles))

    def _drop(self, branch: Tensor) -> Tensor:
        return F.dropout(branch, self.config.hidden_dropout, self.training)


class Positions(nn.Module):
    def __init__(self, build: BuildContext) -> None:
        super().__init__()
        self.weight = build.parameter("weight")

    def forward(self, positions: Tensor) -> Tensor:
        return F.embedding(positions, self.weight)


def _head(config: ModelConfig, build: BuildContext, speed: SpeedFlags) -> nn.Module:
    if config.num_labels:
        return ScalarHead(build / "score")
    owner = "embedding" if config.tied and build.mesh.pp.size == 1 else "head"
    return LMHead(config, build / owner, speed.logit_block_size)


class Transformer(nn.Module):
    def __init__(self, config: ModelConfig, build: BuildContext, stages: Iterable[Stage], speed: SpeedFlags) -> None:
        super().__init__()
        self.config, self.mesh, self.weights, self.speed = config, build.mesh, build.weights, speed
        self.rotary = Rotary(config, build.mesh.device) if config.rotary_percent else None
        self.layers = nn.ModuleDict()
        for stage in stages:
            if stage.first:
                self.embedding = VocabParallelEmbedding(build / "embedding")
                self.positions = None if self.rotary else Positions(build / "positions")
            for number in stage.layers:
                self.layers[str(number)] = TransformerLayer(config, build / f"layers.{number}", speed)
            if stage.last:
                self.norm = Norm(config, build / "norm")
                self.head = _head(config, build, speed)
        for layer in self.layers.values() if speed.compile else ():
            layer.compile(fullgraph=True)

    def forward(
        self, stage: Stage, inputs: Tensor, positions: Tensor, segments: Segments, seed: int, finish: Callable[..., Any]
    ) -> Any:
        """From tokens, or the previous stage's output, to this stage's; at the end, to `finish(head, hidden)`."""
        hidden = self._embed(inputs, positions, seed) if stage.first else inputs
        context = AttentionContext(segments, self.rotary(positions) if self.rotary and stage.layers else None)
        for number in stage.layers:
            unit = f"layers.{number}"
            self._enter(unit, hidden)
            if self.speed.recompute == "full":
                with on_host(self.speed.offload_activations):
                    hidden = checkpoint_activations(self._layer, hidden, context, number, seed)
            else:
                hidden = self._layer(hidden, context, number, seed)
        if not stage.last:
            return hidden
        self._enter("head", hidden)
        return finish(self.head, self.norm(hidden)[0])

    def advance(self, stage: Stage, inputs: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """The stage's layers on tokens that are being generated from. The last norm and the head are the caller's."""
        hidden = self._embed(inputs, positions, 0) if stage.first else inputs
        angles = self.rotary(positions) if self.rotary and stage.layers else None
        for number in stage.layers:
            hidden = self.layers[str(number)](hidden, AttentionContext(None, angles, cached=partial(attend, number)))
        return hidden

    def _enter(self, unit: str, hidden: Tensor) -> None:
        self.weights.before_forward(unit)
        # The unit's gradients are whole once its input has one. A stage's own input is left to the back end.
        if hidden.grad_fn is not None:
            hidden.register_hook(lambda _: self.weights.after_backward(unit))

    def _embed(self, tokens: Tensor, positions: Tensor, seed: int) -> Tensor:
        self.weights.before_forward("embedding")
        hidden = self.embedding(tokens)
        if self.positions:
            hidden = hidden + self.positions(sequence_parallel_part(positions, self.mesh))
        self._reseed(self.config.embedding_dropout, seed, "embedding")
        return F.dropout(hidden, self.config.embedding_dropout, self.training)

    def _layer(self, hidden: Tensor, context: AttentionContext, number: int, seed: int) -> Tensor:
        self._reseed(self.config.hidden_dropout, seed, number)
        if self.config.attention_dropout and self.training:  # Each TP rank has heads of its own.
            context = context._replace(
                seed=torch.tensor(derive_seed(seed, number, "heads", self.mesh.tp.rank), device="cpu")
            )
        return self.layers[str(number)](hidden, context)

    def _reseed(self, dropout: float, *names: int | str) -> None:
        """TP ranks that hold the same stream must drop the same entries; ranks that split it must not."""
        if dropout and self.training:
            device, part = self.mesh.device, self.mesh.tp.rank if self.mesh.layout.sequence_parallel else 0
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
            generator.manual_seed(derive_seed(*names, part))
