from pathlib import Path

import pytest


@pytest.fixture(scope="session")
def shared():
    """The folder of files that other tools wrote, beside the checkout."""
    folder = Path(__file__).resolve().parents[2] / "shared"
    if not (folder / "data").is_dir():
        pytest.skip("../shared is not here")
    return folder
