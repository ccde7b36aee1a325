"""The recipes' own sbatch files, with programs that only take notes."""

import os
import shlex
import signal
import subprocess
from pathlib import Path

import pytest

from megalm.cli.parser import parse
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.rater.config import RaterSettings
from megalm.tasks.reward.config import RewardSettings
from megalm.tasks.rl.ppo.config import PpoSettings
from megalm.tasks.sft.config import SftSettings

ROOT = Path(__file__).resolve().parents[2]
SETTINGS = dict(pretrain=PretrainSettings, sft=SftSettings, reward=RewardSettings, rater=RaterSettings, ppo=PpoSettings)


def started(script, folder, body):
    (folder / "megalm").write_text(f"#!/bin/bash\n{body}\n")
    (folder / "megalm").chmod(0o755)
    variables = {"PATH": f"{folder}:{os.defpath}", "SLURM_ARRAY_TASK_ID": "1", "SLURM_JOB_ID": "7"}
    variables["SLURM_ARRAY_JOB_ID"] = "7"
    command = ["bash", script, "--wandb-project", "a b"]
    return subprocess.Popen(command, env=variables, stdout=subprocess.PIPE, text=True)


@pytest.mark.parametrize("script", sorted(ROOT.glob("configs/slurm/*.sbatch")), ids=lambda path: path.stem)
def test_each_command_parses_and_saves(script, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    lines = started(script, tmp_path, 'printf "%q " "$@"; echo').communicate()[0].splitlines()
    assert len(lines) == (3 if script.stem == "tldr" else 1)
    for words in map(shlex.split, lines):
        task, *flags = words[words.index("megalm") + 1 :]
        settings = parse(SETTINGS[task], flags, task, "")
        assert words[0] == "requeue" and settings.reports.wandb_project == "a b"
        assert settings.saving.save and settings.export.export_to


@pytest.mark.parametrize("script", sorted(ROOT.glob("configs/slurm/*.sbatch")), ids=lambda path: path.stem)
def test_torchrun_gets_time_to_save(script, tmp_path):
    assert set(started(script, tmp_path, "echo $TORCH_ELASTIC_SHUTDOWN_TIMEOUT").communicate()[0].split()) == {"1800"}


@pytest.mark.parametrize(("status", "then"), [(75, []), (0, ["requeue 7_1\n"])])
def test_a_warned_stage_is_waited_for_and_the_next_starts_only_after_a_requeue(tmp_path, status, then):
    (tmp_path / "scontrol").write_text('#!/bin/bash\necho "$@"\n')
    (tmp_path / "scontrol").chmod(0o755)
    body = f'[ $5 = sft ] || exec echo; trap "sleep 0.1; exit {status}" USR1; sleep 1; echo'
    body += "; for _ in {1..500}; do sleep 0.02; done"
    job = started(ROOT / "configs/slurm/tldr.sbatch", tmp_path, body)
    job.stdout.readline()
    job.send_signal(signal.SIGUSR1)
    assert (job.stdout.readlines(), job.wait()) == (then, 75)
