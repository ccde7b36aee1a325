"""Runs a forward pass over a DP rank's rows, and gathers per-row results from all DP ranks."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch, pack
from megalm.data.example import Example, texts_apart
from megalm.distributed.collectives import all_reduce, all_reduce_numbers
from megalm.distributed.mesh import Mesh
from megalm.models.heads import LMHead, ScalarHead
from megalm.training.model import Model
from megalm.training.step import run_schedule

TEXTS_PER_BLOCK = 256  # How many texts `mean_output` has each DP rank hold at once.


def dp_rows(mesh: Mesh, count: int) -> range:
    """This DP rank's round-robin share of `count` rows."""
    return range(mesh.dp.rank, count, mesh.dp.size)


def is_output_rank(mesh: Mesh) -> bool:
    """True on one rank of each model replica: the last pipeline stage's first TP and CP rank."""
    return mesh.tp.rank == mesh.cp.rank == 0 and mesh.pp.rank == mesh.pp.size - 1


def gather_rows(mesh: Mesh, results: Mapping[int, np.ndarray], count: int) -> list[np.ndarray]:
    """Gives every rank the result of each of `count` rows, as a float64 vector. All ranks call this together.

    `results` maps this DP rank's rows to vectors of any length. Only the output ranks' are read, so each counts once.
    """
    results = results if is_output_rank(mesh) else {}
    lengths = all_reduce_numbers([len(results.get(row, ())) for row in range(count)], mesh)
    offsets = np.cumsum([0, *lengths], dtype=np.int64)
    joined = np.zeros(offsets[-1])
    for row, values in results.items():
        joined[offsets[row] : offsets[row + 1]] = values
    joined = all_reduce_numbers(joined, mesh)
    return [joined[start:stop] for start, stop in pairwise(offsets)]


def forward_rows(
    model: Model, micro_batches: Sequence[Sequence[Example]], temperature: float = 1, greedy: bool = False
) -> list[np.ndarray]:
    """Each example's fp32 outputs on the last pipeline stage, and zeros on the others. All ranks call this together.

    A language model gives the log-probability of each target that has a loss weight. A scalar head gives
    [positions, labels] at the example's `ends` marks, with no offset subtracted. A DP rank may have no examples.
    With `greedy`, a language model gives two columns, the second of which is 1 for the likeliest token.
    """
    mesh, labels = model.mesh, model.config.num_labels
    examples = [example for group in micro_batches for example in group]
    offsets = np.cumsum([0, *(len(example.marks["ends"] if labels else example.tokens) for example in examples)])
    columns = (labels,) if labels else (2,) if greedy else ()
    outputs = torch.zeros((offsets[-1], *columns), dtype=torch.float32, device=mesh.device)
    # Each output's index in `outputs` is packed with its example, so it follows the tokens when CP splits them.
    indices: Iterator[Any] = ({"output_index": np.arange(start, stop)} for start, stop in pairwise(offsets))
    field = "labels" if labels else "extras"
    groups = [[replace(example, **{field: next(indices)}) for example in group] for group in micro_batches]
    # ZeRO-3 all-gathers weights in every pass, so all DP ranks must run the same number of micro-batches.
    counts = all_reduce_numbers(len(groups) * (np.arange(mesh.world.size) == mesh.world.rank), mesh)
    groups += [[]] * (int(counts.max()) - len(groups))

    def read_head(head: LMHead | ScalarHead, hidden: Tensor, batch: Batch) -> Tensor:
        if isinstance(head, ScalarHead):
            values = head.at_ends(hidden, batch.extras)
        elif greedy:
            values = head.log_probs_and_greedy(hidden, batch.scored, batch.targets)
        else:
            values = head.log_probs(hidden, batch.scored, batch.targets, temperature)
        if batch.extras:  # A micro-batch of padding alone has no outputs.
            outputs[batch.extras["output_index"][slice(None) if labels else batch.scored]] = values
        return values.sum()

    if groups:
        run_schedule(model, "forward", [pack(group, mesh) for group in groups], read_head)
    if examples and not labels:  # Each CP rank has only its own tokens' log-probabilities.
        all_reduce(outputs, mesh.cp).wait()
    joined = outputs.cpu().numpy()
    rows = [joined[start:stop] for start, stop in pairwise(offsets)]
    return rows if labels else [row[example.weights != 0] for row, example in zip(rows, examples, strict=True)]


def score_texts(model: Model, texts: Sequence[np.ndarray], tokens: int, raw: bool = False) -> np.ndarray:
    """Scores texts, as float64 [texts, labels] on the output rank. `tokens` is the micro-batch's limit."""
    micro_batches: list[list[Example]] = []
    room = 0
    for text in texts:
        if len(text) > room:
            micro_batches.append([])
            room = tokens
        micro_batches[-1].append(texts_apart([text]))
        room -= len(text)
    scores = np.array(forward_rows(model, micro_batches), np.float64).reshape(len(texts), model.config.num_labels)
    return scores if raw or not is_output_rank(model.mesh) else scores - model.config.score_offset


def mean_output(model: Model, count: int, read: Callable[[range], Sequence[np.ndarray]], tokens: int) -> float:
    """A reward model's mean raw score over the `count` texts that `read` gives. All ranks call this together."""
    total, block_size = 0.0, TEXTS_PER_BLOCK * model.mesh.dp.size
    for start in range(0, count, block_size):
        block = range(count)[start : start + block_size]
        rows = dp_rows(model.mesh, len(block))
        scores = score_texts(model, read(block[rows.start :: rows.step]) if rows else [], tokens, raw=True)
        total += float(np.sum(gather_rows(model.mesh, dict(zip(rows, scores, strict=True)), len(block))))
    return total / count
