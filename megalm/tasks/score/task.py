"""`megalm score` on each rank. Every rank reads the rows, each DP rank scores its share, and rank 0 writes."""

import hashlib
import time
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from megalm.data.draft import Draft
from megalm.data.readers.formats import EXTENSIONS, extension_of
from megalm.data.readers.inputs import Input
from megalm.data.readers.reader import BadRow, Reader, Row
from megalm.data.rows.encode import MalformedRow
from megalm.data.select import line_of
from megalm.distributed.collectives import host_all_reduce, on_rank_zero
from megalm.errors import UserError
from megalm.inference.forward import score_texts
from megalm.tasks.score.data import ScoreJob, Text, Windows
from megalm.training.callbacks.checkpoint import find_source
from megalm.training.loader import balance_across_ranks
from megalm.training.model import Model
from megalm.training.trainer import mesh_for

BLOCK_CHARACTERS = 1 << 22  # For each replica: a block of long documents ends early.
REPORT_SECONDS = 30


def score(device: torch.device, job: ScoreJob) -> None:
    model = Model(job.job.config, job.job.settings, mesh_for(job.job, device), frozen=True)
    with ExitStack() as stack:
        _Scorer(job, model, stack).run()


class _Scorer:
    def __init__(self, job: ScoreJob, model: Model, stack: ExitStack) -> None:
        self.job, self.model, self.stack, self.config = job, model, stack, job.config
        self.host = model.mesh.host
        self.draft: Draft | None = None
        self.windows = Windows(job.tokenizer, job.job.seq_length, job.bos, job.end, job.config.text_field)
        self._rewind()

    def run(self) -> None:
        self._resume(on_rank_zero(self.host, self._open))
        source, notices = find_source(self.job.job, None, self.host)
        assert source
        self.model.load(source, moments=False)
        self._say(*self.job.job.notices, *notices)
        empty, cut, said = 0, 0, time.monotonic()
        while block := self._block():
            table = self._scored(block)
            empty, cut = empty + int((table[:, -1] == 0).sum()), cut + int(table[:, -2].sum())
            on_rank_zero(self.host, partial(self._write, block, table))
            if time.monotonic() > said + REPORT_SECONDS:
                self._say(f"{self.done:,} rows scored")
                said = time.monotonic()
        if not self.done:
            raise UserError(f"there are no rows to score in {' '.join(self.config.input)}.")
        on_rank_zero(self.host, lambda: self.draft.publish() if self.draft else None)
        counts = {"empty and have no score": empty, "chats or answers that lost their start to --seq-length": cut}
        self._say(
            *(f"skipped {example}" for example in self.reader.examples),
            f"{self.config.output}: {self.done:,} rows with {', '.join(self.job.columns)}; "
            f"{self.reader.skipped:,} bad records skipped",
            *(f"note: {count:,} rows scored just now are {what}" for what, count in counts.items() if count),
        )

    def _open(self) -> dict[str, Any] | None:
        self.draft = Draft(
            Path(self.config.output).expanduser(), self.job.recipe | {"precision": str(self.model.dtype)}
        )
        self.stack.callback(self.draft.close)
        return self.draft.earlier()

    def _resume(self, earlier: dict[str, Any] | None) -> None:
        """The rows that were scored must be the same; those after them may have been mended since."""
        if earlier:
            for _ in islice(self.rows, 0 if earlier["changed"] else earlier["rows"]):
                pass
            changed = earlier["changed"] or ["input"] * (self.digest.hexdigest() != earlier["digest"])
            if changed and not self.config.overwrite:
                raise UserError(
                    f"an unfinished run for {self.config.output} had another {' and '.join(changed)}. "
                    "Go back to that, or add --overwrite to start again."
                )
            if changed:
                self._rewind()
            self._say(f"resuming after {self.done:,} rows" if self.done else "starting again")
        if self.draft:
            self.draft.keep(earlier["bytes"] if earlier and self.done else 0)

    def _rewind(self) -> None:
        self.reader, self.digest, self.done = Reader(self.config.read), hashlib.sha256(), 0
        self.rows = self._rows()

    def _rows(self) -> Iterator[tuple[Row, Text]]:
        for row in (row for source in self.job.inputs for row in self._read(source)):
            if taken := [name for name in self.job.columns if name in row.fields]:
                raise UserError(f"{row.where} already has a column {taken[0]!r}. Name new ones with --score-field.")
            try:
                text = self.windows.of(row.fields)
            except MalformedRow as error:
                self.reader.reject(BadRow(row.where, str(error)))
                continue
            self.digest.update(line_of(row.fields))
            self.done += 1
            yield row, text

    def _read(self, source: Input) -> Iterator[Row]:
        """A known key lets the reader find a spreadsheet's header under its title, and in any letter case."""
        field = self.config.text_field
        self.reader.keys = (field,) if field else ()
        if not field and EXTENSIONS.get(extension_of(source.name)) in ("csv", "tsv"):
            with suppress(UserError):  # Then it has prompts and completions, or the real pass says what is wrong.
                next(Reader(replace(self.config.read, skip_bad_lines=False), ("text",)).rows(source), None)
                self.reader.keys = ("text",)
        return self.reader.rows(source)

    def _block(self) -> list[tuple[Row, Text]]:
        replicas, block, size = self.model.mesh.dp.size, [], 0
        for row, text in islice(self.rows, self.config.save_interval * replicas):
            block.append((row, text))
            size += text.size
            if size > BLOCK_CHARACTERS * replicas and len(block) >= replicas:
                break
        return block

    def _scored(self, block: list[tuple[Row, Text]]) -> np.ndarray:
        """For each row: its scores, whether it was cut, and its tokens. Windows count by their lengths."""
        mesh = self.model.mesh
        mine = balance_across_ranks([text.size for _, text in block], mesh.dp.size)[mesh.dp.rank]
        windows = self.windows.cut([block[place][1] for place in mine])
        tokens = self.config.micro_batch_tokens
        scores = iter(score_texts(self.model, [text for row in windows for text in row.texts], tokens))
        table = np.zeros((len(block), len(self.job.columns) + 2))
        for place, row in zip(mine, windows, strict=True):
            table[place, :-2] = sum(share * next(scores) for share in row.shares)
            if mesh.tp.rank == mesh.cp.rank == mesh.pp.rank == 0:
                table[place, -2:] = row.cut, row.tokens
        return host_all_reduce(table, self.host)

    def _write(self, block: list[tuple[Row, Text]], table: np.ndarray) -> None:
        lines = []
        for (row, _), (*scores, _, tokens) in zip(block, table.tolist(), strict=True):
            if not np.isfinite(scores).all():
                raise UserError(f"the score of {row.where} is not finite. Use --bf16 or --fp32.")
            values = [float(f"{value:.7g}") if tokens else None for value in scores]
            added = dict(zip(self.job.columns, values, strict=True)) | {self.config.tokens_field: int(tokens)}
            lines.append(line_of(row.fields | added))
        assert self.draft
        try:
            self.draft.add(b"".join(lines), self.done, self.digest.hexdigest())
        except OSError as error:
            raise UserError(f"cannot write {self.config.output}: {error.strerror}. The same command goes on.") from None

    def _say(self, *lines: str) -> None:
        for line in lines if self.host.rank == 0 else ():
            print(line, flush=True)
