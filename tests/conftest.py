import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# A shell's background jobs start with Ctrl-C ignored, and the processes of the tests that send it would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Property tests are seeded, and a busy machine does not fail them.
settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("seeded")


def pytest_make_parametrize_id(val, argname):
    """Keeps bytes out of test names. gzip and zip files hold the time, and all workers must collect the same names."""
    return argname if isinstance(val, bytes) else None


@pytest.fixture(scope="session")
def shared():
    """The folder of files that other tools wrote, beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("../shared is not here")
    return folder


@pytest.fixture(scope="session")
def transformers_4(tmp_path_factory):
    """The variables under which a new process imports transformers 4 and its hub client, beside today's torch."""
    folder = tmp_path_factory.mktemp("transformers-4")
    packages = ["transformers>=4.57,<5", "huggingface_hub>=0.36,<1", "tokenizers>=0.22,<=0.23.0", "requests"]
    install = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-compile", "--target", folder, *packages]
    if (done := subprocess.run(install, capture_output=True, text=True)).returncode:
        pytest.skip(f"pip cannot install transformers 4: {done.stderr.strip()[-200:]}")
    return {"PYTHONPATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))}
