"""This machine, measured by ranks that it starts. They load torch; this process does not."""

import json
import os
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

from megalm.errors import UserError
from megalm.launch.cpu import usable_cores
from megalm.launch.devices import Devices
from megalm.launch.start import launch
from megalm.plan.machine import Machine, machine_of
from megalm.report.devices import recognise

MOST_RANKS = 8  # More than these are not started: their figures are scaled from these ranks'.


def local_machine(devices: Devices, ranks: int, precision: str) -> Machine:
    """The ranks measure all at once, so each sees only its share of the cores and of the memory's bandwidth."""
    started, gpu = min(ranks, MOST_RANKS), devices.kind == "cuda"
    with tempfile.TemporaryDirectory(prefix="megalm-plan-") as folder:
        path = Path(folder, "rates.json")
        if launch(started, devices, 5.0, _measure, precision, path):
            raise UserError("this machine could not be measured. Name a GPU in --device.")
        found = json.loads(path.read_text())
    name, memory, itemsize = found.pop("name"), found.pop("memory"), 4 if precision == "float32" else 2
    if gpu:
        listed = recognise(name)
        peak = machine_of(listed, itemsize, ranks).peak if listed else found["matmul"]
        return Machine(name, True, itemsize, memory, peak, **found)
    machine, share = Machine(name, False, itemsize, _memory() / ranks, found["matmul"], **found), started / ranks
    rates = {rate: getattr(machine, rate) * share for rate in ("peak", "matmul", "attention", "bandwidth")}
    links = {collective: rate * share for collective, rate in machine.links.items()}
    return replace(machine, **rates, links=links, crowding=max(1.0, ranks / usable_cores()))


def _measure(device: Any, precision: str, path: Path) -> None:
    from megalm.plan.measure import measure

    measure(device, precision, path)


def _memory() -> int:
    installed, limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"), Path("/sys/fs/cgroup/memory.max")
    allowed = limit.read_text().strip() if limit.exists() else ""
    return min(installed, int(allowed)) if allowed.isdecimal() else installed
