"""One way to run a model, and the sizes that both its memory and its step time follow from."""

from collections import Counter
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

from megalm.config.context_parallel import flags_for, ring_size
from megalm.config.settings import Settings
from megalm.distributed.layout import Layout
from megalm.distributed.pipeline.stages import Stage, stages_of
from megalm.distributed.sharding import VOCABULARY_MULTIPLE, EPRank, Specs, TPRank
from megalm.models.blocks import Activations, AttentionSpec, Execution, LayerSpec, matrix_elements
from megalm.models.config import ModelConfig
from megalm.models.moe.spec import MoESpec
from megalm.models.spec import ModelSpec, model_spec
from megalm.optim.buckets import buckets_of
from megalm.plan.machine import Machine


class ExampleShape(NamedTuple):
    """The lengths in one example: a prompt that has no loss, and completions that share it and have one."""

    prompt: int
    completion: int
    completions: int = 1

    @property
    def tokens(self) -> int:
        return self.prompt + self.completions * self.completion

    def squares(self, attention: AttentionSpec) -> int:
        """What `attention.squares` is for a plain text. A completion costs what it would add to its prompt."""
        prompt = attention.squares([self.prompt])
        return prompt + self.completions * (attention.squares([self.prompt + self.completion]) - prompt)


class Phase(NamedTuple):
    """One model's work in a step."""

    model: Literal["policy", "reference", "reward", "value"]
    kind: Literal["rollout", "forward", "training"]
    problem: "Problem"  # That model, and the examples of one pass.
    repeats: int = 1  # The optimizer steps of a training phase.


@dataclass(frozen=True)
class Problem:
    settings: Settings  # The settings as the user gave them, not resolved.
    given: frozenset[str]  # The flags that the search must leave as they are.
    config: ModelConfig
    seq_length: int
    machine: Machine
    task: str = "pretrain"
    phases: tuple[Phase, ...] = ()  # Empty if a step is just one optimizer step of this model.
    shared_prompt: ExampleShape | None = None  # The examples' shape, unless they are whole sequences with a loss.
    examples: int | None = None  # The examples of one pass over all DP ranks, unless that is --global-batch-size.
    logits_twice: bool = False  # Whether the head computes its logits again in the backward pass.

    @cached_property
    def example(self) -> ExampleShape:
        return self.shared_prompt or ExampleShape(0, self.seq_length)

    @property
    def batch(self) -> int:
        return self.examples or self.settings.training.global_batch_size

    @cached_property
    def prompts_alone(self) -> "Problem":
        return replace(self, shared_prompt=ExampleShape(self.example.prompt, 0))

    @cached_property
    def spec(self) -> ModelSpec:
        return model_spec(self.config)


class LayerSizes(NamedTuple):
    """One kind of layer on one rank, as its spec describes it."""

    spec: LayerSpec
    attention: Activations
    ffn: Activations
    parameters: int  # The number of trained parameters, including the gradient buckets' padding.
    largest_parameter: int
    active: float  # How many parameters the rank multiplies each token of its micro-batch by, on average.
    experts: int  # How many of the parameters belong to routed experts.
    frozen: int  # The further parameters that LoRA freezes.

    @property
    def weights(self) -> int:
        return self.parameters + self.frozen


@dataclass(frozen=True)
class Candidate:
    problem: Problem
    layout: Layout
    schedule: str
    layers: tuple[int, ...]  # How many layers each pipeline stage has.
    micro_batch_size: int
    zero: int
    recompute: str | None

    @property
    def chunks(self) -> int:
        return len(self.layers) // self.layout.pp

    @property
    def replicas(self) -> int:
        """The size of the DP x CP group. ZeRO shards over `layout.shards` of its ranks."""
        return self.layout.dp * self.layout.cp

    @property
    def micro_batches(self) -> int:
        return -(-self.problem.batch // (self.micro_batch_size * self.layout.dp))

    @property
    def deepspeed(self) -> bool:
        flags = self.problem.settings.layout
        asked = flags.deepspeed or flags.deepspeed_config or flags.offload_optimizer or flags.offload_parameters
        return self.zero > 1 or bool(asked)

    @property
    def tokens(self) -> float:
        """The tokens of a micro-batch on one CP rank."""
        return self.micro_batch_size * self.problem.example.tokens / self.layout.cp

    @property
    def scored(self) -> float:
        """The tokens of a micro-batch that have logits, on the CP rank with the most. A scalar head has none."""
        example = self.problem.example
        if self.problem.config.num_labels:
            return 0.0
        # A ring deals the tokens out in turn. Ulysses gives each of its ranks a stretch, which may be all completion.
        return min(self.tokens, self.micro_batch_size * example.completions * example.completion / self.layout.ring)

    @property
    def gathered_bytes(self) -> float:
        """The bytes of the hidden states of one CP rank's micro-batch, before sequence parallelism divides them."""
        return self.tokens * self.problem.config.hidden_size * self.problem.machine.itemsize

    @property
    def hidden_bytes(self) -> float:
        """The size of one rank's hidden states between layers, which sequence parallelism divides."""
        return self.gathered_bytes / self.layout.tp if self.layout.sequence_parallel else self.gathered_bytes

    @property
    def vocab_rows(self) -> int:
        """The embedding's rows on one TP rank."""
        return TPRank(0, self.layout.tp).width(self.problem.config.vocab_size, VOCABULARY_MULTIPLE)

    @cached_property
    def layer_kinds(self) -> list[LayerSizes]:
        problem = self.problem
        fused = problem.machine.gpu and problem.settings.speed.kernels != "torch"
        layout, selective = self.layout, self.recompute == "selective"
        execution = Execution(TPRank(0, layout.tp), layout.cp, selective, fused, layout.ep, layout.ring)
        return _layer_sizes(problem.spec, execution)

    @cached_property
    def stage_layers(self) -> list[tuple[int, ...]]:
        """For each stage, how many layers it has of each of `layer_kinds`."""
        return _count_kinds(self.problem.spec, self.layers)

    def layers_of(self, rank: int) -> list[tuple[int, LayerSizes]]:
        """How many layers of each kind a pipeline rank has."""
        counts = map(sum, zip(*self.stage_layers[rank :: self.layout.pp], strict=True))
        return list(zip(counts, self.layer_kinds, strict=True))

    def parameters(self, rank: int) -> int:
        """The trained parameters of a pipeline rank, with their buckets' padding."""
        ends, _ = _end_parameters(self.problem.spec, self.layout.tp, rank == 0, rank == self.layout.pp - 1)
        return self.layer_parameters(rank) + ends

    def frozen_parameters(self, rank: int) -> int:
        """The parameters of a pipeline rank that LoRA freezes."""
        if not self.problem.config.lora:
            return 0
        _, ends = _end_parameters(self.problem.spec, self.layout.tp, rank == 0, rank == self.layout.pp - 1)
        return sum(count * kind.frozen for count, kind in self.layers_of(rank)) + ends

    def weights(self, rank: int) -> int:
        """All the parameters of a pipeline rank, trained or frozen."""
        return self.parameters(rank) + self.frozen_parameters(rank)

    def layer_parameters(self, rank: int) -> int:
        """Those of a pipeline rank's parameters that are in its layers."""
        return sum(count * kind.parameters for count, kind in self.layers_of(rank))

    def expert_parameters(self, rank: int) -> int:
        """Those of a pipeline rank's parameters that belong to routed experts."""
        if not self.problem.config.num_experts:
            return 0
        return sum(count * kind.experts for count, kind in self.layers_of(rank))

    def spread_parameters(self, rank: int) -> int:
        """The parameters that EP spreads, which are reduced and sharded over the EDP group."""
        return self.expert_parameters(rank) if self.layout.ep > 1 else 0

    def shard(self, rank: int) -> float:
        """The parameters of a pipeline rank that one rank keeps state for under ZeRO."""
        spread = self.spread_parameters(rank)
        return (self.parameters(rank) - spread) / self.layout.shards + spread / self.layout.expert_shards

    def extreme_ranks(self) -> list[int]:
        """The pipeline ranks that may need the most memory: of those with the same layers, the first and the last."""
        pp = self.layout.pp
        alike: dict[tuple[tuple[int, ...], ...], list[int]] = {}
        for rank in range(1, pp - 1):
            alike.setdefault(tuple(self.stage_layers[rank::pp]), []).append(rank)
        return sorted({0, pp - 1, *(ranks[end] for ranks in alike.values() for end in (0, -1))})

    def choices(self) -> dict[str, Any]:
        """The flags that select this candidate, without those that would only repeat a default."""
        layout = self.layout
        counts_groups = self.problem.settings.layout.num_distributed_optimizer_instances
        values = {
            "tp": layout.tp,
            "pp": layout.pp,
            "cp": layout.cp,
            **self._cp_strategy(),
            "dp": layout.dp,
            "ep": layout.ep if self.problem.config.num_experts else None,
            "sequence_parallel": layout.sequence_parallel or None,
            "pipeline_schedule": self.schedule if layout.pp > 1 else None,
            "pipeline_chunks": self.chunks if self.schedule == "interleaved" else None,
            "zero_stage": self.zero,
            "zero_group_size": layout.shards if layout.hybrid and not counts_groups else None,
            "micro_batch_size": self.micro_batch_size,
            "checkpoint_activations": (self.recompute == "full" and not self.problem.settings.speed.recompute) or None,
            "recompute_granularity": "selective" if self.recompute == "selective" else None,
        }
        return {name: value for name, value in values.items() if value is not None and name not in self.problem.given}

    def _cp_strategy(self) -> dict[str, Any]:
        """The flags that select the strategy of context parallelism, unless the run would choose it anyway."""
        problem, layout = self.problem, self.layout
        flags = replace(problem.settings.layout, tp=layout.tp, cp=layout.cp)
        if layout.ring == ring_size(flags, problem.config, problem.seq_length):
            return {}
        return {name: value for name, value in flags_for(layout.ulysses, layout.ring).items() if value}


def _sizes(specs: Specs) -> tuple[int, int]:
    """The trained parameters, with their buckets' padding, and the frozen ones."""
    frozen = sum(spec.numel for spec in specs.values() if not (spec.param.trainable or spec.param.buffer))
    return sum(bucket.size for bucket in buckets_of(specs, Layout())), frozen


@lru_cache(maxsize=1024)
def _layer_sizes(spec: ModelSpec, execution: Execution) -> list[LayerSizes]:
    sizes = []
    for layer in spec.layer_kinds:
        params = spec.with_frozen(EPRank(0, execution.ep).select(layer.parameters()))
        specs = execution.tp.shard(params, "layer")
        activations = (layer.attention.activations(execution), layer.ffn.activations(execution))
        largest = max((each.numel for each in specs.values() if each.param.trainable), default=0)
        parameters, frozen = _sizes(specs)
        experts = sum(each.numel for each in specs.values() if each.param.expert)
        blocks = (layer.attention, layer.ffn)
        used = sum(block.flops(1, 0) for block in blocks) / sum(6 * matrix_elements(b.parameters()) for b in blocks)
        active = (parameters + frozen) * used
        if isinstance(layer.ffn, MoESpec):  # A rank routes 1 / TP of the tokens, and gets as many back.
            routed = layer.ffn.router.top_k * layer.ffn.expert_elements / execution.tp.size
            active = parameters + frozen - experts + routed
        sizes.append(LayerSizes(layer, *activations, parameters, largest, active, 0 if frozen else experts, frozen))
    return sizes


@lru_cache(maxsize=1024)
def _count_kinds(spec: ModelSpec, counts: tuple[int, ...]) -> list[tuple[int, ...]]:
    stages = (Counter(spec.layers[number] for number in stage.layers) for stage in stages_of(counts, 1, 0).values())
    return [tuple(stage[kind] for kind in spec.layer_kinds) for stage in stages]


@lru_cache(maxsize=1024)
def _end_parameters(spec: ModelSpec, tp: int, first: bool, last: bool) -> tuple[int, int]:
    """The trained and the frozen parameters of a pipeline rank outside its layers."""
    return _sizes(spec.parameters(TPRank(0, tp), [Stage(range(0), first, last)]))
