"""The log-likelihood of continuations. Those that have the same context compute it once."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from megalm.data.example import Example, shared_prompt
from megalm.errors import UserError
from megalm.inference.forward import forward_rows, gather_rows
from megalm.training.loader import balance_across_ranks
from megalm.training.model import Model

MICRO_BATCHES_AT_ONCE = 64  # For each DP rank. It bounds the inputs and outputs that a device holds.
Tokens = tuple[int, ...]


class Likelihood(NamedTuple):
    log_likelihood: float
    is_greedy: bool  # Whether every token of the continuation is the likeliest one.


class _Group(NamedTuple):
    context: Tokens
    continuations: list[Tokens]

    @property
    def tokens(self) -> int:
        return len(self.context) - 1 + sum(map(len, self.continuations))


def likelihoods(
    model: Model, pairs: Sequence[Sequence[Sequence[int]]], max_length: int, micro_batch_tokens: int
) -> list[Likelihood]:
    """Scores each pair of a context and a continuation. Every rank passes all the pairs, and gets all the results.

    A context loses its start where the model would otherwise read more than `max_length` tokens.
    """
    keys = [(_fitted(context, len(tokens), max_length), tuple(tokens)) for context, tokens in pairs]
    by_context: dict[Tokens, dict[Tokens, None]] = {}
    for context, tokens in keys:
        if tokens:
            by_context.setdefault(context, {})[tokens] = None
    groups = [group for item in by_context.items() for group in _groups(*item, micro_batch_tokens)]
    found = {}
    block_tokens = MICRO_BATCHES_AT_ONCE * micro_batch_tokens * model.mesh.dp.size
    for block in _in_batches(groups, block_tokens):
        for group, results in zip(block, _score(model, block, micro_batch_tokens), strict=True):
            if not np.isfinite(results).all():
                raise UserError("the model's logits are not finite: it has diverged, or it overflows and needs --fp32.")
            for tokens, (total, misses) in zip(group.continuations, results.reshape(-1, 2).tolist(), strict=True):
                found[group.context, tokens] = Likelihood(total, not misses)
    return [found[key] if key[1] else Likelihood(0.0, True) for key in keys]


def _fitted(context: Sequence[int], continuation: int, max_length: int) -> Tokens:
    if continuation > max_length:
        raise UserError(f"an answer has {continuation:,} tokens, and the model reads at most {max_length:,}.")
    return tuple(context[-(max_length + 1 - continuation) :])


def _groups(context: Tokens, continuations: dict[Tokens, None], most_tokens: int) -> Iterator[_Group]:
    """One group, unless the continuations alone are more than a micro-batch."""
    group, size = _Group(context, []), 0
    for tokens in continuations:
        if size and size + len(tokens) > most_tokens:
            yield group
            group, size = _Group(context, []), 0
        group.continuations.append(tokens)
        size += len(tokens)
    yield group


def _in_batches(groups: Sequence[_Group], most_tokens: int) -> list[list[_Group]]:
    batches: list[list[_Group]] = []
    room = 0
    for group in groups:
        if group.tokens > room:
            batches.append([])
            room = most_tokens
        batches[-1].append(group)
        room -= group.tokens
    return batches


def _score(model: Model, groups: Sequence[_Group], micro_batch_tokens: int) -> list[np.ndarray]:
    """For each group, its continuations' log-likelihoods and their numbers of tokens that are not the likeliest."""
    dp = model.mesh.dp
    mine = balance_across_ranks([group.tokens for group in groups], dp.size)[dp.rank]
    micro_batches = _in_batches([groups[row] for row in mine], micro_batch_tokens)
    outputs = forward_rows(model, [list(map(_example, batch)) for batch in micro_batches], greedy=True)
    results = {}
    for row, by_token in zip(mine, outputs, strict=True):
        starts = np.cumsum([0, *map(len, groups[row].continuations[:-1])])
        terms = np.stack([by_token[:, 0], 1 - by_token[:, 1]], 1).astype(np.float64)
        results[row] = np.add.reduceat(terms, starts).ravel()
    return gather_rows(model.mesh, results, len(groups))


def _example(group: _Group) -> Example:
    return shared_prompt(np.array(group.context), [np.array(tokens) for tokens in group.continuations])
