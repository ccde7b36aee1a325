"""Reads a scalar head at the last token of each text."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch, pack
from megalm.data.example import texts_apart
from megalm.distributed.collectives import host_all_reduce
from megalm.models.heads import ScalarHead
from megalm.training.model import Model
from megalm.training.step import run_schedule

BLOCK = 256  # Texts that a replica holds at once.


def score_texts(model: Model, texts: Sequence[np.ndarray], tokens: int, raw: bool = False) -> np.ndarray:
    """float64 [texts, outputs], less the offset unless `raw`, from passes of up to `tokens`, or of one longer text.

    All ranks call this together, each with its replica's texts, which may be none. Only the first TP and CP rank
    of the last stage gets the scores. The others get zeros, so that a sum over the ranks counts each once.
    """
    mesh, groups, room = model.mesh, list[list[np.ndarray]](), 0
    for text in texts:
        if len(text) > room:
            groups.append([])
            room = tokens
        groups[-1].append(text)
        room -= len(text)
    # Every replica makes as many passes, since sharded weights are gathered in each.
    groups += [[]] * (int(host_all_reduce([len(groups)], mesh.host, largest=True)[0]) - len(groups))
    batches = [pack([texts_apart(group)] if group else [], mesh) for group in groups]
    found: dict[int, Tensor] = {}

    def finish(head: ScalarHead, hidden: Tensor, batch: Batch) -> Tensor:
        found[id(batch)] = head.at_ends(hidden, batch.extras)
        return found[id(batch)].sum()

    if batches:
        run_schedule(model, "forward", batches, finish)
    if not found or mesh.tp.rank or mesh.cp.rank:
        return np.zeros((len(texts), model.config.num_labels))
    offset = 0.0 if raw else model.config.score_offset
    return torch.cat([found[id(batch)] for batch in batches]).cpu().double().numpy() - offset


def mean_output(model: Model, count: int, read: Callable[[range], Sequence[np.ndarray]], tokens: int) -> float:
    """Of a reward model's head, over so many texts. All ranks call this together, and get the same."""
    dp, total = model.mesh.dp, 0.0
    for start in range(0, count, BLOCK * dp.size):
        mine = range(count)[start + dp.rank : start + BLOCK * dp.size : dp.size]
        total += float(score_texts(model, read(mine) if mine else [], tokens, raw=True).sum())
    return float(host_all_reduce([total], model.mesh.host)[0]) / count
