"""The flags of `megalm verify`, and the small run that stands in for the real one. Needs no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from megalm.config.context_parallel import flags_for
from megalm.config.flags import flag, flag_name, flag_values, non_default, with_flags_set
from megalm.config.settings import Settings
from megalm.data.pretraining.sources import open_sources
from megalm.data.rows.dataset import Arrays
from megalm.distributed.sharding import VOCABULARY_MULTIPLE
from megalm.errors import UserError
from megalm.models.config import LongRope, ModelConfig
from megalm.models.spec import global_shapes, model_flops, parameter_count
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.data import outline
from megalm.tokenizer.resolve import Vocabulary, resolve_tokenizer
from megalm.training.run import Run, SettingsT, resolve_run, without_dropout
from megalm.training.start import Start, find_start


@dataclass(frozen=True)
class VerifyFlags:
    """Verifying."""

    verify_steps: int = flag(3, "the number of steps to compare", least=1)
    shrink: bool | None = flag(None, "check a smaller model and batch on the same layout (default: if they are large)")


@dataclass(frozen=True)
class VerifySettings(PretrainSettings):
    verify: VerifyFlags = field(default_factory=VerifyFlags)


VerifyRun = Run[Any, None]

# Up to these sizes, one process checks the unshrunk model in seconds.
MOST_PARAMETERS = 10_000_000
MOST_FLOPS = 2e10
STAND_IN_VOCABULARY = 1009  # Prime, so that it needs padding rows on any layout.
SEQ_LENGTH, VOCABULARY, HEAD_SIZE = 64, 256, 16
TOP_K = 4
STRIPE = 16  # The least tokens for each member of a ring.


def shrunk(run: VerifyRun, asked: bool | None) -> tuple[VerifyRun, list[str]]:
    """The run to check, and the sizes that shrank. `asked` is --shrink."""
    if asked is False:
        return run, []
    small = _small_model(run) if asked or parameter_count(run.config) > MOST_PARAMETERS else run
    length = run.seq_length
    flops = run.settings.training.global_batch_size * model_flops(run.config, [length], length)
    if small is not run or flops > MOST_FLOPS:
        small = _small_batch(small)
    before, after = (flag_values(each.config) | _batch_sizes(each) for each in (run, small))
    names = [name for name in before if before[name] != after[name] and isinstance(before[name], int)]
    return small, [f"{name} {before[name]} -> {after[name]}" for name in names]


def _batch_sizes(run: VerifyRun) -> dict[str, int]:
    flags = run.settings.training
    return dict(
        seq_length=run.seq_length, micro_batch_size=run.micro_batch_size, global_batch_size=flags.global_batch_size
    )


def _with_remainder(value: int, unit: int, target: int) -> int:
    """About `target`, with the remainder that `value` leaves when divided by `unit`."""
    return min(value, -(-target // unit) * unit + value % unit)


def _small_model(run: VerifyRun) -> VerifyRun:
    config, layout = run.config, run.layout
    groups = min(config.num_query_groups, 2 * layout.tp * layout.ulysses)
    heads, head_size = groups * (config.num_attention_heads // config.num_query_groups), _head_size(config)
    square = config.hidden_size == config.num_attention_heads * config.kv_channels
    hidden = min(config.hidden_size, (heads + (not square)) * head_size)
    counts = _layer_counts(run.settings.layout.pipeline_layers)
    small = replace(
        config,
        num_layers=sum(counts),
        full_attention_layers=tuple(range(1, sum(counts), 2)) if config.full_attention_layers else (),
        no_rope_layers=tuple(range(1, sum(counts), 2)) if config.no_rope_layers else (),
        hidden_size=hidden,
        ffn_hidden_size=_with_remainder(config.ffn_hidden_size, 8 * layout.tp, min(2 * hidden, config.ffn_hidden_size)),
        num_attention_heads=heads,
        num_query_groups=groups,
        kv_channels=head_size,
        vocab_size=_with_remainder(config.vocab_size, VOCABULARY_MULTIPLE * layout.tp, VOCABULARY),
        init_method_std=config.init_method_std * math.sqrt(config.hidden_size / hidden),  # Activations keep their size.
    )
    if isinstance(config.rotary_scaling, LongRope) and config.rotary_percent:
        small = replace(small, rotary_scaling=_with_pairs(config.rotary_scaling, small.rotary_channels // 2))
    if config.num_experts:
        small = _small_experts(small, config, layout.ep)
    if config.lora:
        tokens = tuple(sorted({token % small.vocab_size for token in config.lora.tokens}))
        small = replace(small, lora=replace(config.lora, tokens=tokens))
    return replace(run, config=small, settings=with_flags_set(run.settings, pipeline_layers=counts))


def _with_pairs(scaling: LongRope, pairs: int) -> LongRope:
    """LongRoPE for a smaller head, with evenly spaced picks of its factors."""
    short, long = (
        tuple(factors[pair * len(factors) // pairs] for pair in range(pairs))
        for factors in (scaling.short_factor, scaling.long_factor)
    )
    return replace(scaling, short_factor=short, long_factor=long)


def _small_experts(small: ModelConfig, config: ModelConfig, ep: int) -> ModelConfig:
    """Few and narrow experts, but at least two on each rank. A model with dense layers keeps one."""
    top_k = min(config.moe_router_topk, TOP_K)
    return replace(
        small,
        num_experts=min(config.num_experts, ep * max(2, -(-2 * top_k // ep))),
        moe_router_topk=top_k,
        moe_ffn_hidden_size=_with_remainder(config.moe_ffn_hidden_size, 16, HEAD_SIZE),
        moe_shared_expert_intermediate_size=min(config.moe_shared_expert_intermediate_size, small.ffn_hidden_size),
        moe_dense_layers=(0,) if config.moe_dense_layers and small.num_layers > 1 else (),
    )


def _head_size(config: ModelConfig) -> int:
    for size in range(HEAD_SIZE, config.kv_channels, 8):
        rotated = int(size * config.rotary_percent)
        if not config.rotary_percent or (rotated and rotated % 2 == 0):
            return size
    return config.kv_channels


def _layer_counts(counts: tuple[int, ...]) -> tuple[int, ...]:
    """A shrunk model's layers for each stage: empty stages stay empty, the fullest get two, the others one."""
    even = len(counts) > 1 and min(counts) == max(counts)
    return tuple(min(count, 2 if count == max(counts) and not even else 1) for count in counts)


def _small_batch(run: VerifyRun) -> VerifyRun:
    flags, layout = run.settings.training, run.layout
    size = min(run.micro_batch_size, 2)
    count = _with_remainder(flags.global_batch_size // (run.micro_batch_size * layout.dp), layout.pp, 2 * layout.pp)
    length = _with_remainder(run.seq_length, layout.tp * layout.cp, max(SEQ_LENGTH, STRIPE * layout.ring))
    settings = with_flags_set(run.settings, micro_batch_size=size, global_batch_size=size * count * layout.dp)
    window = run.config.sliding_window
    if window and window < run.seq_length and length < run.seq_length:  # The window must still hide some keys.
        window = min(window, length // 4)
    return replace(run, config=replace(run.config, sliding_window=window), settings=settings, seq_length=length)


@dataclass(frozen=True)
class Trial:
    steps: int
    weights: str | None  # The folder to load. None means randomly initialised weights.
    corpus_run: Run[PretrainSettings] | None = None  # The unshrunk pretraining run, if it has a corpus.
    rows: Sequence[Arrays] = ()  # A fine-tuning task's encoded rows.
    starts_with_adapters: bool = False  # Whether --init-from has LoRA adapters, which a reference model then keeps.


def prepare_trial(settings: VerifySettings, world: int | None) -> Run[VerifySettings, Trial]:
    """Refuses what `megalm pretrain` would, except that it needs neither data nor a run's length."""
    start = find_start(settings)
    length = outline(settings, start, world).seq_length
    has_data = bool(settings.data.data_path or settings.data.train_data_path)
    record = open_sources(settings.data).record if has_data else None
    _, vocabulary = resolve_tokenizer(settings.tokenizer, record, start.source, "ids")
    vocabulary, notices = (vocabulary, []) if has_data else stand_in_vocabulary(settings, start, vocabulary)
    real = resolve_run(with_flags_set(settings, seq_length=length), start, vocabulary, length, world)
    if real.config.num_labels:
        raise UserError("verify checks the next-token loss, but this model has a scalar head. Name a language model.")
    if not has_data:
        notices.append("note: there is no data, so the samples are random tokens, unevenly scored.")
    run = small_trial(real, start, settings.verify, notices)
    return run.with_data(replace(run.data, corpus_run=replace(real, seq_length=run.seq_length) if has_data else None))


def stand_in_vocabulary(settings: Settings, start: Start, found: Vocabulary) -> tuple[Vocabulary, list[str]]:
    if found.size or settings.model.vocab_size or start.architecture:
        return found, []
    note = f"note: nothing gives the vocabulary's size, so it is {STAND_IN_VOCABULARY}."
    return Vocabulary(STAND_IN_VOCABULARY), [note]


def small_trial(
    real: Run[SettingsT, None], start: Start, flags: VerifyFlags, notices: list[str]
) -> Run[SettingsT, Trial]:
    """The run that stands in for the `real` one, with `notices` and a note on each difference."""
    settings, notices = real.settings, list(notices)
    if flag_values(settings).get("loss_function"):
        raise UserError("verify's reference computes only the cross entropy. Drop --loss-function.")
    if settings.optimizer.skip_grad_norm_ratio:
        notices.append("note: --skip-grad-norm-ratio is turned off, since the reference takes every step.")
        real = real.with_flags(skip_grad_norm_ratio=None)
    if real.layout.cp > 1:  # Shrinking the run and turning dropout off must not change the strategy.
        real = real.with_flags(**flags_for(real.layout.ulysses, real.layout.ring))
    config = without_dropout(real.config)
    if config != real.config:
        notices.append("note: dropout is turned off, since the reference draws no masks.")
    outputs = [name for group in (settings.saving, settings.reports, settings.export) for name in non_default(group)]
    outputs += non_default(settings.benchmarks)
    outputs += [name for name in ("profile", "callbacks", "log_loss_by_source") if flag_values(settings).get(name)]
    if "log_loss_by_source" in outputs:
        real = real.with_flags(log_loss_by_source=False)
    if unused := [flag_name(name) for name in outputs if name != "load"]:
        notices.append(f"note: verify saves and reports nothing, in spite of {', '.join(unused)}.")
    run, changes = shrunk(replace(real, config=config), flags.shrink)
    # An upcycled model's experts are all alike, which would hide a token that reaches the wrong one.
    unshrunk = replace(run.config, sliding_window=config.sliding_window) == config
    stored = replace(start.source.config, lora=config.lora) if start.source else None
    fits = stored and unshrunk and global_shapes(stored) == global_shapes(config)
    weights = str(start.source.folder) if start.source and fits else None
    if start.source and not (fits or changes):
        notices.append("note: the weights are randomly initialised, since --init-from lacks some of them.")
    if changes:
        random = ", with randomly initialised weights" if start.source and not weights else ""
        notices.append(f"note: shrunk on the same layout{random}: {', '.join(changes)}. --no-shrink checks it all.")
    return replace(run, notices=(*real.notices, *notices)).with_data(Trial(flags.verify_steps, weights))
