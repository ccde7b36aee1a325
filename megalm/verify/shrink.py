"""A small job on the same layout. Whatever divided unevenly among the ranks still does."""

import math
from dataclasses import replace

from megalm.config.flags import flag_values, with_flags_set
from megalm.config.model import ModelConfig
from megalm.engine.job import Run
from megalm.layout.flops import model_flops
from megalm.layout.shards import VOCABULARY_MULTIPLE, parameter_count

# Up to these, one process checks the real thing in seconds.
MOST_PARAMETERS = 10_000_000
MOST_FLOPS = 2e10
SEQ_LENGTH, VOCABULARY, HEAD_SIZE = 64, 256, 16


def shrunk(job: Run, asked: bool | None) -> tuple[Run, list[str]]:
    """The job to check, and what is smaller in it. `asked` is --shrink."""
    if asked is False:
        return job, []
    small = _small_model(job) if asked or parameter_count(job.config) > MOST_PARAMETERS else job
    length = job.seq_length
    flops = job.settings.run.global_batch_size * model_flops(job.config, length, length**2, length)
    if small is not job or flops > MOST_FLOPS:
        small = _small_batch(small)
    before, after = (flag_values(each.config) | _batch_sizes(each) for each in (job, small))
    names = [name for name in before if before[name] != after[name] and isinstance(before[name], int)]
    return small, [f"{name} {before[name]} -> {after[name]}" for name in names]


def _batch_sizes(job: Run) -> dict[str, int]:
    run = job.settings.run
    return dict(
        seq_length=job.seq_length, micro_batch_size=run.micro_batch_size, global_batch_size=run.global_batch_size
    )


def _like(value: int, unit: int, target: int) -> int:
    """About `target`, with the remainder that `value` leaves when divided by `unit`."""
    return min(value, -(-target // unit) * unit + value % unit)


def _small_model(job: Run) -> Run:
    config, layout = job.config, job.layout
    groups = min(config.num_query_groups, 2 * layout.tp * layout.cp)
    heads, head_size = groups * (config.num_attention_heads // config.num_query_groups), _head_size(config)
    square = config.hidden_size == config.num_attention_heads * config.kv_channels
    hidden = min(config.hidden_size, (heads + (not square)) * head_size)
    counts = _layer_counts(job.settings.layout.pipeline_layers)
    small = replace(
        config,
        num_layers=sum(counts),
        hidden_size=hidden,
        ffn_hidden_size=_like(config.ffn_hidden_size, 8 * layout.tp, min(2 * hidden, config.ffn_hidden_size)),
        num_attention_heads=heads,
        num_query_groups=groups,
        kv_channels=head_size,
        vocab_size=_like(config.vocab_size, VOCABULARY_MULTIPLE * layout.tp, VOCABULARY),
        init_method_std=config.init_method_std * math.sqrt(config.hidden_size / hidden),  # Activations keep their size.
    )
    return replace(job, config=small, settings=with_flags_set(job.settings, pipeline_layers=counts))


def _head_size(config: ModelConfig) -> int:
    for size in range(HEAD_SIZE, config.kv_channels, 8):
        rotated = int(size * config.rotary_percent)
        if not config.rotary_percent or (rotated and rotated % 2 == 0):
            return size
    return config.kv_channels


def _layer_counts(counts: tuple[int, ...]) -> tuple[int, ...]:
    """Empty stages stay empty, the fullest get two layers, and the others one."""
    even = len(counts) > 1 and min(counts) == max(counts)
    return tuple(min(count, 2 if count == max(counts) and not even else 1) for count in counts)


def _small_batch(job: Run) -> Run:
    run, layout = job.settings.run, job.layout
    size = min(run.micro_batch_size, 2)
    count = _like(run.global_batch_size // (run.micro_batch_size * layout.dp), layout.pp, 2 * layout.pp)
    length = _like(job.seq_length, layout.tp * layout.cp, SEQ_LENGTH)
    settings = with_flags_set(job.settings, micro_batch_size=size, global_batch_size=size * count * layout.dp)
    return replace(job, settings=settings, seq_length=length)
