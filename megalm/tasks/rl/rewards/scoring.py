"""Scores completions with every reward. All ranks call this together, each with its DP rank's completions."""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from megalm.distributed.host import raise_on_all_ranks
from megalm.errors import ResumableError, UserError
from megalm.inference.completions import completion_text
from megalm.inference.forward import gather_rows, is_output_rank
from megalm.tasks.rl.config import RLSettings
from megalm.tasks.rl.rewards.calling import Inputs, TrainerState
from megalm.tasks.rl.rewards.functions import RewardFunctions
from megalm.tasks.rl.rollout import Rollout, gather_table, own_outputs, scalar_head_example
from megalm.tokenizer.load import Tokenizer
from megalm.training.model import Model


class Scores(NamedTuple):
    """The whole batch's scores, on every rank. NaN stands for no score."""

    total: np.ndarray  # The weighted sum of the rewards that gave a score.
    by_reward: dict[str, np.ndarray]
    logged: dict[str, float]  # The means of what the functions gave to `log_metric`.
    columns: dict[str, list[Any]]  # What they gave to `log_extra`. It is kept only in evaluations.
    flops: float  # What a forward and backward pass of the reward model over the same rows would cost.

    def metrics(self) -> dict[str, float]:
        metrics = {f"custom/{name}": value for name, value in self.logged.items()}
        for name, scores in self.by_reward.items():
            metrics |= {f"rewards/{name}/mean": mean_of(scores), f"rewards/{name}/std": std_of(scores)}
        return metrics


def mean_of(scores: np.ndarray) -> float:
    """The mean of the scores that are not NaN, or NaN if there are none."""
    return float(np.nanmean(scores)) if np.isfinite(scores).any() else np.nan


def std_of(scores: np.ndarray) -> float:
    """The sample standard deviation of the scores that are not NaN, or 0 if there are fewer than two."""
    return float(np.nanstd(scores, ddof=1)) if np.isfinite(scores).sum() > 1 else 0.0


class Rewards:
    """One rank of each model replica calls the functions. If one of them fails, all ranks raise a ResumableError."""

    def __init__(
        self, settings: RLSettings, model: Model | None, tokenizer: Tokenizer | None, policy: Model, prefer_trl: bool
    ) -> None:
        self.flags = flags = settings.scoring
        self.model = model
        self.tokenizer = tokenizer
        self.stops = policy.config.eos_token_ids
        self.mesh = mesh = policy.mesh
        self.functions: RewardFunctions | None = None

        def load() -> None:
            if flags.reward_function and is_output_rank(mesh):
                self.functions = RewardFunctions(flags.reward_function, settings.reward_timeout_minutes, prefer_trl)

        raise_on_all_ranks(mesh, load)

    def __call__(
        self, rollout: Rollout, rows: Sequence[int], count: int, state: TrainerState, evaluating: bool = False
    ) -> Scores:
        """`rollout` has this DP rank's completions, which are these `rows` of a batch of `count`.

        In training, the reward model skips a completion whose score --missing-eos-penalty will replace.
        """
        names = self.flags.reward_names
        own = np.zeros((len(rows), len(names) + 1))  # The last column has the reward model's FLOPs.
        logged: dict[str, float] = {}
        columns: dict[str, list[Any]] = {}
        if functions := self.flags.reward_function:
            own[:, : len(functions)], notes = self._call_functions(rollout, state)
            logged, columns = self._gather_notes(notes, rows, count, evaluating)
        if self.model:
            wanted = rollout.stopped | (evaluating or self.flags.unfinished_score is None)
            own[:, -2:] = self._run_model(self.model, rollout, np.flatnonzero(wanted))
        table = gather_table(self.mesh, own, rows, count)
        scores, flops = table[:, :-1], float(table[:, -1].sum())
        total = np.where(np.isnan(scores).all(1), np.nan, np.nansum(scores * self.flags.weights, axis=1))
        return Scores(total, dict(zip(names, scores.T, strict=True)), logged, columns, flops)

    def _run_model(self, model: Model, rollout: Rollout, wanted: np.ndarray) -> np.ndarray:
        """Each completion's score, and its FLOPs. Equal texts are scored once, so rounding cannot rank them."""
        rows_by_text: dict[bytes, list[int]] = {}
        examples = []
        for row in wanted.tolist():
            prompt = rollout.prompts[row]
            suffix = np.array(prompt.chat_suffix if rollout.stopped[row] else [], np.int64)
            text = np.concatenate([prompt.tokens, rollout.completions[row], suffix])
            if text.tobytes() not in rows_by_text:
                examples.append(scalar_head_example(text, 1))
            rows_by_text.setdefault(text.tobytes(), []).append(row)
        results = np.tile([np.nan, 0.0], (len(rollout.prompts), 1))
        for rows, example, output in zip(rows_by_text.values(), examples, own_outputs(model, examples), strict=True):
            results[rows, 0] = output[0]
            results[rows[0], 1] = model.spec.flops([len(example.tokens)], 0)

        def check() -> None:
            if not np.isfinite(results[wanted]).all():
                raise UserError("the reward model's scores are not finite. If it overflows, add --frozen-dtype fp32.")

        raise_on_all_ranks(self.mesh, check, ResumableError)
        return results

    def _call_functions(self, rollout: Rollout, state: TrainerState) -> tuple[np.ndarray, "_Notes"]:
        scores = np.zeros((len(rollout.prompts), len(self.flags.reward_function or ())))
        notes = _Notes(len(scores))

        def score() -> None:
            if self.functions and len(scores):
                extras = {"trainer_state": state, "log_metric": notes.log_metric, "log_extra": notes.log_extra}
                scores[:] = self.functions(self._inputs(rollout, extras))

        raise_on_all_ranks(self.mesh, score, ResumableError)
        return scores, notes

    def _inputs(self, rollout: Rollout, extras: Mapping[str, Any]) -> Inputs:
        tokenizer, prompts = self.tokenizer, rollout.prompts
        assert tokenizer
        special = [tokenizer.vocabulary[token] for token in tokenizer.special_tokens()]
        texts, plain_texts = [], []
        for prompt, tokens in zip(prompts, rollout.completions, strict=True):
            texts.append(completion_text(tokenizer, prompt.tokens, tokens, self.stops))
            kept = tokens[~np.isin(tokens, special) | np.isin(tokens, self.stops)]
            same = len(kept) == len(tokens)
            plain_texts.append(texts[-1] if same else completion_text(tokenizer, prompt.tokens, kept, self.stops))
        columns = {name: [each.columns[name] for each in prompts] for name in prompts[0].columns}
        extras = {"completion_ids": [tokens.tolist() for tokens in rollout.completions], **extras}
        return Inputs([prompt.original for prompt in prompts], texts, plain_texts, columns, extras)

    def _gather_notes(
        self, notes: "_Notes", rows: Sequence[int], count: int, with_columns: bool
    ) -> tuple[dict[str, float], dict[str, list[Any]]]:
        """The DP ranks' notes travel as the bytes of a JSON text, since only they know the names."""
        columns = {name: [*zip(rows, values, strict=True)] for name, values in notes.columns.items() if with_columns}
        text = json.dumps([notes.metrics, columns], default=str) if notes.metrics or columns else ""
        texts = gather_rows(self.mesh, {self.mesh.dp.rank: np.frombuffer(text.encode(), np.uint8)}, self.mesh.dp.size)
        metrics: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        whole: dict[str, list[Any]] = defaultdict(lambda: [None] * count)
        for their_metrics, their_columns in (
            json.loads(each.astype(np.uint8).tobytes()) for each in texts if len(each)
        ):
            for name, sum_and_count in their_metrics.items():
                metrics[name] += sum_and_count
            for name, cells in their_columns.items():
                for row, value in cells:
                    whole[name][row] = value
        return {name: float(total / number) for name, (total, number) in sorted(metrics.items())}, dict(whole)


class _Notes:
    """Collects what the functions give to TRL's `log_metric` and `log_extra`."""

    def __init__(self, rows: int) -> None:
        self.rows = rows
        self.metrics: dict[str, tuple[float, int]] = {}  # The sum of each metric's values, and their number.
        self.columns: dict[str, list[Any]] = {}

    def log_metric(self, name: str, value: float) -> None:
        total, number = self.metrics.get(str(name), (0.0, 0))
        self.metrics[str(name)] = total + float(value), number + 1

    def log_extra(self, column: str, values: Sequence[Any]) -> None:
        if len(values) != self.rows:
            raise ValueError(f"log_extra got {len(values)} values of {column!r} for {self.rows} completions")
        self.columns[str(column)] = list(values)
