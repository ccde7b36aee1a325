"""Other trainers' command lines: what they resolve to, and a clean environment for them."""

import importlib
import os
import shlex

from megalm.compat.run import settings_of, translate
from megalm.config.flags import flag_values
from megalm.errors import UserError

MEANINGFUL = ("ACCELERATE_", "FSDP_", "WANDB_", "SLURM_", "TORCHELASTIC_", "HF_", "LOGIT_BLOCK_SIZE", "RANK", "GROUP_")


def program(name):
    return importlib.import_module(f"megalm.compat.{name}").PROGRAM


def resolved(name, words):
    """The settings, and the notes. `words` are a list, or a string for the shell."""
    call, values = translate(program(name), shlex.split(words) if isinstance(words, str) else words)
    return settings_of(call, values), call.notes


def flags(name, words):
    return flag_values(resolved(name, words)[0])


def isolate(monkeypatch, folder):
    for name in [name for name in os.environ if name.startswith(MEANINGFUL)]:
        monkeypatch.delenv(name)
    for name, value in dict(XDG_CACHE_HOME=folder / "cache", HF_HUB_OFFLINE=1, WANDB_MODE="offline").items():
        monkeypatch.setenv(name, str(value))
    monkeypatch.chdir(folder)

    def unreachable(name, *_):
        raise UserError(f"{name} is not here.")

    # The hub's client reads HF_HUB_OFFLINE only once, which may have been before this.
    monkeypatch.setattr("megalm.hub._snapshot", unreachable)
    monkeypatch.setattr("megalm.compat.splits._ask_hub", unreachable)
