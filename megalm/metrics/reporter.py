"""Sends a run's records to the console, the metrics file, TensorBoard and Weights & Biases."""

import importlib.util
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from megalm.config.settings import ReportFlags
from megalm.errors import UserError
from megalm.metrics.console import Console
from megalm.metrics.jsonl import MetricsFile, Record, kind_of, read_metrics
from megalm.metrics.wandb import WandbLog


class Reporter:
    """Exists on rank 0 only. Metrics that an earlier run logged after step `first_step` are dropped."""

    def __init__(
        self,
        flags: ReportFlags,
        first_step: int,
        last_step: int,
        overwrite: bool = False,
        run: str = "",
        settings: Mapping[str, Any] = {},
    ) -> None:
        check_outputs(flags, fresh=first_step == 0, overwrite=overwrite)
        self.console = Console(last_step)
        self.logs: dict[str, Any] = {}  # A MetricsFile and a TensorBoardLog, by path.
        self.failing: set[str] = set()
        if flags.metrics_file:
            self.logs[flags.metrics_file] = MetricsFile(Path(flags.metrics_file))
        if flags.tensorboard_dir:
            from megalm.metrics.tensorboard import TensorBoardLog

            self.logs[flags.tensorboard_dir] = TensorBoardLog(Path(flags.tensorboard_dir))
        self.logged = {
            name: log.rewrite(lambda step, _: first_step > 0 and step <= first_step) for name, log in self.logs.items()
        }
        self.wandb = WandbLog(flags, run, settings, self.console.say) if flags.wandb else None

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


def check_outputs(flags: ReportFlags, fresh: bool, overwrite: bool) -> None:
    """Refuses metrics outputs that cannot be written, or that would replace another run's. Changes nothing."""
    if flags.metrics_file:
        path = Path(flags.metrics_file)
        _check_writable("--metrics-file", path, folder=False)
        if path.is_file() and read_metrics(path) and fresh and not overwrite:
            raise UserError(f"--metrics-file {path} holds an earlier run. Name another file, or add --overwrite.")
    if flags.tensorboard_dir:
        from megalm.metrics.tensorboard import event_files

        path = Path(flags.tensorboard_dir)
        _check_writable("--tensorboard-dir", path, folder=True)
        if event_files(path) and fresh and not overwrite:
            raise UserError(f"--tensorboard-dir {path} holds an earlier run. Name another folder, or add --overwrite.")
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
