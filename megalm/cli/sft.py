"""`megalm sft`."""

from collections.abc import Sequence

from megalm.cli.arguments import parse
from megalm.config.finetune import SftSettings
from megalm.config.megatron import REPLACED
from megalm.launch.start import fail_together

ABOUT = "Fine-tunes a language model on rows of `messages`, of `prompt` and `completion`, or of token ids."


def main(words: Sequence[str]) -> int:
    settings = fail_together(parse, SftSettings, words, "sft", ABOUT, REPLACED)
    from megalm.cli.training import finetune  # After parsing, so that --help is quick.
    from megalm.tasks.sft_rows import RECIPE

    return finetune(RECIPE, settings)
