"""One rank's part of a model: its stages, their shard specs, and the back end that holds their state."""

from dataclasses import replace

import torch
from torch import Tensor

from megalm.checkpoint.source import BAND, ModelSource
from megalm.config.settings import Settings
from megalm.distributed.main_grad import ParameterProvider
from megalm.distributed.mesh import Mesh
from megalm.distributed.pipeline.stages import stages_of
from megalm.distributed.sharding import VOCABULARY_MULTIPLE, WEIGHT, TensorShard
from megalm.distributed.tensor_parallel import BuildContext
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.initialization import initialise
from megalm.models.spec import global_shapes, stage_specs
from megalm.models.transformer import Transformer
from megalm.optim.backend import Backend, BackendConfig, FrozenBackend
from megalm.optim.deepspeed.backend import DeepSpeedBackend, DeepSpeedWeights
from megalm.optim.zero import NativeBackend
from megalm_kernels import Kernels, select
from megalm_kernels.choice import KernelError


def _backend(plan: BackendConfig) -> Backend:
    layout = plan.settings.layout
    if plan.frozen:
        return DeepSpeedWeights(plan) if layout.zero_stage == 3 else FrozenBackend(plan)
    return DeepSpeedBackend(plan) if layout.deepspeed else NativeBackend(plan)


class Model:
    def __init__(self, config: ModelConfig, settings: Settings, mesh: Mesh, frozen: bool = False) -> None:
        """`settings` are settled ones. The weights are zeros until `initialise` or `load`.

        A `frozen` model has weights alone, in the compute dtype, and cannot be trained.
        """
        self.config, self.settings, self.mesh = config, settings, mesh
        run, pp = settings.run, mesh.pp
        self.dtype = torch.bfloat16 if run.bf16 else torch.float16 if run.fp16 else torch.float32
        self.stages = stages_of(settings.layout.pipeline_layers, pp.size, pp.rank)
        layers = [number for stage in self.stages.values() for number in stage.layers]
        self.specs = stage_specs(config, mesh.tp_rank, layers, pp.rank == 0, pp.rank == pp.size - 1)
        self.kernels = self._kernels()
        self.backend = _backend(BackendConfig(self.specs, self._decoder, mesh, self.dtype, settings, frozen))

    def initialise(self) -> None:
        weights = (piece for piece in self.backend.shards() if piece.kind == WEIGHT)
        initialise(weights, self.specs, self.settings.run.seed)
        self.backend.after_load(0)

    def load(self, source: ModelSource, moments: bool) -> None:
        source.read_into([piece for piece in self.backend.shards() if moments or piece.kind == WEIGHT])
        self.backend.after_load(source.optimizer_step if moments else 0)

    def _decoder(self, weights: ParameterProvider) -> Transformer:
        return Transformer(
            self.config, BuildContext(self.mesh, self.kernels, weights), self.stages.values(), self.settings.speed
        )

    def _kernels(self) -> Kernels:
        config, share = self.config, self.mesh.tp_rank
        widths = {
            "rms_norm" if config.normalization == "RMSNorm" else "layer_norm": config.hidden_size,
            "swiglu" if config.activation == "swiglu" else "bias_gelu": share.width(config.ffn_hidden_size),
            "loss": share.width(config.vocab_size, VOCABULARY_MULTIPLE),
        } | ({"rotary": config.kv_channels} if config.rotary_percent else {})
        try:
            return select(self.settings.speed.kernels, self.mesh.device, self.dtype, widths)
        except KernelError as error:
            raise UserError(str(error)) from error


BY_TOKEN = ("embedding.weight", "head.weight")


def warm_start(model: Model, source: ModelSource, new_tokens: tuple[int, ...] = ()) -> list[str]:
    """A head that `source` lacks is fresh, and so is a scalar one with other outputs. Returns notices about them."""
    config, old = model.config, source.config
    same_head = (old.num_labels, old.score_bias) == (config.num_labels, config.score_bias)
    if old.label_names and config.label_names and old.label_names != config.label_names:
        if sorted(old.label_names) == sorted(config.label_names):
            raise UserError(
                f"{source.folder} has these heads in another order. Give --label-field {' '.join(old.label_names)}."
            )
        same_head = False
    pieces = [piece for piece in model.backend.shards() if piece.kind == WEIGHT]
    absent = [n for n in global_shapes(config) if n not in source.weights or (n.startswith("score.") and not same_head)]
    initialise((piece for piece in pieces if piece.name in absent), model.specs, model.settings.run.seed)
    kept = [piece for piece in pieces if piece.name not in absent]
    source.read_into([part for piece in kept if (part := _old_rows(piece, old.vocab_size))])
    for name in BY_TOKEN if new_tokens else ():
        places = [(p, token - p.global_offset[0]) for p in kept if p.name == name for token in new_tokens]
        places = [(piece, row) for piece, row in places if 0 <= row < len(piece.view)]
        if places:
            mean = _mean_row(source, name, min(*new_tokens, old.vocab_size))
            for piece, row in places:
                piece.view.detach()[row].copy_(mean.narrow(0, piece.global_offset[1], piece.view.shape[1]))
    model.backend.after_load(0)
    return [f"note: {name} starts fresh: the starting point has none that fits." for name in absent]


def _old_rows(piece: TensorShard, vocab_size: int) -> TensorShard | None:
    if piece.name not in BY_TOKEN:
        return piece
    rows = vocab_size - piece.global_offset[0]
    return (
        replace(piece, global_shape=(vocab_size, piece.global_shape[1]), view=piece.view[:rows]) if rows > 0 else None
    )


def _mean_row(source: ModelSource, name: str, rows: int) -> Tensor:
    """A new token's logit is then the mean of the old ones, so the model's predictions barely move."""
    whole = source.weights[name].shape
    total, step = torch.zeros(whole[1], dtype=torch.float64, device="cpu"), max(1, BAND // whole[1])
    for start in range(0, rows, step):
        band = torch.empty(min(step, rows - start), whole[1], dtype=torch.float64, device="cpu")
        source.read_into([TensorShard(WEIGHT, name, whole, (start, 0), band, False)])
        total += band.sum(0)
    return (total / rows).float()
