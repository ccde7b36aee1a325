"""The PPO task. A training step is one rollout and its PPO epochs. Checkpoints also hold the value model."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from megalm.checkpoint.format import open_step
from megalm.checkpoint.source import ModelSource
from megalm.data.example import Example
from megalm.data.rows.dataset import in_epochs
from megalm.distributed.seeds import derive_seed
from megalm.models.spec import parameter_count
from megalm.tasks.finetune.data import RowData
from megalm.tasks.rl.ppo.config import PpoSettings
from megalm.tasks.rl.ppo.data import VALUE, PPOModels
from megalm.tasks.rl.ppo.loss import Advantages, PolicyLoss, ValueLoss, adapt_kl_coef, compute_advantages, value_example
from megalm.tasks.rl.rewards.scoring import mean_of
from megalm.tasks.rl.rollout import Rollout, completion_log_probs, model_outputs, policy_example, roll_out
from megalm.tasks.rl.task import RLTask
from megalm.training.loader import load_examples
from megalm.training.model import Model
from megalm.training.objective import Metrics, Objective, Sums
from megalm.training.reference import required
from megalm.training.run import Run
from megalm.training.start import State
from megalm.training.step import Outcome, forward_only, train_step
from megalm.training.task import StepOutput


class Experience(NamedTuple):
    """A rollout with its values, advantages and returns."""

    rollout: Rollout
    values: np.ndarray
    targets: Advantages
    metrics: dict[str, float]
    flops: float


class PPO(RLTask[PpoSettings, PPOModels]):
    """Every rank holds the whole batch's rollout, so whitening and minibatches do not depend on the layout."""

    def __init__(self, run: Run[PpoSettings, RowData[PPOModels]], state: State | None) -> None:
        super().__init__(run, state)
        scoring, flags = run.settings.scoring, run.settings.ppo
        policy_loss = PolicyLoss(flags, self.sampling.temperature)
        self.losses: Sequence[Objective] = policy_loss, ValueLoss(flags, self.plans.value.config.score_offset)
        self.sums = {**PolicyLoss.sums, **ValueLoss.sums, "first": len(PolicyLoss.sums)}
        if state and scoring.kl_target and state["settings"]["kl_coef"] == scoring.kl_coef:
            self.kl_coef = state["data"]["ppo"]["kl_coef"]

    def setup(self, model: Model, checkpoint: ModelSource | None) -> None:
        super().setup(model, checkpoint)
        plans = self.plans
        self.value = self.build_model(plans.value, self.settings, frozen=self.settings.training.skip_train)
        if checkpoint:
            self.value.load(open_step(checkpoint.folder, VALUE), moments=True)
        else:
            self.load_weights(self.value, plans.value.folder, () if plans.reward else self.run.vocabulary.added)
        self.other_models[VALUE] = self.value

    def train_step(self, samples: range, next_samples: range, step: int, lr: float, loss_scale: float) -> StepOutput:
        """One rollout and its PPO epochs."""
        experience = self.experience(samples, step)
        self.kl_coef = adapt_kl_coef(self.kl_coef, experience.metrics["kl"], len(samples), self.settings.scoring)
        return self.learn(experience, step, lr, loss_scale)

    def experience(self, samples: range, step: int) -> Experience:
        assert self.reference
        rollout = roll_out(self.model, self.prompts(samples), samples, self.sampling)
        scored = self.score_batch(rollout, self.trainer_state(step - 1, samples.start))
        scores = self.penalised(scored.total, rollout.stopped)
        unscored = np.isnan(scores)
        scores = np.where(unscored, 0.0 if unscored.all() else mean_of(scores), scores)
        reference = completion_log_probs(self.reference, rollout, self.sampling.temperature)
        examples = [value_example(rollout, row) for row in range(len(samples))]
        values = model_outputs(self.value, examples, self.sampling.max_new_tokens)
        kl, kl_coef = rollout.log_probs - reference.outputs, self.kl_coef
        targets = compute_advantages(rollout.lengths, scores, kl, values.outputs, kl_coef, self.settings)
        per_row = {"score": scores, "kl": kl.sum(1), "kl_coef": kl_coef, "kl_reward": -kl_coef * kl.sum(1)}
        per_row |= {"reward": scores + per_row["kl_reward"], "entropy": -rollout.log_probs.sum(1)}
        per_row |= {"completion_length": rollout.lengths, "stopped": rollout.stopped, "unscored": unscored}
        metrics = {name: float(np.mean(numbers)) for name, numbers in per_row.items()} | scored.metrics()
        metrics["token_entropy"] = metrics["entropy"] / metrics["completion_length"]
        # Sampling counts as a second reference pass.
        flops = (2 * reference.flops + values.flops + scored.flops) * self.forward_share
        return Experience(rollout, values.outputs, targets, metrics, flops)

    def learn(self, experience: Experience, step: int, lr: float, loss_scale: float) -> StepOutput:
        """Runs the PPO epochs on a rollout. The metric sums are concatenated in the order of `sums`."""
        rollout, targets, flops = experience.rollout, experience.targets, experience.flops
        for_policy = {"log_probs": rollout.log_probs, "advantages": targets.advantages}
        for_value = {"values": experience.values, "returns": targets.returns}
        examples: list[Callable[[int], Example]] = [
            partial(build, rollout, **{name: array.astype(np.float32) for name, array in arrays.items()})
            for build, arrays in ((policy_example, for_policy), (value_example, for_value))
        ]
        outcomes: list[Outcome] = []
        for rows in self._minibatches(len(rollout.prompts), step):
            for model, loss, example in zip((self.model, self.value), self.losses, examples, strict=True):
                load = load_examples(model, loss, [example(row) for row in rows])
                if model is self.model and step <= self.settings.ppo.value_warmup_iters:
                    sums = forward_only(model, loss, load.batches)  # Only for the metrics.
                    outcomes.append(Outcome(sums, sums.new_zeros((), dtype=torch.float32)))
                    flops += load.flops * self.forward_share
                else:
                    outcomes.append(train_step(model, loss, load.batches, load.totals, step, lr, loss_scale))
                    flops += load.flops
        totals = [torch.stack([outcome.sums for outcome in outcomes[first::2]]).sum(0) for first in (0, 1)]
        norm = torch.stack([outcome.grad_norm for outcome in outcomes]).view(-1, 2).norm(dim=1).mean()
        outcome = Outcome(torch.cat([*totals, outcomes[0].sums]), norm, outcomes[-2].router_sums)
        tokens = sum(len(prompt.tokens) for prompt in rollout.prompts) + int(rollout.lengths.sum())
        return StepOutput(outcome, tokens, flops, metrics=experience.metrics)

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        policy, value = self.losses
        metrics = policy.metrics(sums) | value.metrics(sums)
        first = dict(zip(policy.sums, sums["first"].tolist(), strict=True))
        return {
            "loss": metrics["policy_loss"] + self.settings.ppo.value_coef * metrics["value_loss"],
            **metrics,
            "sampler_gap": (first["squares"] / first["actions"]) ** 0.5,
        }

    def divergence(self, log_ratios: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return log_ratios.sum(1)

    def position(self, samples: int) -> State:
        position, reference = super().position(samples), required(self.run.reference)
        position["ppo"] |= {"reference": reference.identity, "folder": reference.folder, "kl_coef": self.kl_coef}
        return position

    def describe(self, samples: int) -> list[str]:
        flags, sampling = self.settings.ppo, self.sampling
        count = flags.value_warmup_iters
        warmup = f", which trains alone for the first {count} updates" if count else ""
        return [
            *super().describe(samples),
            self.describe_rewards(),
            f"update: up to {sampling.max_new_tokens} tokens at temperature {sampling.temperature:g}, then "
            f"{flags.ppo_epochs} x {flags.minibatches} optimizer steps, with a value model of "
            f"{parameter_count(self.plans.value.config):,} parameters{warmup}",
            *self.notices(),
        ]

    def _minibatches(self, rows: int, step: int) -> Iterator[list[int]]:
        flags, seed = self.settings.ppo, derive_seed(self.settings.training.seed, "minibatches", step)
        order, size = in_epochs(range(flags.ppo_epochs * rows), rows, seed), rows // flags.minibatches
        return (order[start : start + size] for start in range(0, len(order), size))
