"""`megalm train-tokenizer`."""

import shlex
from collections.abc import Sequence

from megalm.cli.parser import parse
from megalm.data.preprocess.config import TrainTokenizerConfig

ABOUT = "Trains a tokenizer on text, and writes a folder that works as --tokenizer-model and in transformers."
REPLACED = dict.fromkeys(("tokenizer_type", "model_type", "type"), "use --kind bpe or --kind sentencepiece.")


def main(words: Sequence[str]) -> None:
    config = parse(TrainTokenizerConfig, words, "train-tokenizer", ABOUT, REPLACED)
    from megalm.tokenizer.train import train_tokenizer

    trained = train_tokenizer(config)
    size = trained.tokenizer.vocab_size
    skips = f"; {trained.bad:,} bad records skipped" if trained.bad else ""
    print(f"{size:,} tokens learned from {trained.documents:,} documents, {trained.characters:,} characters{skips}")
    if size < config.vocab_size:
        print(f"note: the text is too short to fill --vocab-size {config.vocab_size}")
    print(f"use it with --tokenizer-model {shlex.quote(config.output)}")
