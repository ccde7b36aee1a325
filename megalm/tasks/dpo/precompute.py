"""--precompute-ref-log-probs: the reference model's log-probabilities of the rows' answers, kept in --save."""

import sys
import time
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

import numpy as np

from megalm.checkpoint.source import ModelSource
from megalm.data.cache import Cache, read_checksummed, write_checksummed
from megalm.data.rows.dataset import RowId, Rows
from megalm.distributed.host import host_all_reduce
from megalm.inference.forward import dp_rows, forward_rows, gather_rows
from megalm.tasks.dpo.loss import pair_example
from megalm.training.model import Model
from megalm.training.reference import required
from megalm.training.run import Run

VERSION = 1
MICRO_BATCHES_PER_BLOCK = 32  # What each DP rank computes before the ranks exchange their results.
REPORT_SECONDS = 60  # How often the results so far are reported and written.


class ReferenceLogProbs:
    """A table for each file of encoded rows, with a pair's two log-probabilities in each row, or NaN until computed.

    All ranks hold the same tables, and call every method but `of` together.
    """

    def __init__(self, run: Run, model: Model, files: Iterable[Rows], checkpoint: ModelSource | None) -> None:
        """Reads what earlier starts of the run have left, in --save or beside the resumed `checkpoint`."""
        reference, save = required(run.reference), run.settings.saving.save
        self.run = run
        self.model = model
        self.files = {rows.digest: rows for rows in files}
        self.folder = Path(save) if save and not run.settings.training.skip_train else None
        architecture = replace(run.config, lora=None)  # The adapters' settings name a folder, which may move.
        self.key = (VERSION, reference.identity, repr([reference.new_tokens, model.dtype, architecture]))
        folders = [folder for folder in (self.folder, checkpoint and checkpoint.folder.parent) if folder]
        self.tables = {digest: self._read(rows, folders) for digest, rows in self.files.items()}

    def of(self, row: RowId) -> np.ndarray:
        return self.tables[row.rows.digest][row.number]

    def missing(self, needed: Iterable[RowId]) -> list[RowId]:
        """Each of these rows that is not computed yet, once."""
        return list({(row.rows.digest, row.number): row for row in needed if np.isnan(self.of(row)[0])}.values())

    def compute(self, rows: list[RowId]) -> None:
        """Fills in these rows. The model must have the reference's weights."""
        mesh = self.model.mesh
        size = self.run.micro_batch_size * mesh.dp.size * MICRO_BATCHES_PER_BLOCK
        reported = time.monotonic()
        for start in range(0, len(rows), size):
            self._compute_block(rows[start : start + size])
            done = min(start + size, len(rows))
            if mesh.world.rank == 0 and (done == len(rows) or time.monotonic() - reported > REPORT_SECONDS):
                print(f"computed the reference's log-probabilities of {done:,} of {len(rows):,} pairs", file=sys.stderr)
                self._write()
                reported = time.monotonic()

    def _compute_block(self, block: list[RowId]) -> None:
        mesh, size = self.model.mesh, self.run.micro_batch_size
        own = dp_rows(mesh, len(block))
        examples = [pair_example(block[index].read()) for index in own]
        outputs = forward_rows(self.model, [examples[start : start + size] for start in range(0, len(own), size)])
        sums = {
            index: np.add.reduceat(by_token, [0, int(example.labels["lengths"][0])], dtype=np.float64)
            for index, example, by_token in zip(own, examples, outputs, strict=True)
        }
        for row, log_probs in zip(block, gather_rows(mesh, sums, len(block)), strict=True):
            self.of(row)[:] = log_probs

    def _path(self, folder: Path, digest: str) -> Path:
        return Cache(folder, chosen=True).path("reference-log-probs", (*self.key, digest))

    def _read(self, rows: Rows, folders: list[Path]) -> np.ndarray:
        """Rank 0's table, on every rank. A missing or damaged file counts as an empty table."""
        host = self.model.mesh.host
        table = np.full((len(rows), 2), 0.0 if host.rank else np.nan)
        for folder in folders if host.rank == 0 else ():
            if (content := read_checksummed(self._path(folder, rows.digest))) is not None:
                table = np.where(np.isnan(table), content[:].view("<f8").reshape(-1, 2), table)
        return host_all_reduce(table, host)

    def _write(self) -> None:
        if self.folder:
            for digest, table in self.tables.items():
                write_checksummed(self._path(self.folder, digest), [table.astype("<f8").tobytes()])
