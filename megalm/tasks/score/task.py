"""`megalm score` on each rank. Every rank reads the rows, each DP rank scores its share, and rank 0 writes."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megalm.config.settings import Settings
from megalm.data.draft import Draft
from megalm.data.readers.inputs import Input
from megalm.data.readers.reader import BadRow, Reader, Row
from megalm.data.rows.encode import Fields, MalformedRow, RowInput, count_warnings, read_rows, warning_lines
from megalm.data.rows.forms import EXAMPLE_HEADERS
from megalm.data.select import line_of
from megalm.distributed.host import on_rank_zero
from megalm.errors import UserError
from megalm.inference.forward import gather_rows, score_texts
from megalm.tasks.score.data import Request, Text, WindowEncoder
from megalm.training.callbacks.checkpoint import find_source
from megalm.training.loader import balance_across_ranks
from megalm.training.model import Model
from megalm.training.run import Run
from megalm.training.trainer import mesh_for

BLOCK_CHARACTERS = 1 << 22  # A block of rows ends early once it has this many characters for each DP rank.
REPORT_SECONDS = 30


def main(device: torch.device, run: Run[Settings, Request]) -> None:
    scorer = _Scorer(run, Model(run.config, run.settings, mesh_for(run, device), frozen=True))
    with scorer.stack:
        scorer.score()


class _Scorer:
    def __init__(self, run: Run[Settings, Request], model: Model) -> None:
        self.run = run
        self.request = run.data
        self.config = run.data.config
        self.model = model
        self.stack = ExitStack()
        self.host = model.mesh.host
        self.draft: Draft | None = None
        self.encoder = WindowEncoder(run.data, run.seq_length)
        self._rewind()

    def score(self) -> None:
        self._resume(on_rank_zero(self.host, self._open))
        source, notices = find_source(self.run, None, self.host)
        assert source
        self.model.load(source, moments=False)
        self._log(*self.run.notices, *self.model.notices, *notices)
        empty = truncated = 0
        last_report = time.monotonic()
        while block := self._next_block():
            table = self._score_block(block)
            empty += int((table[:, -1] == 0).sum())
            truncated += int(table[:, -2].sum())
            on_rank_zero(self.host, partial(self._write, block, table))
            if time.monotonic() > last_report + REPORT_SECONDS:
                self._log(f"{self.done:,} rows scored")
                last_report = time.monotonic()
        if not self.done:
            raise UserError(f"there are no rows to score in {' '.join(self.config.input)}.")
        on_rank_zero(self.host, lambda: self.draft.publish() if self.draft else None)
        counts = {"empty and have no score": empty, "chats or answers that lost their start to --seq-length": truncated}
        self._log(
            *(f"skipped {example}" for example in self.reader.examples),
            *warning_lines(self.warnings, "--input"),
            f"{self.config.output}: {self.done:,} rows with {', '.join(self.request.columns)}; "
            f"{self.reader.skipped:,} bad records skipped",
            *(f"note: {count:,} rows scored just now are {what}" for what, count in counts.items() if count),
        )

    def _open(self) -> dict[str, Any] | None:
        recipe = self.request.recipe | {"precision": str(self.model.dtype)}
        self.draft = Draft(Path(self.config.output).expanduser(), recipe)
        self.stack.callback(self.draft.close)
        return self.draft.earlier()

    def _resume(self, earlier: dict[str, Any] | None) -> None:
        """Skips the rows that an unfinished run scored. Those must be unchanged, but later rows may differ."""
        if earlier:
            for _ in islice(self.rows, 0 if earlier["changed"] else earlier["rows"]):
                pass
            changed = earlier["changed"] or (["input"] if self.digest.hexdigest() != earlier["digest"] else [])
            if changed and not self.config.overwrite:
                raise UserError(
                    f"an unfinished run for {self.config.output} had another {' and '.join(changed)}. "
                    "Go back to that, or add --overwrite to start again."
                )
            if changed:
                self._rewind()
            self._log(f"resuming after {self.done:,} rows" if self.done else "starting again")
        if self.draft:
            self.draft.keep(earlier["bytes"] if earlier and self.done else 0)

    def _rewind(self) -> None:
        self.reader = Reader(self.config.read)
        self.digest = hashlib.sha256()
        self.done = 0
        self.warnings: dict[str, list[Any]] = {}
        self.rows = self._rows()

    def _rows(self) -> Iterator[tuple[Row, Text]]:
        tokenizer = self.request.tokenizer
        rowless = [tokenizer.decode([token]) for token in range(self.run.config.vocab_size, tokenizer.vocab_size)]
        for row in (row for source in self.request.inputs for row in self._read(source)):
            if taken := [name for name in self.request.columns if name in row.fields]:
                raise UserError(f"{row.where} already has a column {taken[0]!r}. Name new ones with --score-field.")
            try:
                text = self.encoder.text_of_row(Fields(row.fields, row.format))
                if token := next((token for token in rowless if any(token in piece for piece in text.pieces)), None):
                    raise MalformedRow(f"the model has no embedding for the token {token}. Remove it from the text")
            except MalformedRow as error:
                self.reader.reject(BadRow(row.where, str(error)))
                continue
            count_warnings(self.warnings, text.warnings, row.where)
            self.digest.update(line_of(row.fields))
            self.done += 1
            yield row, text

    def _read(self, source: Input) -> Iterator[Row]:
        """An input's rows. Naming the text column lets the reader find a spreadsheet's header below a title row."""
        field = self.config.text_field
        if not field:
            return read_rows(self.reader, RowInput(source, self.config.read), [("text",), *EXAMPLE_HEADERS])
        self.reader.keys = (field,)
        return self.reader.rows(source)

    def _next_block(self) -> list[tuple[Row, Text]]:
        dp_size = self.model.mesh.dp.size
        block, size = [], 0
        for row, text in islice(self.rows, self.config.save_interval * dp_size):
            block.append((row, text))
            size += text.characters
            if size > BLOCK_CHARACTERS * dp_size and len(block) >= dp_size:
                break
        return block

    def _score_block(self, block: list[tuple[Row, Text]]) -> np.ndarray:
        """A line for each row: its scores (the weighted mean of its windows'), whether it was truncated, its length."""
        mesh = self.model.mesh
        indices = balance_across_ranks([text.characters for _, text in block], mesh.dp.size)[mesh.dp.rank]
        rows = self.encoder.encode([block[index][1] for index in indices])
        windows = [window for row in rows for window in row.windows]
        scores = iter(score_texts(self.model, windows, self.config.micro_batch_tokens))
        results = {}
        for index, row in zip(indices, rows, strict=True):
            mean = sum((weight * next(scores) for weight in row.weights), np.zeros(len(self.request.columns)))
            results[index] = np.append(mean, [row.truncated, row.tokens])
        return np.array(gather_rows(mesh, results, len(block)))

    def _write(self, block: list[tuple[Row, Text]], table: np.ndarray) -> None:
        lines = []
        for (row, _), (*scores, _, tokens) in zip(block, table.tolist(), strict=True):
            if not np.isfinite(scores).all():
                raise UserError(f"the score of {row.where} is not finite. Use --bf16 or --fp32.")
            values = [float(f"{value:.7g}") if tokens else None for value in scores]
            added = dict(zip(self.request.columns, values, strict=True)) | {self.config.tokens_field: int(tokens)}
            lines.append(line_of(row.fields | added))
        assert self.draft
        try:
            self.draft.add(b"".join(lines), self.done, self.digest.hexdigest())
        except OSError as error:
            raise UserError(f"cannot write {self.config.output}: {error.strerror}. Run again to resume.") from None

    def _log(self, *lines: str) -> None:
        for line in lines if self.host.rank == 0 else ():
            print(line, flush=True)
