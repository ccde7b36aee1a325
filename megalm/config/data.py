"""Which tokens a run reads, and which of them see each other and are scored."""

import codecs
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from megalm.config.flags import flag, flag_name
from megalm.errors import UserError

SPLITS = ("train", "valid", "test")
DEFAULT_SPLIT = "969,30,1"


@dataclass(frozen=True)
class DataFlags:
    """Data."""

    data_path: tuple[str, ...] = flag(
        (),
        "[WEIGHT] PATH ...: each a .bin/.idx prefix, an MDS folder, or a folder or glob of prefixes; "
        "without weights, in proportion to their tokens",
    )
    train_data_path: tuple[str, ...] = flag((), "like --data-path, but all of it is for training")
    valid_data_path: tuple[str, ...] = flag((), "validation data, with --train-data-path")
    test_data_path: tuple[str, ...] = flag((), "test data, with --train-data-path")
    split: str | None = flag(
        None, f"shares of each --data-path source for training, validation and test (default: {DEFAULT_SPLIT})"
    )
    seq_length: int | None = flag(None, "tokens in a sample", least=1)
    data_cache_path: str | None = flag(None, "folder for indices and unpacked shards (default: ~/.cache/megalm/data)")
    allow_data_change: bool = flag(False, "resume with other data, weights, split, seed or sequence length")


@dataclass(frozen=True)
class MaskFlags:
    """Masks."""

    prefix_lm: bool = flag(False, "a random prefix of each row, or of each masked document, sees itself both ways")
    loss_on_targets_only: bool = flag(False, "with --prefix-lm, score only the tokens after the prefix")
    reset_attention_mask: bool = flag(False, "attention stops at document boundaries")
    reset_position_ids: bool = flag(False, "positions restart with each document")
    eod_mask_loss: bool = flag(False, "do not score a document's last position, whose target starts the next one")
    reweight_loss_based_on_position_frequency: bool = flag(
        False, "with --prefix-lm, weight position t of S by 2(S - t)/(S + 1)"
    )

    @property
    def document_flags(self) -> list[str]:
        """The flags in use that need to know where documents end."""
        names = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
        return [flag_name(name) for name in names if getattr(self, name)]


def check_data(data: DataFlags, masks: MaskFlags) -> None:
    """Refuses flags that cannot work or would have no effect. Reads nothing."""
    separate = [f"{split}_data_path" for split in SPLITS if getattr(data, f"{split}_data_path")]
    if data.data_path and separate:
        raise UserError(
            f"--data-path is divided by --split, so it cannot go with {flag_name(separate[0])}. "
            "Use --data-path alone, or --train-data-path in its place."
        )
    if separate and not data.train_data_path:
        raise UserError(f"{flag_name(separate[0])} needs --train-data-path.")
    if separate and data.split is not None:
        raise UserError("--split divides only --data-path. Leave it out, or use --data-path for --train-data-path.")
    for name in ("data_path", *separate):
        weighted_paths(getattr(data, name), flag_name(name))
    split_shares(data)
    for name in ("loss_on_targets_only", "reweight_loss_based_on_position_frequency"):
        if getattr(masks, name) and not masks.prefix_lm:
            raise UserError(f"{flag_name(name)} is for a prefix. Add --prefix-lm, or leave it out.")


def weighted_paths(words: Sequence[str], name: str) -> list[tuple[Fraction | None, str]]:
    """`W PATH W PATH ...` or `PATH ...` as pairs. Either every weight is None or none is."""
    numbers = [_number(word) for word in words]
    if len(words) == 1 or all(number is None for number in numbers):
        return [(None, word) for word in words]
    weights = [number for number in numbers[::2] if number is not None]
    if 2 * len(weights) != len(words):
        raise UserError(
            f"{name} needs a weight before every path or before none, as in `0.7 web 0.3 code`. "
            "Write a path that looks like a number as ./2024."
        )
    if min(weights) < 0 or max(weights) == 0:
        raise UserError(f"the weights of {name} must be 0 or more, and one must be above 0.")
    return list(zip(weights, words[1::2], strict=True))


def split_shares(data: DataFlags) -> list[Fraction]:
    """The shares of the training sources' documents that go to each of SPLITS. They sum to 1."""
    text = "1" if data.train_data_path else DEFAULT_SPLIT if data.split is None else data.split
    words = re.split("[,/]", text)
    shares = [share for share in map(_number, words) if share is not None and share >= 0]
    if len(shares) != len(words) or len(shares) > len(SPLITS):
        raise UserError(f"--split takes up to three numbers of 0 or more, such as {DEFAULT_SPLIT}, not {text!r}.")
    if shares[0] == 0:
        raise UserError(
            f"--split {text} leaves nothing for training. Use, say, {DEFAULT_SPLIT}. "
            "To score all the data, give --skip-train and --valid-data-path."
        )
    return [share / sum(shares) for share in shares] + [Fraction(0)] * (len(SPLITS) - len(shares))


def _number(word: str) -> Fraction | None:
    """The decimal as typed, so that `0.3 0.7` and `3 7` are the same weights."""
    try:
        value = float(word)
    except ValueError:
        return None
    return Fraction(repr(value)) if math.isfinite(value) else None


INPUT_HELP = "files, folders, quoted globs, or Hugging Face data sets; taken in sorted order"


@dataclass(frozen=True)
class ReadFlags:
    """Reading."""

    input_format: Literal["jsonl", "json", "text", "csv", "tsv", "tsv-unquoted"] | None = flag(
        None, "for text files (default: told from each file's content and name)"
    )
    encoding: str | None = flag(None, "of text files without a byte-order mark, such as cp1252 (default: UTF-8 or 16)")
    text_unit: Literal["file", "paragraph", "line"] = flag("file", "what makes one document in plain text")
    skip_bad_lines: bool = flag(False, "count broken records and go on")
    max_record_mb: int = flag(32, "the size limit of one record, in millions of characters", least=1, below=2000)
    dataset_config: str | None = flag(None, "the configuration of a data set on the hub")
    dataset_split: str | None = flag(None, "the split of a Hugging Face data set (default: train)")

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown. Use a name such as cp1252 or gb18030.") from None

    @property
    def record_limit(self) -> int:
        return self.max_record_mb * 10**6
