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
    output_prefix: str = flag(help="P, to write P_KEY_document.bin and .idx")
    json_keys: tuple[str, ...] = flag(("text",), "the keys or columns to tokenize", aliases=("--jsonl-keys",))
    append_eod: bool = flag(False, "end each document with the end token")
    prepend_bos: bool | None = flag(None, "start each document with the BOS token (default: only for Llama2Tokenizer)")
    workers: int | None = flag(None, "tokenizing processes (default: one for each core)", least=1)
    shard: str | None = flag(None, "I/N: take part I, from 0, of N parts of the inputs")
    overwrite: bool = flag(False, "replace an existing output")
    log_interval: int = flag(100_000, "documents between progress lines, when there is no terminal", least=1)
    dataset_impl: Literal["mmap"] = flag("mmap", "the one format that is written")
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
        """What the outputs' names start with. Shards' names sort in the order of their inputs."""
        return self.output_prefix + ("_{:05}-of-{:05}".format(*self.shard_of()) if self.shard else "")

    @property
    def starts_with_bos(self) -> bool:
        # Megatron's Llama2Tokenizer adds the token unasked.
        return self.tokenizer.tokenizer_type == "Llama2Tokenizer" if self.prepend_bos is None else self.prepend_bos


@dataclass(frozen=True, kw_only=True)
class TrainTokenizerConfig:
    """Tokenizer training."""

    input: tuple[str, ...] = flag(help=INPUT_HELP)
    output: str = flag(help="the folder to write, which then works as --tokenizer-model")
    vocab_size: int = flag(help="tokens in all, special ones included", least=1, below=2**24)
    kind: Literal["bpe", "sentencepiece"] = flag("bpe", "byte-level BPE as in GPT-2, or SentencePiece as in Llama 2")
    special_tokens: tuple[str, ...] = flag((), "more tokens that are never split, such as a chat template's")
    json_keys: tuple[str, ...] = flag(("text",), "the keys or columns to learn from")
    sample_mb: int = flag(500, "the most text to learn from, in millions of characters, shared among inputs", least=1)
    overwrite: bool = flag(False, "replace an existing tokenizer")
    reading: ReadFlags = ReadFlags()
