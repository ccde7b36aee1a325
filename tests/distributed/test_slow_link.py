"""The benchmark's simulated link, on clocks that move only by sleeping."""

from unittest import mock

import torch
import torch.distributed as dist

from benchmarks.slow_link import SlowLink
from megalm.distributed.collectives import all_gather, receive, reduce_scatter, send
from megalm.distributed.mesh import Group
from support.ranks import run_ranks


class Clock:
    now = 0.0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds


def timeline(folder):
    """The clock and the exposed seconds after each wait."""
    link, clock, group = SlowLink(folder), Clock(), Group((0, 1), dist.get_rank(), dist.group.WORLD)
    second = torch.zeros(1024)  # The link needs one second for this.
    link.seconds_per_byte = 1 / second.nbytes
    times = []

    def wait(pending):
        pending.wait()
        times.append((clock.now, link.exposed))

    with mock.patch("benchmarks.slow_link.time", clock):
        clock.sleep(5 * group.rank)  # Nothing starts until the late rank has posted.
        first, queued = all_gather(second, group), reduce_scatter(second.repeat(6), group)
        wait(first)
        clock.sleep(2)  # Computation hides two of the next three seconds.
        wait(queued)
        peer = 1 - group.rank
        for pending in (send(second, group, peer), receive(second.clone(), group, peer)):  # Both ways at once.
            wait(pending)
    return times


def test_transfers_queue_and_take_time_in_proportion_to_their_bytes(tmp_path):
    for times in run_ranks(2, timeline, tmp_path):
        assert times == [(6, 1), (9, 2), (10, 3), (10, 3)]
