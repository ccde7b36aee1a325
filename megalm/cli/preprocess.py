"""`megalm preprocess`."""

import sys
import time
from collections.abc import Sequence

from megalm.cli.parser import parse
from megalm.data.preprocess.config import PreprocessConfig

ABOUT = (
    "Tokenizes text into Megatron's .bin/.idx. After a kill or an error, the same command keeps the finished inputs."
)
REPLACED = {
    "partitions": "use --workers on one machine, and --shard I/N on several.",
    "keep_sequential_samples": "documents always keep their order. Leave it out.",
    "split_sentences": "documents are stored whole, as GPT training needs. Leave it out.",
    "keep_newlines": "line breaks are always kept. Leave it out.",
    "lang": "documents are not split into sentences. Leave it out.",
    "chunk_size": "work is cut by the size of the text. Leave it out.",
    "find_optimal_num_workers": "--workers is one for each core by default.",
    "num_docs": "progress is measured in bytes. Leave it out.",
    "ftfy": "text is tokenized as it is. Clean it beforehand.",
    "vocab_size": "the tokenizer gives the size. Leave it out.",
    "make_vocab_size_divisible_by": "training pads the vocabulary itself. Leave it out.",
    "pad_vocab_size_to": "training pads the vocabulary itself. Leave it out.",
    "append_bos": "use --prepend-bos.",
    "content_key": "use --json-keys.",
}


def main(words: Sequence[str]) -> None:
    config = parse(PreprocessConfig, words, "preprocess", ABOUT, REPLACED)
    from megalm.data.preprocess.pipeline import preprocess

    start = time.monotonic()
    summary = preprocess(config)
    totals = summary.totals
    for example in summary.bad_examples:
        print(f"skipped {example}", file=sys.stderr)
    for prefix, documents, tokens in zip(summary.prefixes, totals.documents, totals.tokens, strict=True):
        skips = f"{totals.rows - documents:,} empty and {totals.bad:,} bad records skipped"
        print(f"{prefix}: {documents:,} documents, {tokens:,} tokens; {skips}")
    print(f"{summary.inputs:,} input{'s' * (summary.inputs > 1)} in {time.monotonic() - start:.1f} s")
    if not config.append_eod:
        print("note: without --append-eod, nothing in the tokens marks where a document ends")
