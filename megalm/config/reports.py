"""Where a run's progress goes."""

from dataclasses import dataclass

from megalm.config.flags import flag


@dataclass(frozen=True)
class ReportFlags:
    """Reports."""

    log_interval: int = flag(10, "steps between reports", least=1)
    tensorboard_dir: str | None = flag(None, "folder for TensorBoard events")
    metrics_file: str | None = flag(None, "file that gets a line of JSON at each report and evaluation")
