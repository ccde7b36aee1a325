"""The transformer layer, and the part of the model that one pipeline rank holds."""

import pkgutil
from collections.abc import Callable, Iterable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from megalm.distributed.pipeline.stages import Stage
from megalm.distributed.seeds import derive_seed
from megalm.distributed.tensor_parallel import BuildContext, VocabParallelEmbedding, sequence_parallel_part
from megalm.models.attention import Attend, AttentionContext
from megalm.models.blocks import LayerSpec, RopeSpec
from megalm.models.heads import LMHead, ScalarHead
from megalm.models.moe.router import Routing
from megalm.models.moe.spec import MoESpec
from megalm.models.norm import Norm
from megalm.models.offload import ActivationOffloader, CopyStream
from megalm.models.recompute import checkpoint_activations, in_tiles, recompute_in_backward
from megalm.models.rope import Rotary
from megalm.models.spec import ModelSpec
from megalm_kernels import Segments

# Hidden states as two terms, a block's output and the residual stream, whose sum the next norm's kernel computes.
HiddenStates = tuple[Tensor, Tensor | None]


def _summed(hidden: Tensor, residual: Tensor | None) -> Tensor:
    return hidden if residual is None else residual + hidden


def _no_norm(hidden: Tensor, residual: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Stands in for the `Norm` of a block that reads the residual stream as it is."""
    summed = _summed(hidden, residual)
    return summed, summed


@dataclass(frozen=True)
class MemoryOptions:
    """Ways to trade time for activation memory. None of them changes the result."""

    recompute: str | None = None  # "full" or "selective" activation checkpointing.
    offload_stream: CopyStream | None = None  # With one, checkpointed layers' inputs wait in host memory.
    mlp_tiles: int = 1
    logit_block_size: int | None = None


class TransformerLayer(nn.Module):
    def __init__(self, spec: LayerSpec, build: BuildContext, mlp_tiles: int) -> None:
        super().__init__()
        self.spec = spec
        self.mlp_tiles = mlp_tiles
        self.sparse = isinstance(spec.ffn, MoESpec)
        self.selective_recompute = build.selective_recompute and spec.pre_norms
        self.attention_norm = Norm(spec.norm, build / "attention_norm") if spec.pre_norms else _no_norm
        self.attention = pkgutil.resolve_name(spec.attention.module)(spec.attention, build / "attention")
        self.attention_post_norm = Norm(spec.norm, build / "attention_post_norm") if spec.post_norms else None
        self.mlp_norm = Norm(spec.norm, build / "mlp_norm") if spec.pre_norms else _no_norm
        self.mlp = pkgutil.resolve_name(spec.ffn.module)(spec.ffn, build / "mlp")
        self.mlp_post_norm = Norm(spec.norm, build / "mlp_post_norm") if spec.post_norms else None

    def forward(self, hidden: Tensor, context: AttentionContext, residual: Tensor | None = None) -> HiddenStates:
        """The layer's input is `hidden + residual`. Its output is left as two terms too, for the next norm to add."""
        normed, layer_input = self.attention_norm(hidden, residual)
        with recompute_in_backward(normed, lambda: self.attention_norm(layer_input)[0], self.selective_recompute):
            attended = self._branch(self.attention(normed, context), self.attention_post_norm)
        if self.spec.parallel_residual:
            normed, mlp_input = self.mlp_norm(layer_input)
            residual = layer_input + attended
        else:
            normed, residual = self.mlp_norm(attended, layer_input)
            mlp_input = residual
        with recompute_in_backward(normed, lambda: self.mlp_norm(mlp_input)[0], self.selective_recompute):
            if self.sparse:
                output = self.mlp(normed, context.routing, self.mlp_tiles)
            else:
                keys = () if context.keys is None else (context.keys,)
                output = in_tiles(self.mlp, normed, self.mlp_tiles, *keys)
            return self._branch(output, self.mlp_post_norm), residual

    def _branch(self, output: Tensor, post_norm: Norm | None) -> Tensor:
        """What a block's output adds to the residual stream."""
        if post_norm is not None:
            output, _ = post_norm(output)
        probability = self.spec.hidden_dropout
        return F.dropout(output, probability) if probability and self.training else output


class Transformer(nn.Module):
    def __init__(self, spec: ModelSpec, build: BuildContext, stages: Iterable[Stage], options: MemoryOptions) -> None:
        super().__init__()
        build = replace(build, selective_recompute=options.recompute == "selective")
        self.spec = spec
        self.options = options
        self.mesh = build.mesh
        self.provider = build.provider
        self.compiled = build.compiled
        self.layers = nn.ModuleDict()
        self.rotaries: dict[RopeSpec, Rotary] = {}
        for stage in stages:
            if stage.first:
                self.embedding = VocabParallelEmbedding(build / "embedding")
                self.positions = build.parameter("positions.weight") if spec.embedding.learned_positions else None
            for number in stage.layers:
                layer = spec.layers[number]
                self.layers[str(number)] = TransformerLayer(layer, build / f"layers.{number}", options.mlp_tiles)
                if layer.attention.rope and layer.attention.rope not in self.rotaries:
                    self.rotaries[layer.attention.rope] = Rotary(layer.attention.rope, build.mesh.device)
            if stage.last:
                self.norm = Norm(spec.head.norm, build / "norm")
                self.head = self._build_head(build)

    def _build_head(self, build: BuildContext) -> nn.Module:
        if self.spec.head.num_labels:
            return ScalarHead(self.spec.head, build / "score")
        owner = "embedding" if self.spec.head.tied and build.mesh.pp.size == 1 else "head"
        block_rows = self.options.logit_block_size
        return LMHead(self.spec.embedding.vocab_size, build / owner, block_rows, self.spec.head.softcap)

    def forward(
        self,
        stage: Stage,
        inputs: Tensor,
        positions: Tensor,
        segments: Segments,
        seed: int,
        finish: Callable[..., Any],
        routing: Routing | None = None,
        keys: Tensor | None = None,
    ) -> Any:
        """Runs one pipeline stage on tokens or on hidden states. The last stage returns `finish(head, hidden)`."""
        hidden = self._embed(inputs, positions, seed) if stage.first else inputs
        if self.compiled and torch.is_grad_enabled():
            hidden.requires_grad_()  # After a frozen embedding, the first layer would need a graph of its own.
        residual = None
        offloader = self.options.offload_stream and ActivationOffloader(self.options.offload_stream)
        for number, angles in self._angles(stage, positions).items():
            self._enter(f"layers.{number}", hidden)
            context = AttentionContext(segments, angles, routing=routing, keys=keys)
            if self.options.recompute == "full":  # Summed, so that one tensor is saved for each layer and not two.
                with offloader.layer() if offloader else nullcontext():
                    hidden = checkpoint_activations(self._summed_layer, hidden, context, number, seed)
            elif self.compiled:  # Summed, so that the first layer needs no graph of its own.
                hidden = self._summed_layer(hidden, context, number, seed)
            else:
                hidden, residual = self._layer(hidden, residual, context, number, seed)
        if not stage.last:
            return _summed(hidden, residual)
        self._enter("head", hidden)
        return finish(self.head, self.norm(hidden, residual)[0])

    def advance(self, stage: Stage, inputs: Tensor, positions: Tensor, attend: Attend) -> Tensor:
        """Runs a stage's layers through a KV cache, for generation. The caller applies the final norm and the head."""
        hidden = self._embed(inputs, positions, 0) if stage.first else inputs
        residual = None
        for number, angles in self._angles(stage, positions).items():
            context = AttentionContext(None, angles, cached=partial(attend, number))
            hidden, residual = self.layers[str(number)](hidden, context, residual)
        return _summed(hidden, residual)

    def _angles(self, stage: Stage, positions: Tensor) -> dict[int, tuple[Tensor, Tensor] | None]:
        """Each layer's rotary angles, computed once for all the layers that share them."""
        ropes = {number: self.spec.layers[number].attention.rope for number in stage.layers}
        tables = {rope: self.rotaries[rope](positions) for rope in set(ropes.values()) if rope}
        return {number: tables[rope] if rope else None for number, rope in ropes.items()}

    def _enter(self, unit: str, hidden: Tensor) -> None:
        self.provider.before_forward(unit)
        # The backward pass has left a unit once the unit's input has its gradient. For a stage's first unit the back
        # end knows that without a hook.
        if self.provider.watches_backward and hidden.grad_fn is not None:
            hidden.register_hook(lambda _: self.provider.after_backward(unit))

    def _embed(self, tokens: Tensor, positions: Tensor, seed: int) -> Tensor:
        self.provider.before_forward("embedding")
        hidden = self.embedding(tokens)
        if self.spec.embedding.scale != 1:  # The scale is rounded to the dtype first, as it was in Gemma's training.
            hidden = hidden * torch.tensor(self.spec.embedding.scale, dtype=hidden.dtype, device="cpu")
        if self.positions is not None:
            hidden = hidden + F.embedding(sequence_parallel_part(positions, self.mesh), self.positions)
        self._seed_dropout(self.spec.embedding.dropout, seed, "embedding")
        return F.dropout(hidden, self.spec.embedding.dropout, self.training)

    def _summed_layer(self, hidden: Tensor, context: AttentionContext, number: int, seed: int) -> Tensor:
        return _summed(*self._layer(hidden, None, context, number, seed))

    def _layer(
        self, hidden: Tensor, residual: Tensor | None, context: AttentionContext, number: int, seed: int
    ) -> HiddenStates:
        layer = self.spec.layers[number]
        self._seed_dropout(layer.hidden_dropout, seed, number)
        if layer.attention.dropout and self.training:  # Each TP rank has other heads, and so needs another mask.
            head_seed = derive_seed(seed, number, "heads", self.mesh.tp.rank)
            context = context._replace(dropout_seed=torch.tensor(head_seed, device="cpu"))
        return self.layers[str(number)](hidden, context, residual)

    def _seed_dropout(self, probability: float, *names: int | str) -> None:
        """TP ranks draw the same mask for replicated hidden states, and different ones under sequence parallelism."""
        if probability and self.training:
            device = self.mesh.device
            generator = (
                torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
            )
            generator.manual_seed(derive_seed(*names, self.mesh.tp.rank if self.mesh.layout.sequence_parallel else 0))
