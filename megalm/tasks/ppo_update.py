"""One PPO update, and one evaluation, over the policy, the value model and the two frozen ones."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from megalm.checkpoint.base import ModelSource
from megalm.checkpoint.index import open_step
from megalm.checkpoint.recovery import verify_checksums
from megalm.checkpoint.source import open_model
from megalm.config.flags import with_flags_set
from megalm.config.generation import SamplingParams
from megalm.config.ppo import PpoSettings, frozen_settings
from megalm.data.batch import to_device
from megalm.data.rows_order import in_epochs
from megalm.engine.job import Run
from megalm.engine.model import Model
from megalm.engine.step import Outcome, train_step
from megalm.engine.task import Objective
from megalm.engine.update import StepOutput
from megalm.engine.weights import warm_start
from megalm.parallel.seeds import derive_seed
from megalm.tasks.ppo_job import VALUE, ModelPlan, PPOModels
from megalm.tasks.ppo_losses import PolicyLoss, ValueLoss
from megalm.tasks.ppo_maths import Advantages, targets_of
from megalm.tasks.ppo_rollout import RewardFunction, Rollout, dealt, log_probs_of, roll_out, scores_of, values_of
from megalm.tasks.ppo_rows import Prompt

ROLLOUT_METRICS = ("score", "kl", "kl_coef", "kl_reward", "reward", "entropy", "completion_length", "stopped")


class Experience(NamedTuple):
    """A rollout with all that the losses need of it."""

    rollout: Rollout
    values: np.ndarray
    targets: Advantages
    metrics: dict[str, float]  # ROLLOUT_METRICS.
    flops: float


class Models:
    """All ranks build these, and make each call, together."""

    def __init__(self, job: Run, policy: Model, resumed: ModelSource | None) -> None:
        self.settings: PpoSettings = job.settings
        self.policy, self.mesh, flags, frozen = policy, policy.mesh, job.settings.ppo, frozen_settings(job.settings)
        cast: PPOModels = job.ready
        stops, seed = job.config.eos_token_ids, job.settings.run.seed
        self.sampling = SamplingParams(
            flags.max_new_tokens, flags.temperature, stop_tokens=stops, seed=seed, batch_size=flags.rollout_batch_size
        )
        self.judge: Model | RewardFunction
        if cast.reward:
            self.judge = self._filled(self._model(cast.reward, frozen, True), cast.reward)
        else:
            assert cast.tokenizer
            self.judge = RewardFunction(job.settings.scoring.reward_function, cast.tokenizer, stops, self.mesh)
        self.reference = self._filled(self._model(cast.reference, frozen, True), cast.reference, job.vocabulary.added)
        self.value = self._model(cast.value, job.settings, frozen=job.settings.run.skip_train)
        if resumed:
            self.value.load(open_step(resumed.folder, VALUE), moments=True)
        else:
            self._filled(self.value, cast.value, () if cast.reward else job.vocabulary.added)
        self.losses = PolicyLoss(flags), ValueLoss(flags, cast.value.config.score_offset)

    def _model(self, role: ModelPlan, settings: PpoSettings, frozen: bool) -> Model:
        return Model(role.config, with_flags_set(settings, pipeline_layers=role.pipeline_layers), self.mesh, frozen)

    def _filled(self, model: Model, role: ModelPlan, new_tokens: tuple[int, ...] = ()) -> Model:
        verify_checksums(source := open_model(role.folder), self.mesh.host)
        warm_start(model, source, new_tokens)
        return model

    def experience(self, prompts: Sequence[Prompt], numbers: Sequence[int], kl_coef: float) -> Experience:
        rollout = roll_out(self.policy, prompts, numbers, self.sampling)
        reference = log_probs_of(self.reference, rollout, self.sampling.temperature)
        values = values_of(self.value, rollout)
        scores, flops = self._scores(rollout, every_row=self.settings.scoring.unfinished_score is None)
        scores, kl = self.penalised(scores, rollout.stopped), rollout.log_probs - reference.outputs
        targets = targets_of(rollout.lengths, scores, kl, values.outputs, kl_coef, self.settings)
        row_kl, entropy = kl.sum(1), -rollout.log_probs.sum(1)
        cost = -kl_coef * row_kl
        figures = (scores, row_kl, kl_coef, cost, scores + cost, entropy, rollout.lengths, rollout.stopped)
        metrics = {name: float(np.mean(figure)) for name, figure in zip(ROLLOUT_METRICS, figures, strict=True)}
        # SamplingParams costs what the reference's pass does, and a forward pass a third of a training one.
        return Experience(rollout, values.outputs, targets, metrics, (2 * reference.flops + values.flops + flops) / 3)

    def learn(self, experience: Experience, step: int, lr: float, loss_scale: float) -> StepOutput:
        """The sums are the policy's and the value model's, the policy's at its first step, and the rollout's."""
        rollout, targets, flops = experience.rollout, experience.targets, experience.flops
        log_probs, advantages, values, returns = (
            array.astype(np.float32)
            for array in (rollout.log_probs, targets.advantages, experience.values, targets.returns)
        )
        examples = (
            partial(rollout.actions, log_probs=log_probs, advantages=advantages),
            partial(rollout.states, values=values, returns=returns),
        )
        outcomes: list[Outcome] = []
        losses: Sequence[Objective] = self.losses
        for rows in self._minibatches(len(rollout.prompts), step):
            for model, loss, example in zip((self.policy, self.value), losses, examples, strict=True):
                load = dealt(model, loss, rows, example)
                outcomes.append(train_step(model, loss, load.batches, load.totals, step, lr, loss_scale))
                flops += load.flops
        totals = [torch.stack([outcome.sums for outcome in outcomes[first::2]]).sum(0) for first in (0, 1)]
        once = np.array(list(experience.metrics.values())) * (self.mesh.world.rank == 0)
        sums = torch.cat([*totals, outcomes[0].sums, to_device(once, self.mesh.device)])
        norm = torch.stack([outcome.grad_norm for outcome in outcomes]).view(-1, 2).norm(dim=1).mean()
        tokens = sum(len(prompt.tokens) for prompt in rollout.prompts) + int(rollout.lengths.sum())
        return StepOutput(Outcome(sums, norm), tokens, flops)

    def trial(self, prompts: Sequence[Prompt], first: int) -> tuple[Rollout, dict[str, Any]]:
        """For an evaluation: completions, and each one's score and divergence at the training temperature."""
        usual = self.sampling.temperature
        temperature, seed = (
            self.settings.samples.eval_temperature or usual,
            derive_seed(self.sampling.seed, "evaluation"),
        )
        sampling = replace(self.sampling, temperature=temperature, seed=seed)
        rollout = roll_out(self.policy, prompts, range(first, first + len(prompts)), sampling)
        own = rollout.log_probs if temperature == usual else log_probs_of(self.policy, rollout, usual).outputs
        kl = (own - log_probs_of(self.reference, rollout, usual).outputs).sum(1)
        return rollout, {"score": self._scores(rollout, every_row=True)[0], "kl": kl, "stopped": rollout.stopped}

    def penalised(self, scores: np.ndarray, stopped: np.ndarray) -> np.ndarray:
        instead = self.settings.scoring.unfinished_score
        return scores if instead is None else np.where(stopped, scores, instead)

    def _scores(self, rollout: Rollout, every_row: bool) -> tuple[np.ndarray, float]:
        """A reward model passes over the unfinished rows, unless `every_row`."""
        if isinstance(self.judge, RewardFunction):
            return self.judge(rollout), 0.0
        scores, rows = np.zeros(len(rollout.prompts)), np.flatnonzero(rollout.stopped | every_row)
        scores[rows], flops = scores_of(self.judge, rollout, rows)
        return scores, flops

    def _minibatches(self, rows: int, step: int) -> Iterator[list[int]]:
        flags, seed = self.settings.ppo, derive_seed(self.settings.run.seed, "minibatches", step)
        order, size = in_epochs(range(flags.ppo_epochs * rows), rows, seed), rows // flags.minibatches
        return (order[start : start + size] for start in range(0, len(order), size))
