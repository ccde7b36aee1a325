"""The mean of several models' weights, as a model that is computed as it is read."""

import hashlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from megalm.checkpoint.source import ModelSource, StoredTensor
from megalm.config.model import differences
from megalm.errors import UserError
from megalm.tokenizer.load import tokenizer_in

if TYPE_CHECKING:
    from torch import Tensor


def averaged(sources: Sequence[ModelSource]) -> ModelSource:
    """Everything but the weights is the last source's. Any adapters must have been merged."""
    *others, last = sources
    for other in others:
        changes = differences(other.config, last.config)
        if len({_fingerprint(other), _fingerprint(last)} - {None}) > 1:
            changes.append("the tokenizer")
        if changes:
            raise UserError(
                f"{other.folder} and {last.folder} are different models ({', '.join(changes)}), and cannot be averaged."
            )
    weights = {
        name: StoredTensor.computed(tensor.shape, partial(_mean_rows, [source.weights[name] for source in sources]))
        for name, tensor in last.weights.items()
    }
    identity = hashlib.sha256(" ".join(source.identity for source in sources).encode()).hexdigest()
    return replace(last, weights=weights, identity=identity)


def _fingerprint(source: ModelSource) -> str | None:
    if source.state:
        return source.state["vocabulary"]["fingerprint"]
    tokenizer = tokenizer_in(source.tokenizer_folder)
    return tokenizer.fingerprint if tokenizer else None


def _mean_rows(tensors: Sequence[StoredTensor], start: int, stop: int) -> "Tensor":
    total = tensors[0].rows(start, stop).double()
    for tensor in tensors[1:]:
        total += tensor.rows(start, stop)
    return (total / len(tensors)).float()
