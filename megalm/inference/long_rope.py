"""Generation with LongRoPE, whose factors change once a text passes the model's original context length."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from megalm.inference.scheduler import ENDED, Request
from megalm.models.config import ModelConfig
from megalm.models.rope import Rotary
from megalm.models.transformer import Transformer


def run_in_two_parts(
    run: Callable[[Sequence[Request]], None],
    requests: Sequence[Request],
    config: ModelConfig,
    module: Transformer,
    sampled: Tensor,
    stop_tokens: Sequence[int],
) -> None:
    """Runs each request as far as the short factors reach, and then the rest with the long ones, which `module` keeps.

    The cached keys were rotated with the short factors, so the second part starts with a prefill of the whole text.
    """
    longest = config.short_factor_length
    assert longest
    first = [request._replace(budget=min(request.budget, longest + 1 - len(request.prompt))) for request in requests]
    run([request for request in first if request.budget > 0])
    tokens = sampled[0].long().cpu().numpy()
    second = []
    for request, part in zip(requests, first, strict=True):
        begun = tokens[request.output, : max(0, part.budget)]
        if part.budget < request.budget and not np.isin(begun, [*stop_tokens, ENDED]).any():
            # A prompt's samples have parted by now, so each is a group of its own.
            second.append(request._replace(group=-request.output, begun=tuple(begun)) if len(begun) else request)
    long = config.for_length(longest + 1).rotary_scaling
    for rope in module.rotaries:
        module.rotaries[rope] = Rotary(replace(rope, scaling=rope.scaling and long), sampled.device)
    run(second)
