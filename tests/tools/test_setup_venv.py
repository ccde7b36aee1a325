import importlib.metadata
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from packaging.specifiers import SpecifierSet

from tools import setup_venv

ROOT = Path(__file__).resolve().parents[2]


@pytest.mark.parametrize("version", ["2.9.1", "2.11.0", "2.11.0+cu128", "2.11.0a0+ab", "2.12.0.dev1", "2.11", "3.0.0"])
def test_recent_agrees_with_pip(version):
    assert setup_venv.recent(version) == SpecifierSet(">=2.11").contains(version, prereleases=True)


@pytest.mark.parametrize(
    ("gpu", "offered", "expected"),
    [(False, True, "+cpu"), (False, False, ""), (True, True, ",!={version}+cpu"), (True, False, "")],
)
def test_the_build_of_torch_suits_the_machine(monkeypatch, gpu, offered, expected):
    calls = []
    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(sys, "platform", "linux")
    monkeypatch.setattr(setup_venv, "has_gpu", lambda: gpu)
    monkeypatch.setattr(setup_venv, "pip", lambda *words, silent=False: calls.append(words) or offered or not silent)
    setup_venv.install_torch()
    version = (ROOT / "constraints.txt").read_text().split("torch==")[1].split()[0]
    assert calls[-1][-1] == f"torch=={version}" + expected.format(version=version)


@pytest.mark.slow
def test_an_installed_torch_is_shared_and_gets_a_torchrun(tmp_path, monkeypatch):
    (folder := tmp_path / "with spaces").mkdir()
    monkeypatch.chdir(folder)
    setup_venv.create(["no-such-python", sys.executable])
    assert setup_venv.describe(setup_venv.PYTHON)["torch"] == importlib.metadata.version("torch")
    setup_venv.add_command("torchrun", setup_venv.COMMANDS["torchrun"])
    assert "--nproc-per-node" in subprocess.check_output([folder / ".venv/bin/torchrun", "--help"], text=True)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
def test_make_says_when_there_is_no_python(tmp_path):
    for name in ("Makefile", "pyproject.toml", "setup.py", "constraints.txt"):
        shutil.copy(ROOT / name, tmp_path)
    made = subprocess.run(["make", "demo", "PYTHON=/no such/python"], cwd=tmp_path, capture_output=True, text=True)
    assert made.returncode and "no Python 3.11 or later among: /no such/python" in made.stderr
    assert not (tmp_path / ".venv").exists()
