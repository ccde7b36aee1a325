"""The flags of `megalm plan`: all of pretraining's, plus the hardware to plan for and the output format."""

from dataclasses import dataclass, field

from megalm.config.flags import flag
from megalm.tasks.pretrain.config import PretrainSettings


@dataclass(frozen=True)
class PlanFlags:
    """Planning."""

    gpus: int | None = flag(None, "number of GPUs or CPU ranks to plan for (default: this machine's)", least=1)
    device: str = flag("local", "GPU model, such as A100, H100, B200 or MI300X; local or cpu benchmarks this machine")
    gpus_per_node: int = flag(8, "number of GPUs in each node, connected by fast links such as NVLink", least=1)
    intra_node_bandwidth: float | None = flag(
        None, "GB/s from a GPU to the others of its node, in one direction (default: the device's)", above=0
    )
    inter_node_bandwidth: float | None = flag(
        None, "GB/s from a GPU to other nodes, in one direction (default: that of the vendor's server)", above=0
    )
    top: int = flag(5, "number of parallel layouts to print, best first", least=1)
    json: bool = flag(False, "print the layouts as a JSON list, best first")


@dataclass(frozen=True)
class PlanSettings(PretrainSettings):
    plan: PlanFlags = field(default_factory=PlanFlags)
