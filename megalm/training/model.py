"""One rank's part of a model: its pipeline stages, its modules, and the back end that holds their state."""

import sys
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property, partial

import torch
from torch import nn

from megalm.checkpoint.lora import completed, with_token_rows
from megalm.checkpoint.source import ModelSource
from megalm.checkpoint.upcycle import upcycled
from megalm.config.context_parallel import splits_heads
from megalm.config.settings import Settings
from megalm.distributed.expert_parallel import experts_for_decoding
from megalm.distributed.host import on_all_ranks
from megalm.distributed.lora import LoRAOptions
from megalm.distributed.main_grad import ParameterProvider
from megalm.distributed.mesh import Group, Mesh
from megalm.distributed.overlap.check import checked_overlap
from megalm.distributed.pipeline.stages import stages_of
from megalm.distributed.sharding import VOCAB_TABLES, WEIGHT, TensorShard
from megalm.distributed.tensor_parallel import BuildContext
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.initialization import initialise
from megalm.models.lora import is_lora_tensor
from megalm.models.offload import checked_copy_stream
from megalm.models.spec import model_spec
from megalm.models.transformer import MemoryOptions, Transformer
from megalm.optim.backend import Backend, BackendConfig, FrozenBackend, OffloadedFrozenBackend, SharingBackend
from megalm.optim.deepspeed.backend import DeepSpeedBackend, DeepSpeedWeights
from megalm.optim.zero import NativeBackend
from megalm.training.balancer import Balancer
from megalm.training.compile_check import main_grad_notices
from megalm_kernels import Kernels, attention, select
from megalm_kernels.attention.selection import AttentionNeeds, select_attention
from megalm_kernels.choice import Failures, KernelError
from megalm_kernels.matmul import thin_linear

ADAMW_PROBE_ELEMENTS = 4160  # Like a bucket, this is a multiple of 64 that ends inside one of the kernel's blocks.


class Model:
    def __init__(
        self, config: ModelConfig, settings: Settings, mesh: Mesh, frozen: bool = False, shares: "Model | None" = None
    ) -> None:
        """`settings` must be resolved. The weights are zeros until `initialise` or `load`.

        A `frozen` model has only weights, in the compute dtype, and cannot be trained. One that `shares` with a LoRA
        model of the same layout uses that model's frozen weights, and has no shards of them.
        """
        self.config = config
        self.settings = settings
        if not splits_heads(config, mesh.tp.size * mesh.ulysses.size):  # The mesh was made for another model's heads.
            mesh = mesh.without_ulysses()
        self.mesh = mesh
        self.dtype = (
            torch.bfloat16 if settings.training.bf16 else torch.float16 if settings.training.fp16 else torch.float32
        )
        self.spec = replace(model_spec(config), trainable=not frozen)
        self.stages = stages_of(settings.layout.pipeline_layers, mesh.pp.size, mesh.pp.rank)
        self.specs = self.spec.parameters(mesh.tp_rank, self.stages.values(), mesh.ep_rank)
        lora = config.lora
        self.lora = LoRAOptions(self.specs, lora.scale, lora.dropout, lora.tokens) if lora else None
        self.balancer = Balancer(self.spec, self.specs, settings.balancing, mesh) if config.num_experts else None
        self.buffers = self.balancer.buffers() if self.balancer else {}
        widths = self.spec.kernel_widths(mesh.tp_rank)
        if not (frozen or settings.layout.offload_optimizer):  # An offloaded optimizer runs on the host, in torch.
            widths["adamw"] = ADAMW_PROBE_ELEMENTS
        packages = settings.speed.kernels != "torch"
        self.attention = select_attention(self._attention_needs(), mesh.device, self.dtype, packages)
        self.kernels = replace(self._select(widths), attention=partial(attention, kernels=self.attention.names))
        # Whether decoding steps are captured. The first graph that fails turns this off.
        self.cuda_graphs = mesh.device.type == "cuda" and settings.speed.kernels != "torch"
        if config.num_experts and self.kernels.experts is Kernels.experts:
            self.cuda_graphs = False  # The torch version of the experts reads their token counts on the host.
        # A line for each fast path that failed.
        self.notices = [*self.kernels.notices, *self._first_rank_notices(self.attention.notices)]
        self.offload_stream = None
        if settings.speed.offload_activations:
            self.offload_stream, notices = checked_copy_stream(mesh.device)
            self.notices += self._first_rank_notices(notices)
        self.overlap = None
        if mesh.tp.size > 1 and settings.speed.tp_comm_overlap:
            self.overlap, notices = checked_overlap(mesh, self.dtype, settings.speed.tp_comm_chunks)
            self.notices += notices
        self.fused_wgrad = True
        if settings.speed.compile and not (frozen or settings.layout.deepspeed or mesh.device.type == "meta"):
            notices = main_grad_notices(mesh, self.dtype, settings.speed.recompute == "full")
            self.fused_wgrad = not notices
            self.notices += notices
        self.backend: Backend = _build_backend(
            BackendConfig(
                {name: spec for name, spec in self.specs.items() if not spec.param.buffer},
                self._build,
                mesh,
                self.dtype,
                settings.layout,
                settings.optimizer,
                self.kernels,
                buffers=list(self.balancer.shards()) if self.balancer else (),
                frozen=frozen,
            ),
            shares.backend if shares else None,
        )

    def stored_shards(self) -> list[TensorShard]:
        """What a checkpoint holds of this model. Under LoRA, it leaves the frozen weights to the base model."""
        return [shard for shard in self.backend.shards() if shard.kind != WEIGHT or self.spec.trains(shard.name)]

    def weight_shards(self) -> list[TensorShard]:
        return [shard for shard in self.backend.shards() if shard.kind == WEIGHT]

    def initialise(self) -> None:
        initialise(self.weight_shards(), self.specs, self.settings.training.seed)
        self.backend.after_load(0)

    def load(self, source: ModelSource, moments: bool) -> None:
        source = completed(source, self.config, self.settings.start.lora_base)
        source.read_into(list(self.backend.shards()) if moments else self.weight_shards())
        self.backend.after_load(source.optimizer_step if moments else 0)

    @cached_property
    def decoding_kernels(self) -> Kernels:
        """The kernels for generation. Its attention is probed at first use, since most runs never generate."""
        chosen = self._select({"decode_attention": self.config.kv_channels})
        for notice in chosen.notices:
            if notice not in self.notices and self.mesh.world.rank == 0:
                print(notice, file=sys.stderr)
        return replace(self.kernels, linear=thin_linear, decode_attention=chosen.decode_attention)

    def decoding_module(self) -> Transformer:
        """The same parameters without SP, CP, dropout or compilation. Use it inside `backend.gathered()`."""
        layout = replace(self.mesh.layout, sequence_parallel=False)
        mesh = replace(self.mesh, layout=layout, cp=Group(), ulysses=Group(), ring=Group())
        provider = ParameterProvider({**self.backend.parameters, **self._experts_for_decoding()})
        build = BuildContext(mesh, self.decoding_kernels, provider, buffers=self.buffers, lora=self.lora)
        return Transformer(self.spec, build, self.stages.values(), MemoryOptions()).eval()

    def _experts_for_decoding(self) -> dict[str, nn.Parameter]:
        held = {name: self.backend.parameters[name].data for name, spec in self.specs.items() if spec.param.expert}
        experts = self.config.num_experts
        return {name: nn.Parameter(experts_for_decoding(held[name], experts, self.mesh), False) for name in held}

    def _select(self, widths: dict[str, int]) -> Kernels:
        try:
            return select(self.settings.speed.kernels, self.mesh.device, self.dtype, widths, self._all_failures)
        except KernelError as error:
            raise UserError(str(error)) from error

    def _all_failures(self, own: Failures) -> Failures:
        """All ranks fall back together. Triton and torch round differently, so replicas would otherwise drift apart."""
        failures: Failures = {}
        for rank, reported in enumerate(on_all_ranks(self.mesh.host, lambda: own)):
            for name, failure in reported.items():
                failures.setdefault(name, f"for rank {rank} {failure}" if rank else failure)
        return failures

    def _first_rank_notices(self, own: Sequence[str]) -> list[str]:
        """The notices of the first rank that has any, since only rank 0 logs. Such a rank falls back alone."""
        by_rank = on_all_ranks(self.mesh.host, lambda: own) if self.mesh.device.type == "cuda" else [own]
        rank = next((rank for rank, notices in enumerate(by_rank) if notices), 0)
        return [f"Rank {rank}: {notice}" if rank else notice for notice in by_rank[rank]]

    def _attention_needs(self) -> AttentionNeeds:
        config = self.config
        return AttentionNeeds(
            heads=config.num_attention_heads // (self.mesh.tp.size * self.mesh.ulysses.size),
            group=config.num_attention_heads // config.num_query_groups,
            head_size=config.kv_channels,
            windows={layer.attention.window for layer in self.spec.layer_kinds},
            dropout=config.attention_dropout,
        )

    def _build(self, provider: ParameterProvider) -> Transformer:
        speed = self.settings.speed
        options = MemoryOptions(speed.recompute, self.offload_stream, speed.mlp_tiles, speed.logit_block_size)
        build = BuildContext(
            self.mesh,
            self.kernels,
            provider,
            overlap=self.overlap,
            compiled=speed.compile,
            buffers=self.buffers,
            fused_wgrad=self.fused_wgrad,
            lora=self.lora,
        )
        module = Transformer(self.spec, build, self.stages.values(), options)
        used = set(module.parameters())
        if unused := [name for name, parameter in provider.parameters.items() if parameter not in used]:
            raise KeyError(f"the model's spec has parameters that no module uses: {', '.join(unused)}")
        if speed.compile:
            for layer in module.layers.values():
                # The shapes in a mixture of experts depend on the routing, so only that layer's attention is compiled.
                layer.get_submodule("attention" if layer.sparse else "").compile(fullgraph=True)
        return module


def _build_backend(config: BackendConfig, shared: Backend | None) -> Backend:
    if shared:
        return SharingBackend(config, shared)
    if not config.frozen:
        return DeepSpeedBackend(config) if config.layout.deepspeed else NativeBackend(config)
    if config.layout.zero_stage == 3:
        return DeepSpeedWeights(config)
    return OffloadedFrozenBackend(config) if config.layout.offload_parameters else FrozenBackend(config)


def warm_start(model: Model, source: ModelSource, new_tokens: tuple[int, ...] = ()) -> list[str]:
    """Loads the weights of another model, which may lack this one's head or the rows of `new_tokens`.

    A head that does not fit is randomly initialised. Returns a notice for each such tensor.
    """
    source = completed(source, model.config, model.settings.start.lora_base)
    config, old = model.config, source.config
    upcycles = bool(config.num_experts and not old.num_experts)
    if upcycles:
        source = upcycled(source, config)
    new_tokens = tuple(sorted({*new_tokens, *range(old.vocab_size, config.vocab_size)}))
    source = with_token_rows(source, config, new_tokens)
    same_head = (old.num_labels, old.score_bias) == (config.num_labels, config.score_bias)
    if old.label_names and config.label_names and old.label_names != config.label_names:
        if sorted(old.label_names) == sorted(config.label_names):
            order = " ".join(old.label_names)
            raise UserError(f"{source.folder} has these heads in another order. Give --label-field {order}.")
        same_head = False
    usable = {name for name in source.weights if same_head or not name.startswith("score.")}
    absent = [name for name in model.spec.global_shapes if name not in usable]
    shards = model.weight_shards()
    initialise((shard for shard in shards if shard.name in absent), model.specs, model.settings.training.seed)
    loaded = [shard for shard in shards if shard.name not in absent]
    for shard in loaded:
        if shard.name not in VOCAB_TABLES:
            source.read_into([shard])
        elif (old_rows := old.vocab_size - shard.global_offset[0]) > 0:  # The source's vocabulary may be smaller.
            shape = (old.vocab_size, shard.global_shape[1])
            source.read_into([replace(shard, global_shape=shape, view=shard.view[:old_rows])])
    for name in VOCAB_TABLES if new_tokens else ():
        rows = [(s, token - s.global_offset[0]) for s in loaded if s.name == name for token in new_tokens]
        if held := [(shard, row) for shard, row in rows if 0 <= row < len(shard.view)]:
            mean = source.weights[name].mean_row(min(*new_tokens, old.vocab_size))
            for shard, row in held:
                shard.view.detach()[row].copy_(mean.narrow(0, shard.global_offset[1], shard.view.shape[1]))
    if upcycles:
        for shard in shards:  # A new shared expert adds nothing at first, so the model starts as the dense one.
            if shard.name.endswith("mlp.shared.down.weight"):
                shard.view.detach().zero_()
    model.backend.after_load(0)
    if upcycles:
        absent = [name for name in absent if ".mlp." not in name]
    absent = [name for name in absent if not name.endswith(".expert_bias")]  # Zeros, which change nothing.
    absent = [name for name in absent if not is_lora_tensor(name)]
    return [f"note: {name} starts fresh: the starting point has none that fits." for name in absent]
