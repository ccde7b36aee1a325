"""`megalm sft`."""

from collections.abc import Sequence

from megalm.cli.parser import parse
from megalm.config.megatron import REPLACED
from megalm.launch.start import fail_together
from megalm.tasks.sft.config import SftSettings

ABOUT = "Fine-tunes a language model on rows of `messages`, of `prompt` and `completion`, or of token ids."


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, SftSettings, words, "sft", ABOUT, REPLACED)
    from megalm.cli.train import finetune  # After parsing, so that --help is quick.
    from megalm.tasks.sft.data import RECIPE

    return finetune(RECIPE, settings)
