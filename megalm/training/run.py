"""A run: everything that is resolved before the ranks start. It reads only metadata, and needs no torch."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Generic, NamedTuple, cast

from typing_extensions import TypeVar  # typing's own TypeVar has defaults only from Python 3.13.

from megalm.checkpoint.hf.names import check_exportable
from megalm.checkpoint.upcycle import upcycling_notices, with_experts_of
from megalm.config import deepspeed
from megalm.config.context_parallel import context_parallel_notices, ring_size
from megalm.config.experts import expert_notices
from megalm.config.flags import non_default, with_flags_set
from megalm.config.hybrid_sharding import hybrid_sharding_notices
from megalm.config.model import differences, resolve_model
from megalm.config.settings import Settings
from megalm.config.validation import resolve_layout, resolve_settings
from megalm.distributed.layout import Layout
from megalm.errors import UserError
from megalm.models.config import LongRope, ModelConfig
from megalm.models.families import families
from megalm.models.spec import balanced_layers, global_shapes, stored_shapes
from megalm.optim.lr_schedule import LRSchedule, build_lr_schedule
from megalm.tokenizer.export import export_warnings
from megalm.tokenizer.resolve import Vocabulary
from megalm.training.lora import on_base, with_trained_stages
from megalm.training.progress import run_end
from megalm.training.reference import Reference, reference_of
from megalm.training.start import Origin, Start

S = TypeVar("S", bound=Settings, default=Settings, covariant=True)
D = TypeVar("D", default=object, covariant=True)
SettingsT = TypeVar("SettingsT", bound=Settings, default=Settings)
DataT = TypeVar("DataT", default=object)


# Flags whose resolved values follow from the layout, the hardware, the data or other flags, unless they are given.
AUTOMATIC = (
    *("dp", "pipeline_chunks", "pipeline_layers", "zero_stage", "deepspeed"),
    *("micro_batch_size", "bf16", "train_iters", "metrics_file"),
)


class CallbackSpec(NamedTuple):
    """The ranks import `module:Class`, and call it with the run, the mesh and the arguments."""

    name: str
    arguments: tuple[object, ...]


class ShownExcerpt(NamedTuple):
    source: str
    place: str  # Which document, row or example of the source it is.
    tokens: Sequence[int]
    text: str


class Schedule(NamedTuple):
    last_step: int
    last_sample: int
    lr: LRSchedule


@dataclass(frozen=True)
class Run(Generic[S, D]):
    settings: S
    config: ModelConfig
    seq_length: int
    vocabulary: Vocabulary
    data: D  # What the task prepared for its ranks. It is None until `with_data`.
    id: str  # The run's id, which stays the same across restarts. Checkpoints and exports record it.
    origin: Origin
    resume: str | None  # The folder to resume from.
    step: int  # The steps that the checkpoint in `resume` has taken.
    notices: tuple[str, ...]  # Opening lines for the log.
    task: str = ""  # The training command, such as `sft`. Checkpoints and records name it.
    gpu_micro_batch_size: int | None = None  # The micro-batch size if the run turns out to train on GPUs.
    reference: Reference | None = None  # The language model that the run first started from.
    automatic: tuple[str, ...] = ()  # The flags in AUTOMATIC that the command left for megalm to choose.
    callbacks: tuple[CallbackSpec, ...] = ()  # Callbacks from packages above the trainer.
    interactive: bool = False  # Whether rank 0 reads standard input, and at a terminal handles Ctrl-C.

    @property
    def layout(self) -> Layout:
        flags = self.settings.layout
        layout = Layout(flags.tp, flags.cp, flags.dp or 1, flags.pp, flags.sequence_parallel and flags.tp > 1, flags.ep)
        return replace(layout, ring=ring_size(flags, self.config, self.seq_length), zero_group=flags.zero_group_size)

    @property
    def micro_batch_size(self) -> int:
        assert self.settings.training.micro_batch_size, "the micro-batch size is not resolved yet"
        return self.settings.training.micro_batch_size

    def schedule(self, step: int, samples: int) -> Schedule:
        """The run's end and learning-rate schedule, after so many steps and samples. Refuses one that cannot work."""
        flags = self.settings.training
        last_step, last_sample = run_end(flags, step, samples)
        lr = build_lr_schedule(self.settings.optimizer, flags, last_step, last_sample)
        return Schedule(last_step, last_sample, lr)

    def with_data(self, data: DataT) -> "Run[S, DataT]":
        return replace(cast("Run[S, DataT]", self), data=data)

    def with_flags(self, **values: object) -> "Run[S, D]":
        return replace(self, settings=with_flags_set(self.settings, **values))

    def with_micro_batch_for(self, length: int, given: Settings) -> "Run[S, D]":
        """Chooses the micro-batch sizes for samples of at most this length, unless the `given` settings have one."""
        on_cpu, on_gpu = (
            resolve_settings(given, self.config, length, self.layout.world, gpu).training.micro_batch_size
            for gpu in (False, True)
        )
        return replace(self.with_flags(micro_batch_size=on_cpu), gpu_micro_batch_size=on_gpu)

    def with_notices(self, *notices: str) -> "Run[S, D]":
        """Puts these notices before the run's own."""
        return replace(self, notices=(*notices, *self.notices))


class Recipe(Generic[SettingsT, DataT]):
    """How a training command gets from its flags to a Run. This happens before the ranks start, without torch.

    `world` is the number of ranks that a launcher started, if one did.
    """

    task: str  # `module:Class` of the Task, which only the ranks import.

    @property
    def name(self) -> str:
        """The command, which is also the name of the task's folder."""
        return self.task.partition(":")[0].split(".")[-2]

    def outline(self, settings: SettingsT, start: Start, world: int | None) -> Run[SettingsT, None]:
        """Validates the flags, and resolves all that needs neither the data nor the tokenizer."""
        raise NotImplementedError

    def prepare(self, settings: SettingsT, world: int | None) -> Run[SettingsT, DataT]:
        """The whole run, ready to start."""
        raise NotImplementedError

    def check_data(self, settings: SettingsT, world: int) -> list[str]:
        """Checks of the data that are cheap enough for `megalm submit` to make on a login node. Returns warnings."""
        return []

    def excerpts(self, settings: SettingsT, start: Start, samples: range) -> Iterator[list[ShownExcerpt]]:
        """For `megalm data inspect`: where each of these training samples comes from, and its text."""
        raise NotImplementedError


def resolve_run(
    settings: SettingsT,
    start: Start,
    vocabulary: Vocabulary | None,
    seq_length: int,
    world: int | None,
    configure: Callable[[ModelConfig], ModelConfig] = lambda config: config,
) -> Run[SettingsT, None]:
    """Resolves a run that trains. `configure` is the task's change to the model: another head, or more tokens.

    `vocabulary` is None until the tokenizer is opened. Until then, a model that only it can size has no embedding rows.
    """
    config = resolve_model(settings.model, start.architecture, vocabulary.size if vocabulary else 0, seq_length)
    if start.source is None and vocabulary and vocabulary.eod is not None:
        config = replace(config, bos_token_id=None, eos_token_ids=(vocabulary.eod,), pad_token_id=None)
    trained = configure(_with_new_rows(config, vocabulary, start) if vocabulary else config)
    if start.source:
        name = settings.start.init_from or str(start.source.folder)
        trained = on_base(trained, name, start.source, (*vocabulary.added, *vocabulary.requested) if vocabulary else ())
    _check_start(settings, start, trained if start.resume else config, trained)
    _check_same_optimizer(settings, start)
    if settings.model.final_logit_softcapping and trained.num_labels:
        raise UserError("--final-logit-softcapping caps an LM head's logits, and this task has a scalar head. Drop it.")
    export_notices = _check_export(settings, trained, vocabulary)
    _check_vocabulary(vocabulary, trained, start)
    resolved = resolve_settings(settings, trained, seq_length, world)
    resolved = with_trained_stages(resolved, trained, seq_length)
    notices = deepspeed.notices(settings, resolved.layout.dp) + export_notices
    notices += expert_notices(settings.model.experts, settings.balancing, trained)
    notices += upcycling_notices(start.source.config, trained) if start.source else []
    run = _build_run(resolved, start, trained, vocabulary, seq_length, notices)
    given = non_default(settings)
    run = replace(run, automatic=tuple(name for name in AUTOMATIC if name not in given))
    return run.with_micro_batch_for(seq_length, settings)


def resolve_inference_run(
    settings: Settings, start: Start, vocabulary: Vocabulary | None, seq_length: int, world: int | None
) -> Run[Settings, None]:
    """A run with forward passes only. It resolves the model, the layout and the precision, and has no batch size."""
    config = resolve_model(settings.model, start.architecture, None, seq_length)
    _check_vocabulary(vocabulary, config, start)
    resolved = resolve_layout(settings, config, world, trains=False)
    return _build_run(resolved, start, config, vocabulary, seq_length, deepspeed.notices(settings, None))


def _build_run(
    settings: SettingsT, start: Start, config: ModelConfig, vocabulary: Vocabulary | None, length: int, notes: list[str]
) -> Run[SettingsT, None]:
    switch = start.architecture and start.architecture.short_factor_length
    if switch and length > switch and isinstance(config.rotary_scaling, LongRope) and not config.short_factor_length:
        notes = [*notes, f"note: --seq-length is over {switch:,}, so every text gets LongRoPE's long factors."]
    layout = settings.layout
    notes = [*notes, *context_parallel_notices(layout)]
    layers = layout.pipeline_layers or balanced_layers(config, length, layout.pp * (layout.pipeline_chunks or 1))
    run = Run(
        with_flags_set(settings, pipeline_layers=layers),
        config,
        length,
        vocabulary or Vocabulary(),
        data=None,
        id=start.run_id,
        origin=start.origin,
        resume=start.resume,
        step=start.step,
        notices=(*start.notices, *notes),
        reference=reference_of(start, vocabulary.added if vocabulary else ()),
    )
    return replace(run, notices=(*run.notices, *hybrid_sharding_notices(layout, run.layout)))


def without_dropout(config: ModelConfig) -> ModelConfig:
    lora = config.lora and replace(config.lora, dropout=0.0)
    return replace(config, embedding_dropout=0.0, hidden_dropout=0.0, attention_dropout=0.0, lora=lora)


def _with_new_rows(config: ModelConfig, vocabulary: Vocabulary, start: Start) -> ModelConfig:
    """The model, with an embedding row for each token that the run adds, or had added before it was resumed."""
    # A tokenizer that was too large before any token was added is still refused.
    adds = vocabulary.added and vocabulary.added[0] <= config.vocab_size + families()[config.arch].tokens_without_rows
    had_added = start.resume and start.source and start.source.config.vocab_size == vocabulary.size
    return replace(config, vocab_size=max(config.vocab_size, vocabulary.size or 0)) if adds or had_added else config


def _check_vocabulary(vocabulary: Vocabulary | None, config: ModelConfig, start: Start) -> None:
    # A row or a prompt that has a token without a row is refused when it is read.
    spare = families()[config.arch].tokens_without_rows if start.architecture else 0
    needed = max((vocabulary.size or 0) - spare, (vocabulary.eod or 0) + 1) if vocabulary else 0
    if needed > config.vocab_size:
        raise UserError(
            f"the tokenizer's ids go up to {needed - 1}, but the model's vocabulary has {config.vocab_size}. "
            + (
                "Use the model's own tokenizer, or one that extends it."
                if start.source
                else f"Use --vocab-size {needed}."
            )
        )


def _check_export(settings: Settings, config: ModelConfig, vocabulary: Vocabulary | None) -> list[str]:
    """Refuses an export that would fail after the last step. Returns warnings about one that would not."""
    out = settings.export.folder
    if out is None:
        return []
    if not settings.saving.save or settings.training.skip_train:
        raise UserError("--export-to publishes what a run saves. It needs --save, and no --skip-train.")
    written = {"--save": settings.saving.save, "--metrics-file": settings.reports.metrics_file}
    for name, path in (written | {"--tensorboard-dir": settings.reports.tensorboard_dir}).items():
        if path and Path(path).resolve().is_relative_to(out.resolve()):
            raise UserError(f"--export-to {out} is written whole, so {name} cannot be in it. Use {out / 'model'}, say.")
    try:
        check_exportable(config)
    except UserError as error:
        raise UserError(f"--export-to cannot be written: {error} Or drop --export-to.") from None
    return export_warnings(vocabulary.files if vocabulary else {}, config.arch)


def _check_same_optimizer(settings: Settings, start: Start) -> None:
    """Refuses to load one optimizer's state into another."""
    if start.source is None or not (start.resume or settings.start.init_optimizer):
        return
    stored = start.source.state["settings"].get("optimizer", "adam") if start.source.state else "adam"
    if stored != settings.optimizer.optimizer:
        afresh = "start a new run with --init-from and another --save" if start.resume else "drop --init-optimizer"
        raise UserError(
            f"{start.source.folder} has the state of --optimizer {stored}, which {settings.optimizer.optimizer} cannot "
            f"use. Give --optimizer {stored}, or {afresh}, to take only the weights."
        )


def _check_start(settings: Settings, start: Start, config: ModelConfig, trained: ModelConfig) -> None:
    """Refuses a `config` that the starting point's weights do not fit. `trained` also has the task's changes."""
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
    stored = replace(with_experts_of(start.source.config, config), lora=config.lora)
    resized = global_shapes(config) != global_shapes(stored)
    if resized or any(change.startswith(reshaped) for change in changes):
        at_fault = [change for change in changes if not change.startswith("lora_")]
        raise UserError(
            f"the flags change the shape of the model in --init-from ({', '.join(at_fault)}). Drop them, or use "
            "--model-config for randomly initialised weights."
        )
    if settings.start.init_optimizer and not start.resume:
        if stored_shapes(trained) != stored_shapes(start.source.config):
            raise UserError(
                "--init-optimizer has no state for this run's new head, tokens, experts or adapters. Drop it."
            )
        _ = start.source.optimizer_step  # Refuses optimizer state that is absent or cannot be matched.
