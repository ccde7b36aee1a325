"""The GRPO task. A training step is one rollout of several completions for each prompt, and the optimizer steps on it.

A DP rank samples and scores its own prompts' completions. All ranks get only a few numbers for each completion.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch

from megalm.data.batch import Batch, pack, to_device
from megalm.data.example import Example, shared_prompt
from megalm.inference.forward import dp_rows
from megalm.tasks.finetune.data import RowData
from megalm.tasks.rl.data import Prompt, RLModels
from megalm.tasks.rl.grpo.config import GrpoSettings
from megalm.tasks.rl.grpo.loss import GroupLoss, group_advantages, token_weights
from megalm.tasks.rl.grpo.parts import Part, balanced, cut_groups, exchange
from megalm.tasks.rl.rewards.scoring import mean_of, std_of
from megalm.tasks.rl.rollout import gather_table, own_outputs, own_rollout
from megalm.tasks.rl.task import RLTask
from megalm.training.model import Model
from megalm.training.objective import Metrics, Sums
from megalm.training.run import Run
from megalm.training.start import State
from megalm.training.step import Outcome, train_step
from megalm.training.task import StepOutput


class Experience(NamedTuple):
    """A scored rollout. The arrays cover the whole batch, as [prompts, generations]."""

    prompts: Sequence[Prompt]
    held: dict[int, np.ndarray]  # This DP rank's completions, by row: each token's id and log-probability.
    lengths: np.ndarray
    stopped: np.ndarray
    advantages: np.ndarray
    metrics: dict[str, float]
    flops: float


class GRPO(RLTask[GrpoSettings, RLModels]):
    batch_unit = "prompts, each with its completions, of texts up to"
    prefers_trl = True

    def __init__(self, run: Run[GrpoSettings, RowData[RLModels]], state: State | None) -> None:
        settings = run.settings
        super().__init__(run, state, GroupLoss(settings.grpo, settings.scoring.kl_coef, settings.rollout.temperature))
        self.flags = settings.grpo
        self.has_reference = self.kl_coef > 0
        self.sampling = replace(self.sampling, num_samples=self.flags.num_generations)

    def train_step(self, samples: range, next_samples: range, step: int, lr: float, loss_scale: float) -> StepOutput:
        return self.learn(self.experience(samples, step), step, lr, loss_scale)

    def experience(self, samples: range, step: int) -> Experience:
        mesh, size, prompts = self.model.mesh, self.flags.num_generations, self.prompts(samples)
        own = dp_rows(mesh, len(prompts))
        rollout = own_rollout(self.model, [prompts[i] for i in own], [samples[i] for i in own], self.sampling)
        rows, count = [prompt * size + number for prompt in own for number in range(size)], len(prompts) * size
        scored = self.rewards(rollout, rows, count, self.trainer_state(step - 1, samples.start))
        numbers = np.stack([rollout.lengths, rollout.stopped, rollout.log_probs.sum(1)], 1)
        lengths, stopped, log_probs = gather_table(mesh, numbers, rows, count).T.reshape(3, -1, size)
        lengths, stopped = lengths.astype(np.int64), stopped.astype(bool)

        scores = self.penalised(scored.total.reshape(-1, size), stopped)
        advantages = group_advantages(scores, self.flags.scale_rewards)
        metrics = {
            "score": mean_of(scores),
            "reward_std": std_of(scores),
            "frac_reward_zero_std": float(np.mean(~advantages.any(1))),
            "unscored": float(np.isnan(scores).mean()),
            "completion_length": float(lengths.mean()),
            "stopped": float(stopped.mean()),
            "token_entropy": float(-log_probs.sum() / lengths.sum()),
        }
        sampled = zip(rows, rollout.completions, rollout.log_probs, strict=True)
        held = {row: np.stack([tokens, padded[: len(tokens)]], 1) for row, tokens, padded in sampled}
        # Sampling counts as a forward pass.
        flops = (sum(part.flops for part in self._parts(prompts, lengths, size)) + scored.flops) * self.forward_share
        return Experience(prompts, held, lengths, stopped, advantages, metrics | scored.metrics(), flops)

    def learn(self, experience: Experience, step: int, lr: float, loss_scale: float) -> StepOutput:
        """Takes the optimizer steps. One that has nothing to train on still applies momentum and weight decay."""
        flags, mesh = self.flags, self.model.mesh
        counted = experience.lengths * (experience.stopped | (not flags.mask_truncated_completions))
        # A completion with no advantage has no gradient, unless there is a KL term.
        trained = counted * ((experience.advantages != 0) | self.has_reference)
        parts = self._parts(experience.prompts, trained, flags.part_size)
        size = len(experience.prompts) // flags.minibatches
        by_minibatch = [[part for part in parts if part.prompt // size == n] for n in range(flags.minibatches)]
        plans = [balanced(minibatch, mesh.dp.size) for minibatch in by_minibatch]
        by_rank = [[part for plan in plans for part in plan[rank]] for rank in range(mesh.dp.size)]

        weights = token_weights(counted, self.settings)
        arrived = zip(by_rank[mesh.dp.rank], exchange(mesh, by_rank, experience.held), strict=True)
        examples = [_example(experience, weights, part, data) for part, data in arrived]
        scorers = {"reference": self.reference, "old": self.model if flags.optimizer_steps > 1 else None}
        for name, model in scorers.items():
            if model:
                examples = self._with_log_probs(examples, name, model)
        remaining = iter(examples)
        minibatches = [self._packed(list(islice(remaining, len(plan[mesh.dp.rank]))), plan) for plan in plans]
        outcomes = [
            train_step(self.model, self.objective, batches, [1.0], step, lr, loss_scale)
            for batches in minibatches * flags.num_iterations
        ]

        passes = flags.num_iterations + sum(map(bool, scorers.values())) * self.forward_share
        flops = experience.flops + passes * sum(part.flops for part in parts)
        tokens = sum(len(prompt.tokens) for prompt in experience.prompts) + int(experience.lengths.sum())
        outcome = self._means(outcomes, int(counted.sum()), sum(part.tokens for part in by_minibatch[0]))
        return StepOutput(outcome, tokens, flops, metrics=experience.metrics)

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        loss, kl, clipped, gap_squares = (float(sums[name][0]) for name in self.sums)
        metrics = {"loss": loss, "policy_clipped": clipped, "sampler_gap": gap_squares**0.5}
        return metrics | ({"kl": kl} if self.has_reference else {})

    def divergence(self, log_ratios: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return (np.expm1(-log_ratios) + log_ratios).sum(1) / lengths

    def describe(self, samples: int) -> list[str]:
        flags, sampling = self.flags, self.sampling
        lines = [
            *super().describe(samples),
            self.describe_rewards(),
            f"update: {flags.num_generations} completions for each prompt, of up to {sampling.max_new_tokens} tokens "
            f"at temperature {sampling.temperature:g}, then {flags.num_iterations} x {flags.minibatches} optimizer "
            f"steps on the {flags.loss_type} loss",
        ]
        if idle := flags.idle_flags:
            lines.append(
                f"note: {idle[0]} does nothing with one optimizer step on each rollout, where every ratio is 1. It "
                "needs --num-iterations or --minibatches."
            )
        return [*lines, *self.notices()]

    def _parts(self, prompts: Sequence[Prompt], lengths: np.ndarray, size: int) -> list[Part]:
        return cut_groups(self.model.spec, [len(prompt.tokens) for prompt in prompts], lengths, size)

    def _with_log_probs(self, examples: Sequence[Example], name: str, model: Model) -> list[Example]:
        """Adds the model's log-probabilities of the completions, as the extra `name`."""
        outputs = own_outputs(model, examples, self.sampling.temperature)
        return [
            replace(example, extras={**example.extras, name: np.pad(values, (len(example.tokens) - len(values), 0))})
            for example, values in zip(examples, outputs, strict=True)
        ]

    def _packed(self, examples: Sequence[Example], plan: Sequence[Sequence[Part]]) -> list[Batch]:
        """Every DP rank runs the same number of micro-batches, and at least one: of padding alone if need be."""
        size = self.run.micro_batch_size
        starts = range(0, max(1, *map(len, plan)), size)
        return [pack(examples[start : start + size], self.model.mesh) for start in starts]

    def _means(self, outcomes: Sequence[Outcome], tokens: int, first_tokens: int) -> Outcome:
        """The optimizer steps' outcomes as one, whose sums add up to means. The sampler's gap is the first step's."""
        sums = torch.stack([outcome.sums for outcome in outcomes])
        tokens *= self.flags.num_iterations
        divisors = to_device(np.maximum([len(outcomes), tokens, tokens, first_tokens], 1), sums.device)
        norm = torch.stack([outcome.grad_norm for outcome in outcomes]).mean()
        return Outcome(torch.cat([sums[:, :-1].sum(0), sums[0, -1:]]) / divisors, norm, outcomes[-1].router_sums)


def _example(experience: Experience, weights: np.ndarray, part: Part, data: np.ndarray) -> Example:
    """The example that `GroupLoss` reads. `data` has the id and the log-probability of each of the part's tokens."""
    lengths = experience.lengths.flat[part.rows]
    extras = {
        "sampled": data[:, 1].astype(np.float32),
        "advantages": experience.advantages.flat[part.rows].astype(np.float32).repeat(lengths),
        "row": part.rows.repeat(lengths),
    }
    completions = np.split(data[:, 0].astype(np.int64), lengths.cumsum()[:-1])
    prompt = experience.prompts[part.prompt].tokens
    extras_of_one = {name: [values] for name, values in extras.items()}
    example = shared_prompt(prompt, completions, extras_of_one, rows=part.rows, lengths=lengths)
    example.weights[-part.tokens :] = weights.flat[part.rows].repeat(lengths)
    return example
