"""Trains a language model: the same command as `megalm pretrain`."""

from megalm.cli.main import run

if __name__ == "__main__":
    run("pretrain")
