"""Samples completions from the policy, and computes models' log-probabilities and scores for them.

All ranks call these functions together. Those named `own_...` work on a DP rank's own rows. The others take the whole
batch and give every rank all its results, a few numbers for each token, with the DP ranks sharing the work.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megalm.data.example import Example, texts_apart
from megalm.distributed.collectives import all_reduce_numbers
from megalm.distributed.mesh import Mesh
from megalm.inference.completions import complete
from megalm.inference.config import SamplingParams
from megalm.inference.forward import forward_rows, gather_rows, is_output_rank
from megalm.inference.generate import Completion, generate
from megalm.tasks.rl.data import Prompt
from megalm.training.loader import balance_across_ranks, example_flops
from megalm.training.model import Model


class Rollout(NamedTuple):
    prompts: Sequence[Prompt]
    completions: list[np.ndarray]  # Token ids, including the stop token if there was one.
    lengths: np.ndarray
    stopped: np.ndarray
    log_probs: np.ndarray  # The sampled tokens' log-probabilities: [rows, max new tokens], padded with zeros.

    def select(self, rows: Sequence[int]) -> "Rollout":
        prompts, completions = [self.prompts[row] for row in rows], [self.completions[row] for row in rows]
        return Rollout(prompts, completions, self.lengths[rows], self.stopped[rows], self.log_probs[rows])


class ModelOutputs(NamedTuple):
    outputs: np.ndarray  # [rows, width], padded with zeros.
    flops: float  # What a forward and backward pass over the same rows would cost.


def roll_out(policy: Model, prompts: Sequence[Prompt], sample_ids: Sequence[int], sampling: SamplingParams) -> Rollout:
    """Samples each prompt's completions. They depend only on the prompt, its sample id and the seed."""
    return _rollout(prompts, complete(policy, [prompt.tokens for prompt in prompts], sample_ids, sampling), sampling)


def own_rollout(
    policy: Model, prompts: Sequence[Prompt], sample_ids: Sequence[int], sampling: SamplingParams
) -> Rollout:
    return _rollout(prompts, generate(policy, [prompt.tokens for prompt in prompts], sample_ids, sampling), sampling)


def _rollout(prompts: Sequence[Prompt], sampled: Sequence[Completion], sampling: SamplingParams) -> Rollout:
    completions = [completion.tokens for completion in sampled]
    return Rollout(
        [prompt for prompt in prompts for _ in range(sampling.num_samples)],
        completions,
        lengths=np.array([len(tokens) for tokens in completions], np.int64),
        stopped=np.isin([tokens[-1] for tokens in completions], sampling.stop_tokens),
        log_probs=_padded([completion.log_probs for completion in sampled], sampling.max_new_tokens),
    )


def policy_example(rollout: Rollout, row: int, /, **per_token: np.ndarray) -> Example:
    """One row, with a loss weight on its completion alone. Each `per_token` array is [rows, max new tokens]."""
    text = np.concatenate([rollout.prompts[row].tokens, rollout.completions[row]])
    length, count = len(text) - 1, rollout.lengths[row]
    positions = np.arange(length)
    weights = (positions >= length - count).astype(np.float32)
    extras = {name: np.pad(array[row, :count], (length - count, 0)) for name, array in per_token.items()}
    return Example(text[:-1], text[1:], weights, positions, np.array([0, length]), np.zeros(1, np.int64), extras)


def scalar_head_example(text: np.ndarray, count: int, **per_output: np.ndarray) -> Example:
    """An example whose scalar head is read at the text's last `count` tokens."""
    return replace(texts_apart([text], **per_output), marks={"ends": np.arange(len(text) - count, len(text))})


def completion_log_probs(model: Model, rollout: Rollout, temperature: float) -> ModelOutputs:
    examples = [policy_example(rollout, row) for row in range(len(rollout.prompts))]
    return model_outputs(model, examples, rollout.log_probs.shape[1], temperature)


def model_outputs(model: Model, examples: Sequence[Example], width: int, temperature: float = 1.0) -> ModelOutputs:
    """`own_outputs` for the whole batch, whose examples are balanced across DP ranks by FLOPs."""
    mesh = model.mesh
    flops = [example_flops(model.config, example) for example in examples]
    rows = balance_across_ranks(flops, mesh.dp.size)[mesh.dp.rank]
    outputs = own_outputs(model, [examples[row] for row in rows], temperature)
    gathered = gather_rows(mesh, dict(zip(rows, outputs, strict=True)), len(examples))
    return ModelOutputs(_padded(gathered, width), sum(flops))


def own_outputs(model: Model, examples: Sequence[Example], temperature: float = 1.0) -> list[np.ndarray]:
    """On the last pipeline stage, each example's log-probabilities, or its scores less the model's offset."""
    size = model.settings.training.micro_batch_size or 1
    micro_batches = [examples[start : start + size] for start in range(0, len(examples), size)]
    # Offloaded weights are copied to the device once. ZeRO-3's stay sharded, and are all-gathered layer by layer.
    with nullcontext() if model.settings.layout.zero_stage == 3 else model.backend.gathered():
        outputs = forward_rows(model, micro_batches, temperature)
    return [scores[:, 0] - model.config.score_offset for scores in outputs] if model.config.num_labels else outputs


def gather_table(mesh: Mesh, own: np.ndarray, rows: Sequence[int], count: int) -> np.ndarray:
    """Gives every rank a table of `count` rows. `own` has this DP rank's `rows`, and is read on the output rank."""
    table = np.zeros((count, own.shape[1]))
    if is_output_rank(mesh):
        table[rows] = own
    return all_reduce_numbers(table, mesh)


def _padded(rows: Sequence[np.ndarray], width: int) -> np.ndarray:
    return np.array([np.pad(row, (0, width - len(row))) for row in rows], np.float64).reshape(len(rows), width)
