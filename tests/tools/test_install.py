import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
PIP = [sys.executable, "-m", "pip", "--quiet"]
EXAMPLES_ON_TWO_LAYOUTS = """
import json
import megalm

flags = dict(loss_function="examples/focal_loss.py:focal_loss", callbacks="examples/early_stopping.py:EarlyStopping")
flags |= dict(lr=0, train_iters=9, eval_interval=1, eval_iters=1, log_interval=1, global_batch_size=4)
runs = [megalm.run("pretrain", **flags, tp=size, pp=size, save=f"run-{size}").metrics for size in (1, 2)]
kept = ("step", "loss", "custom_loss", "grad_norm", "eval_loss", "eval_best_loss")
with open("results.json", "w") as file:
    json.dump([[{name: line[name] for name in kept if name in line} for line in run] for run in runs], file)
"""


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
    if form == "git":
        return
    assert (tmp_path / "site/megalm/py.typed").is_file()
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    (tmp_path / "script.py").write_text(EXAMPLES_ON_TWO_LAYOUTS)
    run(sys.executable, "script.py")
    alone, parallel = json.loads((tmp_path / "results.json").read_text())
    assert parallel == [pytest.approx(record, rel=1e-5) for record in alone]
    assert alone[-1]["step"] == 3 and alone[-1]["eval_best_loss"] == alone[1]["eval_loss"]  # It stopped early.
    assert alone[0]["custom_loss"] < alone[0]["loss"]
