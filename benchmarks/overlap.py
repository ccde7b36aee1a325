"""How much communication is exposed on a slow link between two ranks, beside the first release."""

import json
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Collection, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch.distributed as dist

from benchmarks.compare import Side, race, table
from benchmarks.release import COMMIT, megalm_steps_in, unpacked_release
from benchmarks.slow_link import TRAFFIC, SlowLink
from benchmarks.workloads import Workload, llama_sizes, saved

# Llama 3 8B at an eighth of its width and a quarter of its depth.
WORKLOAD = Workload("Llama", "llama", llama_sizes(8, 512, 1792, 8, 2, 4096), batch=4, length=256)
LINK_SHARE = 0.28  # The link's busy time, as a share of an undelayed step. That is about a quarter of a delayed step.


class Case(NamedTuple):
    flags: str
    slowed: Collection[str] = tuple(TRAFFIC)
    workload: Workload = WORKLOAD


CASES = {
    "tp": Case("--tp 2 --sequence-parallel"),
    "dp": Case("--dp 2"),
    "pp": Case("--pp 2 --micro-batch-size 1"),
    # CP ranks also reduce their gradients, once a step. That would swamp the all-to-alls here, and is DP's row.
    "cp": Case("--cp 2", ["all_to_all_single"], replace(WORKLOAD, batch=1, length=1024)),
    # The release has no ring, and runs Ulysses for these flags.
    "ring": Case("--cp 2 --cp-comm-type p2p", ["all_to_all_single"], replace(WORKLOAD, batch=1, length=1024)),
}


class Round(NamedTuple):
    """One rank's seconds in an undelayed step and in the delayed step after it."""

    undelayed: float
    delayed: float
    busy: float
    exposed: float


def rounds(checkout: str | None, case: Case, weights: str, folder: Path) -> Iterator[float]:
    """Yields the first loss, and then logs a `Round` for each call. The first side to run sets the bandwidth."""
    link = SlowLink(folder, case.slowed)
    steps = megalm_steps_in(checkout, case.workload, weights, case.flags)

    def step(seconds_per_byte: float) -> tuple[float, int]:
        link.seconds_per_byte = seconds_per_byte
        link.carried = 0
        link.exposed = 0.0
        start = time.perf_counter()
        next(steps)
        return time.perf_counter() - start, link.carried

    loss = next(steps)
    setting = folder.parent / "seconds_per_byte"
    seconds, carried = min(step(0.0), step(0.0))
    if link.rank == 0 and not setting.exists():
        setting.write_text(str(LINK_SHARE * seconds / carried))
    dist.barrier()
    seconds_per_byte = float(setting.read_text())
    while True:
        yield loss
        undelayed, _ = step(0.0)
        delayed, carried = step(seconds_per_byte)
        with open(folder / f"rank{link.rank}.jsonl", "a") as log:
            print(json.dumps(Round(undelayed, delayed, carried * seconds_per_byte, link.exposed)), file=log)


def _logged(folder: Path) -> list[Round]:
    """Each round, as the mean over the ranks."""
    ranks = [map(json.loads, path.read_text().splitlines()) for path in folder.glob("rank*.jsonl")]
    return [Round(*map(statistics.mean, zip(*both, strict=True))) for both in zip(*ranks, strict=True)]


def rows_for(case: Case, release: str, repeats: int) -> Iterator[list[str]]:
    with saved(case.workload) as weights, tempfile.TemporaryDirectory() as shared:
        checkouts = {COMMIT: release, "now": None}
        folders = {name: Path(tempfile.mkdtemp(dir=shared)) for name in checkouts}
        sides = [Side(f"megalm {name}", rounds, (checkouts[name], case, weights, folders[name]), 2) for name in folders]
        race(sides, repeats, 1e-5)
        results = {name: _logged(folder) for name, folder in folders.items()}
    for name, logged in results.items():
        median = Round(*map(statistics.median, zip(*logged, strict=True)))
        added = statistics.median(each.delayed - each.undelayed for each in logged)
        ratios = [ours.exposed / theirs.exposed for ours, theirs in zip(logged, results[COMMIT], strict=True)]
        yield [
            f"`{case.flags}`",
            name,
            f"{1e3 * median.delayed:,.0f}",
            f"{1e3 * added:,.0f}",
            f"{median.busy / median.delayed:.0%}",
            f"{1e3 * median.exposed:,.0f}",
            "" if name == COMMIT else f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})",
        ]


def run(names: Collection[str] = tuple(CASES), repeats: int = 7) -> str:
    os.environ.update(CUDA_VISIBLE_DEVICES="")
    header = ["Layout", "Code", "Step, ms", "Added by the delay", "Link busy", "Exposed, ms", f"Exposed / {COMMIT}'s"]
    with unpacked_release() as release:
        return table(header, [row for name in names for row in rows_for(CASES[name], release, repeats)])


if __name__ == "__main__":
    print(run(sys.argv[1:] or tuple(CASES)))
