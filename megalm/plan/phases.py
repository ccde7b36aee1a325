"""The memory and the time of a whole step, in a task whose step has several phases or models.

The models' state stays in memory throughout. Activations and the KV cache exist for one phase, so only the largest
phase adds to the peak.
"""

from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple, cast

from megalm.config.frozen import FrozenFlags
from megalm.models.spec import balanced_layers, model_flops
from megalm.plan.candidate import Candidate, Phase
from megalm.plan.machine import HOST_LINK
from megalm.plan.memory import Memory, forward_bytes, peak_memory, state_bytes, training_bytes
from megalm.plan.rollout import Rollout, completions_of
from megalm.plan.timing import forward_time, least_step_time, step_time
from megalm.tasks.rl.config import RLSettings

_balanced_layers = lru_cache(maxsize=1024)(balanced_layers)


class PhaseCost(NamedTuple):
    name: str
    seconds: float
    memory: float  # The fullest rank's bytes during the phase.
    kv_cache: float


class Step:
    """A candidate's phases, each on its own model's variant of the layout."""

    def __init__(self, candidate: Candidate) -> None:
        self.candidate = candidate
        self.phases = [(phase, _for_phase(candidate, phase)) for phase in candidate.problem.phases]
        self.ranks = sorted({rank for _, each in self.phases for rank in each.extreme_ranks()})
        self.states = {rank: self._state(rank) for rank in self.ranks}
        self.rollout = next((self._rollout(each) for phase, each in self.phases if phase.kind == "rollout"), None)

    def memory(self) -> Memory:
        if not self.phases:
            return peak_memory(self.candidate)
        peaks = (self._memory(phase, each, rank) for phase, each in self.phases for rank in self.ranks)
        return max(peaks, key=sum)

    def seconds(self) -> float:
        return sum(self._seconds(*pair) for pair in self.phases) if self.phases else step_time(self.candidate)

    def least_seconds(self) -> float:
        """A quicker lower bound on `seconds`."""
        return sum(
            phase.repeats * least_step_time(each) if phase.kind == "training" else self._seconds(phase, each)
            for phase, each in self.phases
        )

    def costs(self) -> list[PhaseCost]:
        return [
            PhaseCost(
                f"{phase.model} {phase.kind}",
                self._seconds(phase, each),
                max(self._memory(phase, each, rank).total for rank in self.ranks),
                max(map(self.rollout.cache_bytes, self.ranks)) if self.rollout and phase.kind == "rollout" else 0.0,
            )
            for phase, each in self.phases
        ]

    def choices(self) -> dict[str, Any]:
        """The flags that select this candidate, and the size of its rollouts."""
        free = self.rollout and "rollout_batch_size" not in self.candidate.problem.given
        return self.candidate.choices() | ({"rollout_batch_size": self.rollout.rows} if self.rollout and free else {})

    def _rollout(self, candidate: Candidate) -> Rollout:
        """Unless --rollout-batch-size is given, a replica's completions take the fewest rounds that fit in memory."""
        problem, total = candidate.problem, completions_of(candidate)
        if "rollout_batch_size" in problem.given:
            return Rollout(candidate, min(total, cast(RLSettings, problem.settings).rollout.rollout_batch_size))
        rollout, rounds = Rollout(candidate, total), 1
        free = {rank: problem.machine.room - sum(state) for rank, state in self.states.items()}
        while rollout.rows > 1 and any(rollout.temporary_bytes(rank) > room for rank, room in free.items()):
            rounds += 1 + rounds // 4
            rollout = Rollout(candidate, -(-total // rounds))
        return rollout

    def _state(self, rank: int) -> tuple[float, float, float]:
        """The bytes of all the models' weights, gradients and optimizer state."""
        states = [state_bytes(each, rank) for phase, each in self.phases if phase.kind == "training"]
        for phase, each in self.phases:
            if _has_own_weights(phase) and not _offloaded(phase):
                weights = each.weights(rank) / (each.layout.shards if each.zero == 3 else 1)
                states.append((each.problem.machine.itemsize * weights, 0.0, 0.0))
        weights, gradients, optimizer = map(sum, zip(*states, strict=True))
        return weights, gradients, optimizer

    def _memory(self, phase: Phase, candidate: Candidate, rank: int) -> Memory:
        if phase.kind == "training":
            return Memory(*self.states[rank], training_bytes(candidate, rank))
        if self.rollout and phase.kind == "rollout":
            return Memory(*self.states[rank], self.rollout.temporary_bytes(rank))
        return Memory(*self.states[rank], forward_bytes(candidate, rank) + _fetched_bytes(phase, candidate, rank))

    def _seconds(self, phase: Phase, candidate: Candidate) -> float:
        if phase.kind == "training":
            return phase.repeats * step_time(candidate)
        if self.rollout and phase.kind == "rollout":
            return self.rollout.seconds()
        return forward_time(candidate) + _fetched_bytes(phase, candidate, 0) / HOST_LINK


def utilisation(candidate: Candidate, seconds: float) -> float:
    """MFU, as the trainer reports it. A rollout counts as a forward pass, which is a third of a training pass."""
    problem = candidate.problem
    flops = 0.0
    for phase in problem.phases or [Phase("policy", "training", problem)]:
        config, example = phase.problem.config, phase.problem.example
        config = config if phase.kind == "training" else replace(config, lora=None)
        whole = model_flops(config, [example.prompt + example.completion], example.completion)
        prompt = model_flops(config, [example.prompt], 0)
        passes = phase.repeats if phase.kind == "training" else 1 / 3
        flops += passes * phase.problem.batch * (prompt + example.completions * (whole - prompt))
    return flops / (seconds * candidate.layout.world * problem.machine.peak)


def _has_own_weights(phase: Phase) -> bool:
    """Whether the phase's model is a frozen one. Under LoRA the reference shares the policy's weights."""
    return phase.model == "reward" or (phase.model == "reference" and not phase.problem.config.lora)


def _frozen_flags(phase: Phase) -> FrozenFlags:
    return cast(RLSettings, phase.problem.settings).frozen


def _offloaded(phase: Phase) -> bool:
    problem, asked = phase.problem, _frozen_flags(phase).offload_frozen
    return problem.machine.gpu and (problem.settings.layout.offload_parameters if asked is None else asked)


def _fetched_bytes(phase: Phase, candidate: Candidate, rank: int) -> float:
    """The weights that an offloaded, unsharded model copies to the device for its phase."""
    if _has_own_weights(phase) and _offloaded(phase) and candidate.zero < 3:
        return candidate.problem.machine.itemsize * candidate.weights(rank)
    return 0.0


def _for_phase(candidate: Candidate, phase: Phase) -> Candidate:
    problem, layout, layers, zero = phase.problem, candidate.layout, candidate.layers, candidate.zero
    if phase.model in ("reward", "value"):
        layers = _balanced_layers(problem.config, problem.seq_length, len(layers))
        layout = layout if problem.config.num_experts else replace(layout, ep=1)
    if _has_own_weights(phase):
        sharded = _frozen_flags(phase).shard_frozen
        zero = 3 if (zero == 3 if sharded is None else sharded) else 0
    size = min(candidate.micro_batch_size, -(-problem.batch // layout.dp))
    recompute = candidate.recompute if phase.kind == "training" else None
    return Candidate(problem, layout, candidate.schedule, layers, size, zero, recompute)
