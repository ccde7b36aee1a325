"""PPO's value model, checked before any rank starts. Needs no torch."""

from dataclasses import dataclass, replace

from megalm.checkpoint.format import open_step
from megalm.checkpoint.lora import base_folder, with_base
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.tasks.rl.data import ModelPlan, RLModels, RLRecipe, model_plan, resolve_models
from megalm.tasks.rl.ppo.config import PpoSettings
from megalm.tokenizer.load import Tokenizer
from megalm.training.lora import trained_like
from megalm.training.reference import required
from megalm.training.run import Run
from megalm.training.start import Start

VALUE = "value"  # The value model's name in a checkpoint.
INITIAL_VALUE_STD = 0.01  # A randomly initialised value head's outputs are this small, to add little noise.


@dataclass(frozen=True)
class PPOModels(RLModels):
    value: ModelPlan


def value_plan(run: Run[PpoSettings], start: Start, reward: ModelPlan | None) -> ModelPlan:
    """The checkpoint's value model, or else the reward model, or else the policy with a new head."""
    if start.state and start.source:
        saved = with_base(open_step(start.source.folder, VALUE), hints=[base_folder(run.config)])
        plan = model_plan(run, saved.folder, saved.config)
    elif reward:
        plan = replace(reward, config=trained_like(run.config, reward.config, reward.folder))
    else:
        new_head = replace(run.config, num_labels=1, score_std=INITIAL_VALUE_STD * run.config.hidden_size**-0.5)
        plan = model_plan(run, required(run.reference).folder, new_head)
    check_value_heads(plan.config, run.config, run.settings.layout.tp)
    return plan


def check_value_heads(value: ModelConfig, policy: ModelConfig, tp: int) -> None:
    heads = value.num_query_groups
    if heads < tp and heads != policy.num_query_groups:
        raise UserError(f"the value model has {heads} KV heads, unlike the policy. Use --tp {heads} or less.")


class PpoRecipe(RLRecipe[PpoSettings, PPOModels]):
    task = "megalm.tasks.rl.ppo.task:PPO"

    def needs_reference(self, settings: PpoSettings) -> bool:
        return True

    def resources(self, run: Run[PpoSettings], start: Start, tokenizer: Tokenizer | None) -> PPOModels:
        shared = resolve_models(run, start, tokenizer, self.name)
        return PPOModels(**vars(shared), value=value_plan(run, start, shared.reward))

    def generated_tokens(self, settings: PpoSettings) -> int:
        return settings.rollout.max_new_tokens


RECIPE = PpoRecipe()
