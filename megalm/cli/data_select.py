"""`megalm data select`."""

import sys
from collections.abc import Sequence

from megalm.cli.parser import parse
from megalm.data.select import SelectConfig, select

ABOUT = "Samples documents by a score, up to a token budget, into a file that `megalm preprocess` takes."


def main(words: Sequence[str]) -> None:
    config = parse(SelectConfig, words, "data select", ABOUT)
    chosen, corpus, candidates = select(config)
    for example in candidates.reader.examples:
        print(f"skipped {example}", file=sys.stderr)
    print(
        f"{config.output}: {chosen.documents:,} of {corpus.documents:,} documents, "
        f"{chosen.tokens:,} of {corpus.tokens:,} tokens; mean score {chosen.mean:.4g}, against {corpus.mean:.4g}"
    )
    if candidates.unscored or candidates.reader.skipped:
        print(f"left out: {candidates.unscored:,} rows without a score and {candidates.reader.skipped:,} bad records")
