"""PPO as a task of the one training loop: a step is a rollout and its epochs, and a save holds the value model too."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from megalm.checkpoint.base import ModelSource
from megalm.engine.job import Run
from megalm.engine.model import Model
from megalm.engine.task import Sums
from megalm.engine.update import StepOutput
from megalm.layout.shards import parameter_count
from megalm.report.rouge import NAMES
from megalm.tasks.finetune import OnRows
from megalm.tasks.generation import completion_figures
from megalm.tasks.ppo_job import VALUE, PPOModels
from megalm.tasks.ppo_losses import PolicyLoss, ValueLoss
from megalm.tasks.ppo_maths import adapted
from megalm.tasks.ppo_rows import prompt_of
from megalm.tasks.ppo_update import ROLLOUT_METRICS, Models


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
