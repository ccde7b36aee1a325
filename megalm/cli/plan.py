"""`megalm plan`."""

import json
import sys
from collections.abc import Sequence
from typing import Any

from megalm.cli.parser import given_flags
from megalm.config.flags import build_settings, flags_of
from megalm.config.megatron import REPLACED
from megalm.errors import UserError
from megalm.plan.config import PlanSettings
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.demo import DEMO_FLAGS, is_demo

ABOUT = (
    "Estimates the memory and step time of every layout, and prints the fastest that fit and the command to run. "
    "It takes pretrain's flags, and those that you give stay fixed. It reads no weights and needs no data."
)


def main(words: Sequence[str]) -> int:
    given = given_flags(PlanSettings, words, "plan", ABOUT, REPLACED)
    everything = build_settings(PlanSettings, given)
    from megalm.plan.advice import no_plan, record_of, table_of  # Imported after parsing, so that --help is quick.
    from megalm.plan.candidate import Problem
    from megalm.plan.problem import find_machine, find_model, with_deepspeed_file
    from megalm.plan.search import best_plans

    flags = everything.plan
    given = _of_pretraining(given)
    if everything.training.print_config:
        raise UserError("plan prints a command, not settings. Add --print-config to that command.")
    if flags.device.lower() == "cpu":
        given["cpu"] = True
    demo = is_demo(everything, words)
    settings = build_settings(PretrainSettings, DEMO_FLAGS | given if demo else given)
    settings, from_file = with_deepspeed_file(settings)
    config, seq_length, notices = find_model(settings)
    machine, gpus = find_machine(flags, settings.training)
    problem = Problem(settings, frozenset({*given, *from_file}), config, seq_length, machine)
    plans = best_plans(problem, gpus, flags.top)
    for notice in ["note: no model was given, so this plans for the demo's.", *notices] if demo else notices:
        print(notice, file=sys.stderr)
    if not plans:
        raise no_plan(problem, gpus)
    print(json.dumps([record_of(plan, given) for plan in plans], indent=2) if flags.json else table_of(plans, given))
    return 0


def given_values(words: Sequence[str]) -> dict[str, Any]:
    """The flags of pretraining that these words and their --config file give. The planner keeps them fixed."""
    return _of_pretraining(given_flags(PlanSettings, words, "plan", ABOUT, REPLACED))


def _of_pretraining(given: dict[str, Any]) -> dict[str, Any]:
    return {flag.name: given[flag.name] for flag in flags_of(PretrainSettings) if flag.name in given}
