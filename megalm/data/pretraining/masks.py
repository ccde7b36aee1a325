"""Turns a row of tokens into an Example: attention segments, position ids and loss weights."""

from dataclasses import dataclass

import numpy as np

from megalm.config.data import MaskFlags
from megalm.data.example import Example
from megalm.data.shuffle import Key, random_numbers


@dataclass(frozen=True)
class Row:
    """Tokens as a source stores them."""

    tokens: np.ndarray
    ends: np.ndarray | None = None  # one past each document's last token, if the source records that
    mask: np.ndarray | None = None  # 0 for tokens that are not to be predicted


def make_example(row: Row, seq_length: int, masks: MaskFlags, eod: int | None, key: Key) -> Example:
    """Uses up to seq_length + 1 tokens; a shorter row's last position has no target. `key` seeds prefix lengths."""
    stored = row.tokens[: seq_length + 1]
    length = max(min(len(stored), seq_length), 1)
    num_targets = max(len(stored) - 1, 0)
    padded = np.zeros(length + 1, np.int64)
    padded[: len(stored)] = stored
    tokens, targets = padded[:-1], padded[1:]
    weights = np.zeros(length, np.float32)
    weights[:num_targets] = 1 if row.mask is None else row.mask[1 : num_targets + 1] != 0
    positions = in_segment = np.arange(length, dtype=np.int64)
    offsets = np.array([0, length], np.int64)
    last_segment_ends = num_targets < length

    if masks.document_flags:
        ends = np.flatnonzero(tokens == eod) + 1 if row.ends is None else row.ends[row.ends <= length]
        bounds = np.concatenate([offsets[:1], ends[ends < length], offsets[1:]])
        in_document = positions - np.repeat(bounds[:-1], np.diff(bounds))
        if masks.eod_mask_loss:
            weights[ends - 1] = 0
        if masks.reset_position_ids:
            positions = in_document
        if masks.reset_attention_mask:
            offsets = bounds
            in_segment = in_document
            last_segment_ends |= length in ends[-1:]

    prefixes = np.zeros(len(offsets) - 1, np.int64)
    if masks.prefix_lm:
        lengths = np.diff(offsets)
        longest = lengths - 1  # A prefix leaves its segment's last token to be predicted.
        if not last_segment_ends:
            longest[-1] += 1
        prefixes = 1 + random_numbers(key, len(longest)) % np.maximum(longest, 1)
        if masks.loss_on_targets_only:
            weights[in_segment < np.repeat(prefixes - 1, lengths)] = 0
    if masks.reweight_loss_based_on_position_frequency:
        weights *= (2 * np.arange(length, 0, -1) / (length + 1)).astype(np.float32)
    return Example(tokens, targets, weights, positions, offsets, prefixes)
