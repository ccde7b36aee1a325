"""Which ranks the stall report counts as waiting. gloo's flight recorder has the format of NCCL's, and stands in."""

import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from megalm.distributed.host import HostThread, host_barrier
from megalm.distributed.mesh import host_group
from megalm.launch import watchdog
from megalm.launch.environment import Ranks
from megalm.launch.watchdog import Watchdog, _collectives_issued, _wait_state
from support.ranks import run_ranks


def seen_waiting(expected, block, release=lambda: None):
    """What the watchdog's thread makes of a main thread that is in `block`, once that has had time to get there."""

    def look():
        deadline = time.monotonic() + 10
        time.sleep(0.1)
        while _wait_state()[0] != expected and time.monotonic() < deadline:
            time.sleep(0.02)
        waiting = _wait_state()[0]
        release()
        return waiting

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(look)
        block(answer)
        return answer.result()


def launch_kernels(answer):
    while not answer.done():
        time.sleep(0.01)


def behind_a_collective():
    c10d, store = torch._C._distributed_c10d, dist.distributed_c10d._get_default_store()
    c10d._dump_nccl_trace_json = c10d._dump_fr_trace_json
    dist.all_reduce(torch.ones(1))
    if dist.get_rank():
        waiting = seen_waiting(False, launch_kernels)
        store.wait(["looked"])
        dist.all_reduce(torch.ones(1))
        return waiting
    work = dist.all_reduce(torch.ones(1), async_op=True)
    waiting = seen_waiting(True, launch_kernels)
    store.set("looked", "")
    work.wait()
    return waiting


def test_a_rank_that_blocks_after_an_unfinished_collective_is_waiting():
    assert run_ranks(2, behind_a_collective) == [True, False]


def with_a_collective_in_the_background():
    host, store = host_group(2, None), dist.distributed_c10d._get_default_store()
    before = _collectives_issued()
    host_barrier(host)
    assert _collectives_issued() > before
    thread = HostThread(host, "loader")
    if host.rank:
        store.wait(["looked"])
        return thread.submit(host_barrier).result()
    barrier = thread.submit(host_barrier)
    busy = seen_waiting(False, launch_kernels)
    assert threading.active_count() > 1 and not barrier.done()
    return busy, seen_waiting(True, lambda _: barrier.result(), lambda: store.set("looked", ""))


def test_a_background_collective_counts_only_while_the_main_thread_waits_for_it():
    assert run_ranks(2, with_a_collective_in_the_background)[0] == (False, True)


def stalled_in_syncs(returns):
    """Whether a rank is stalled whose every sampled moment is a sync, as under CUDA graphs. It has no collectives."""
    watchdog._wait_state = lambda: (True, "")
    watchdog.CLOSE_LOOK_SECONDS = 10 if returns else 0.05
    dog = Watchdog(dist.HashStore(), Ranks(0, 1, 0, 1), timedelta(seconds=100))
    dog.collectives = _collectives_issued()
    dog.last_check = dog.last_progress = time.monotonic() - 101
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(lambda: time.sleep(0.5) or dog.stalled())
        while returns and not answer.done():
            time.sleep(0.02)
            time.sleep(0.002)
        return answer.result()


@pytest.mark.parametrize("returns", [True, False])
def test_a_rank_whose_syncs_return_is_not_stalled(returns):
    assert run_ranks(1, stalled_in_syncs, returns) == [not returns]
