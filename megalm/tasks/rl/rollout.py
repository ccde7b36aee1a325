"""Samples completions, and has the models judge them.

The replicas share each pass, and every rank then holds the whole batch's results, which are a few numbers for each
token. So whitening and minibatches are the same on any layout, and rows are dealt anew by their real lengths.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import closing, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.data.example import Example
from megalm.distributed.collectives import host_all_reduce, on_all_ranks
from megalm.distributed.mesh import Mesh
from megalm.inference.completions import completion_text
from megalm.inference.config import SamplingParams
from megalm.inference.generate import generate
from megalm.models.heads import ScalarHead
from megalm.tasks.rl.ppo.data import Prompt
from megalm.tasks.rl.ppo.loss import actions_example, outputs_example, scored_entries, value_counts
from megalm.tasks.rl.rewards import call_function, load_function
from megalm.tokenizer.load import Tokenizer
from megalm.training.loader import Load, Loader
from megalm.training.model import Model
from megalm.training.step import forward_only, read_sums
from megalm.training.task import Loss, Objective, Sums


class Rollout(NamedTuple):
    prompts: Sequence[Prompt]
    completions: list[np.ndarray]  # With their end tokens.
    lengths: np.ndarray
    stopped: np.ndarray
    log_probs: np.ndarray  # The sampler's: [rows, max new tokens], and 0 beyond a row's end.

    def actions(self, row: int, **per_token: np.ndarray) -> Example:
        length = self.lengths[row]
        cut = {name: array[row, :length] for name, array in per_token.items()}
        return actions_example(self.prompts[row].tokens, self.completions[row], **cut)

    def states(self, row: int, **per_value: np.ndarray) -> Example:
        count = int(value_counts(self.lengths[row], self.log_probs.shape[1]))
        text = np.concatenate([self.prompts[row].tokens, self.completions[row][: count - 1]])
        return outputs_example(text, count, **{name: array[row, :count] for name, array in per_value.items()})


class Read(NamedTuple):
    outputs: np.ndarray
    flops: float  # Of a training pass over the same rows.


def roll_out(policy: Model, prompts: Sequence[Prompt], numbers: Sequence[int], sampling: SamplingParams) -> Rollout:
    """A completion depends on its prompt, its number and the seed. All ranks call these functions together."""
    mesh, mine = policy.mesh, _share(policy.mesh, len(prompts))
    drawn = generate(policy, [prompts[row].tokens for row in mine], [numbers[row] for row in mine], sampling)
    table = np.zeros((2, len(prompts), sampling.max_new_tokens))
    for row, completion in zip(mine, drawn, strict=True) if _speaks(mesh) else ():
        table[:, row, : len(completion.tokens)] = completion.tokens + 1, completion.log_probs  # 0 is no token.
    tokens, log_probs = host_all_reduce(table, mesh.host)
    completions = [row[row > 0].astype(np.int64) - 1 for row in tokens]
    stopped = np.isin([completion[-1] for completion in completions], sampling.stop_tokens)
    return Rollout(prompts, completions, np.count_nonzero(tokens, axis=1), stopped, log_probs)


def log_probs_of(model: Model, rollout: Rollout, temperature: float) -> Read:
    slots = np.arange(rollout.log_probs.size).reshape(rollout.log_probs.shape)
    return _read(model, _Outputs(slots.size, temperature), slots, lambda row: rollout.actions(row, slots=slots))


def values_of(model: Model, rollout: Rollout) -> Read:
    slots = np.arange(rollout.log_probs.size).reshape(rollout.log_probs.shape)
    reader = _Outputs(slots.size, offset=model.config.score_offset)
    return _read(model, reader, slots, lambda row: rollout.states(row, slots=slots))


def scores_of(model: Model, rollout: Rollout, rows: np.ndarray) -> Read:
    """Of these rows alone."""
    slots = np.arange(len(rows))

    def example(place: int) -> Example:
        prompt, row = rollout.prompts[rows[place]], rows[place]
        tail = np.array(prompt.closing if rollout.stopped[row] else [], np.int64)
        text = np.concatenate([prompt.tokens, rollout.completions[row], tail])
        return outputs_example(text, 1, slots=slots[place : place + 1])

    reader = _Outputs(len(rows), offset=model.config.score_offset)
    return _read(model, reader, slots, example) if len(rows) else Read(np.zeros(0), 0.0)


class RewardFunction:
    """One rank of each replica imports it and calls it, on that replica's rows. Its failure is every rank's."""

    def __init__(self, name: str, tokenizer: Tokenizer, stops: Sequence[int], mesh: Mesh) -> None:
        self.name, self.tokenizer, self.stops, self.mesh = name, tokenizer, stops, mesh
        on_all_ranks(mesh.host, lambda: _speaks(mesh) and bool(load_function(name)))

    def __call__(self, rollout: Rollout) -> np.ndarray:
        prompts, scores = rollout.prompts, np.zeros(len(rollout.prompts))
        mine = _share(self.mesh, len(prompts)) if _speaks(self.mesh) else range(0)

        def score() -> list[tuple[int, float]]:
            texts = [
                completion_text(self.tokenizer, prompts[r].tokens, rollout.completions[r], self.stops) for r in mine
            ]
            others = [prompt.columns or {} for prompt in prompts]
            names = dict.fromkeys(name for columns in others for name in columns)
            columns = {name: [others[row].get(name) for row in mine] for name in names}
            found = call_function(self.name, load_function(self.name), [prompts[r].given for r in mine], texts, columns)
            return list(zip(mine, found, strict=True))

        for pairs in on_all_ranks(self.mesh.host, lambda: score() if mine else []):
            for row, value in pairs:
                scores[row] = value
        return scores


def dealt(model: Model, objective: Objective, rows: Sequence[int], example: Callable[[int], Example]) -> Load:
    """This replica's share of these rows, packed into micro-batches."""
    with closing(Loader(model, objective, lambda places: [example(rows[place]) for place in places])) as loader:
        return loader.load(range(len(rows)))


def _share(mesh: Mesh, rows: int) -> range:
    return range(mesh.dp.rank, rows, mesh.dp.size)


def _speaks(mesh: Mesh) -> bool:
    """For its replica, whose other ranks have the same completions."""
    return mesh.tp.rank == mesh.cp.rank == mesh.pp.rank == 0


@dataclass(frozen=True)
class _Outputs:
    """Puts each of a head's outputs in a slot of its own, so that the engine's sum over the ranks gathers them."""

    size: int
    temperature: float = 1.0
    offset: float = 0.0
    terms = 1

    @property
    def sums(self) -> Mapping[str, int]:
        return {"outputs": self.size}

    def weights(self, example: Example) -> Sequence[float]:
        return [1.0]

    def loss(self, head: Any, hidden: Tensor, batch: Batch, scales: Sequence[float]) -> Loss:
        table = hidden.new_zeros(self.size, dtype=torch.float32)
        if isinstance(head, ScalarHead):
            outputs = head.at_ends(hidden, batch.extras)[:, 0] - self.offset
            table[batch.extras.get("slots", batch.scored)] = outputs
            return Loss(outputs.sum(), head.once({"outputs": table}))
        outputs = head.log_probs(hidden, batch.scored, batch.targets, self.temperature)
        table[scored_entries(batch, "slots")] = outputs
        return Loss(outputs.sum(), {"outputs": table})

    def metrics(self, sums: Sums, evaluating: bool = False) -> dict[str, Any]:
        return dict(sums)


def _read(model: Model, reader: _Outputs, slots: np.ndarray, example: Callable[[int], Example]) -> Read:
    load = dealt(model, reader, range(len(slots)), example)
    # Offloaded weights come to the device once. Sharded ones stay in parts, and are gathered a layer at a time.
    with nullcontext() if model.settings.layout.zero_stage == 3 else model.backend.gathered():
        found = forward_only(model, reader, load.batches)
    return Read(read_sums([found], reader, model.mesh)[0]["outputs"].reshape(slots.shape), load.flops)
