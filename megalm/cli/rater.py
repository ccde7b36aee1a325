"""`megalm rater`."""

from collections.abc import Sequence

from megalm.cli.parser import parse
from megalm.config.megatron import REPLACED
from megalm.launch.start import fail_together
from megalm.tasks.rater.config import RaterSettings

ABOUT = "Trains a quality rater on rows of `texts`, with pairwise judgments in the --label-field columns."


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, RaterSettings, words, "rater", ABOUT, REPLACED)
    from megalm.cli.train import finetune  # After parsing, so that --help is quick.
    from megalm.tasks.rater.data import RECIPE

    return finetune(RECIPE, settings)
