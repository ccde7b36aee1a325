"""Follows each page from top to bottom, in a folder of stand-ins and with no network."""

import importlib
import io
import math
import re
import shlex
import subprocess
import sys
from contextlib import nullcontext, redirect_stdout
from pathlib import Path

import pytest

import megalm.tasks
from megalm.cli.main import COMMANDS, Command, main
from megalm.cli.parser import parse
from megalm.compat import run as compat
from megalm.config.flags import flag_values, flags_of
from support.compat import isolate, program
from support.manual import PAGES, ours_in, steps_of
from support.manual_files import copy_for, write_stand_ins
from support.manual_steps import appended_to, filled
from support.ranks import run_ranks
from tools.flag_reference import grammar

pytestmark = pytest.mark.slow

TASK_FILE = re.compile(r"# megalm/tasks/(\S+\.py)\n")  # A block that starts so is a file of a new task.
COMMAND_LINE = re.compile(r'"\w+": Command\(')
PRELOAD = ("megalm.training.trainer", "megalm.cli.train")


def is_run(step):
    return step.language == "python" or (step.language == "sh" and appended_to(step.text) is not None)


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    folder = tmp_path_factory.mktemp("stand-ins")
    write_stand_ins(folder)
    return folder


@pytest.mark.parametrize("page", [page for page in PAGES if any(map(is_run, steps_of(page)))], ids=lambda p: p.name)
def test_the_page_can_be_followed(page, stand_ins, tmp_path, monkeypatch):
    copy_for(page, stand_ins, tmp_path)
    isolate(monkeypatch, tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(megalm.tasks, "__path__", [*megalm.tasks.__path__, str(tmp_path)])
    for step in filter(is_run, steps_of(page)):
        print(f"\n$ {step.text}", flush=True)
        if step.language == "sh":
            assert set(run_command(step.text)) == {0}, step.text
        elif new := TASK_FILE.match(step.text):
            Path(new[1]).parent.mkdir(exist_ok=True)
            Path(new[1]).write_text(step.text)
        elif COMMAND_LINE.match(step.text):
            ((name, command),) = eval(f"{{{step.text}}}", {"Command": Command}).items()
            monkeypatch.setitem(COMMANDS, name, command)
            importlib.invalidate_caches()
            assert main([name, "--print-config"]) == main(["submit", "--dry-run", name]) == 0
        else:
            exec(compile(step.text, page.name, "exec"), {})


def run_command(text):
    """Each process's exit status."""
    if ours_in(text) is None:
        return [subprocess.run(["bash", "-ec", text]).returncode]
    command, words = ours_in(filled(text))
    words += shlex.split(appended_to(text))
    if world := ranks_for(command, words):
        if {"--zero-stage", "--deepspeed_config", "--config"} & set(words):
            pytest.importorskip("deepspeed")
        return run_ranks(world, on_a_rank, [*command.split(), *words], dict(COMMANDS), preload=PRELOAD)
    output = text.partition(" > ")[2]
    with open(output, "w") if output else nullcontext(sys.stdout) as file, redirect_stdout(file):
        if command.startswith("compat."):
            return [compat.main(program(command.removeprefix("compat.")), words)]
        return [main([*command.split(), *words])]


def ranks_for(command, words):
    """How many ranks the command would start. The tests' own start much sooner, and it takes them as a launcher's."""
    importlib.invalidate_caches()
    if command == "verify" and words[0] in COMMANDS:
        command, *words = words
    settings = grammar(command)[0] if command in COMMANDS else None
    if settings is None or command == "plan" or "--print-config" in words:
        return 0
    if "dp" not in {flag.name for flag in flags_of(settings)}:
        return 0
    values = flag_values(parse(settings, words, command, ""))
    stage = math.prod(values.get(axis) or 1 for axis in ("tp", "cp", "dp"))
    return math.lcm(stage, values.get("ep") or 1) * (values.get("pp") or 1)  # DP grows to fit EP.


def on_a_rank(words, commands):
    from megalm import hub

    hub._snapshot = lambda name, patterns: pytest.fail(f"{name} needs a stand-in in support/manual_files.py")
    COMMANDS.update(commands)
    sys.stdin = io.TextIOWrapper(io.BufferedReader(io.BytesIO(b"Hello.\n")))  # What `megalm chat` is told.
    megalm.tasks.__path__.append(str(Path.cwd()))
    return main(words)
