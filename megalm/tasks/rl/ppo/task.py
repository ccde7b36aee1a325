"""PPO as a task: a step is a rollout and its epochs, and a checkpoint holds the value model too."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from megalm.checkpoint.format import open_step
from megalm.checkpoint.load import open_model
from megalm.checkpoint.recovery import verify_checksums
from megalm.checkpoint.source import ModelSource
from megalm.config.flags import with_flags_set
from megalm.data.batch import to_device
from megalm.data.rows.dataset import in_epochs
from megalm.distributed.seeds import derive_seed
from megalm.inference.completions import completion_figures
from megalm.inference.config import SamplingParams
from megalm.metrics.samples import NAMES
from megalm.models.spec import parameter_count
from megalm.tasks.finetune.task import OnRows
from megalm.tasks.rl.ppo.config import PpoSettings, frozen_settings
from megalm.tasks.rl.ppo.data import VALUE, ModelPlan, PPOModels, Prompt, prompt_of
from megalm.tasks.rl.ppo.loss import Advantages, PolicyLoss, ValueLoss, adapted, targets_of
from megalm.tasks.rl.rollout import RewardFunction, Rollout, dealt, log_probs_of, roll_out, scores_of, values_of
from megalm.training.model import Model, warm_start
from megalm.training.run import Run
from megalm.training.step import train_step
from megalm.training.task import Objective, Outcome, StepOutput, Sums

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
        # Sampling costs what the reference's pass does, and a forward pass a third of a training one.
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


class PPO(OnRows):
    """It is its own Update, once `update` has built the other models."""

    def __init__(self, job: Run, state: dict[str, Any] | None) -> None:
        super().__init__(job, state)
        self.job, scoring = job, job.settings.scoring
        self.cast: PPOModels = job.ready
        self.sums = {
            **PolicyLoss.sums,
            **ValueLoss.sums,
            "first": len(PolicyLoss.sums),
            "rollout": len(ROLLOUT_METRICS),
        }
        self.kl_coef = scoring.kl_coef
        if state and scoring.kl_target and state["settings"]["kl_coef"] == scoring.kl_coef:
            self.kl_coef = state["data"]["ppo"]["kl_coef"]
        self.held_out = [(name, prompt_of(arrays)) for name, arrays in self.sampled_rows()]
        self.references = [prompt.reference for _, prompt in self.held_out if prompt.reference is not None]
        self.has_rouge = self.cast.tokenizer is not None and len(self.references) == len(self.held_out)
        self.sets = list(self.splits.evaluation) if len(self.splits.evaluation) > 1 else []
        self.measures = ["loss", "score", "kl", "stopped", "completion_length", *NAMES * self.has_rouge]
        self.measures += [f"{metric}/{name}" for name in self.sets for metric in ("score", "kl")]

    def update(self, model: Model, resumed: ModelSource | None) -> "PPO":
        self.models = Models(self.job, model, resumed)
        self.others: Mapping[str, Model] = {VALUE: self.models.value}
        return self

    def take(self, samples: range, following: range, step: int, lr: float, loss_scale: float) -> StepOutput:
        prompts = [prompt_of(arrays) for arrays in self.rows(samples)]
        experience = self.models.experience(prompts, samples, self.kl_coef)
        self.kl_coef = adapted(self.kl_coef, experience.metrics["kl"], len(samples), self.settings.scoring)
        return self.models.learn(experience, step, lr, loss_scale)

    def metrics(self, sums: Sums, evaluating: bool = False) -> dict[str, Any]:
        policy, value = self.models.losses
        found = policy.metrics(sums) | value.metrics(sums)
        found |= dict(zip(ROLLOUT_METRICS, sums["rollout"].tolist(), strict=True))
        first = dict(zip(policy.sums, sums["first"].tolist(), strict=True))
        return {
            "loss": found["policy_loss"] + self.settings.ppo.value_coef * found["value_loss"],
            **found,
            "token_entropy": found["entropy"] / found["completion_length"],
            "sampler_gap": (first["squares"] / first["actions"]) ** 0.5,
        }

    def evaluate(self, split: str, step: int) -> dict[str, Any]:
        if split != "valid" or not self.held_out:
            return {}
        names, prompts = zip(*self.held_out, strict=True)
        size, models = self.settings.run.global_batch_size, self.models
        trials = [models.trial(prompts[start : start + size], start) for start in range(0, len(prompts), size)]
        completions = [tokens for rollout, _ in trials for tokens in rollout.completions]
        rows = {name: np.concatenate([found[name] for _, found in trials]).astype(float) for name in trials[0][1]}
        rewards = models.penalised(rows["score"], rows["stopped"]) - self.kl_coef * rows["kl"]
        metrics = {"loss": -rewards.mean(), **{name: values.mean() for name, values in rows.items()}}
        metrics["completion_length"] = np.mean([len(tokens) for tokens in completions])
        if self.cast.tokenizer:
            metrics |= completion_figures(
                self.cast.tokenizer,
                [prompt.tokens for prompt in prompts],
                completions,
                self.references if self.has_rouge else None,
                models.sampling.stop_tokens,
                self.samples_table(step) if models.mesh.world.rank == 0 else None,
                {name: rows[name].tolist() for name in ("score", "kl")},
            )
        for name in self.sets:
            metrics |= {f"{metric}/{name}": rows[metric][np.array(names) == name].mean() for metric in ("score", "kl")}
        return {f"eval_{name}": float(value) for name, value in metrics.items()}

    def position(self, samples: int) -> dict[str, Any]:
        return super().position(samples) | {"ppo": {**self.cast.known, "kl_coef": self.kl_coef}}

    def describe(self, samples: int) -> list[str]:
        flags, scoring, instead = self.settings.ppo, self.settings.scoring, self.settings.scoring.unfinished_score
        reward = f"reward: {scoring.reward_model or scoring.reward_function}"
        reward += "" if instead is None else f", or {instead:g} in its place for a completion with no end token"
        return [
            *super().describe(samples),
            f"{reward}; less {self.kl_coef:g} x the KL from {self.cast.reference.folder}",
            f"update: up to {flags.max_new_tokens} tokens at temperature {flags.temperature:g}, then "
            f"{flags.ppo_epochs} x {flags.minibatches} optimizer steps, with a value model of "
            f"{parameter_count(self.cast.value.config):,} parameters",
            *self.cast.lines,
            *["warning: --missing-eos-penalty is the score itself, and is usually negative."] * ((instead or 0) > 0),
        ]

    def close(self) -> None:
        """Nothing reads ahead: an update's rows wait for the last one's weights."""
