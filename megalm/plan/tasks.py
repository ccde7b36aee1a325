"""What a step of each fine-tuning task runs, as phases. Every text is taken to have --seq-length tokens."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from megalm.checkpoint.load import open_model
from megalm.config.frozen import frozen_settings
from megalm.config.settings import Settings
from megalm.config.validation import check_backend
from megalm.models.config import ModelConfig
from megalm.plan.candidate import ExampleShape, Phase, Problem
from megalm.tasks.dpo.config import DpoSettings
from megalm.tasks.rl.config import RLSettings
from megalm.tasks.rl.data import check_reward_model, check_room, check_scorer_layout
from megalm.tasks.rl.grpo.config import GrpoSettings
from megalm.tasks.rl.ppo.config import PpoSettings
from megalm.tasks.rl.ppo.data import check_value_heads
from megalm.training.lora import adapted_like
from megalm.training.run import without_dropout


def with_task(problem: Problem, task: str) -> Problem:
    """The problem of a training command. Pretraining and SFT take one optimizer step with one model."""
    if task not in PHASES:
        return replace(problem, task=task)
    phases = tuple(PHASES[task](problem, problem.settings))
    policy = next(phase.problem for phase in phases if (phase.model, phase.kind) == ("policy", "training"))
    return replace(problem, task=task, phases=phases, shared_prompt=policy.shared_prompt)


def check_other_models(problem: Problem, resolved: Settings) -> None:
    """Refuses a layout that suits the policy, but not the reward model, the value model or a frozen model's backend."""
    for phase in problem.phases:
        if phase.model in ("reward", "value") and phase.kind == "forward":
            check_scorer_layout(resolved, phase.problem.config)
        if phase.model == "value":
            check_value_heads(phase.problem.config, problem.config, resolved.layout.tp)
        if phase.model in ("reward", "reference") and not problem.machine.gpu:
            check_backend(frozen_settings(resolved))


def _dpo(problem: Problem, settings: DpoSettings) -> list[Phase]:
    """The costliest pair has no prompt to share."""
    pairs = replace(problem, shared_prompt=ExampleShape(0, problem.seq_length, 2))
    training = Phase("policy", "training", replace(pairs, logits_twice=True))
    # Precomputing takes as long over one epoch, but runs on the policy's weights.
    return [Phase("policy" if settings.dpo.precompute_ref_log_probs else "reference", "forward", pairs), training]


def _ppo(problem: Problem, settings: PpoSettings) -> list[Phase]:
    flags, batch = settings.ppo, settings.training.global_batch_size
    texts = _completions(problem, settings, 1, batch)
    reward = _reward_model(problem, settings)
    value = adapted_like(problem.config, reward) if reward else replace(problem.config, num_labels=1)
    minibatch = _completions(problem, settings, 1, batch // flags.minibatches)
    steps = flags.ppo_epochs * flags.minibatches
    return [
        Phase("policy", "rollout", texts),
        Phase("reference", "forward", texts),
        *([Phase("reward", "forward", replace(texts, config=reward))] if reward else []),
        Phase("value", "forward", replace(texts, config=value)),
        Phase("policy", "training", minibatch, steps),
        Phase("value", "training", replace(minibatch, config=value), steps),
    ]


def _grpo(problem: Problem, settings: GrpoSettings) -> list[Phase]:
    """Every group is trained on. In a real run, one whose rewards are all equal costs no backward pass."""
    flags, batch = settings.grpo, settings.training.global_batch_size
    count = batch * math.ceil(flags.num_generations / flags.part_size)
    parts = _completions(problem, settings, flags.part_size, count)
    phases = [Phase("policy", "rollout", _completions(problem, settings, flags.num_generations, batch))]
    if reward := _reward_model(problem, settings):
        texts = _completions(problem, settings, 1, batch * flags.num_generations)
        phases.append(Phase("reward", "forward", replace(texts, config=reward)))
    if settings.scoring.kl_coef:
        phases.append(Phase("reference", "forward", parts))
    if flags.optimizer_steps > 1:
        phases.append(Phase("policy", "forward", parts))
    minibatch = _completions(problem, settings, flags.part_size, count // flags.minibatches)
    return [*phases, Phase("policy", "training", minibatch, flags.optimizer_steps)]


def _completions(problem: Problem, settings: RLSettings, group: int, examples: int) -> Problem:
    """So many examples, each the longest prompt with a `group` of the longest completions."""
    check_room(settings, problem.seq_length)
    new = settings.rollout.max_new_tokens
    return replace(problem, shared_prompt=ExampleShape(problem.seq_length - new, new, group), examples=examples)


def _reward_model(problem: Problem, settings: RLSettings) -> ModelConfig | None:
    if not settings.scoring.reward_model:
        return None
    config = open_model(settings.scoring.reward_model, weights=False).config
    check_reward_model(settings, config, problem.config, problem.seq_length)
    return without_dropout(config)


PHASES: dict[str, Callable[[Problem, Any], list[Phase]]] = {"dpo": _dpo, "ppo": _ppo, "grpo": _grpo}
