"""`megalm ppo`."""

from collections.abc import Sequence

from megalm.cli.arguments import parse
from megalm.config.megatron import REPLACED
from megalm.config.ppo import PpoSettings
from megalm.launch.start import fail_together

ABOUT = "Trains a language model by PPO, on rows of `prompt`, against a reward model or a Python function."


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, PpoSettings, words, "ppo", ABOUT, REPLACED)
    from megalm.cli.training import finetune  # After parsing, so that --help is quick.
    from megalm.tasks.ppo_job import RECIPE

    return finetune(RECIPE, settings)
