"""`megalm COMMAND`: finds the command, and turns its errors into one line and an exit status."""

import difflib
import importlib
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from megalm.errors import UserError
from megalm.launch.slurm.options import TASKS

# Each module has `main(words)`, and is imported only when its command runs.
COMMANDS = {
    "pretrain": ("pretrain", "train a language model"),
    "sft": ("sft", "fine-tune on chats, or on prompts and completions"),
    "reward": ("reward", "train a reward model on preferences"),
    "rater": ("rater", "train a quality rater on pairwise judgments"),
    "ppo": ("ppo", "train a policy against a reward"),
    "generate": ("generate", "sample text from a model"),
    "score": ("score", "run a reward model or rater over a corpus"),
    "plan": ("plan", "find the layouts that fit, fastest first"),
    "verify": ("verify", "check a layout against one process"),
    "submit": ("submit", "write and submit a Slurm job"),
    "requeue": ("requeue", "in an sbatch file: run a command, and requeue it near the time limit"),
    "preprocess": ("preprocess", "tokenize text into .bin/.idx"),
    "train-tokenizer": ("train_tokenizer", "train a tokenizer on text"),
    "data inspect": ("data_inspect", "count a data set and show a sample"),
    "data merge": ("data_merge", "join .bin/.idx data sets"),
    "data select": ("data_select", "sample documents by a score"),
    "export": ("export", "write a checkpoint as a Hugging Face folder"),
    "schedule": ("schedule", "draw a pipeline schedule and its bubble"),
    "plot": ("plot", "plot a metrics file"),
    "demo": ("demo.pretrain", "train a tokenizer and a small Llama on the text that ships with Python"),
    "demo-rlhf": ("demo.rlhf", "run SFT, reward training and PPO on a small model"),
}


def main(words: Sequence[str]) -> int:
    try:
        return _dispatch(list(words))
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def run(*command: str) -> NoReturn:
    words = [*command, *sys.argv[1:]]
    asks = {word.replace("_", "-") for word in words} & {"-h", "--help", "--print-config"}
    if words and words[0] in TASKS and not asks:
        from megalm.launch.start import begin

        begin()
    sys.exit(main(words))


def _dispatch(words: list[str]) -> int:
    for name, (module, _) in COMMANDS.items():
        if words[: len(name.split())] == name.split():
            return importlib.import_module(f"megalm.cli.{module}").main(words[len(name.split()) :]) or 0
    if not words or words[-1] in ("-h", "--help"):
        print("usage: megalm COMMAND [FLAGS]\n")
        print("\n".join(f"  {name:18}{about}" for name, (_, about) in COMMANDS.items()))
        return 0
    close = [name for name in COMMANDS if name.startswith(words[0])] or difflib.get_close_matches(words[0], COMMANDS)
    raise UserError(f"unknown command {words[0]!r}. Use {' or '.join(close or COMMANDS)}.")
