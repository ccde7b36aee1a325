import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]


@pytest.mark.slow
@pytest.mark.parametrize("form", ["wheel", "git"])
def test_an_installed_megalm_trains_outside_the_checkout(tmp_path, form):
    """Of the last commit. pip fetches setuptools to build with."""
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    source = f"git+{ROOT.as_uri()}"
    if form == "wheel":
        subprocess.run([*PIP, "wheel", "--no-deps", "--wheel-dir", tmp_path, source], check=True)
        (source,) = tmp_path.glob("*.whl")
    subprocess.run([*PIP, "install", "--no-deps", "--target", tmp_path / "site", source], check=True)

    def run(*command):
        environment = os.environ | {"PYTHONPATH": str(tmp_path / "site")}
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    where = run(sys.executable, "-c", "import megalm, megalm_kernels as k; print(megalm.__file__, k.__file__)")
    assert where.count(str(tmp_path / "site")) == 2
    megalm = tmp_path / "site/bin/megalm"
    assert "step 2/2" in run(megalm, "pretrain", "--tp", "2", "--train-iters", "2", "--eval-iters", "1")
    assert "estimates" in run(megalm, "plan", "--gpus", "2", "--device", "H100")  # Reads the package's data file.
