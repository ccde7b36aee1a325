"""`megalm reward`."""

from collections.abc import Sequence

from megalm.cli.arguments import parse
from megalm.config.megatron import REPLACED
from megalm.config.preferences import RewardSettings
from megalm.launch.start import fail_together

ABOUT = "Trains a reward model on rows of `prompt`, `chosen` and `rejected`, as text or messages."


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, RewardSettings, words, "reward", ABOUT, REPLACED)
    from megalm.cli.training import finetune  # After parsing, so that --help is quick.
    from megalm.tasks.reward_rows import RECIPE

    return finetune(RECIPE, settings)
