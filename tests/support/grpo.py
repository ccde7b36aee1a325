"""GRPO on the tiny models and prompts of support/ppo.py."""

from megalm.tasks.rl.grpo.config import GrpoSettings
from megalm.tasks.rl.grpo.data import RECIPE
from support import ppo
from support.finetuning import finetune, finetune_run

GENERATIONS = 4
REWARDS = "--reward-function marks:spread marks:sparse --reward-weights 1 -0.5 "
UNREWARDED = f"{ppo.DATA} {ppo.RUN} --num-generations {GENERATIONS} "
FLAGS = UNREWARDED + REWARDS
# The prompts that end in `!` get equal rewards, as does row 2. Some completions get no score from either function.
MARKS = """
def spread(completion_ids, row, **kwargs):
    marks = [0.1 if number == 2 else sum(ids) % 5 for ids, number in zip(completion_ids, row)]
    return [None if mark == 4 else mark for mark in marks]

def sparse(completion_ids, row, **kwargs):
    return [len(ids) if ids[0] % 2 and number != 2 else None for ids, number in zip(completion_ids, row)]

def tied_in_step_2(completion_ids, trainer_state, **kwargs):
    return [0.1 if trainer_state.global_step == 1 else sum(ids) % 5 for ids in completion_ids]
"""


def write_world(folder):
    ppo.write_world(folder)
    (folder / "marks.py").write_text(MARKS)


def grpo_run(flags):
    return finetune_run(flags, RECIPE, GrpoSettings)


def grpo(flags, **options):
    return finetune(flags, RECIPE, GrpoSettings, **options)
