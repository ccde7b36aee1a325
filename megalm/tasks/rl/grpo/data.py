"""What GRPO resolves before any rank starts. Needs no torch."""

from megalm.tasks.rl.data import RLModels, RLRecipe, resolve_models
from megalm.tasks.rl.grpo.config import GrpoSettings
from megalm.tokenizer.load import Tokenizer
from megalm.training.run import Run
from megalm.training.start import Start


class GrpoRecipe(RLRecipe[GrpoSettings, RLModels]):
    task = "megalm.tasks.rl.grpo.task:GRPO"

    def needs_reference(self, settings: GrpoSettings) -> bool:
        return settings.scoring.kl_coef > 0

    def resources(self, run: Run[GrpoSettings], start: Start, tokenizer: Tokenizer | None) -> RLModels:
        return resolve_models(run, start, tokenizer, self.name)

    def generated_tokens(self, settings: GrpoSettings) -> int:
        return settings.grpo.part_size * settings.rollout.max_new_tokens


RECIPE = GrpoRecipe()
