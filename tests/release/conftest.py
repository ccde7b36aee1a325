import os
import shutil

import pytest

from release.frozen import RELEASES


@pytest.fixture(params=RELEASES, ids=lambda release: release.name)
def release(request):
    return request.param


@pytest.fixture
def work(release, tmp_path, monkeypatch):
    """The working folder: a copy of the release's files, with no launcher, hub or cache of the user's in reach."""
    for name in [name for name in os.environ if name.startswith(("SLURM_", "ACCELERATE_", "WANDB_", "FSDP_"))]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    folder = shutil.copytree(release / "files", tmp_path / "work")
    monkeypatch.chdir(folder)
    return folder
