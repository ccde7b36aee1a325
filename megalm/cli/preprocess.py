"""`megalm preprocess`."""

from collections.abc import Sequence

from megalm.cli.parser import parse
from megalm.data.preprocess.config import PreprocessConfig

ABOUT = (
    "Tokenizes text into Megatron's .bin/.idx. After a kill or an error, the same command keeps the finished inputs."
)
# Flags of other projects' preprocessing scripts, and what to do instead.
REPLACED = {
    "partitions": "use --workers on one machine, and --shard I/N on several.",
    "keep_sequential_samples": "documents always keep their order. Leave it out.",
    "split_sentences": "documents are stored whole, as GPT training needs. Leave it out.",
    "keep_newlines": "line breaks are always kept. Leave it out.",
    "lang": "documents are not split into sentences. Leave it out.",
    "chunk_size": "jobs are sized automatically, by their amount of text. Leave it out.",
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

    preprocess(config)
    if not config.append_eod:
        print("note: without --append-eod, nothing in the tokens marks where a document ends")
