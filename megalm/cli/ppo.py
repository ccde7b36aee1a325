"""`megalm ppo`."""

from collections.abc import Sequence

from megalm.cli.parser import parse
from megalm.config.megatron import REPLACED
from megalm.launch.start import fail_together
from megalm.tasks.rl.ppo.config import PpoSettings

ABOUT = "Trains a language model by PPO, on rows of `prompt`, against a reward model or a Python function."


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, PpoSettings, words, "ppo", ABOUT, REPLACED)
    from megalm.cli.train import finetune  # After parsing, so that --help is quick.
    from megalm.tasks.rl.ppo.data import RECIPE

    return finetune(RECIPE, settings)
