import signal
from pathlib import Path

import pytest

# A shell's background jobs start with Ctrl-C ignored, and the processes of the tests that send it would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture(scope="session")
def shared():
    """The folder of files that other tools wrote, beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("../shared is not here")
    return folder
