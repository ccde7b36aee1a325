"""Creates .venv and installs the checkout into it: `setup_venv.py EXTRA PYTHON...`, run by the Makefile.

It needs only the standard library. Packages come from wherever pip is configured to look.
"""

import json
import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

VENV = Path(".venv")
PYTHON = str(VENV / "bin" / "python")

# pip creates no console scripts in .venv for packages shared from another environment, so add_command writes these.
COMMANDS = {"torchrun": "torch.distributed.run:main", "lint-imports": "importlinter.cli:lint_imports_command"}

DESCRIBE = """
import importlib.metadata, importlib.util, json, sys, sysconfig
torch = next(iter(importlib.metadata.distributions(name="torch")), None)
print(json.dumps({
    "path": sys.executable,
    "usable": sys.version_info >= (3, 11) and importlib.util.find_spec("ensurepip") is not None,
    "site": sysconfig.get_path("purelib"),
    "torch": torch and torch.version,
    "torch_site": torch and str(torch.locate_file("")),
}))
"""


def main(extra: str, candidates: Sequence[str]) -> None:
    if not (describe(PYTHON) and (VENV / "bin" / "pip").exists()):
        create(candidates)
    if not recent(describe(PYTHON).get("torch")):
        install_torch()
    # Pinning torch to the installed version stops any other package from replacing it.
    constraint = VENV / "torch.txt"
    pins = re.sub(r"(?m)^torch==.*", f"torch=={describe(PYTHON)['torch']}", Path("constraints.txt").read_text())
    constraint.write_text(pins)
    if not pip("--constraint", str(constraint), "--editable", f".[{extra}]"):
        sys.exit("error: pip could not install the packages; its reason is above.")
    for name, target in COMMANDS.items():
        add_command(name, target)
    sees_gpu = [PYTHON, "-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"]
    if has_gpu() and subprocess.run(sees_gpu, check=False).returncode:
        print("warning: this torch cannot use the machine's GPU. Install a build for it and its driver into .venv.")


def create(candidates: Sequence[str]) -> None:
    """Create .venv from the first Python that has a recent torch, and share that torch; else from the first usable."""
    usable = [python for python in map(describe, candidates) if python.get("usable")]
    if not usable:
        sys.exit("error: this Python cannot create environments. Install its venv package (python3-venv on Debian).")
    base = next((python for python in usable if recent(python["torch"])), usable[0])
    print(f"Creating {VENV} from {base['path']}", flush=True)
    if subprocess.run([base["path"], "-m", "venv", str(VENV)], check=False).returncode:
        sys.exit(f"error: could not create {VENV}. Remove it and try again.")
    if recent(base["torch"]):
        print(f"Reusing torch {base['torch']} in {base['torch_site']}", flush=True)
        # --system-site-packages would miss a torch that is itself in a virtual environment.
        shared = f"import site; site.addsitedir({base['torch_site']!a})\n"
        Path(describe(PYTHON)["site"], "shared-torch.pth").write_text(shared)


def install_torch() -> None:
    pin = next(line for line in Path("constraints.txt").read_text().splitlines() if line.startswith("torch=="))
    if sys.platform == "linux":
        # The plain Linux build brings gigabytes of CUDA, so first try the CPU or GPU build that suits the machine.
        preferred = f"{pin},!={pin.removeprefix('torch==')}+cpu" if has_gpu() else f"{pin}+cpu"
        print(f"Looking for {preferred}", flush=True)
        if pip("--dry-run", "--no-deps", "--retries", "0", "--timeout", "15", preferred, silent=True):
            pin = preferred
    if not pip("--constraint", "constraints.txt", pin):
        sys.exit(f"error: pip could not install {pin}. Install any torch of 2.11 or later into {VENV} and try again.")


def describe(python: str) -> dict[str, Any]:
    """What the DESCRIBE script reports about an interpreter, or {} if the interpreter is missing or fails."""
    try:
        answer = subprocess.run([python, "-c", DESCRIBE], capture_output=True, text=True, check=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return {}
    described: dict[str, Any] = json.loads(answer.splitlines()[-1])
    return described


def recent(version: str | None) -> bool:
    """Whether a version meets `torch>=2.11`, which a pre-release of 2.11.0 does not."""
    found = re.match(r"(\d+)\.(\d+)(?:\.(\d+))?(a|b|rc|\.dev)?", version or "")
    return found is not None and (int(found[1]), int(found[2]), int(found[3] or 0), not found[4]) >= (2, 11, 0, True)


def has_gpu() -> bool:
    return any(map(os.path.exists, ("/dev/nvidiactl", "/dev/kfd", "/usr/lib/wsl/lib/libcuda.so")))


def pip(*arguments: str, silent: bool = False) -> bool:
    command = [PYTHON, "-m", "pip", "install", "--disable-pip-version-check", *arguments]
    return subprocess.run(command, capture_output=silent, check=False).returncode == 0


def add_command(name: str, target: str) -> None:
    path = VENV / "bin" / name
    module, function = target.split(":")
    if not path.exists():
        call = f'import sys; from {module} import {function}; sys.argv[0] = "{name}"; sys.exit({function}())'
        path.write_text(f'#!/bin/sh\nexec "$(dirname "$0")/python" -P -c \'{call}\' "$@"\n')
        path.chmod(0o755)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2:])
