"""Everything that is settled before the ranks start. It reads metadata only, and needs no torch."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from megalm.checkpoint.run_folder import is_step, saves_in
from megalm.config import deepspeed
from megalm.config.flags import with_flags_set
from megalm.config.model import differences, resolve_model
from megalm.config.settings import Settings, export_folder
from megalm.config.validation import resolve_settings
from megalm.distributed.layout import Layout
from megalm.errors import UserError
from megalm.files import atomic_write
from megalm.metrics.reporter import check_outputs
from megalm.models.config import ModelConfig
from megalm.models.spec import balanced_layers, global_shapes
from megalm.optim.lr_schedule import LRSchedule, build_lr_schedule
from megalm.tokenizer.resolve import Vocabulary
from megalm.training.progress import run_end
from megalm.training.start import Origin, Start

NOTE = "run.json"


@dataclass(frozen=True)
class Run:
    settings: Any  # A Settings, or the subclass that the task reads.
    config: ModelConfig
    seq_length: int
    vocabulary: Vocabulary = field(default_factory=Vocabulary)
    resume: str | None = None
    run: str = ""
    origin: Origin = None
    notices: tuple[str, ...] = ()
    step: int = 0  # Of the checkpoint that it resumes from.
    replaces_reports: bool = False
    data: Any = None  # What the task made ready, for its ranks.
    ready: Any = None  # The same, apart from the data.

    @property
    def layout(self) -> Layout:
        flags = self.settings.layout
        return Layout(flags.tp, flags.cp, flags.dp, flags.pp, flags.sequence_parallel and flags.tp > 1)

    def course(self, step: int, samples: int) -> tuple[int, int, LRSchedule]:
        """The last step, the samples by then and the rates, for a run that has come so far."""
        last_step, last_sample = run_end(self.settings.run, step, samples)
        return (
            last_step,
            last_sample,
            build_lr_schedule(self.settings.optimizer, self.settings.run, last_step, last_sample),
        )


def resolve_run(
    settings: Settings,
    start: Start,
    vocabulary: Vocabulary,
    seq_length: int,
    world: int | None,
    configure: Callable[[ModelConfig], ModelConfig] = lambda config: config,
) -> Run:
    """`world` is the number of ranks that a launcher gave, if one did.

    `configure` is the task's own change to the model that the flags describe: another head, or more tokens.
    """
    config = resolve_model(settings.model, start.architecture, vocabulary.size, seq_length)
    if start.source is None and vocabulary.eod is not None:
        config = replace(config, bos_token_id=None, eos_token_ids=(vocabulary.eod,), pad_token_id=None)
    flagged, config = config, configure(config)
    _check_start(settings, start, config if start.resume else flagged, config)
    _check_export(settings)
    needed = max(vocabulary.size or 0, (vocabulary.eod or 0) + 1)
    if needed > config.vocab_size:
        raise UserError(
            f"the tokenizer's ids go up to {needed - 1}, but the model's vocabulary has {config.vocab_size}. "
            + ("Use the model's own tokenizer." if start.source else f"Use --vocab-size {needed}.")
        )
    asked, settings = settings, resolve_settings(settings, config, seq_length, world)
    layout = settings.layout
    layers = layout.pipeline_layers or balanced_layers(config, seq_length, layout.pp * (layout.pipeline_chunks or 1))
    job = Run(
        with_flags_set(settings, pipeline_layers=layers),
        config,
        seq_length,
        vocabulary,
        start.resume,
        start.run,
        start.origin,
    )
    step, samples = (start.state["progress"][name] for name in ("step", "samples")) if start.state else (0, 0)
    if settings.run.train_iters or settings.run.train_samples or not hasattr(settings.run, "epochs"):
        job.course(step, samples)  # Refuses a rate schedule that cannot work. Epochs wait for the data.
    return replace(job, step=step, notices=(*start.notices, *deepspeed.notices(asked, job.layout.dp)))


def check_runnable(job: Run) -> Run:
    """What matters only to a job that will really start."""
    settings, run = job.settings, job.settings.run
    if not (run.train_iters or run.train_samples or run.skip_train):
        raise UserError("the run has no length. Give --train-iters, such as 1000, or --train-samples.")
    job = replace(job, replaces_reports=run.overwrite or _interrupted(settings))
    check_outputs(settings.reports, fresh=job.resume is None or _goes_back(job), overwrite=job.replaces_reports)
    return job


def _goes_back(job: Run) -> bool:
    """Whether it starts from one of another run's earlier steps, so that its reports would cut that run's short."""
    folder = Path(job.resume or "")
    return is_step(folder) and any(step > job.step for step, _ in saves_in(folder.parent))


def leave_note(settings: Settings) -> None:
    """Lets a run that is killed before its first save start again over its own reports."""
    with atomic_write(Path(settings.saving.save or "") / NOTE) as aside:
        aside.write_text(json.dumps(_note(settings), indent=2) + "\n")


def _note(settings: Settings) -> dict[str, Any]:
    paths = (settings.reports.metrics_file, settings.reports.tensorboard_dir)
    return {"version": 1, "reports": [path and str(Path(path).resolve()) for path in paths]}


def _interrupted(settings: Settings) -> bool:
    try:
        return bool(settings.saving.save) and json.loads(Path(settings.saving.save or "", NOTE).read_bytes()) == _note(
            settings
        )
    except (OSError, ValueError):
        return False


def _check_export(settings: Settings) -> None:
    out = export_folder(settings)
    if out is None:
        return
    if not settings.saving.save or settings.run.skip_train:
        raise UserError("--export-to publishes what a run saves. It needs --save, and no --skip-train.")
    written = {"--save": settings.saving.save, "--metrics-file": settings.reports.metrics_file}
    for name, path in (written | {"--tensorboard-dir": settings.reports.tensorboard_dir}).items():
        if path and Path(path).resolve().is_relative_to(out.resolve()):
            raise UserError(f"--export-to {out} is written whole, so {name} cannot be in it. Use {out / 'model'}, say.")


def _check_start(settings: Settings, start: Start, config: ModelConfig, trained: ModelConfig) -> None:
    if start.source is None:
        return
    changes = differences(replace(start.source.config, score_offset=config.score_offset), config)
    if start.resume and changes:
        raise UserError(
            f"{start.resume} holds a run of another model ({', '.join(changes)}). Go back to its settings, or start "
            "a new run in another --save folder; --init-from takes a checkpoint's weights."
        )
    # The number of heads changes no shape when their size makes up for it, but it does change what the weights mean.
    reshaped = ("num_attention_heads", "num_query_groups", "kv_channels", "activation")
    if global_shapes(config) != global_shapes(start.source.config) or any(
        change.startswith(reshaped) for change in changes
    ):
        raise UserError(
            f"the flags change the shape of the model in --init-from ({', '.join(changes)}). Drop them, or use "
            "--model-config for fresh weights."
        )
    if settings.start.init_optimizer and not start.resume:
        if global_shapes(trained) != global_shapes(config):
            raise UserError("--init-optimizer has no moments for this run's new head or tokens. Drop it.")
        _ = start.source.optimizer_step  # Refuses moments that are absent or cannot be matched.
