"""Reads the releases that tools/freeze_release.py froze, and runs today's command line on their files.

These tests reach megalm only as a user does, so that moving or renaming its code never means editing them.
"""

import functools
import io
import json
import math
import os
import re
import runpy
import shlex
import sys
from contextlib import redirect_stdout
from pathlib import Path
from unittest import mock

import pytest

from megalm.cli.main import main
from support.ranks import run_ranks

ROOT = Path(__file__).resolve().parents[2]
RELEASES = sorted(path.parent for path in Path(__file__).parent.glob("*/writes.json"))
TOLERANCE = 1e-5
_imported_by_ranks = []  # Importing takes a rank longer than training, so later ranks get these modules preloaded.


@functools.cache
def recorded(release, name):
    return json.loads((release / f"{name}.json").read_text())


def each_recorded(name, keys=list):
    """Parametrizes a test by `release`, and by the `key` of each entry in that release's NAME.json."""
    cases = [(release, key) for release in RELEASES for key in keys(recorded(release, name))]
    return pytest.mark.parametrize(("release", "key"), cases, ids=lambda part: getattr(part, "name", part)[:48])


def run_here(command):
    """The exit status and the output of `python -m COMMAND`, in this process. Not for commands that start ranks."""
    module, *words = shlex.split(command)
    with redirect_stdout(io.StringIO()) as printed, mock.patch.dict(os.environ, COLUMNS="10000"):
        try:
            if module == "megalm":
                status = main(words)
            else:
                with mock.patch.object(sys, "argv", [module, *words]), mock.patch.dict(sys.modules):
                    sys.modules.pop(module, None)  # runpy warns if another test has imported it.
                    runpy.run_module(module, run_name="__main__")
                status = 0
        except SystemExit as stop:
            status = stop.code or 0
    return status, printed.getvalue()


def output_of(command):
    status, printed = run_here(command)
    assert status == 0, printed
    return printed


def run_on_ranks(command):
    """Like `run_here`, on as many ranks as the command's layout has. The output is the first rank's."""
    world = math.prod(map(int, re.findall(r"--(?:tp|pp|cp|dp) (\d+)", command)))
    preload = ["deepspeed"] if "--zero-stage" in command else []
    results = run_ranks(world, _run_rank, command, preload=[*preload, *_imported_by_ranks])
    statuses, outputs, imported = zip(*results, strict=True)
    _imported_by_ranks[:] = imported[0]
    return max(statuses), outputs[0]


def _run_rank(command):
    return *run_here(command), [name for name in sys.modules if name.startswith("megalm")]


def succeed_on_ranks(command):
    status, printed = run_on_ranks(command)
    assert status == 0, printed
    return printed


def differences(old, new, same_value=lambda path, old, new: old == new, path=()):
    """Yields a line for each field of `old` that `new` has lost or changed. New fields are allowed."""
    where = ".".join(map(str, path))
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old:
            if key in new:
                yield from differences(old[key], new[key], same_value, (*path, key))
            else:
                yield f"{where}.{key} is gone"
    elif isinstance(old, list) and isinstance(new, list) and len(old) == len(new):
        for number, pair in enumerate(zip(old, new, strict=True)):
            yield from differences(*pair, same_value, (*path, number))
    elif not same_value(path, old, new):
        yield f"{where} was {old!r}, and is now {new!r}"


def same_result(path, old, new):
    """Equal to within TOLERANCE, which is relative only for figures above any loss, such as a perplexity."""
    if isinstance(old, float) and isinstance(new, int | float):
        return abs(old - new) <= TOLERANCE * (abs(old) if abs(old) > 10 else 1)
    return old == new
