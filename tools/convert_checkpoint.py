"""Writes a checkpoint as a Hugging Face folder: the same command as `megalm export`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.
    from megalm.cli.main import run

    run("export")
