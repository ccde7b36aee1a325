"""Pipeline schedules (1F1B, interleaved and zero-bubble), as a list of actions for each rank.

A schedule only says in what order a rank computes. Transfers are then placed from one timeline of all ranks, so that
every rank meets its transfers in the same global order: no schedule can deadlock, even if each transfer blocks.
"""

from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import NamedTuple

FORWARD, BACKWARD, WEIGHTS, SEND, RECEIVE = "forward", "backward", "weights", "send", "receive"


class Action(NamedTuple):
    kind: str
    micro_batch: int
    stage: int
    # For a send or receive, `micro_batch` and `stage` name the pass that needs the tensor.
    flow: str = ""  # For a send or receive: FORWARD for hidden states, BACKWARD for their gradient.
    peer: int = -1
    last: bool = False  # Marks a stage's last backward pass of the step, which starts the gradient reduction.


Orders = list[list[Action]]


def _alternating(forwards: list[Action], backwards: list[Action], warmup: int) -> Iterator[Action]:
    """`warmup` forward passes, then one forward and one backward in turn, then the remaining backward passes."""
    yield from forwards[:warmup]
    for number, backward in enumerate(backwards):
        yield from forwards[warmup + number : warmup + number + 1]
        yield backward


def _1f1b(rank: int, pp: int, count: int, chunks: int) -> Iterator[Action]:
    forwards, backwards = ([Action(kind, n, rank) for n in range(count)] for kind in (FORWARD, BACKWARD))
    return _alternating(forwards, backwards, pp - 1 - rank)


def _zero_bubble(rank: int, pp: int, count: int, chunks: int) -> Iterator[Action]:
    """ZB-H1 (Qi et al., 2024): rank r defers each wgrad by r micro-batches, in memory that 1F1B leaves unused."""
    for action in _1f1b(rank, pp, count, chunks):
        yield action
        if action.kind == BACKWARD and action.micro_batch >= rank:
            yield Action(WEIGHTS, action.micro_batch - rank, rank)
    yield from (Action(WEIGHTS, n, rank) for n in range(max(0, count - rank), count))


def _in_rounds(kind: str, stages: range, pp: int, count: int) -> list[Action]:
    """Takes PP micro-batches at a time through each of a rank's stages. The caller drops the last round's surplus."""
    return [Action(kind, start + n, stage) for start in range(0, count, pp) for stage in stages for n in range(pp)]


def _interleaved(rank: int, pp: int, count: int, chunks: int) -> Iterator[Action]:
    stages = range(rank, pp * chunks, pp)
    forwards, backwards = _in_rounds(FORWARD, stages, pp, count), _in_rounds(BACKWARD, stages[::-1], pp, count)
    order = _alternating(forwards, backwards, 2 * (pp - 1 - rank) + (chunks - 1) * pp)
    return (action for action in order if action.micro_batch < count)


def _forward_only(rank: int, pp: int, count: int, chunks: int) -> Iterator[Action]:
    order = _in_rounds(FORWARD, range(rank, pp * chunks, pp), pp, count)
    return (action for action in order if action.micro_batch < count)


ORDERS = {"1f1b": _1f1b, "interleaved": _interleaved, "zero-bubble": _zero_bubble, "forward": _forward_only}


def compute_orders(name: str, pp: int, micro_batches: int, chunks: int = 1) -> Orders:
    return [list(ORDERS[name](rank, pp, micro_batches, chunks)) for rank in range(pp)]


def needs(action: Action, stages: int) -> Action | None:
    """The action whose result this one starts from."""
    if action.kind == FORWARD:
        return Action(FORWARD, action.micro_batch, action.stage - 1) if action.stage else None
    if action.kind == WEIGHTS:
        return Action(BACKWARD, action.micro_batch, action.stage)
    if action.stage == stages - 1:
        return Action(FORWARD, action.micro_batch, action.stage)
    return Action(BACKWARD, action.micro_batch, action.stage + 1)


def unit_costs(orders: Orders) -> Callable[[Action], float]:
    """Costs in which the forward pass, dgrad and wgrad each take one unit of time."""
    split = any(action.kind == WEIGHTS for action in orders[0])
    return lambda action: 2 if action.kind == BACKWARD and not split else 1


def finish_times(orders: Orders, cost: Callable[[Action], float]) -> dict[Action, float]:
    """When each action ends, if each starts as early as it can and transfers are free."""
    stages = 1 + max(action.stage for action in orders[-1])
    ends: dict[Action, float] = {}
    done = [0] * len(orders)
    clocks = [0.0] * len(orders)
    while len(ends) < sum(map(len, orders)):
        before = len(ends)
        for rank, order in enumerate(orders):
            while done[rank] < len(order):
                action = order[done[rank]]
                source = needs(action, stages)
                if source and source not in ends:
                    break
                clocks[rank] = ends[action] = max(clocks[rank], ends[source] if source else 0) + cost(action)
                done[rank] += 1
        if len(ends) == before:
            raise ValueError("the ranks wait for each other in a circle")
    return ends


@lru_cache(maxsize=8)
def schedule(name: str, pp: int, micro_batches: int, chunks: int = 1) -> Orders:
    """Each rank's passes, with the sends and receives between them."""
    orders = compute_orders(name, pp, micro_batches, chunks)
    ends = finish_times(orders, unit_costs(orders))
    lists: Orders = [[] for _ in range(pp)]
    # Sorting by end time posts each receive before the computation that it overlaps with.
    for action in sorted(ends, key=ends.__getitem__):
        kind, micro_batch, stage = action[:3]
        lists[stage % pp].append(action._replace(last=kind == BACKWARD and micro_batch == micro_batches - 1))
        target = {FORWARD: stage + 1, BACKWARD: stage - 1, WEIGHTS: -1}[kind]
        if 0 <= target < pp * chunks:
            lists[stage % pp].append(Action(SEND, micro_batch, target, kind, target % pp))
            lists[target % pp].append(Action(RECEIVE, micro_batch, target, kind, stage % pp))
    return lists
