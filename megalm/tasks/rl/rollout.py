"""Samples completions from the policy, and computes models' log-probabilities and scores for them.

All ranks call these functions together. The DP ranks share each forward pass, and every rank then holds the whole
batch's results, a few numbers for each token. So whitening and minibatches do not depend on the layout.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megalm.data.example import Example, texts_apart
from megalm.inference.completions import complete
from megalm.inference.config import SamplingParams
from megalm.inference.forward import forward_rows, gather_rows
from megalm.models.spec import model_flops
from megalm.tasks.rl.rewards import Prompt, RewardFunction
from megalm.training.loader import balance_across_ranks
from megalm.training.model import Model


class Rollout(NamedTuple):
    prompts: Sequence[Prompt]
    completions: list[np.ndarray]  # Token ids, including the stop token if there was one.
    lengths: np.ndarray
    stopped: np.ndarray
    log_probs: np.ndarray  # The sampled tokens' log-probabilities: [rows, max new tokens], padded with zeros.


class ModelOutputs(NamedTuple):
    outputs: np.ndarray  # [rows, width], padded with zeros.
    flops: float  # What a forward and backward pass over the same rows would cost.


def roll_out(policy: Model, prompts: Sequence[Prompt], sample_ids: Sequence[int], sampling: SamplingParams) -> Rollout:
    """Samples one completion for each prompt. It depends only on the prompt, its sample id and the seed."""
    sampled = complete(policy, [prompt.tokens for prompt in prompts], sample_ids, sampling)
    completions = [completion.tokens for completion in sampled]
    stopped = np.isin([tokens[-1] for tokens in completions], sampling.stop_tokens)
    log_probs = _padded([completion.log_probs for completion in sampled], sampling.max_new_tokens)
    return Rollout(prompts, completions, np.array([len(tokens) for tokens in completions]), stopped, log_probs)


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


def score_rows(reward: Model | RewardFunction, rollout: Rollout, include_unfinished: bool) -> tuple[np.ndarray, float]:
    """Each row's score, and the FLOPs. A reward model skips rows with no stop token unless they are included."""
    if isinstance(reward, RewardFunction):
        return reward(rollout.prompts, rollout.completions), 0.0
    rows = np.flatnonzero(rollout.stopped | include_unfinished)
    examples = []
    for row in rows.tolist():
        prompt = rollout.prompts[row]
        suffix = np.array(prompt.chat_suffix if rollout.stopped[row] else [], np.int64)
        examples.append(scalar_head_example(np.concatenate([prompt.tokens, rollout.completions[row], suffix]), 1))
    scores = np.zeros(len(rollout.prompts))
    scores[rows, None], flops = model_outputs(reward, examples, 1) if examples else (0.0, 0.0)
    return scores, flops


def model_outputs(model: Model, examples: Sequence[Example], width: int, temperature: float = 1.0) -> ModelOutputs:
    """Log-probabilities, or scores less the model's offset. The examples are balanced across DP ranks by FLOPs."""
    mesh, config = model.mesh, model.config
    sizes = [(len(example.tokens), int(np.count_nonzero(example.weights))) for example in examples]
    flops = [model_flops(config, [length], scored) for length, scored in sizes]
    rows = balance_across_ranks(flops, mesh.dp.size)[mesh.dp.rank]
    size = model.settings.training.micro_batch_size or 1
    micro_batches = [[examples[row] for row in rows[start : start + size]] for start in range(0, len(rows), size)]
    # Offloaded weights are copied to the device once. ZeRO-3's stay sharded, and are all-gathered layer by layer.
    with nullcontext() if model.settings.layout.zero_stage == 3 else model.backend.gathered():
        outputs = forward_rows(model, micro_batches, temperature)
    if config.num_labels:
        outputs = [scores[:, 0] - config.score_offset for scores in outputs]
    gathered = gather_rows(mesh, dict(zip(rows, outputs, strict=True)), len(examples))
    return ModelOutputs(_padded(gathered, width), sum(flops))


def _padded(rows: Sequence[np.ndarray], width: int) -> np.ndarray:
    return np.array([np.pad(row, (0, width - len(row))) for row in rows], np.float64)
