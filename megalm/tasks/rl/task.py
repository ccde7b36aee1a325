"""What PPO and GRPO share on the ranks: the sampler, the rewards, the reference model and the evaluation."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from megalm.checkpoint.source import ModelSource
from megalm.config.flags import with_flags_set
from megalm.config.frozen import frozen_settings
from megalm.config.settings import Settings
from megalm.distributed.seeds import derive_seed
from megalm.inference.completions import completion_metrics
from megalm.inference.config import SamplingParams
from megalm.inference.forward import dp_rows
from megalm.metrics.samples import NAMES
from megalm.tasks.finetune.data import RowData
from megalm.tasks.finetune.task import Finetune
from megalm.tasks.rl.data import ModelPlan, ModelsT, Prompt, SettingsT, read_batch, weighted_sum
from megalm.tasks.rl.rewards.calling import TrainerState
from megalm.tasks.rl.rewards.scoring import Rewards, Scores, mean_of
from megalm.tasks.rl.rollout import Rollout, completion_log_probs, roll_out
from megalm.training.model import Model
from megalm.training.objective import Metrics, Objective
from megalm.training.reference import required
from megalm.training.run import Run
from megalm.training.start import State
from megalm.training.task import Split


class Evaluated(NamedTuple):
    """A batch of held-out prompts, with one completion each."""

    completions: list[np.ndarray]
    numbers: dict[str, np.ndarray]  # A number for each completion, by the name of the metric that is their mean.
    scores: Scores


class RLTask(Finetune[SettingsT, ModelsT]):
    """A subclass gives `train_step`, which is one rollout and the optimizer steps on it, and `divergence`."""

    has_reference = True
    prefers_trl = False  # Whether a reward function that fits both conventions gets TRL's further arguments.

    def __init__(
        self, run: Run[SettingsT, RowData[ModelsT]], state: State | None, objective: Objective | None = None
    ) -> None:
        super().__init__(run, state, objective)
        flags = run.settings.rollout
        self.plans = run.data.resources
        self.kl_coef = run.settings.scoring.kl_coef
        self.sampling = SamplingParams(
            flags.max_new_tokens,
            flags.temperature,
            stop_tokens=run.config.eos_token_ids,
            seed=run.settings.training.seed,
            batch_size=flags.rollout_batch_size,
        )
        self.samples_done = state["progress"]["samples"] if state else 0
        self.last_step = run.schedule(state["progress"]["step"] if state else 0, self.samples_done).last_step
        held_out = self.rows_to_complete()
        self.held_out = read_batch([arrays for _, arrays in held_out])
        self.held_out_sets = np.array([name for name, _ in held_out])
        self.references = [prompt.reference for prompt in self.held_out if prompt.reference is not None]
        self.has_rouge = self.plans.tokenizer is not None and len(self.references) == len(self.held_out)
        self.sets = list(self.data.evaluation) if len(self.data.evaluation) > 1 else []

    def setup(self, model: Model, checkpoint: ModelSource | None) -> None:
        super().setup(model, checkpoint)
        settings, plans, reward_model = self.settings, self.plans, None
        if plans.reward:
            empty = self.build_model(plans.reward, frozen_settings(settings), frozen=True)
            reward_model = self.load_weights(empty, plans.reward.folder)
        self.rewards = Rewards(settings, reward_model, plans.tokenizer, model, self.prefers_trl)
        self.reference = self.reference_model() if self.has_reference else None

    def build_model(self, plan: ModelPlan, settings: Settings, frozen: bool) -> Model:
        return Model(
            plan.config, with_flags_set(settings, pipeline_layers=plan.pipeline_layers), self.model.mesh, frozen
        )

    def prefetch(self, samples: range) -> None:
        """Nothing is prefetched, since a rollout needs the latest weights."""

    def prompts(self, samples: range) -> list[Prompt]:
        """The prompts of the step that is beginning."""
        self.samples_done = samples.stop
        return read_batch(self.rows(samples))

    def trainer_state(self, steps_done: int, samples_done: int) -> TrainerState:
        epoch = (samples_done - self.first_sample) / len(self.data.train) if self.data.train else 0.0
        return TrainerState(steps_done, self.last_step, epoch, self.model.mesh.dp.rank == 0)

    def score_batch(self, rollout: Rollout, state: TrainerState, evaluating: bool = False) -> Scores:
        """Scores a rollout that every rank holds whole."""
        count = len(rollout.prompts)
        rows = list(dp_rows(self.model.mesh, count))
        return self.rewards(rollout.select(rows), rows, count, state, evaluating)

    def penalised(self, scores: np.ndarray, stopped: np.ndarray) -> np.ndarray:
        penalty = self.settings.scoring.unfinished_score
        return scores if penalty is None else np.where(stopped, scores, penalty)

    def divergence(self, log_ratios: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        """Each completion's `kl`, from its tokens' log-probabilities less the reference model's, padded with zeros."""
        raise NotImplementedError

    def evaluate(self, split: Split, step: int) -> Metrics:
        if split != "valid" or not self.held_out:
            return {}
        size, state = self.settings.training.global_batch_size, self.trainer_state(step, self.samples_done)
        starts = range(0, len(self.held_out), size)
        batches = [self._evaluate_batch(self.held_out[start : start + size], start, state) for start in starts]
        completions = [tokens for batch in batches for tokens in batch.completions]
        rows = {name: np.concatenate([batch.numbers[name] for batch in batches]) for name in batches[0].numbers}
        rewards = self.penalised(rows["score"], rows["stopped"]) - self.kl_coef * rows.get("kl", 0)
        metrics = {"loss": -mean_of(rewards), **{name: mean_of(values) for name, values in rows.items()}}
        metrics["completion_length"] = float(np.mean([len(tokens) for tokens in completions]))
        for name in dict.fromkeys(name for batch in batches for name in batch.scores.logged):
            metrics[f"custom/{name}"] = mean_of(np.array([batch.scores.logged.get(name, np.nan) for batch in batches]))
        if tokenizer := self.plans.tokenizer:
            tokens, stops = [prompt.tokens for prompt in self.held_out], self.sampling.stop_tokens
            references = self.references if self.has_rouge else None
            table = self.settings.samples.table_path(step) if self.model.mesh.world.rank == 0 else None
            columns = {name: values.tolist() for name, values in rows.items() if name != "stopped"}
            columns |= _custom_columns(batches)
            metrics |= completion_metrics(tokenizer, tokens, completions, references, stops, table, columns)
        for name in self.sets:
            metrics |= {
                f"{metric}/{name}": mean_of(rows[metric][self.held_out_sets == name]) for metric in self._by_set
            }
        return metrics

    def evaluation_metric_names(self) -> list[str]:
        pooled = ["loss", *self._by_set, "stopped", "completion_length", *(NAMES if self.has_rouge else ())]
        by_set = [f"{metric}/{name}" for name in self.sets for metric in self._by_set]
        return [*pooled, *self._by_reward, *by_set]

    def position(self, samples: int) -> State:
        return super().position(samples) | {self.run.task: {"reward": self.plans.reward_identity}}

    def describe_rewards(self) -> str:
        scoring = self.settings.scoring
        penalty = scoring.unfinished_score
        line = f"reward: {weighted_sum(scoring.sources, scoring.weights)}"
        line += "" if penalty is None else f", or {penalty:g} in its place for a completion with no end token"
        if self.has_reference:
            line += f"; less {self.kl_coef:g} x the KL from {required(self.run.reference).folder}"
        return line

    def notices(self) -> list[str]:
        """Warnings, and a line for each fast path that failed for another model and not for the policy."""
        models = {"reward": self.rewards.model, "reference": self.reference, **self.other_models}
        failed = [(role, notice) for role, model in models.items() if model for notice in model.notices]
        return [
            *self.plans.lines,
            *(f"{role} model: {line}" for role, line in failed if line not in self.model.notices),
        ]

    @property
    def _by_set(self) -> list[str]:
        """The metrics that each of several evaluation sets also gets."""
        return ["score", "kl"] if self.has_reference else ["score"]

    @property
    def _by_reward(self) -> dict[str, str]:
        """If there are several rewards, each one's name by that of its metric."""
        names = self.settings.scoring.reward_names
        return {f"rewards/{name}/mean": name for name in names if len(names) > 1}

    def _evaluate_batch(self, prompts: Sequence[Prompt], first: int, state: TrainerState) -> Evaluated:
        """The KL divergence is measured at the training temperature."""
        train_temperature = self.sampling.temperature
        temperature = self.settings.samples.eval_temperature or train_temperature
        seed = derive_seed(self.sampling.seed, "evaluation")
        sampling = replace(self.sampling, temperature=temperature, seed=seed, num_samples=1)
        rollout = roll_out(self.model, prompts, range(first, first + len(prompts)), sampling)
        scores = self.score_batch(rollout, state, evaluating=True)
        numbers = {"score": scores.total}
        if self.reference:
            log_probs = rollout.log_probs
            if temperature != train_temperature:
                log_probs = completion_log_probs(self.model, rollout, train_temperature).outputs
            reference = completion_log_probs(self.reference, rollout, train_temperature).outputs
            numbers["kl"] = self.divergence(log_probs - reference, rollout.lengths)
        numbers["stopped"] = rollout.stopped.astype(float)
        numbers |= {metric: scores.by_reward[name] for metric, name in self._by_reward.items()}
        return Evaluated(rollout.completions, numbers, scores)


def _custom_columns(batches: Sequence[Evaluated]) -> dict[str, list]:
    """What the reward functions gave to `log_extra`, for the table of samples."""
    columns: dict[str, list] = {}
    for name in dict.fromkeys(name for batch in batches for name in batch.scores.columns):
        cells = (batch.scores.columns.get(name, [None] * len(batch.completions)) for batch in batches)
        columns[f"custom/{name}"] = [cell for part in cells for cell in part]
    return columns
