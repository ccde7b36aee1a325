"""Scores the benchmarks on the ranks. Rank 0 alone runs lm-evaluation-harness, and the others follow its requests."""

import math
from collections.abc import Sequence
from statistics import mean, stdev
from typing import Any, NamedTuple

import numpy as np

from megalm.distributed.host import on_rank_zero, wait_for_rank_zero
from megalm.distributed.mesh import Mesh
from megalm.errors import UserError
from megalm.inference.completions import complete
from megalm.inference.config import SamplingParams
from megalm.inference.likelihood import likelihoods
from megalm.inference.stop_strings import StopStrings
from megalm.tasks.evaluate.choices import METRICS
from megalm.tasks.evaluate.data import Benchmarks
from megalm.training.loop import Callback, Trainer
from megalm.training.model import Model
from megalm.training.objective import Metrics
from megalm.training.run import Run

DONE, FAILED = "done", "failed"


class Scores(NamedTuple):
    metrics: Metrics  # Named METRIC/SET.
    standard_errors: Metrics  # Under their metrics' names. Only rank 0 has the harness's.
    rows: list[dict[str, Any]]  # The lines of --output. Only rank 0 has the harness's.


class _ModelFailure(BaseException):
    """Carries an error that all ranks have raised past the harness's handlers."""


class Scorer:
    """All ranks create it, and call its methods, together."""

    def __init__(self, benchmarks: Benchmarks, mesh: Mesh) -> None:
        """Loads the harness's tasks, and downloads their data."""
        self.benchmarks = benchmarks
        self.host = mesh.host
        self.metric_names = [f"{metric}/{name}" for name in benchmarks.questions for metric in METRICS]
        if benchmarks.flags.eval_tasks:
            names = wait_for_rank_zero(self.host, self._load_harness)
            if shared := {name.partition("/")[2] for name in set(names) & set(self.metric_names)}:
                raise UserError(f"{min(shared)} names a task and a file. Give the one in --eval-choices a NAME=.")
            self.metric_names += names

    def _load_harness(self) -> list[str]:
        from megalm.tasks.evaluate.harness import Harness

        self.harness = Harness(self.benchmarks.flags, self.benchmarks.prompting)
        return self.harness.metric_names()

    def score(self, model: Model, keep_rows: bool = False, standard_errors: bool = False) -> Scores:
        scores = Scores({}, {}, [])
        for name, questions in self.benchmarks.questions.items():
            pairs = [(question.context, tokens) for question in questions for tokens in question.continuations]
            found = (total for total, _ in self._likelihoods(model, pairs))
            rows = [question.outcome([next(found) for _ in question.continuations]) for question in questions]
            for metric in METRICS:
                values = [row[metric] for row in rows]
                scores.metrics[f"{metric}/{name}"] = float(mean(values))
                if standard_errors and len(values) > 1:
                    scores.standard_errors[f"{metric}/{name}"] = stdev(values) / math.sqrt(len(values))
            scores.rows.extend({"set": name, **row} for row in rows if keep_rows)
        if self.benchmarks.flags.eval_tasks:
            kind, result = (
                self._follow(model) if self.host.rank else self._lead(model, scores, keep_rows, standard_errors)
            )
            if kind == FAILED:
                raise UserError(result)
            scores.metrics.update(result)
        return scores

    def _lead(self, model: Model, scores: Scores, keep_rows: bool, standard_errors: bool) -> tuple[str, Any]:
        def ask(kind: str, *arguments: Any) -> Any:
            try:
                return self._answer(model, *on_rank_zero(self.host, lambda: (kind, arguments)))
            except Exception as error:
                raise _ModelFailure(error) from None

        try:
            found = self.harness.evaluate(ask, keep_rows, standard_errors)
            scores.standard_errors.update(found.standard_errors)
            scores.rows.extend(found.rows)
            ending: tuple[str, Any] = DONE, found.metrics
        except UserError as error:
            ending = FAILED, str(error)
        except _ModelFailure as failure:
            raise failure.args[0] from None
        return on_rank_zero(self.host, lambda: ending)

    def _follow(self, model: Model) -> tuple[str, Any]:
        while (request := on_rank_zero(self.host, lambda: None))[0] not in (DONE, FAILED):
            self._answer(model, *request)
        return request

    def _answer(self, model: Model, kind: str, arguments: Sequence[Any]) -> Any:
        return self._generate(model, *arguments) if kind == "generate" else self._likelihoods(model, *arguments)

    def _likelihoods(self, model: Model, pairs: Sequence[Any]) -> Sequence[tuple[float, bool]]:
        return likelihoods(model, pairs, self.benchmarks.prompting.max_length, self.benchmarks.micro_batch_tokens)

    def _generate(
        self, model: Model, prompts: Sequence[list[int]], until: list[str], sampling: dict[str, Any]
    ) -> list[list[int]]:
        """Each completion's tokens, through the one that completes a text in `until`."""
        prompting = self.benchmarks.prompting
        stops = StopStrings(until, prompting.tokenizer, prompting.stops)
        params = SamplingParams(**sampling, stop_tokens=prompting.stops, batch_size=self.benchmarks.batch_size)
        arrays = [np.array(prompt) for prompt in prompts]
        completions = complete(model, arrays, range(len(arrays)), params, stops.reached if until else None)
        return [stops.cut(prompt, done.tokens)[0].tolist() for prompt, done in zip(arrays, completions, strict=True)]


class ScoreBenchmarks(Callback):
    """Adds the benchmarks' scores to each evaluation of a training run."""

    def __init__(self, run: Run, mesh: Mesh, benchmarks: Benchmarks) -> None:
        self.scorer = Scorer(benchmarks, mesh)
        self.evaluation_metric_names = self.scorer.metric_names

    def evaluation_metrics(self, trainer: Trainer, so_far: Metrics) -> Metrics:
        return self.scorer.score(trainer.task.model).metrics
