"""Preprocessing's progress: a bar on a terminal, and plain lines in a log."""

import sys
from collections.abc import Sequence
from typing import Self

from megalm.data.preprocess_draft import Totals
from megalm.data.text.inputs import Input


class Progress:
    def __init__(self, inputs: Sequence[Input], kept: int, interval: int) -> None:
        sizes = [source.size() for source in inputs]
        self.total = None if None in sizes else sum(filter(None, sizes))
        self.read = sum(filter(None, sizes[:kept]))
        self.interval, self.lines, self.bar = interval, 0, None
        if kept:
            print(f"keeping {kept:,} of {len(inputs):,} inputs from an earlier run", file=sys.stderr)
        if sys.stderr.isatty():
            from tqdm import tqdm

            self.bar = tqdm(total=self.total, initial=self.read, unit="B", unit_scale=True, dynamic_ncols=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self.bar is not None:
            self.bar.close()

    def advance(self, count: int) -> None:
        self.read += count

    def show(self, totals: Totals) -> None:
        documents = max(totals.documents)
        counts = f"{documents:,} documents, {sum(totals.tokens):,} tokens"
        if self.bar is not None:
            self.bar.set_postfix_str(counts, refresh=False)
            self.bar.update(self.read - self.bar.n)
        elif documents // self.interval > self.lines:
            self.lines = documents // self.interval
            print(counts + (f", {self.read / self.total:.0%} of the input read" if self.total else ""), file=sys.stderr)
