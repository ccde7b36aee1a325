"""The hosts' collectives on real ranks: their results, their threads, and the sockets that they need."""

import time

import numpy as np
import pytest
import torch.distributed as dist

from megalm.distributed.host import HostThread, host_all_reduce, on_all_ranks, on_rank_zero
from megalm.distributed.mesh import host_group
from megalm.errors import UserError
from support.ranks import run_ranks


def numbers(rank):
    return np.random.default_rng(rank).normal(size=(3, 5)).T


def fail_on(ranks):
    if dist.get_rank() in ranks:
        raise UserError(f"rank {dist.get_rank()} refuses")


def collectives():
    rank, host = dist.get_rank(), host_group(dist.get_world_size(), None)
    with pytest.raises(UserError) as caught:
        on_all_ranks(host, lambda: fail_on({host.size - 1, host.size // 2}), first_only=True)
    return {
        "sum": host_all_reduce(numbers(rank), host),
        "largest": host_all_reduce(numbers(rank), host, largest=True),
        "empty": host_all_reduce([], host),
        "all": on_all_ranks(host, lambda: ("é" * rank, rank)),
        "first": on_all_ranks(host, lambda: rank, first_only=True),
        "zero": on_rank_zero(host, lambda: {"rank": rank}),
        "error": str(caught.value),
    }


@pytest.mark.parametrize("world", [1, 2, 6])
def test_every_rank_gets_the_same_result(world):
    found, given = run_ranks(world, collectives), np.stack([numbers(rank) for rank in range(world)])
    np.testing.assert_allclose(found[0]["sum"], given.sum(0), rtol=0, atol=1e-14)
    for rank, result in enumerate(found):
        assert np.array_equal(result["sum"], found[0]["sum"]) and np.array_equal(result["largest"], given.max(0))
        assert result["all"] == [["é" * other, other] for other in range(world)] and result["empty"].size == 0
        assert result["first"] == ([] if rank else list(range(world))) and result["zero"] == {"rank": 0}
        assert result["error"] == f"rank {world // 2} refuses"


def three_threads():
    host = host_group(dist.get_world_size(), None)
    delays = np.random.default_rng(host.rank).random((3, 20)) / 500

    def sums(group, thread):
        totals = []
        for delay in delays[thread]:
            time.sleep(delay)
            totals += host_all_reduce([10**thread], group).tolist()
        return totals

    first, second = HostThread(host, "first"), HostThread(host, "second")
    futures = first.submit(lambda group: sums(group, 1)), second.submit(lambda group: sums(group, 2))
    return [sums(host, 0), *(future.result() for future in futures)]


def test_threads_do_not_take_each_others_messages():
    assert run_ranks(4, three_threads) == [[[4] * 20, [40] * 20, [400] * 20]] * 4
