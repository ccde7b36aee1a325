"""`megalm data select`."""

import sys
from collections.abc import Sequence

from megalm.cli.parser import parse
from megalm.data.select import SelectConfig

ABOUT = "Samples documents by a score, up to a token budget, into a file that `megalm preprocess` takes."


def main(words: Sequence[str]) -> None:
    config = parse(SelectConfig, words, "data select", ABOUT)
    from megalm.data.select import select

    chosen, corpus, read = select(config)
    for example in read.reader.examples:
        print(f"skipped {example}", file=sys.stderr)
    print(
        f"{config.output}: {chosen.documents:,} of {corpus.documents:,} documents, "
        f"{chosen.tokens:,} of {corpus.tokens:,} tokens; mean score {chosen.mean:.4g}, against {corpus.mean:.4g}"
    )
    if read.unscored or read.reader.skipped:
        print(f"left out: {read.unscored:,} rows without a score and {read.reader.skipped:,} bad records")
