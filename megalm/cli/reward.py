"""`megalm reward`."""

from collections.abc import Sequence

from megalm.cli.parser import parse
from megalm.config.megatron import REPLACED
from megalm.launch.start import fail_together
from megalm.tasks.reward.config import RewardSettings

ABOUT = "Trains a reward model on rows of `prompt`, `chosen` and `rejected`, as text or messages."


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, RewardSettings, words, "reward", ABOUT, REPLACED)
    from megalm.cli.train import finetune  # After parsing, so that --help is quick.
    from megalm.tasks.reward.data import RECIPE

    return finetune(RECIPE, settings)
