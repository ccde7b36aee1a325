"""Runs `megalm verify` on real ranks, optionally with a fault planted in each."""

import shlex
from importlib import import_module

from megalm.cli import verify
from megalm.cli.main import COMMANDS
from megalm.cli.parser import parse
from megalm.cli.task import with_group
from megalm.errors import UserError
from megalm.verify.rows import prepare_row_trial
from megalm.verify.trial import VerifyFlags, VerifySettings, prepare_trial
from support.ranks import run_ranks

SMALL = (
    "--num-layers 3 --hidden-size 32 --num-attention-heads 4 --ffn-hidden-size 53 --vocab-size 211 --seq-length 15 "
    "--global-batch-size 4 --micro-batch-size 1 --verify-steps 2 --cpu "
)


def trial_of(flags):
    task, *words = shlex.split(flags)
    if task in COMMANDS:
        config, data = (import_module(f"{COMMANDS[task].module}.{name}") for name in ("config", "data"))
        settings = parse(with_group(config.SETTINGS, VerifyFlags), words, "verify", "")
        return prepare_row_trial(data.RECIPE, settings, settings.added, None)
    return prepare_trial(parse(VerifySettings, shlex.split(flags), "verify", ""), None)


def _verdict(flags, fault):
    if fault:
        fault()
    try:
        return verify.main(shlex.split(flags))
    except UserError as error:
        return str(error)


def verdict(flags, fault=None):
    """The command's exit status, or its error. The ranks are forked, so a fault dies with them."""
    preload = ("deepspeed",) if "--deepspeed" in flags else ()
    first, *others = run_ranks(trial_of(flags).layout.world, _verdict, flags, fault, preload=preload)
    assert all(other == first for other in others)
    return first
