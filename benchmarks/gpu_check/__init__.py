"""`make gpu-check`. Each part is a program that prints its figures, and `--cpu` shrinks it to run without a GPU."""

import sys

TINY = "--num-layers 2 --hidden-size 32 --ffn-hidden-size 64 --num-attention-heads 4 --num-query-groups 2"


def on_cpu() -> bool:
    return "--cpu" in sys.argv


def llama_1b() -> tuple[str, int]:
    """The flags of a Llama of 1.2B parameters, and its vocabulary size."""
    vocabulary = 256 if on_cpu() else 128256
    flags = f"--config configs/llama-1b.yaml --vocab-size {vocabulary}"
    return f"{flags} {TINY} --seq-length 32 --cpu" if on_cpu() else flags, vocabulary
