"""Which source supplies each sample of a blend, and how far each source has been read."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from fractions import Fraction
from itertools import accumulate
from typing import Any

from megalm.errors import UserError

VERSION = 1
SETTINGS = ("--split", "--seed", "--seq-length")
MAX_NAMED_SOURCES = 8


class Blend:
    """Assigns samples to sources by recursive bisection: each half of the sources gets its rounded share.

    After any number of samples, a source's count is off its exact share by at most half a sample for each level.
    """

    def __init__(self, weights: Sequence[Fraction]) -> None:
        scale = math.lcm(*(weight.denominator for weight in weights))
        self._sums = [0, *accumulate(int(weight * scale) for weight in weights)]

    def locate(self, index: int) -> tuple[int, int]:
        """The source of sample `index`, and how many samples that source has supplied before it."""
        low, high = 0, len(self._sums) - 1
        while high - low > 1:
            middle = (low + high) // 2
            before = self._first_half(index, low, high)
            if self._first_half(index + 1, low, high) > before:
                high, index = middle, before
            else:
                low, index = middle, index - before
        return low, index

    def counts(self, total: int, low: int = 0, high: int | None = None) -> list[int]:
        """How many of the first `total` samples each source supplies, among the sources from `low` to `high`."""
        high = high or len(self._sums) - 1
        if high - low == 1 or total == 0:
            return [total] * (high - low)
        middle, first = (low + high) // 2, self._first_half(total, low, high)
        return self.counts(first, low, middle) + self.counts(total - first, middle, high)

    def _first_half(self, total: int, low: int, high: int) -> int:
        half, whole = self._sums[(low + high) // 2] - self._sums[low], self._sums[high] - self._sums[low]
        return (2 * total * half + whole) // (2 * whole)


@dataclass(frozen=True)
class Cursor:
    """How far one training source has been read. Checkpoints store these field names."""

    identity: str  # The source's fingerprint, and which copy of it this is.
    name: str
    share: str  # The source's blend weight, as an exact fraction.
    size: int  # Samples in an epoch.
    order: str  # The seed, split range and sequence length that decide the sample order, as JSON.
    taken: int = 0  # Samples consumed, over all epochs.


class Position:
    """A blend that began at sample `start`, with `cursors` as of then. `retired` has the sources removed earlier."""

    def __init__(self, start: int, cursors: Sequence[Cursor], retired: Sequence[Cursor], settings: dict) -> None:
        self.start = start
        self.cursors = list(cursors)
        self.retired = list(retired)
        self.settings = settings
        self._blend = Blend([Fraction(cursor.share) for cursor in cursors])

    def locate(self, index: int) -> tuple[str, int]:
        """The identity of a sample's source, and the sample's number in that source."""
        source, before = self._blend.locate(self._since(index))
        return self.cursors[source].identity, self.cursors[source].taken + before

    def after(self, consumed: int) -> list[Cursor]:
        counts = self._blend.counts(self._since(consumed))
        return [replace(cursor, taken=cursor.taken + count) for cursor, count in zip(self.cursors, counts, strict=True)]

    def renamed(self, names: dict[str, str]) -> "Position":
        cursors = [replace(cursor, name=names[cursor.identity]) for cursor in self.cursors]
        return Position(self.start, cursors, self.retired, self.settings)

    def stored(self, consumed: int) -> dict[str, Any]:
        return {
            "version": VERSION,
            "settings": self.settings,
            "start": self.start,
            "consumed": consumed,
            "sources": [asdict(cursor) for cursor in self.after(consumed)],
            "retired": [asdict(cursor) for cursor in self.retired],
        }

    def _since(self, index: int) -> int:
        if index < self.start:
            raise ValueError(f"sample {index} comes before this blend, which began at sample {self.start}")
        return index - self.start


def restore(stored: dict[str, Any]) -> Position:
    if stored.get("version") != VERSION:
        raise UserError(f"the checkpoint's data position has version {stored.get('version')}. Upgrade megalm.")
    cursors, retired = ([Cursor(**entry) for entry in stored[key]] for key in ("sources", "retired"))
    counts = Blend([Fraction(cursor.share) for cursor in cursors]).counts(stored["consumed"] - stored["start"])
    at_start = [replace(cursor, taken=cursor.taken - count) for cursor, count in zip(cursors, counts, strict=True)]
    return Position(stored["start"], at_start, retired, stored["settings"])


def differences(old: Position, new: Position) -> list[str]:
    """How the data differs from a checkpoint's, in words. Moved or reordered sources do not count."""
    before, now = ({cursor.identity: cursor for cursor in position.cursors} for position in (old, new))
    sources = [f"{cursor.name}, as it was, is gone" for key, cursor in before.items() if key not in now]
    sources += [f"{cursor.name}, as it is now, is added" for key, cursor in now.items() if key not in before]
    sources += [
        f"the share of {cursor.name} goes from {percent(before[key].share)} to {percent(cursor.share)}"
        for key, cursor in now.items()
        if key in before and cursor.share != before[key].share
    ]
    settings = [
        f"{name} goes from {old.settings[name]} to {new.settings[name]}"
        for name in SETTINGS
        if old.settings.get(name) != new.settings.get(name)
    ]
    return settings + _abridged(sources)


def carry_over(old: Position, new: Position, consumed: int) -> tuple[Position, list[str]]:
    """Starts the new blend at `consumed`, with each source where it stopped. Notes name the reshuffled sources."""
    known = {cursor.identity: cursor for cursor in (*old.retired, *old.after(consumed))}
    cursors = []
    notes = []
    for cursor in new.cursors:
        was = known.pop(cursor.identity, cursor)
        cursors.append(replace(cursor, taken=-(-was.taken * cursor.size // was.size)))
        if was.order != cursor.order and was.taken % was.size:
            notes.append(
                f"{cursor.name} goes on from {was.taken / was.size:.3g} epochs in a new order, "
                "so this epoch repeats some of its text and leaves some out"
            )
    return Position(consumed, cursors, list(known.values()), new.settings), _abridged(notes)


def percent(share: Fraction | str) -> str:
    return f"{float(100 * Fraction(share)):.4g}%"


def _abridged(lines: list[str]) -> list[str]:
    more = len(lines) - MAX_NAMED_SOURCES
    return [*lines[:MAX_NAMED_SOURCES], f"and so on for {more} more sources"] if more > 0 else lines
