"""Logs to Weights & Biases. An error in its client is a warning, and never stops the run."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from megalm.config.settings import ReportFlags
from megalm.hub import first_line
from megalm.metrics.jsonl import Record, scalars_of

FINISH_SECONDS = 60


class WandbLog:
    def __init__(self, flags: ReportFlags, run: str, settings: Mapping[str, Any], say: Callable[[str], None]) -> None:
        """Starts the W&B run. `run` is the id that checkpoints keep, so a resume continues the same W&B run."""
        self.say = say
        self.run: Any = None
        for mode, outcome in ((None, "Logging offline; `wandb sync` uploads it."), ("offline", "Training goes on.")):
            try:
                self.run = _start(flags, run, settings, mode)
                self.first_step = self.run.step
                return
            except Exception as error:
                self._warn(error, outcome)

    def write(self, record: Record) -> None:
        # W&B cannot withdraw steps, so those that a killed run logged after its last checkpoint stay.
        if self.run is None or record["step"] < self.first_step:
            return
        try:
            self.run.log(dict(scalars_of(record)), step=record["step"])
        except Exception as error:
            self._warn(error, "Training goes on without it.")
            self.run = None

    def close(self) -> None:
        try:
            if self.run is not None:
                self.run.finish(exit_code=int(sys.exception() is not None))
        except Exception as error:
            self._warn(error, "`wandb sync` uploads what is missing.")

    def _warn(self, error: Exception, outcome: str) -> None:
        self.say(f"warning: Weights & Biases failed ({first_line(error)}). {outcome}")


def _start(flags: ReportFlags, run: str, settings: Mapping[str, Any], mode: Any) -> Any:
    """The W&B client reads a WANDB_* variable for each argument that is None."""
    import wandb

    if flags.wandb_save_dir:
        Path(flags.wandb_save_dir).mkdir(parents=True, exist_ok=True)
    # By default the client captures stdout, and waits for ever to finish if the network is down.
    overrides: dict[str, Any] = {"console": "off", "finish_timeout": FINISH_SECONDS}
    usable = {name: value for name, value in overrides.items() if name in wandb.Settings.model_fields}
    return wandb.init(
        project=flags.wandb_project,
        entity=flags.wandb_entity,
        name=flags.wandb_exp_name,
        dir=flags.wandb_save_dir,
        id=os.environ.get("WANDB_RUN_ID") or run or None,
        resume=None if os.environ.get("WANDB_RESUME") else "allow",
        config=dict(settings),
        allow_val_change=True,
        mode=mode,
        settings=wandb.Settings(**{k: v for k, v in usable.items() if f"WANDB_{k.upper()}" not in os.environ}),
    )
