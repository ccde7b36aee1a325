"""One way to run a job, and the sizes that its memory and its time both follow from."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from megalm.distributed.layout import Layout
from megalm.distributed.pipeline.stages import Stage, stages_of
from megalm.distributed.sharding import VOCABULARY_MULTIPLE, TPRank
from megalm.models.config import ModelConfig
from megalm.models.spec import stage_specs
from megalm.optim.buckets import buckets_of
from megalm.plan.machine import Machine
from megalm.tasks.pretrain.config import PretrainSettings


@dataclass(frozen=True)
class Problem:
    settings: PretrainSettings  # As given, not settled.
    given: frozenset[str]  # The flags that stay as they are.
    config: ModelConfig
    seq_length: int
    machine: Machine


class Widths(NamedTuple):
    """Of one TP rank's activations, for each token."""

    queries: int
    qkv: int
    up: int
    inner: int
    vocabulary: int


@dataclass(frozen=True)
class Candidate:
    problem: Problem
    layout: Layout
    schedule: str
    layers: tuple[int, ...]  # Of each stage.
    micro_batch_size: int
    zero: int
    recompute: str | None

    @property
    def chunks(self) -> int:
        return len(self.layers) // self.layout.pp

    @property
    def replicas(self) -> int:
        return self.layout.dp * self.layout.cp

    @property
    def micro_batches(self) -> int:
        return self.problem.settings.run.global_batch_size // (self.micro_batch_size * self.layout.dp)

    @property
    def deepspeed(self) -> bool:
        flags = self.problem.settings.layout
        asked = flags.deepspeed or flags.deepspeed_config or flags.offload_optimizer or flags.offload_parameters
        return self.zero > 1 or bool(asked)

    @property
    def tokens(self) -> float:
        """Of a micro-batch, on one CP rank."""
        return self.micro_batch_size * self.problem.seq_length / self.layout.cp

    @property
    def stream(self) -> float:
        """The bytes of one rank's residual stream."""
        whole = self.tokens * self.problem.config.hidden_size * self.problem.machine.itemsize
        return whole / self.layout.tp if self.layout.sequence_parallel else whole

    @cached_property
    def widths(self) -> Widths:
        config, share = self.problem.config, TPRank(0, self.layout.tp)
        queries, inner = (
            share.width(config.num_attention_heads) * config.kv_channels,
            share.width(config.ffn_hidden_size),
        )
        keys = max(share.kv_heads(config), self.layout.cp) * config.kv_channels  # Each CP rank needs a whole KV head.
        up = inner * (2 if config.activation == "swiglu" else 1)
        return Widths(queries, queries + 2 * keys, up, inner, share.width(config.vocab_size, VOCABULARY_MULTIPLE))

    def stages(self, rank: int) -> dict[int, Stage]:
        return stages_of(self.layers, self.layout.pp, rank)

    def numbers(self, rank: int) -> int:
        """The parameters of a pipeline rank, with their buckets' padding."""
        layers, pp = sum(self.layers[rank :: self.layout.pp]), self.layout.pp
        return bucket_numbers(self.problem.config, self.layout.tp, layers, rank == 0, rank == pp - 1)

    def telling_ranks(self) -> list[int]:
        """Of the pipeline ranks with the same layers, only the first and the last can be the fullest or the slowest."""
        kinds: dict[tuple[int, ...], list[int]] = {}
        for rank in range(1, self.layout.pp - 1):
            kinds.setdefault(self.layers[rank :: self.layout.pp], []).append(rank)
        return sorted({0, self.layout.pp - 1, *(ranks[end] for ranks in kinds.values() for end in (0, -1))})

    def choices(self) -> dict[str, Any]:
        """The flags that select it, less those that would only repeat a default."""
        layout, interleaved = self.layout, self.schedule == "interleaved"
        values = {
            "tp": layout.tp,
            "pp": layout.pp,
            "cp": layout.cp,
            "dp": layout.dp,
            "sequence_parallel": layout.sequence_parallel or None,
            "pipeline_schedule": self.schedule if layout.pp > 1 else None,
            "pipeline_chunks": self.chunks if interleaved else None,
            "zero_stage": self.zero,
            "micro_batch_size": self.micro_batch_size,
            "checkpoint_activations": (self.recompute == "full" and not self.problem.settings.speed.recompute) or None,
            "recompute_granularity": "selective" if self.recompute == "selective" else None,
        }
        return {name: value for name, value in values.items() if value is not None and name not in self.problem.given}


@lru_cache(maxsize=4096)
def bucket_numbers(config: ModelConfig, tp: int, layers: int, first: bool, last: bool) -> int:
    return sum(
        bucket.size for bucket in buckets_of(stage_specs(config, TPRank(0, tp), [*range(layers)], first, last), 1)
    )
