"""Writes a checkpoint as a Hugging Face folder: the same command as `megalm export`."""

from megalm.cli.main import run

if __name__ == "__main__":
    run("export")
