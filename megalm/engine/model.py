"""One rank's part of a model: its stages, their shard specs, and the back end that holds their state."""

import torch

from megalm.checkpoint.base import ModelSource
from megalm.config.model import ModelConfig
from megalm.config.settings import Settings
from megalm.errors import UserError
from megalm.layout.shards import VOCABULARY_MULTIPLE, stage_specs
from megalm.layout.stages import stages_of
from megalm.model.decoder import Transformer
from megalm.model.initial import initialise
from megalm.optim.backend import Backend, BackendConfig
from megalm.optim.deepspeed.backend import DeepSpeedBackend
from megalm.optim.deepspeed.weights import DeepSpeedWeights
from megalm.optim.frozen import FrozenBackend
from megalm.optim.native import NativeBackend
from megalm.parallel.layers import BuildContext
from megalm.parallel.mesh import Mesh
from megalm.parallel.pieces import WEIGHT
from megalm.parallel.sinks import ParameterProvider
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
