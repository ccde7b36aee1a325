"""The flags of `megalm preprocess` and `megalm train-tokenizer`."""

import re
from dataclasses import dataclass
from typing import Literal

from megalm.config.data import INPUT_HELP, ReadFlags
from megalm.config.flags import flag
from megalm.config.settings import TokenizerFlags
from megalm.errors import UserError


@dataclass(frozen=True, kw_only=True)
class PreprocessConfig:
    """Input and output."""

    input: tuple[str, ...] = flag(help=INPUT_HELP)
    output_prefix: str = flag(help="output path prefix: writes PREFIX_KEY_document.bin and .idx for each JSON key")
    json_keys: tuple[str, ...] = flag(("text",), "JSON keys or columns to tokenize", aliases=("--jsonl-keys",))
    append_eod: bool = flag(False, "append the end-of-document token to each document")
    prepend_bos: bool | None = flag(None, "start each document with the BOS token (default: only for Llama2Tokenizer)")
    workers: int | None = flag(None, "number of tokenizer processes (default: one for each core)", least=1)
    shard: str | None = flag(None, "I/N: split the input files into N shards and process shard I, counted from 0")
    overwrite: bool = flag(False, "replace existing .bin/.idx files at --output-prefix")
    log_interval: int = flag(100_000, "log progress every N documents when not on a terminal", least=1)
    dataset_impl: Literal["mmap"] = flag("mmap", "Megatron's data set format; only mmap is supported")
    reading: ReadFlags = ReadFlags()
    tokenizer: TokenizerFlags

    def __post_init__(self) -> None:
        if not self.tokenizer.given:
            raise UserError(
                "name a tokenizer with --tokenizer-model, or with --vocab-file and --merge-file. "
                "`megalm train-tokenizer` makes one."
            )
        if self.output_prefix.rpartition("/")[2] in ("", ".", ".."):
            example = f"{self.output_prefix.rstrip('/') or 'data'}/corpus"
            raise UserError(f"--output-prefix is the start of a file's name, not a folder. Use, say, {example}.")
        if len(set(self.json_keys)) < len(self.json_keys) or any("/" in key for key in self.json_keys):
            raise UserError("--json-keys become parts of file names: give each once, and none with a slash.")
        self.shard_of()

    def shard_of(self) -> tuple[int, int]:
        match = re.fullmatch(r"(\d+)/(\d+)", "0/1" if self.shard is None else self.shard)
        if not match or int(match[1]) >= int(match[2]):
            raise UserError(f"--shard {self.shard} is not I/N with I from 0 to N - 1. The first of eight is 0/8.")
        return int(match[1]), int(match[2])

    @property
    def stem(self) -> str:
        """--output-prefix with the shard's number, zero-padded so that shards sort in the order of their inputs."""
        return self.output_prefix + ("_{:05}-of-{:05}".format(*self.shard_of()) if self.shard else "")

    @property
    def starts_with_bos(self) -> bool:
        # Megatron's Llama2Tokenizer always prepends BOS.
        return self.tokenizer.tokenizer_type == "Llama2Tokenizer" if self.prepend_bos is None else self.prepend_bos


@dataclass(frozen=True, kw_only=True)
class TrainTokenizerConfig:
    """Tokenizer training."""

    input: tuple[str, ...] = flag(help=INPUT_HELP)
    output: str = flag(help="folder to write the tokenizer to; pass it as --tokenizer-model afterwards")
    vocab_size: int = flag(help="vocabulary size, including special tokens", least=1, below=2**24)
    kind: Literal["bpe", "sentencepiece"] = flag("bpe", "tokenizer type: byte-level BPE or SentencePiece")
    special_tokens: tuple[str, ...] = flag((), "extra special tokens, such as a chat template's markers")
    json_keys: tuple[str, ...] = flag(("text",), "JSON keys or columns that hold the training text")
    sample_mb: int = flag(500, "train on at most this many million characters, spread over the inputs", least=1)
    overwrite: bool = flag(False, "replace an existing tokenizer at --output")
    reading: ReadFlags = ReadFlags()
