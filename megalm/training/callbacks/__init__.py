"""What happens between training steps."""

from typing import TYPE_CHECKING

from megalm.training.objective import Metrics

if TYPE_CHECKING:
    from megalm.training.trainer import Trainer


class Callback:
    """Every rank has its own instance, and the trainer calls each hook on all ranks, in the order of its callbacks."""

    def on_train_start(self, trainer: "Trainer") -> None:
        """The model has its weights. This is called even if no step is left to take."""

    def on_log(self, trainer: "Trainer", metrics: Metrics) -> None:
        """A step's metrics, every --log-interval steps and at the last step."""

    def stop_reason(self, trainer: "Trainer") -> str | None:
        """Asked after each step. A reason makes the run save and leave. All ranks must give the same answer."""
        return None

    def on_step_end(self, trainer: "Trainer") -> None:
        """The device may still be busy with the step. Wrap slow work in `trainer.paused()`, which waits for it."""

    def on_evaluate(self, trainer: "Trainer", metrics: Metrics) -> None:
        """An evaluation's metrics, whose names start with `eval_` or `test_`."""

    def on_message(self, line: str) -> None:
        """A line for the log, from `trainer.say`. Some lines come on rank 0 only."""

    def on_train_end(self, trainer: "Trainer") -> None:
        """The run has finished or, if `trainer.stop_reason` is set, stopped early."""

    def close(self) -> None:
        """Releases resources. This is called after an error too."""
