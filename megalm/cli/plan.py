"""`megalm plan`."""

import json
import sys
from collections.abc import Sequence
from importlib import import_module
from typing import Any

from megalm.cli.main import COMMANDS
from megalm.cli.parser import given_flags
from megalm.cli.task import split_task, with_group
from megalm.config.flags import build_settings, flags_of, with_flags_set
from megalm.config.megatron import REPLACED
from megalm.errors import UserError
from megalm.plan.config import PlanFlags, PlanSettings
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.demo import DEMO_FLAGS, is_demo

ABOUT = (
    "Estimates the memory and step time of every layout, and prints the best that fit and the command to run. "
    "It takes pretrain's flags; `megalm plan sft`, `dpo`, `ppo` and `grpo` take those commands' flags. The flags that "
    "you give stay fixed. It reads no weights and needs no data."
)
TASKS = ("pretrain", "sft", "dpo", "ppo", "grpo")


def main(words: Sequence[str]) -> int:
    task, words = split_task("plan", words, TASKS)
    kind = import_module(f"{COMMANDS[task].module}.config").SETTINGS
    command = "plan" if task == "pretrain" else f"plan {task}"
    given = given_flags(with_group(kind, PlanFlags), words, command, ABOUT, REPLACED)
    flags, settings = build_settings(PlanFlags, given), build_settings(kind, given)
    from megalm.plan.advice import no_plan, record_of, table_of  # Imported after parsing, so that --help is quick.
    from megalm.plan.candidate import Problem
    from megalm.plan.problem import find_machine, find_model, with_deepspeed_file
    from megalm.plan.search import best_plans
    from megalm.plan.tasks import with_task
    from megalm.tasks.pretrain.data import with_token_budget

    given = _flags_of(kind, given)
    if settings.training.print_config:
        raise UserError("plan prints a command, not settings. Add --print-config to that command.")
    if flags.device.lower() == "cpu":
        given["cpu"] = True
    demo = task == "pretrain" and is_demo(settings, words)
    settings = build_settings(kind, DEMO_FLAGS | given if demo else given)
    settings, from_file = with_deepspeed_file(settings)
    config, seq_length, notices = find_model(settings, import_module(f"{COMMANDS[task].module}.data").RECIPE)
    if task not in ("pretrain", "sft") and not (settings.start.init_from or settings.saving.load):
        notices.append(f"note: to run, `megalm {task}` also needs --init-from.")
    if isinstance(settings, PretrainSettings) and settings.budget.train_tokens:
        settings = with_token_budget(with_flags_set(settings, seq_length=seq_length), None)
    machine, gpus = find_machine(flags, settings.training)
    problem = with_task(Problem(settings, frozenset({*given, *from_file}), config, seq_length, machine), task)
    plans = best_plans(problem, gpus, flags.top)
    for notice in ["note: no model was given, so this plans for the demo's.", *notices] if demo else notices:
        print(notice, file=sys.stderr)
    if not plans:
        raise no_plan(problem, gpus)
    print(json.dumps([record_of(plan, given) for plan in plans], indent=2) if flags.json else table_of(plans, given))
    return 0


def given_values(words: Sequence[str]) -> dict[str, Any]:
    """The flags of pretraining that these words and their --config file give. The planner keeps them fixed."""
    return _flags_of(PretrainSettings, given_flags(PlanSettings, words, "plan", ABOUT, REPLACED))


def _flags_of(settings: type, given: dict[str, Any]) -> dict[str, Any]:
    return {flag.name: given[flag.name] for flag in flags_of(settings) if flag.name in given}
