"""`megalm COMMAND`: finds the command, and turns its errors into one line and an exit status."""

import difflib
import importlib
import os
import sys
import threading
from collections.abc import Callable, Sequence
from contextlib import suppress
from pkgutil import resolve_name
from typing import Literal, NamedTuple, NoReturn

from megalm import __version__
from megalm.errors import UserError


class Command(NamedTuple):
    """A `plain` command is `module:function`, whose parameter is a dataclass of flags and whose docstring is its help.

    A `raw` command is a module whose `main(words)` parses its own flags. The other kinds name a task's folder.
    """

    module: str  # Imported only when the command runs.
    summary: str
    kind: Literal["plain", "raw", "training", "inference"] = "plain"


COMMANDS = {
    "pretrain": Command("megalm.tasks.pretrain", "train a language model", "training"),
    "sft": Command("megalm.tasks.sft", "fine-tune on chats, or on prompts and completions", "training"),
    "reward": Command("megalm.tasks.reward", "train a reward model on preferences", "training"),
    "rater": Command("megalm.tasks.rater", "train a quality rater on pairwise judgments", "training"),
    "dpo": Command("megalm.tasks.dpo", "train a policy on preferences, with no reward model", "training"),
    "ppo": Command("megalm.tasks.rl.ppo", "train a policy against a reward, with a value model", "training"),
    "grpo": Command("megalm.tasks.rl.grpo", "train a policy against a reward, on groups of completions", "training"),
    "custom": Command("megalm.tasks.custom", "train on a task of your own, from a Python file", "training"),
    "eval": Command("megalm.tasks.evaluate", "score a model on benchmarks", "inference"),
    "generate": Command("megalm.tasks.generate", "sample text from a model", "inference"),
    "chat": Command("megalm.tasks.chat", "talk to a model in the terminal", "inference"),
    "score": Command("megalm.tasks.score", "run a reward model or rater over a corpus", "inference"),
    "plan": Command("megalm.cli.plan", "find the layouts that fit, fastest first", "raw"),
    "verify": Command("megalm.cli.verify", "check a layout against one process", "raw"),
    "submit": Command("megalm.cli.submit", "write and submit a Slurm job", "raw"),
    "requeue": Command("megalm.cli.requeue", "in an sbatch file: run a command, and requeue it at time-out", "raw"),
    "preprocess": Command("megalm.cli.data:preprocess", "tokenize text into .bin/.idx"),
    "train-tokenizer": Command("megalm.cli.data:train_tokenizer", "train a tokenizer on text"),
    "data inspect": Command("megalm.cli.data:inspect", "count a data set and show a sample, or a run's step"),
    "data merge": Command("megalm.cli.data:merge_datasets", "join .bin/.idx data sets"),
    "data select": Command("megalm.cli.data:select_documents", "sample documents by a score"),
    "export": Command("megalm.cli.export", "write a checkpoint as a Hugging Face folder", "raw"),
    "schedule": Command("megalm.cli.schedule:main", "draw a pipeline schedule and its bubble"),
    "plot": Command("megalm.cli.plot:main", "plot runs' metrics"),
    "demo": Command("megalm.cli.demo.pretrain:main", "train a tokenizer and a small Llama on Python's own text"),
    "demo-rlhf": Command("megalm.cli.demo.rlhf:main", "run SFT, reward training and PPO on a small model"),
}


def training_commands() -> list[str]:
    return [name for name, command in COMMANDS.items() if command.kind == "training"]


def main(words: Sequence[str]) -> int:
    return exit_status(lambda: dispatch(list(words)))


def exit_status(command: Callable[[], int]) -> int:
    try:
        return command()
    except UserError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 1
    except MemoryError:
        print("error: megalm ran out of memory. Use a smaller model or input, or more memory.", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("interrupted", file=sys.stderr)
        return 130


def run(*command: str) -> NoReturn:
    words = [*command, *sys.argv[1:]]
    if words and words[0] in training_commands():
        begin_training(words)
    status = main(words)
    # The interpreter would wait at exit for the threads that a hung reward function has left behind.
    if status and any(not thread.daemon for thread in threading.enumerate() if thread is not threading.main_thread()):
        with suppress(OSError):
            sys.stdout.flush()
        os._exit(status)
    sys.exit(status)


def begin_training(words: Sequence[str]) -> None:
    if not {word.replace("_", "-") for word in words} & {"-h", "--help", "--print-config"}:
        from megalm.launch.start import begin

        begin()


def dispatch(words: list[str]) -> int:
    for name in COMMANDS:
        if words[: len(name.split())] == name.split():
            return _run_command(name, words[len(name.split()) :])
    if words == ["--version"]:
        print(f"megalm {__version__}")
        return 0
    if not words or words[-1] in ("-h", "--help"):
        print("usage: megalm COMMAND [FLAGS], or megalm --version\n")
        print("\n".join(f"  {name:18}{command.summary}" for name, command in COMMANDS.items()))
        return 0
    close = [name for name in COMMANDS if name.startswith(words[0])] or difflib.get_close_matches(words[0], COMMANDS)
    raise UserError(f"unknown command {words[0]!r}. Use {' or '.join(close or COMMANDS)}.")


def _run_command(name: str, words: list[str]) -> int:
    module, _, kind = COMMANDS[name]
    if kind == "plain":
        from megalm.cli.parser import parse  # Not at the top: a CPU run would import it again after its restart.

        function = resolve_name(module)
        replaced = function.__globals__.get("REPLACED", {}).get(name, {})
        settings, *_ = function.__annotations__.values()
        return function(parse(settings, words, name, function.__doc__, replaced)) or 0
    if kind == "raw":
        return importlib.import_module(module).main(words) or 0
    from megalm.cli.task import inference_command, train_command

    return (train_command if kind == "training" else inference_command)(name, module, words)
