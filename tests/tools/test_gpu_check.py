"""`make gpu-check` without a GPU: its scheduling on stand-in parts, and its real parts shrunken."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from benchmarks.gpu_check import __main__ as check
from benchmarks.gpu_check import tasks
from benchmarks.gpu_check.__main__ import Part
from megalm.cli.main import COMMANDS

ROOT = Path(__file__).parents[2]


def python(name, code, seconds=60, **options):
    return Part(name, ("-c", f"import os, signal, time\n{code}"), seconds, **options)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs parts, and gives their verdicts' first words and the report."""
    monkeypatch.chdir(tmp_path)

    def run(*parts, seconds=200):
        results = check.run_parts(
            parts, time.monotonic() + check.GRACE_SECONDS + seconds, tmp_path / "report", "A GPU."
        )
        return {result.name: result.verdict.split()[0] for result in results}, (tmp_path / "report").read_text()

    return run


def test_a_failure_stops_nothing_and_each_part_finds_the_report_of_those_before(run):
    verdicts, report = run(
        python("first", "print('a log\\n| a | table |\\nMFU 50%')"),
        python("broken", "assert 'first: passed' in open('report').read(); 1 / 0"),
        python("lacking", "", packages=("no_such_package",)),
        python("last", ""),
    )
    assert verdicts == {"first": "passed", "broken": "FAILED", "lacking": "NOT", "last": "passed"}
    assert "    a log\n\n| a | table |\n\n    MFU 50%" in report and "no_such_package not installed" in report
    assert report.index(" s. MFU 50%") < report.index("ZeroDivisionError") < report.index("## first")


def test_parts_that_are_not_timed_run_at_the_same_time_and_others_alone(run):
    meet = "open('{}', 'w')\nwhile not os.path.exists('{}'): time.sleep(0.01)"
    together = [python(own, meet.format(own, other), timed=False) for own, other in ("ab", "ba")]
    alone = python("alone", "time.sleep(0.2); assert not os.path.exists('a')")
    assert set(run(alone, *together)[0].values()) == {"passed"}


@pytest.mark.slow
def test_a_part_that_runs_out_of_time_keeps_its_output_and_leaves_no_process(run, tmp_path, monkeypatch):
    monkeypatch.setattr(check, "GRACE_SECONDS", 5)
    (tmp_path / "test_two.py").write_text(
        "import time\ndef test_a(): assert 6 * 7 == 41\ndef test_b(): time.sleep(600)"
    )
    tests = Part("tests", ("-m", "pytest", "-p", "no:cacheprovider", "test_two.py"), 60, timed=False)
    deaf = "signal.signal(signal.SIGINT, signal.SIG_IGN); print('so far', os.fork() or ''); time.sleep(600)"
    verdicts, report = run(tests, python("deaf", deaf, timed=False), python("late", ""), seconds=15)
    assert verdicts == {"tests": "STOPPED", "deaf": "STOPPED", "late": "NOT"}
    assert "assert (6 * 7) == 41" in report and "no time was left" in report
    (child,) = {
        word for line in report.splitlines() if "so far" in line for word in line.split()[-1:] if word.isdecimal()
    }
    status = subprocess.run(["ps", "-o", "stat=", "-p", child], capture_output=True, text=True, check=False)
    assert status.stdout.strip()[:1] in ("", "Z")


def test_a_signal_ends_the_check_with_its_report_complete(run):
    stop = python("stopped", f"print('so far'); os.kill({os.getpid()}, signal.SIGTERM); time.sleep(600)")
    handler = signal.getsignal(signal.SIGTERM)
    verdicts, report = run(stop, python("late", ""))
    assert verdicts == {"stopped": "STOPPED", "late": "NOT"} and "so far" in report and "interrupted" in report
    assert signal.getsignal(signal.SIGTERM) is handler


def test_spare_time_is_shared_and_short_time_goes_to_the_first_parts(run, monkeypatch):
    given = []
    monkeypatch.setattr(check, "run_together", lambda parts, seconds, signals: given.append(round(seconds, -1)) or [])
    for seconds in (800, 200):
        run(python("a", "", 100), python("b", "", 300), seconds=seconds)
    assert given == [200, 800, 100, 200]


def test_the_default_parts_fit_ten_minutes_with_mfu_first_and_cover_every_task():
    rounds = check.in_rounds([part for part in check.parts_for(cpu=False) if part.default])
    assert [part.name for part in rounds[0]] == ["mfu"]
    assert sum(max(part.seconds for part in parts) for parts in rounds) + check.GRACE_SECONDS < 570
    every_task = {name for name, command in COMMANDS.items() if command.kind in ("training", "inference")}
    assert {*tasks.TRAINING, *tasks.INFERENCE} == every_task


@pytest.mark.parametrize(
    ("words", "cause"), [("speed", "Use mfu, nccl"), ("--seconds 5", "above 10"), ("--output .", "Name a file")]
)
def test_bad_arguments_are_refused(capsys, words, cause):
    with pytest.raises(SystemExit, match="2"):
        check.main(words.split())
    assert cause in capsys.readouterr().err


@pytest.mark.slow
def test_the_files_given_to_pytest_hold_every_gpu_test(monkeypatch):
    monkeypatch.chdir(ROOT)
    command = [sys.executable, "-m", "pytest", "--collect-only", "-q", "-m", "gpu"]
    lines = subprocess.run(command, capture_output=True, text=True, check=True).stdout.splitlines()
    files = {line.partition("::")[0] for line in lines if "::" in line}
    assert files and files <= set(check.pytest_arguments())


@pytest.mark.slow
@pytest.mark.timeout(600)
def test_every_part_runs_shrunken_without_the_packages_that_gpu_machines_often_lack(tmp_path):
    lacking = ["xopen", "deepspeed", "datasets", "zstandard", "wandb", "trl"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({lacking}))")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), str(ROOT / "kernels")])}
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--cpu", "--output", tmp_path / "report.md"]
    run = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, check=False)
    assert run.returncode == 0, run.stdout + run.stderr
    report = (tmp_path / "report.md").read_text()
    assert run.stdout.startswith("\n## mfu: passed") and "MFU " in report.partition("\n## ")[0]
    for figure in ("| tp | reduce-scatter |", "| 16 documents | megalm's choice |", "| 256 | no |", "| ppo | loss "):
        assert figure in report
