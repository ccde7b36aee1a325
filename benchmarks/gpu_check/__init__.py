"""`make gpu-check`. Each part is a program that prints Markdown, and `--cpu` shrinks it to run without a GPU."""

import sys


def on_cpu() -> bool:
    return "--cpu" in sys.argv
