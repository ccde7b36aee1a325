"""Tokenizes text into .bin/.idx: the same command as `megalm preprocess`."""

import sys
from pathlib import Path

if __name__ == "__main__":
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # So that it runs from a bare checkout.
    from megalm.cli.main import run

    run("preprocess")
