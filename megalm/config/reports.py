"""Where a run's progress goes."""

from dataclasses import dataclass

from megalm.config.flags import flag


@dataclass(frozen=True)
class ReportFlags:
    """Reports."""

    log_interval: int = flag(10, "steps between reports", least=1)
    tensorboard_dir: str | None = flag(None, "folder for TensorBoard events", path=True)
    metrics_file: str | None = flag(None, "file that gets a line of JSON at each report and evaluation", path=True)
    wandb_project: str | None = flag(None, "log to this Weights & Biases project; WANDB_* variables apply")
    wandb_exp_name: str | None = flag(None, "the run's name there")
    wandb_entity: str | None = flag(None, "its team or user")
    wandb_save_dir: str | None = flag(None, "the folder for W&B's own files")
    push_to_hub: str | None = flag(None, "upload the folder of --export-to to this Hugging Face repository")
    hub_public: bool = flag(False, "make that repository public, if it is new")

    @property
    def wandb(self) -> bool:
        return any((self.wandb_project, self.wandb_exp_name, self.wandb_entity, self.wandb_save_dir))
