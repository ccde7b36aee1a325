"""`megalm rater`."""

from collections.abc import Sequence

from megalm.cli.arguments import parse
from megalm.config.megatron import REPLACED
from megalm.config.preferences import RaterSettings
from megalm.launch.start import fail_together

ABOUT = "Trains a quality rater on rows of `texts`, with pairwise judgments in the --label-field columns."


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, RaterSettings, words, "rater", ABOUT, REPLACED)
    from megalm.cli.training import finetune  # After parsing, so that --help is quick.
    from megalm.tasks.rater_rows import RECIPE

    return finetune(RECIPE, settings)
