"""Cuts groups of completions into training examples, balances them across DP ranks, and moves them there.

Every rank knows each completion's length and whether it is trained on, so all make the same plan. Only the rank that
sampled a completion, and the one that trains on it, hold its tokens.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from megalm.data.batch import to_device
from megalm.distributed.collectives import uneven_all_to_all
from megalm.distributed.mesh import Mesh
from megalm.models.spec import ModelSpec
from megalm.training.loader import balance_across_ranks


class Part(NamedTuple):
    """Some completions of one prompt, which make one example."""

    prompt: int  # Its number in the batch.
    rows: np.ndarray  # The completions' numbers in the batch. Prompt p has those from p x --num-generations.
    tokens: int  # The completions' tokens together.
    flops: float  # Of a forward and a backward pass.


def cut_groups(spec: ModelSpec, prompt_lengths: Sequence[int], lengths: np.ndarray, size: int) -> list[Part]:
    """Parts of at most `size` completions. `lengths` is [prompts, generations], with 0 for those to leave out."""
    parts = []
    for prompt, (prompt_length, group) in enumerate(zip(prompt_lengths, lengths, strict=True)):
        kept, shared = np.flatnonzero(group), prompt_length - 1
        for start in range(0, len(kept), size):
            members = kept[start : start + size]
            tokens = int(group[members].sum())
            flops = spec.flops((shared + group[members]).tolist(), tokens) - (len(members) - 1) * spec.flops(
                [shared], 0
            )
            parts.append(Part(prompt, prompt * len(group) + members, tokens, flops))
    return parts


def balanced(parts: Sequence[Part], ranks: int) -> list[list[Part]]:
    """Each DP rank's parts. The groups that are left out would otherwise leave some ranks idle."""
    shares = balance_across_ranks([part.flops for part in parts], ranks)
    return [[parts[index] for index in share] for share in shares]


def exchange(mesh: Mesh, by_rank: Sequence[Sequence[Part]], held: dict[int, np.ndarray]) -> list[np.ndarray]:
    """Moves each part to the DP rank that `by_rank` gives it to. Returns this rank's, each as [part.tokens, 2].

    `held` has the completions of the prompts that this rank sampled, by row: each token's id and log-probability.
    """
    dp, own = mesh.dp, by_rank[mesh.dp.rank]

    def joined(part: Part) -> np.ndarray:
        return np.concatenate([held[row] for row in part.rows.tolist()])

    if dp.size == 1 or not any(by_rank):
        return [joined(part) for part in own]
    outgoing = [[part for part in parts if part.prompt % dp.size == dp.rank] for parts in by_rank]
    arrival = sorted(range(len(own)), key=lambda index: own[index].prompt % dp.size)
    received = [0] * dp.size
    for part in own:
        received[part.prompt % dp.size] += part.tokens
    sent = [sum(part.tokens for part in parts) for parts in outgoing]
    data = np.concatenate([np.zeros((0, 2)), *(joined(part) for parts in outgoing for part in parts)])
    data = uneven_all_to_all(to_device(data, mesh.device), dp, sent, received).wait().cpu().numpy()
    pieces = dict(zip(arrival, np.split(data, np.cumsum([own[index].tokens for index in arrival])), strict=False))
    return [pieces[index] for index in range(len(own))]
