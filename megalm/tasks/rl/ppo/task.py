"""The PPO task. A training step is one rollout and its PPO epochs. Checkpoints also hold the value model."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from megalm.checkpoint.format import open_step
from megalm.checkpoint.source import ModelSource
from megalm.config.flags import with_flags_set
from megalm.config.frozen import frozen_settings
from megalm.data.batch import to_device
from megalm.data.example import Example
from megalm.data.rows.dataset import in_epochs
from megalm.distributed.seeds import derive_seed
from megalm.inference.completions import completion_metrics
from megalm.inference.config import SamplingParams
from megalm.metrics.samples import NAMES
from megalm.models.spec import parameter_count
from megalm.tasks.finetune.data import RowData
from megalm.tasks.finetune.task import Finetune
from megalm.tasks.rl.ppo.config import PpoSettings
from megalm.tasks.rl.ppo.data import VALUE, ModelPlan, PPOModels, read_prompt
from megalm.tasks.rl.ppo.loss import Advantages, PolicyLoss, ValueLoss, adapt_kl_coef, compute_advantages, value_example
from megalm.tasks.rl.rewards import Prompt, RewardFunction
from megalm.tasks.rl.rollout import Rollout, completion_log_probs, model_outputs, policy_example, roll_out, score_rows
from megalm.training.loader import load_examples
from megalm.training.model import Model
from megalm.training.objective import Metrics, Objective, Sums
from megalm.training.run import Run
from megalm.training.start import State
from megalm.training.step import Outcome, train_step
from megalm.training.task import Split, StepOutput

ROLLOUT_METRICS = ("score", "kl", "kl_coef", "kl_reward", "reward", "entropy", "completion_length", "stopped")


class Experience(NamedTuple):
    """A rollout with its values, advantages and returns."""

    rollout: Rollout
    values: np.ndarray
    targets: Advantages
    metrics: dict[str, float]  # The rollout's metrics, by the names in ROLLOUT_METRICS.
    flops: float


class Models:
    """The policy, reference, reward and value models. All ranks build them, and call each method, together."""

    def __init__(self, task: "PPO", checkpoint: ModelSource | None) -> None:
        run, settings, plans = task.run, task.settings, task.plans
        self.settings = settings
        self.policy = task.model
        self.mesh = task.model.mesh
        flags, frozen = settings.ppo, frozen_settings(settings)
        stops, seed = run.config.eos_token_ids, settings.training.seed
        self.sampling = SamplingParams(
            flags.max_new_tokens, flags.temperature, stop_tokens=stops, seed=seed, batch_size=flags.rollout_batch_size
        )
        self.reward: Model | RewardFunction
        if plans.reward:
            self.reward = task.load_weights(self._model(plans.reward, frozen, frozen=True), plans.reward.folder)
        else:
            assert plans.tokenizer and settings.scoring.reward_function
            self.reward = RewardFunction(settings.scoring.reward_function, plans.tokenizer, stops, self.mesh)
            self.reward([], [])  # Imports the function, so that a broken module fails before the first rollout.
        self.reference = task.reference_model()
        self.value = self._model(plans.value, settings, frozen=settings.training.skip_train)
        if checkpoint:
            self.value.load(open_step(checkpoint.folder, VALUE), moments=True)
        else:
            task.load_weights(self.value, plans.value.folder, () if plans.reward else run.vocabulary.added)
        self.losses: Sequence[Objective] = PolicyLoss(flags), ValueLoss(flags, plans.value.config.score_offset)

    def _model(self, plan: ModelPlan, settings: PpoSettings, frozen: bool) -> Model:
        return Model(plan.config, with_flags_set(settings, pipeline_layers=plan.pipeline_layers), self.mesh, frozen)

    def notices(self) -> list[str]:
        """A line for each fast path that failed for another model, and not for the policy."""
        models = {"reward": self.reward, "reference": self.reference, "value": self.value}
        return [
            f"{role} model: {notice}"
            for role, model in models.items()
            if isinstance(model, Model)
            for notice in model.notices
            if notice not in self.policy.notices
        ]

    def experience(self, prompts: Sequence[Prompt], sample_ids: Sequence[int], kl_coef: float) -> Experience:
        rollout = roll_out(self.policy, prompts, sample_ids, self.sampling)
        reference = completion_log_probs(self.reference, rollout, self.sampling.temperature)
        examples = [value_example(rollout, row) for row in range(len(prompts))]
        values = model_outputs(self.value, examples, self.sampling.max_new_tokens)
        scores, flops = score_rows(self.reward, rollout, self.settings.scoring.unfinished_score is None)
        scores = self.penalised(scores, rollout.stopped)
        kl = rollout.log_probs - reference.outputs
        targets = compute_advantages(rollout.lengths, scores, kl, values.outputs, kl_coef, self.settings)
        per_row = {"score": scores, "kl": kl.sum(1), "kl_coef": kl_coef, "kl_reward": -kl_coef * kl.sum(1)}
        per_row |= {"reward": scores + per_row["kl_reward"], "entropy": -rollout.log_probs.sum(1)}
        per_row |= {"completion_length": rollout.lengths, "stopped": rollout.stopped}
        metrics = {name: float(np.mean(per_row[name])) for name in ROLLOUT_METRICS}
        # Sampling counts as a second reference pass. A forward pass is a third of a training pass's FLOPs.
        return Experience(rollout, values.outputs, targets, metrics, (2 * reference.flops + values.flops + flops) / 3)

    def learn(self, experience: Experience, step: int, lr: float, loss_scale: float) -> StepOutput:
        """Runs the PPO epochs on a rollout. The metric sums are concatenated in the order of `PPO.sums`."""
        rollout, targets, flops = experience.rollout, experience.targets, experience.flops
        for_policy = {"log_probs": rollout.log_probs, "advantages": targets.advantages}
        for_value = {"values": experience.values, "returns": targets.returns}
        examples: list[Callable[[int], Example]] = [
            partial(build, rollout, **{name: array.astype(np.float32) for name, array in arrays.items()})
            for build, arrays in ((policy_example, for_policy), (value_example, for_value))
        ]
        outcomes: list[Outcome] = []
        for rows in self._minibatches(len(rollout.prompts), step):
            for model, loss, example in zip((self.policy, self.value), self.losses, examples, strict=True):
                load = load_examples(model, loss, [example(row) for row in rows])
                outcomes.append(train_step(model, loss, load.batches, load.totals, step, lr, loss_scale))
                flops += load.flops
        totals = [torch.stack([outcome.sums for outcome in outcomes[first::2]]).sum(0) for first in (0, 1)]
        rollout_sums = np.array(list(experience.metrics.values())) * (self.mesh.world.rank == 0)
        sums = torch.cat([*totals, outcomes[0].sums, to_device(rollout_sums, self.mesh.device)])
        norm = torch.stack([outcome.grad_norm for outcome in outcomes]).view(-1, 2).norm(dim=1).mean()
        tokens = sum(len(prompt.tokens) for prompt in rollout.prompts) + int(rollout.lengths.sum())
        return StepOutput(Outcome(sums, norm, outcomes[-2].router_sums), tokens, flops)

    def evaluate(self, prompts: Sequence[Prompt], first: int) -> tuple[Rollout, dict[str, Any]]:
        """Samples completions for evaluation, with each one's score and its KL at the training temperature."""
        train_temperature = self.sampling.temperature
        temperature = self.settings.samples.eval_temperature or train_temperature
        sampling = replace(self.sampling, temperature=temperature, seed=derive_seed(self.sampling.seed, "evaluation"))
        rollout = roll_out(self.policy, prompts, range(first, first + len(prompts)), sampling)
        log_probs = rollout.log_probs
        if temperature != train_temperature:
            log_probs = completion_log_probs(self.policy, rollout, train_temperature).outputs
        kl = (log_probs - completion_log_probs(self.reference, rollout, train_temperature).outputs).sum(1)
        scores, _ = score_rows(self.reward, rollout, include_unfinished=True)
        return rollout, {"score": scores, "kl": kl, "stopped": rollout.stopped}

    def penalised(self, scores: np.ndarray, stopped: np.ndarray) -> np.ndarray:
        penalty = self.settings.scoring.unfinished_score
        return scores if penalty is None else np.where(stopped, scores, penalty)

    def _minibatches(self, rows: int, step: int) -> Iterator[list[int]]:
        flags, seed = self.settings.ppo, derive_seed(self.settings.training.seed, "minibatches", step)
        order, size = in_epochs(range(flags.ppo_epochs * rows), rows, seed), rows // flags.minibatches
        return (order[start : start + size] for start in range(0, len(order), size))


class PPO(Finetune[PpoSettings, PPOModels]):
    def __init__(self, run: Run[PpoSettings, RowData[PPOModels]], state: State | None) -> None:
        super().__init__(run, state)
        scoring = run.settings.scoring
        self.plans = run.data.resources
        self.sums = {**PolicyLoss.sums, **ValueLoss.sums}
        self.sums |= {"first": len(PolicyLoss.sums), "rollout": len(ROLLOUT_METRICS)}
        self.kl_coef = scoring.kl_coef
        if state and scoring.kl_target and state["settings"]["kl_coef"] == scoring.kl_coef:
            self.kl_coef = state["data"]["ppo"]["kl_coef"]
        self.held_out = [(name, read_prompt(arrays)) for name, arrays in self.rows_to_complete()]
        self.references = [prompt.reference for _, prompt in self.held_out if prompt.reference is not None]
        self.has_rouge = self.plans.tokenizer is not None and len(self.references) == len(self.held_out)
        self.sets = list(self.data.evaluation) if len(self.data.evaluation) > 1 else []

    def setup(self, model: Model, checkpoint: ModelSource | None) -> None:
        super().setup(model, checkpoint)
        self.models = Models(self, checkpoint)
        self.other_models[VALUE] = self.models.value

    def prefetch(self, samples: range) -> None:
        """Nothing is prefetched, since a rollout needs the latest weights."""

    def train_step(self, samples: range, next_samples: range, step: int, lr: float, loss_scale: float) -> StepOutput:
        """One rollout and its PPO epochs."""
        prompts = [read_prompt(arrays) for arrays in self.rows(samples)]
        experience = self.models.experience(prompts, samples, self.kl_coef)
        self.kl_coef = adapt_kl_coef(self.kl_coef, experience.metrics["kl"], len(samples), self.settings.scoring)
        return self.models.learn(experience, step, lr, loss_scale)

    def metrics(self, sums: Sums, evaluating: bool = False) -> Metrics:
        policy, value = self.models.losses
        metrics = policy.metrics(sums) | value.metrics(sums)
        metrics |= dict(zip(ROLLOUT_METRICS, sums["rollout"].tolist(), strict=True))
        first = dict(zip(policy.sums, sums["first"].tolist(), strict=True))
        return {
            "loss": metrics["policy_loss"] + self.settings.ppo.value_coef * metrics["value_loss"],
            **metrics,
            "token_entropy": metrics["entropy"] / metrics["completion_length"],
            "sampler_gap": (first["squares"] / first["actions"]) ** 0.5,
        }

    def evaluate(self, split: Split, step: int) -> Metrics:
        if split != "valid" or not self.held_out:
            return {}
        names, prompts = zip(*self.held_out, strict=True)
        size, models = self.settings.training.global_batch_size, self.models
        batches = [models.evaluate(prompts[start : start + size], start) for start in range(0, len(prompts), size)]
        completions = [tokens for rollout, _ in batches for tokens in rollout.completions]
        rows = {name: np.concatenate([part[name] for _, part in batches]).astype(float) for name in batches[0][1]}
        rewards = models.penalised(rows["score"], rows["stopped"]) - self.kl_coef * rows["kl"]
        metrics = {"loss": -rewards.mean(), **{name: values.mean() for name, values in rows.items()}}
        metrics["completion_length"] = np.mean([len(tokens) for tokens in completions])
        if tokenizer := self.plans.tokenizer:
            tokens, stops = [prompt.tokens for prompt in prompts], models.sampling.stop_tokens
            references = self.references if self.has_rouge else None
            table = self.settings.samples.table_path(step) if models.mesh.world.rank == 0 else None
            columns = {name: rows[name].tolist() for name in ("score", "kl")}
            metrics |= completion_metrics(tokenizer, tokens, completions, references, stops, table, columns)
        for name in self.sets:
            metrics |= {f"{metric}/{name}": rows[metric][np.array(names) == name].mean() for metric in ("score", "kl")}
        return {name: float(value) for name, value in metrics.items()}

    def evaluation_metric_names(self) -> list[str]:
        pooled = ["loss", "score", "kl", "stopped", "completion_length", *(NAMES if self.has_rouge else ())]
        return pooled + [f"{metric}/{name}" for name in self.sets for metric in ("score", "kl")]

    def position(self, samples: int) -> State:
        return super().position(samples) | {"ppo": {**self.plans.identities, "kl_coef": self.kl_coef}}

    def describe(self, samples: int) -> list[str]:
        flags, scoring = self.settings.ppo, self.settings.scoring
        penalty = scoring.unfinished_score
        reward = f"reward: {scoring.reward_model or scoring.reward_function}"
        reward += "" if penalty is None else f", or {penalty:g} in its place for a completion with no end token"
        return [
            *super().describe(samples),
            f"{reward}; less {self.kl_coef:g} x the KL from {self.plans.reference.folder}",
            f"update: up to {flags.max_new_tokens} tokens at temperature {flags.temperature:g}, then "
            f"{flags.ppo_epochs} x {flags.minibatches} optimizer steps, with a value model of "
            f"{parameter_count(self.plans.value.config):,} parameters",
            *self.plans.lines,
            *self.models.notices(),
        ]
