"""The flags of `megalm plan`: pretraining's, and these."""

from dataclasses import dataclass, field

from megalm.config.flags import flag
from megalm.tasks.pretrain.config import PretrainSettings


@dataclass(frozen=True)
class PlanFlags:
    """Planning."""

    gpus: int | None = flag(None, "how many GPUs, or ranks on a CPU (default: this machine's)", least=1)
    device: str = flag("local", "V100, A100, H100, H200, B200, MI300X and others; local or cpu measures this machine")
    gpus_per_node: int = flag(8, "GPUs that share fast links", least=1)
    top: int = flag(5, "how many layouts to print", least=1)
    json: bool = flag(False, "print them as a JSON list, best first")


@dataclass(frozen=True)
class PlanSettings(PretrainSettings):
    plan: PlanFlags = field(default_factory=PlanFlags)
