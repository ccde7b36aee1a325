"""Sends a run's records to the console, the metrics file, TensorBoard and Weights & Biases."""

import importlib.util
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from megalm.config.settings import ReportFlags
from megalm.errors import UserError
from megalm.metrics.console import Console
from megalm.metrics.jsonl import MetricsFile, Record, kind_of
from megalm.metrics.marks import UNMARKED, Entry, Mark
from megalm.metrics.samples import mark_folder
from megalm.metrics.wandb import WandbLog


class Reporter:
    """Sends rank 0's records to every output. The caller has checked that existing records may be written to.

    Records after step `last_kept` are dropped, as are all those of the flags in `replaced`.
    """

    def __init__(
        self,
        flags: ReportFlags,
        last_kept: int,
        last_step: int,
        mark: Mark = UNMARKED,
        replaced: Collection[str] = (),
        settings: Mapping[str, Any] = {},
    ) -> None:
        self.console = Console(last_step)
        self.logs: dict[str, Any] = {}  # A MetricsFile and a TensorBoardLog, by path.
        self.logged: dict[str, set[tuple[int, str]]] = {}  # The step and kind of each record, by path.
        self.failing: set[str] = set()
        if flags.metrics_file:
            metrics_file = MetricsFile(Path(flags.metrics_file), mark)
            self._open(flags.metrics_file, metrics_file, -1 if "metrics_file" in replaced else last_kept)
        if flags.tensorboard_dir:
            from megalm.metrics.tensorboard import TensorBoardLog

            board = TensorBoardLog(Path(flags.tensorboard_dir), mark)
            self._open(flags.tensorboard_dir, board, -1 if "tensorboard_dir" in replaced else last_kept)
        if samples_dir := settings.get("samples_dir"):
            mark_folder(Path(samples_dir), mark, settings.get("save"), replace="samples_dir" in replaced)
        # An evaluation gets a W&B run of its own, since it would otherwise end the training run's.
        wandb_id = f"{mark.run}-eval" if settings.get("skip_train") else mark.run
        self.wandb = WandbLog(flags, wandb_id, settings, self.console.say) if flags.wandb else None

    def _open(self, name: str, log: Any, last_kept: int) -> None:
        self.logs[name] = log
        self.logged[name] = log.rewrite(lambda step, _: step <= last_kept)

    def step(self, record: Record) -> None:
        self._write(record)
        self.console.step(record)

    def evaluation(self, record: Record) -> None:
        self._write(record)
        self.console.evaluation(record)

    def close(self) -> None:
        self.console.close()
        if self.wandb:
            self.wandb.close()

    def _write(self, record: Record) -> None:
        if self.wandb:
            self.wandb.write(record)
        key = (record["step"], kind_of(record))
        for name, log in self.logs.items():
            try:
                if key[1] != "train" and key in self.logged[name]:  # A repeated evaluation replaces the earlier one.
                    self.logged[name] = log.rewrite(lambda *other: other != key)
                log.append(record)
                self.logged[name].add(key)
                self.failing.discard(name)
            except OSError as error:  # Losing metrics is better than stopping the run.
                if name not in self.failing:
                    self.console.say(f"warning: cannot write to {name} ({error.strerror}). Training goes on.")
                self.failing.add(name)


def entries_in(flag: str, path: Path) -> list[Entry]:
    """The records that `path` holds. `flag` is metrics_file, tensorboard_dir or samples_dir."""
    module = {"metrics_file": "jsonl", "tensorboard_dir": "tensorboard", "samples_dir": "samples"}[flag]
    return importlib.import_module(f"megalm.metrics.{module}").entries_in(path)  # TensorBoard is slow to import.


def check_outputs(flags: ReportFlags, samples_dir: str | None = None) -> None:
    """Refuses outputs that cannot be written. Changes nothing."""
    if flags.metrics_file:
        _check_writable("--metrics-file", Path(flags.metrics_file), folder=False)
    for flag, folder in (("--tensorboard-dir", flags.tensorboard_dir), ("--samples-dir", samples_dir)):
        if folder:
            _check_writable(flag, Path(folder), folder=True)
    if flags.wandb:
        if not (flags.wandb_project or os.environ.get("WANDB_PROJECT")):
            raise UserError("the other --wandb flags need a project. Give --wandb-project, or set WANDB_PROJECT.")
        if importlib.util.find_spec("wandb") is None:
            raise UserError("--wandb-project needs the W&B client. Run `pip install wandb`, or drop the flag.")
        if flags.wandb_save_dir:
            _check_writable("--wandb-save-dir", Path(flags.wandb_save_dir), folder=True)


def _check_writable(flag: str, path: Path, folder: bool) -> None:
    nearest = next(place for place in (path, *path.absolute().parents) if os.path.exists(place))
    if nearest.is_dir() != (folder or nearest != path):
        raise UserError(f"cannot write {flag} {path}: {nearest} is a {'folder' if nearest.is_dir() else 'file'}.")
    if not os.access(nearest, os.W_OK):
        raise UserError(f"cannot write {flag} {path}: no permission to change {nearest}.")
