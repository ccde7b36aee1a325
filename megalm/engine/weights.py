"""Fills a model from its starting point, which may lack a head or some tokens' rows."""

from dataclasses import replace

import torch
from torch import Tensor

from megalm.checkpoint.base import ModelSource
from megalm.checkpoint.slices import BAND
from megalm.engine.model import Model
from megalm.errors import UserError
from megalm.layout.shards import global_shapes
from megalm.model.initial import initialise
from megalm.parallel.pieces import WEIGHT, TensorShard

BY_TOKEN = ("embedding.weight", "head.weight")


def warm_start(model: Model, source: ModelSource, new_tokens: tuple[int, ...] = ()) -> list[str]:
    """A head that `source` lacks is fresh, and so is a scalar one with other outputs. Returns notices about them."""
    config, old = model.config, source.config
    same_head = (old.num_labels, old.score_bias) == (config.num_labels, config.score_bias)
    if old.label_names and config.label_names and old.label_names != config.label_names:
        if sorted(old.label_names) == sorted(config.label_names):
            raise UserError(
                f"{source.folder} has these heads in another order. Give --label-field {' '.join(old.label_names)}."
            )
        same_head = False
    pieces = [piece for piece in model.backend.shards() if piece.kind == WEIGHT]
    absent = [n for n in global_shapes(config) if n not in source.weights or (n.startswith("score.") and not same_head)]
    initialise((piece for piece in pieces if piece.name in absent), model.specs, model.settings.run.seed)
    kept = [piece for piece in pieces if piece.name not in absent]
    source.read_into([part for piece in kept if (part := _old_rows(piece, old.vocab_size))])
    for name in BY_TOKEN if new_tokens else ():
        places = [(p, token - p.global_offset[0]) for p in kept if p.name == name for token in new_tokens]
        places = [(piece, row) for piece, row in places if 0 <= row < len(piece.view)]
        if places:
            mean = _mean_row(source, name, min(*new_tokens, old.vocab_size))
            for piece, row in places:
                piece.view.detach()[row].copy_(mean.narrow(0, piece.global_offset[1], piece.view.shape[1]))
    model.backend.after_load(0)
    return [f"note: {name} starts fresh: the starting point has none that fits." for name in absent]


def _old_rows(piece: TensorShard, vocab_size: int) -> TensorShard | None:
    if piece.name not in BY_TOKEN:
        return piece
    rows = vocab_size - piece.global_offset[0]
    return (
        replace(piece, global_shape=(vocab_size, piece.global_shape[1]), view=piece.view[:rows]) if rows > 0 else None
    )


def _mean_row(source: ModelSource, name: str, rows: int) -> Tensor:
    """A new token's logit is then the mean of the old ones, so the model's predictions barely move."""
    whole = source.weights[name].shape
    total, step = torch.zeros(whole[1], dtype=torch.float64, device="cpu"), max(1, BAND // whole[1])
    for start in range(0, rows, step):
        band = torch.empty(min(step, rows - start), whole[1], dtype=torch.float64, device="cpu")
        source.read_into([TensorShard(WEIGHT, name, whole, (start, 0), band, False)])
        total += band.sum(0)
    return (total / rows).float()
