import itertools
from collections import Counter

import pytest

from megalm.cli.main import main
from megalm.distributed.pipeline.schedules import BACKWARD, FORWARD, RECEIVE, SEND, WEIGHTS, Action, schedule
from megalm.distributed.pipeline.simulator import simulate, stuck

KINDS = [("1f1b", 1), ("zero-bubble", 1), ("interleaved", 2), ("interleaved", 3), ("forward", 1), ("forward", 2)]


@pytest.mark.parametrize(("name", "chunks"), KINDS)
def test_no_schedule_can_deadlock_and_each_does_all_its_work_once(name, chunks):
    for pp, count in itertools.product((1, 2, 3, 4, 5, 8, 16), (1, 2, 3, 4, 5, 7, 8, 12, 17, 32)):
        if pp == 1 and chunks > 1:
            continue
        lists = schedule(name, pp, count, chunks)
        assert stuck(lists) == {}, (pp, count)
        kinds = {"forward": [FORWARD], "zero-bubble": [FORWARD, BACKWARD, WEIGHTS]}.get(name, [FORWARD, BACKWARD])
        for rank, actions in enumerate(lists):
            done = Counter(action[:3] for action in actions if not action.flow)
            assert done == Counter(itertools.product(kinds, range(count), range(rank, pp * chunks, pp)))
            for stage in range(rank, pp * chunks, pp) if name != "forward" else ():
                marks = [action.last for action in actions if action.kind == BACKWARD and action.stage == stage]
                assert marks == [False] * (count - 1) + [True]


def test_the_proof_catches_sends_that_cross():
    """Textbook 1F1B with each receive just before its use: gloo runs it, and blocking sends hang."""
    lists = []
    for rank, order in enumerate(
        ([(FORWARD, 0), (FORWARD, 1), (BACKWARD, 0)], [(FORWARD, 0), (BACKWARD, 0), (FORWARD, 1)])
    ):
        lists.append([])
        for kind, number in order:
            receives = (kind == FORWARD) == (rank == 1)
            lists[-1] += [Action(RECEIVE, number, rank, kind, 1 - rank)] * receives + [Action(kind, number, rank)]
            lists[-1] += [Action(SEND, number, 1 - rank, kind, 1 - rank)] * (not receives)
    assert {action.kind for action in stuck(lists).values()} == {SEND}


def test_the_proof_catches_a_missing_transfer():
    lists = [[action for action in actions if not action.flow] for actions in schedule("1f1b", 2, 2)]
    assert stuck(lists)[1] == Action(FORWARD, 0, 1)


@pytest.mark.parametrize("pp", [2, 3, 4, 8])
@pytest.mark.parametrize("rounds", [1, 2, 4])
def test_bubbles_and_memory(pp, rounds):
    plain = simulate(schedule("1f1b", pp, pp * rounds))
    assert (plain.idle, plain.peaks) == (3 * (pp - 1), list(range(pp, 0, -1)))
    for chunks in (2, 3, 4):
        assert simulate(schedule("interleaved", pp, pp * rounds, chunks)).idle == pytest.approx(plain.idle / chunks)
    zero = simulate(schedule("zero-bubble", pp, pp * rounds))
    assert zero.idle <= plain.idle / 3
    assert max(zero.peaks) == max(plain.peaks)


def test_the_command_draws_a_row_for_each_rank(capsys):
    assert main(["schedule", "--pp", "2", "--micro-batches", "2"]) == 0
    first, second, *rest = capsys.readouterr().out.splitlines()
    assert first == "rank 0 | F0 F1 ......B0--- ...B1--- "
    assert second == "rank 1 | ...F0 B0--- F1 B1--- ......"
    assert "bubble: 33.3%" in rest[1]
