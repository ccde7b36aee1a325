"""Simulates a pipeline schedule: whether it can deadlock, the size of its bubble, and the activations it holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from megalm.distributed.pipeline.schedules import (
    BACKWARD,
    FORWARD,
    RECEIVE,
    SEND,
    WEIGHTS,
    Action,
    Orders,
    finish_times,
    needs,
    unit_costs,
)


@dataclass(frozen=True)
class Timeline:
    spans: list[list[tuple[Action, float, float]]]  # For each rank: action, start, end.
    length: float
    idle: float  # The idle time of the busiest rank.
    peaks: list[int]  # For each rank, the most (micro-batch, stage) pairs whose activations it holds at once.

    @property
    def bubble(self) -> float:
        return self.idle / self.length


def simulate(lists: Orders, stage_costs: Sequence[float] | None = None) -> Timeline:
    """`stage_costs` are the times of each stage's forward pass. By default, a rank's stages add up to 1."""
    orders = [[Action(*action[:3]) for action in actions if not action.flow] for actions in lists]
    stages = 1 + max(action.stage for action in orders[-1])
    costs = stage_costs or [len(lists) / stages] * stages
    units = unit_costs(orders)

    def cost(action: Action) -> float:
        return units(action) * costs[action.stage]

    ends = finish_times(orders, cost)
    spans = [[(action, ends[action] - cost(action), ends[action]) for action in order] for order in orders]
    length = max(ends.values())
    return Timeline(spans, length, length - max(sum(map(cost, order)) for order in orders), list(map(_peak, orders)))


def _peak(order: list[Action]) -> int:
    frees = WEIGHTS if any(action.kind == WEIGHTS for action in order) else BACKWARD
    held = peak = 0
    for action in order:
        held += (action.kind == FORWARD) - (action.kind == frees)
        peak = max(peak, held)
    return peak


def stuck(lists: Orders) -> dict[int, Action]:
    """The action at which each rank would deadlock or lack its input; empty if all ranks finish.

    The rules are NCCL's at their strictest: a transfer blocks its rank until the peer has come to the same one.
    """
    stages = 1 + max(action.stage for action in lists[-1] if not action.flow)
    places = [0] * len(lists)
    has: list[set[Action | None]] = [{None} for _ in lists]

    def next_of(rank: int) -> Action | None:
        return lists[rank][places[rank]] if places[rank] < len(lists[rank]) else None

    def advance(rank: int) -> bool:
        action = next_of(rank)
        if action is None or action.kind == RECEIVE:
            return False
        source = needs(Action(action.flow or action.kind, action.micro_batch, action.stage), stages)
        if source not in has[rank]:
            return False
        if action.kind == SEND:
            if next_of(action.peer) != action._replace(kind=RECEIVE, peer=rank):
                return False
            has[action.peer].add(source)
            places[action.peer] += 1
        has[rank].add(Action(*action[:3]))
        places[rank] += 1
        return True

    while sum(advance(rank) for rank in range(len(lists))):
        pass
    return {rank: action for rank in range(len(lists)) if (action := next_of(rank))}
