"""A run's training and evaluation samples: sources, split, blended and masked."""

import json
import os
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from functools import partial
from typing import Any, Literal

import numpy as np

from megalm.config.data import SPLITS, DataFlags, MaskFlags, split_shares
from megalm.data.example import Example
from megalm.data.pretraining.blend import SETTINGS, Cursor, Position, carry_over, differences, percent, restore
from megalm.data.pretraining.masks import Row, make_example
from megalm.data.pretraining.mds import Mds
from megalm.data.pretraining.samples import Excerpt, RowSamples, Samples, samples_of
from megalm.data.pretraining.sources import Sources, WeightedSource
from megalm.data.pretraining.statistics import check_boundaries, describe_size
from megalm.data.shuffle import Key
from megalm.errors import UserError

MAX_LOGGED_SOURCES = 24


@dataclass(frozen=True)
class EvalSet:
    """One source's part of the validation or test split."""

    name: str
    weight: float  # The weights of a split's sets sum to 1.
    size: int
    examples: Callable[[Sequence[int]], list[Example]]  # Indices from `size` on wrap around.
    pooled: bool = True  # False for a set that is only reported by itself. Its weight is 0.


class Corpus:
    """Sample i is a function of the data, the seed and i, so every rank builds its own Corpus."""

    def __init__(
        self,
        sources: Sources,
        data: DataFlags,
        masks: MaskFlags,
        *,
        seq_length: int,
        seed: int,
        vocab_size: int,
        eod: int | None,
        position: dict[str, Any] | None = None,
        consumed: int = 0,
    ) -> None:
        self._parts = sources.parts
        self._masks = masks
        self._eod = eod
        self._seq_length = seq_length
        self._seed = seed
        self._vocab_size = vocab_size
        for source in dict.fromkeys(part.source for split in SPLITS for part in self._parts[split]):
            check_boundaries(source, masks, eod)
        self._samples = {split: self._samples_of(split) for split in SPLITS}
        self._position = self._first_position(data)
        self.changes: list[str] = []
        if position is not None:
            self._resume(restore(position), consumed, data.allow_data_change)

    def train(self, indices: Sequence[int]) -> list[Example]:
        wanted: dict[str, dict[int, int]] = defaultdict(dict)
        for index in map(int, indices):
            identity, number = self._position.locate(index)
            wanted[identity][index] = number
        examples = {}
        for identity, numbers in wanted.items():
            samples = self._samples["train"][identity]
            for index, row in zip(numbers, samples.read(list(numbers.values())), strict=True):
                examples[index] = self._example(samples, row, ("train", index))
        return [examples[int(index)] for index in indices]

    def source_names(self) -> list[str]:
        return short_names([samples.source.name for samples in self._samples["train"].values()])

    def source_numbers(self, indices: Sequence[int]) -> list[int]:
        """For each training sample, its source's place in `source_names`."""
        numbers = {identity: number for number, identity in enumerate(self._samples["train"])}
        return [numbers[self._position.locate(int(index))[0]] for index in indices]

    def excerpts(self, index: int) -> tuple[str, list[Excerpt]]:
        """A training sample's source, and the documents that it is cut from."""
        identity, number = self._position.locate(index)
        samples = self._samples["train"][identity]
        kept = (excerpt._replace(tokens=excerpt.tokens[: self._seq_length + 1]) for excerpt in samples.excerpts(number))
        return samples.source.name, list(kept)

    def evaluation(self, split: Literal["valid", "test"]) -> list[EvalSet]:
        listed = list(self._samples[split].values())
        kept = [index for index, samples in enumerate(listed) if samples.size]
        names = short_names([samples.source.name for samples in listed])
        pooled = [index for index in kept if self._parts[split][index].pooled] or kept
        shares = _shares([self._parts[split][index] for index in pooled], [listed[index] for index in pooled])
        weights = dict(zip(pooled, map(float, shares), strict=True))
        readers = {index: partial(self._evaluate, split, listed[index]) for index in kept}
        return [EvalSet(names[n], weights.get(n, 0.0), listed[n].size, readers[n], n in weights) for n in kept]

    def position(self, consumed: int) -> dict[str, Any]:
        """The data position to store in a checkpoint after `consumed` samples."""
        return self._position.stored(consumed)

    def epochs(self, total_samples: int) -> list[tuple[str, float]]:
        """Each source's name, and how many times a run of `total_samples` reads it."""
        cursors = self._position.after(max(total_samples, self._position.start))
        return [(cursor.name, cursor.taken / cursor.size) for cursor in cursors]

    def describe(self, total_samples: int) -> list[str]:
        """Log lines: each source's size, share and epochs in a run of `total_samples`, and then any warnings."""
        cursors = self._position.after(max(total_samples, self._position.start))
        if len(cursors) > MAX_LOGGED_SOURCES:
            cursors.sort(key=lambda cursor: -cursor.taken / cursor.size)
        lines = [
            f"{cursor.name}: {describe_size(self._samples['train'][cursor.identity], self._seq_length)}; "
            f"{percent(cursor.share)} of the samples; {cursor.taken / cursor.size:.3g} epochs"
            for cursor in cursors[:MAX_LOGGED_SOURCES]
        ]
        if rest := cursors[MAX_LOGGED_SOURCES:]:
            lines.append(f"{len(rest)} more sources: at most {rest[0].taken / rest[0].size:.3g} epochs each")
        return lines + self._warnings()

    def _samples_of(self, split: str) -> dict[str, Samples]:
        """Each source's samples, keyed by content. A source that is listed twice gets two different shuffles."""
        listed = {}
        copies = Counter[str]()
        for part in self._parts[split]:
            copy = copies[part.source.fingerprint] = copies[part.source.fingerprint] + 1
            samples = samples_of(part.source, part.numbers, self._seq_length, (self._seed, split, copy))
            listed[f"{part.source.fingerprint}-{copy}"] = samples
        return listed

    def _first_position(self, data: DataFlags) -> Position:
        listed = self._samples["train"]
        for samples in listed.values():
            if not samples.size:
                raise UserError(self._too_small_message(samples))
        cursors = []
        shares = _shares(self._parts["train"], list(listed.values()))
        for (identity, samples), share in zip(listed.items(), shares, strict=True):
            cut_at = None if isinstance(samples, RowSamples) else self._seq_length
            order = json.dumps([self._seed, samples.numbers.start, samples.numbers.stop, cut_at])
            cursors.append(Cursor(identity, samples.source.name, str(share), samples.size, order))
        split = ",".join(f"{float(100 * share):.15g}" for share in split_shares(data))
        return Position(0, cursors, [], dict(zip(SETTINGS, (split, self._seed, self._seq_length), strict=True)))

    def _too_small_message(self, samples: Samples) -> str:
        source, numbers = samples.source, samples.numbers
        if not source.count:
            return f"{source.name} is empty. Leave it out."
        if isinstance(source, Mds) or not numbers:
            return f"--split leaves nothing of {source.name} for training. Raise its first number, or add data."
        tokens = source.token_count(numbers)
        return f"{source.name} has {tokens:,} tokens for training, and one sample takes {self._seq_length + 1:,}. " + (
            f"Use --seq-length {tokens - 1} or less, or add data." if tokens > 1 else "Add data."
        )

    def _resume(self, stored: Position, consumed: int, allowed: bool) -> None:
        self.changes = differences(stored, self._position)
        if not self.changes:
            self._position = stored.renamed({cursor.identity: cursor.name for cursor in self._position.cursors})
        elif allowed:
            self._position, notes = carry_over(stored, self._position, consumed)
            self.changes += notes + self._no_longer_held_out(stored)
        else:
            raise UserError(
                f"the data is not the checkpoint's: {'; '.join(self.changes)}. Go back to its settings, "
                "or add --allow-data-change to go on from where each source stopped."
            )

    def _no_longer_held_out(self, stored: Position) -> list[str]:
        lines = []
        for cursor in (*stored.cursors, *stored.retired):
            _, _, stop, _ = json.loads(cursor.order)
            samples = self._samples["train"].get(cursor.identity)
            if samples and samples.numbers.stop > stop:
                unit = "rows" if isinstance(samples, RowSamples) else "documents"
                count = samples.numbers.stop - stop
                lines.append(f"{count:,} {unit} of {samples.source.name} that were held out are now trained on")
        return lines

    def _evaluate(self, split: str, samples: Samples, indices: Sequence[int]) -> list[Example]:
        numbers = [int(index) % samples.size for index in indices]
        rows = zip(numbers, samples.read(numbers), strict=True)
        return [self._example(samples, row, (split, number)) for number, row in rows]

    def _example(self, samples: Samples, row: Row, key: Key) -> Example:
        example = make_example(row, self._seq_length, self._masks, self._eod, (self._seed, "prefix", *key))
        # Seen as unsigned, a negative id is a very large one.
        if max(example.tokens.view(np.uint64).max(), example.targets.view(np.uint64)[-1]) >= self._vocab_size:
            wrong = next(token for token in row.tokens.tolist() if not 0 <= token < self._vocab_size)
            raise UserError(
                f"{samples.source.name} holds the token id {wrong}, and the model's vocabulary has "
                f"{self._vocab_size:,}. Use the tokenizer that made the data, or a larger --vocab-size."
            )
        return example

    def _warnings(self) -> list[str]:
        lines = []
        packed = {p.source: p.source.packed_bytes for p in self._parts["train"] if isinstance(p.source, Mds)}
        if large := [source for source, size in packed.items() if size and not source.small]:
            gigabytes = sum(packed[source] for source in large) / 1e9
            lines.append(f"compressed shards are unpacked into {large[0].cache.folder}: up to {gigabytes:,.2f} GB")
        trained = {part.source.fingerprint: part.numbers for part in self._parts["train"]}
        for part in (*self._parts["valid"], *self._parts["test"]):
            if part.numbers and part.numbers.start in trained.get(part.source.fingerprint, ()):
                lines.append(f"warning: {part.source.name} is evaluated on, and is also in the training data")
        if self._masks.prefix_lm and not self._masks.loss_on_targets_only:
            lines.append("warning: without --loss-on-targets-only, prefix positions are scored on tokens that they see")
        return list(dict.fromkeys(lines))


def short_names(paths: Sequence[str]) -> list[str]:
    """Metric names for paths: the shortest suffixes that tell them apart. Repeats of one path are numbered."""
    parts = [os.path.abspath(path).removesuffix(".idx").removesuffix(".bin").strip("/").split("/") for path in paths]
    depth = 1
    while len({tuple(part[-depth:]) for part in parts}) < len(set(map(tuple, parts))):
        depth += 1
    names: dict[str, None] = {}
    for part in parts:
        name = stem = "/".join(part[-depth:]).removesuffix("_text_document")
        copy = 1
        while name in names:
            copy += 1
            name = f"{stem}-{copy}"
        names[name] = None
    return list(names)


def _shares(parts: Sequence[WeightedSource], samples: Sequence[Samples]) -> list[Fraction]:
    """Normalised blend weights. Without given weights, sources are sampled in proportion to their sizes."""
    weights = [part.weight or Fraction(0) for part in parts]
    if not any(weights):
        weights = [Fraction(one.size) for one in samples]
    total = sum(weights)
    return [weight / total for weight in weights]
