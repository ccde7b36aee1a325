"""The flags for pretraining data, for attention and loss masks, and for reading input files."""

import codecs
import re
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Literal

from megalm.config.flags import flag, flag_name, parse_number
from megalm.errors import UserError

SPLITS = ("train", "valid", "test")
DEFAULT_SPLIT = "969,30,1"


@dataclass(frozen=True)
class DataFlags:
    """Data."""

    data_path: tuple[str, ...] = flag(
        (),
        "[WEIGHT] PATH ...: the data sources to blend, each a .bin/.idx prefix, an MDS folder, "
        "or a folder or glob of prefixes; without weights, they are blended by token count",
    )
    train_data_path: tuple[str, ...] = flag((), "like --data-path, but used only for training, with no --split")
    valid_data_path: tuple[str, ...] = flag(
        (), "validation data, in the form of --data-path; beside --split, it is reported apart"
    )
    test_data_path: tuple[str, ...] = flag(
        (), "test data, in the form of --data-path; beside --split, it is reported apart"
    )
    split: str | None = flag(None, f"train, validation and test shares of --data-path (default: {DEFAULT_SPLIT})")
    eval_iters_per_source: int | None = flag(
        None, "global batches of each source in an evaluation (default: an equal part of --eval-iters)", least=1
    )
    seq_length: int | None = flag(None, "sequence length: the tokens in a sample", least=1)
    data_cache_path: str | None = flag(None, "folder for indices and unpacked shards (default: ~/.cache/megalm/data)")
    allow_data_change: bool = flag(False, "resume even if the data, blend, split, seed or sequence length changed")


@dataclass(frozen=True)
class MaskFlags:
    """Masks."""

    prefix_lm: bool = flag(False, "attend bidirectionally within a random prefix of each sample or masked document")
    loss_on_targets_only: bool = flag(False, "with --prefix-lm, compute the loss only on tokens after the prefix")
    reset_attention_mask: bool = flag(False, "mask attention across document boundaries")
    reset_position_ids: bool = flag(False, "restart position ids at each document")
    eod_mask_loss: bool = flag(False, "mask the loss at each document's last token, whose target is in the next one")
    reweight_loss_based_on_position_frequency: bool = flag(
        False, "with --prefix-lm, weight the loss at position t of S by 2(S - t)/(S + 1)"
    )

    @property
    def document_flags(self) -> list[str]:
        """The flags in use that need to know where documents end."""
        names = ("reset_attention_mask", "reset_position_ids", "eod_mask_loss")
        return [flag_name(name) for name in names if getattr(self, name)]


def check_data(data: DataFlags, masks: MaskFlags) -> None:
    """Rejects data and mask flags that conflict or would have no effect. Opens no files."""
    separate = [f"{split}_data_path" for split in SPLITS if getattr(data, f"{split}_data_path")]
    if data.data_path and data.train_data_path:
        raise UserError("--data-path is divided by --split, so it cannot go with --train-data-path. Give one of them.")
    if separate and not (data.data_path or data.train_data_path):
        raise UserError(f"{flag_name(separate[0])} needs --train-data-path or --data-path.")
    if data.train_data_path and data.split is not None:
        raise UserError("--split divides only --data-path. Leave it out, or use --data-path for --train-data-path.")
    for name in ("data_path", *separate):
        weighted_paths(getattr(data, name), flag_name(name))
    for name, share in zip(SPLITS, split_shares(data), strict=True):
        paths = weighted_paths(getattr(data, f"{name}_data_path"), "")
        if data.data_path and share and any(weight is not None for weight, _ in paths):
            raise UserError(f"beside --split, --{name}-data-path is reported apart and not blended. Drop its weights.")
    for name in ("loss_on_targets_only", "reweight_loss_based_on_position_frequency"):
        if getattr(masks, name) and not masks.prefix_lm:
            raise UserError(f"{flag_name(name)} is for a prefix. Add --prefix-lm, or leave it out.")


def weighted_paths(words: Sequence[str], name: str) -> list[tuple[Fraction | None, str]]:
    """Parses `W PATH W PATH ...` or `PATH ...` into (weight, path). Either every weight is None or none is."""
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
    """The fraction of each source's documents that goes to each of SPLITS. The fractions sum to 1."""
    text = "1" if data.train_data_path else DEFAULT_SPLIT if data.split is None else data.split
    words = re.split("[,/]", text.strip("'\""))  # Scripts that expand an array unquoted pass the quotes on.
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
    """The decimal as an exact fraction, so that `0.3 0.7` and `3 7` are equal weights. None if it is no number."""
    value = parse_number(word, float)
    return None if value is None else Fraction(repr(value))


INPUT_HELP = "input files, folders, quoted globs, or Hugging Face data sets, as PATH[@SPLIT]; read in sorted order"


@dataclass(frozen=True)
class ReadFlags:
    """Reading."""

    input_format: Literal["jsonl", "json", "text", "csv", "tsv", "tsv-unquoted"] | None = flag(
        None, "the format of the input files (default: detected from each file's content and name)"
    )
    encoding: str | None = flag(None, "encoding of input files with no BOM, such as cp1252 (default: UTF-8 or 16)")
    text_unit: Literal["file", "paragraph", "line"] = flag("file", "what counts as one document in a plain-text file")
    skip_bad_lines: bool = flag(False, "skip and count malformed records instead of failing")
    max_record_mb: int = flag(32, "the size limit of one record, in millions of characters", least=1, below=2000)
    dataset_config: str | None = flag(None, "the configuration (subset) to read from a Hugging Face data set")
    dataset_split: str | None = flag(None, "the split to read from a Hugging Face data set (default: train)")

    def __post_init__(self) -> None:
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise UserError(f"--encoding {self.encoding} is unknown. Use a name such as cp1252 or gb18030.") from None

    @property
    def record_limit(self) -> int:
        return self.max_record_mb * 10**6
