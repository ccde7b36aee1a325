"""The flags that every training command shares. A default of None is derived from other flags."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from megalm.config.flags import flag, flag_values
from megalm.config.model import ModelFlags
from megalm.errors import UserError


@dataclass(frozen=True)
class ReportFlags:
    """Reports."""

    log_interval: int = flag(10, "steps between reports", least=1)
    tensorboard_dir: str | None = flag(None, "folder for TensorBoard events", path=True)
    metrics_file: str | None = flag(None, "file that gets a line of JSON at each report and evaluation", path=True)
    wandb_project: str | None = flag(None, "log to this Weights & Biases project; WANDB_* variables apply")
    wandb_exp_name: str | None = flag(None, "the run's name there")
    wandb_entity: str | None = flag(None, "its team or user")
    wandb_save_dir: str | None = flag(None, "the folder for W&B's own files")
    push_to_hub: str | None = flag(None, "upload the folder of --export-to to this Hugging Face repository")
    hub_public: bool = flag(False, "make that repository public, if it is new")

    @property
    def wandb(self) -> bool:
        return any((self.wandb_project, self.wandb_exp_name, self.wandb_entity, self.wandb_save_dir))


@dataclass(frozen=True)
class ExportFlags:
    """Saving."""

    export_to: str | None = flag(None, "once the run has finished, write its model here as a Hugging Face folder")
    export_links: str | None = flag(
        None, "also link the export's files into this folder, which may hold --save and logs"
    )

    def __post_init__(self) -> None:
        if not self.export_links:
            return
        if not self.export_to:
            raise UserError("--export-links needs --export-to, the folder whose files it links.")
        if Path(self.export_links).expanduser().resolve().is_relative_to(Path(self.export_to).expanduser().resolve()):
            raise UserError("--export-to is written whole, so --export-links cannot be in it. Name another folder.")


def export_folder(settings: Any, key: str = "export_to") -> Path | None:
    name = flag_values(settings).get(key)
    return Path(name).expanduser() if name else None


@dataclass(frozen=True)
class TokenizerFlags:
    """Tokenizer."""

    tokenizer_type: (
        Literal[
            "HuggingFaceTokenizer",
            "GPT2BPETokenizer",
            "SentencePieceTokenizer",
            "GPTSentencePieceTokenizer",
            "Llama2Tokenizer",
            "PretrainedFromHF",  # BigScience's name
            "HFTokenizer",  # GPT-NeoX's two
            "SPMTokenizer",
        ]
        | None
    ) = flag(None, "inferred from the files when left out")
    tokenizer_model: str | None = flag(
        None,
        "a tokenizer.json, a SentencePiece model, a folder that holds one, or a hub name",
        aliases=("--tokenizer-name-or-path",),
    )
    vocab_file: str | None = flag(None, "GPT-2's vocab.json")
    merge_file: str | None = flag(None, "GPT-2's merges.txt", aliases=("--merges-file",))
    eod_token: str | None = flag(None, "what ends a document: an id or a token's text (default: the tokenizer's own)")

    @property
    def given(self) -> bool:
        """Whether a tokenizer is named. --eod-token alone names none."""
        return any((self.tokenizer_type, self.tokenizer_model, self.vocab_file, self.merge_file))


ScheduleName = Literal["1f1b", "interleaved", "zero-bubble"]


@dataclass(frozen=True)
class StartFlags:
    """Start from."""

    init_from: str | None = flag(
        None, "architecture and weights: a Hugging Face folder or hub name, or a checkpoint", path=True
    )
    init_optimizer: bool = flag(False, "with --init-from, take Adam's moments too; the run still starts at step 0")
    model_config: str | None = flag(None, "like --init-from, but with fresh weights", path=True)


@dataclass(frozen=True)
class RunFlags:
    """Run."""

    micro_batch_size: int | None = flag(None, "samples in one pass (default: up to 4096 tokens' worth)", least=1)
    global_batch_size: int = flag(32, "samples in one step, over all replicas", least=1)
    rampup_batch_size: tuple[int, ...] = flag((), "START INCREMENT SAMPLES: grow to the global batch size", least=1)
    train_iters: int | None = flag(None, "the run's length in steps", least=1, rivals=("train_samples",))
    train_samples: int | None = flag(None, "the run's length in samples", least=1, rivals=("train_iters",))
    eval_interval: int = flag(1000, "steps between evaluations; there is also one at the end", least=1)
    eval_iters: int = flag(100, "global batches in an evaluation, at most one pass; 0 turns it off", least=0)
    seed: int = flag(1234, "for weights, sample order and dropout", least=0)
    bf16: bool | None = flag(None, "compute in bf16 (the default on a GPU that has it)", rivals=("fp16", "fp32"))
    fp16: bool = flag(False, "compute in fp16, with a loss scale", rivals=("bf16", "fp32"))
    fp32: bool = flag(False, "compute in fp32 (the default on a CPU)", rivals=("bf16", "fp16"))
    cpu: bool = flag(False, "use the CPU even if there are GPUs")
    skip_train: bool = flag(False, "only evaluate")
    iterations_to_skip: tuple[int, ...] = flag((), "steps, from 1, whose data is passed over", least=1)
    overwrite: bool = flag(False, "replace another run's reports or export")
    print_config: bool = flag(False, "print the resolved settings as YAML, and exit")

    def uses_bf16(self, on_gpu: bool, gpu_has_bf16: bool) -> bool:
        if self.bf16 and on_gpu and not gpu_has_bf16:
            raise UserError("this GPU has no bf16. Use --fp16 or --fp32.")
        return gpu_has_bf16 and not (self.fp16 or self.fp32) if self.bf16 is None else self.bf16


@dataclass(frozen=True)
class OptimizerFlags:
    """Optimizer."""

    lr: float = flag(3e-4, "the peak learning rate", least=0)
    min_lr: float = flag(0.0, "the rate at the end of the decay", least=0)
    lr_decay_style: Literal["constant", "linear", "cosine", "WSD"] = flag("linear", "after the warm-up")
    lr_warmup_iters: int | None = flag(
        None, "the warm-up's length in steps", least=0, rivals=("lr_warmup_samples", "lr_warmup_fraction")
    )
    lr_warmup_samples: int | None = flag(
        None, "the warm-up's length in samples", least=0, rivals=("lr_warmup_iters", "lr_warmup_fraction")
    )
    lr_warmup_fraction: float | None = flag(
        None, "of the decay's length", least=0, below=1, rivals=("lr_warmup_iters", "lr_warmup_samples")
    )
    lr_warmup_init: float = flag(0.0, "the rate that the warm-up starts from", least=0)
    lr_warmup_style: Literal["linear", "log"] = flag("linear", "the shape of the warm-up")
    lr_lag: bool = flag(False, "count steps as DeepSpeed's schedulers do: one behind, and a warm-up of at least 2")
    lr_decay_iters: int | None = flag(
        None, "the step at which the decay ends (default: the run's last)", least=1, rivals=("lr_decay_samples",)
    )
    lr_decay_samples: int | None = flag(None, "the same in samples", least=1, rivals=("lr_decay_iters",))
    lr_wsd_decay_iters: int | None = flag(None, "WSD decays over so many last steps", least=1)
    lr_wsd_decay_samples: int | None = flag(None, "the same in samples", least=1)
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine"] = flag("exponential", "the shape of WSD's decay")
    weight_decay: float = flag(0.01, "decoupled, as in AdamW", least=0)
    weight_decay_on: Literal["matrices", "all"] = flag("matrices", "matrices spares biases and norms")
    adam_beta1: float = flag(0.9, "the decay of the gradient's running mean", least=0, below=1)
    adam_beta2: float = flag(0.999, "the decay of its square's", least=0, below=1)
    adam_eps: float = flag(1e-8, "added to the update's denominator", above=0)
    clip_grad: float = flag(1.0, "the limit of the global gradient norm; 0 turns clipping off", least=0)

    def decay_of(self, matrix: bool) -> float:
        return self.weight_decay if matrix or self.weight_decay_on == "all" else 0.0


@dataclass(frozen=True)
class LossScaleFlags:
    """Loss scale, for fp16."""

    loss_scale: float | None = flag(None, "a constant scale (default: a dynamic one)", above=0)
    initial_loss_scale: float = flag(65536.0, "where a dynamic scale starts", above=0)
    min_loss_scale: float = flag(1.0, "the lowest that it may fall", above=0)
    loss_scale_window: int = flag(1000, "clean steps before the scale doubles", least=1)
    hysteresis: int = flag(2, "overflows before the scale halves", least=1)


@dataclass(frozen=True)
class LayoutFlags:
    """Layout."""

    tp: int = flag(1, "tensor parallelism", aliases=("tensor-model-parallel-size",), least=1)
    pp: int = flag(1, "pipeline stages", aliases=("pipeline-model-parallel-size",), least=1)
    cp: int = flag(1, "context parallelism: ranks that share a row", aliases=("context-parallel-size",), least=1)
    dp: int | None = flag(None, "replicas (default: as many as the launcher's ranks allow)", least=1)
    sequence_parallel: bool = flag(False, "split norms and residuals along the sequence, over the TP ranks")
    pipeline_schedule: ScheduleName = flag("1f1b", "see `megalm schedule`")
    pipeline_chunks: int | None = flag(
        None, "for each rank, when interleaved (default: 2)", aliases=("num-virtual-stages-per-pipeline-rank",), least=1
    )
    pipeline_layers: tuple[int, ...] = flag((), "the layers of each stage (default: balanced by cost)", least=0)
    zero_stage: Literal[0, 1, 2, 3] | None = flag(None, "(default: 1 with several replicas); 2 and 3 use DeepSpeed")
    deepspeed: bool = flag(False, "let DeepSpeed hold the weights and optimizer; the next three flags imply it")
    deepspeed_config: str | None = flag(
        None, 'a DeepSpeed JSON file; its values, unless "auto", overrule the flags', path=True
    )
    offload_optimizer: bool = flag(False, "keep master weights and moments in host memory, and update them there")
    offload_parameters: bool = flag(False, "with --zero-stage 3, keep the weights in host memory between uses")
    distributed_backend: Literal["nccl", "gloo"] | None = flag(None, "(default: nccl on GPUs, gloo on CPUs)")
    distributed_timeout_minutes: float = flag(30.0, "how long a rank waits for the others", above=0)


@dataclass(frozen=True)
class SpeedFlags:
    """Speed and memory."""

    kernels: Literal["auto", "triton", "torch"] = flag("auto", "auto is Triton on a GPU")
    compile: bool = flag(False, "run each layer through torch.compile")
    logit_block_size: int | None = flag(None, "rows of logits held at once (default: 4096 on a GPU)", least=1)
    checkpoint_activations: bool = flag(False, "keep only each layer's input, and recompute the rest")
    recompute_granularity: Literal["full", "selective"] | None = flag(
        None, "full is --checkpoint-activations; selective recomputes only norms and activations"
    )
    offload_activations: bool = flag(False, "with full recomputation, keep the layers' inputs in host memory")
    mlp_tiles: int = flag(1, "compute the MLP in so many parts of the sequence, one at a time", least=1)
    profile: bool = flag(False, "write a torch profiler trace for each rank")
    profile_dir: str = flag("profile", "where", path=True)
    profile_step_start: int = flag(3, "the first profiled step, counted from this start", least=1)
    profile_step_end: int = flag(4, "the last", least=1)

    @property
    def recompute(self) -> str | None:
        return "full" if self.checkpoint_activations else self.recompute_granularity


@dataclass(frozen=True)
class SavingFlags:
    """Saving."""

    save: str | None = flag(
        None, "the run's folder; a run that finds its own checkpoints there goes on from them", path=True
    )
    load: str | None = flag(None, "resume from this run's folder, or from one step's", path=True)
    save_interval: int | None = flag(None, "steps between saves; there is also one at the end", least=1)
    keep_last: int | None = flag(None, "delete all but the newest N saves", least=1)
    keep_every: int | None = flag(None, "never delete a save whose step is a multiple of N", least=1)
    exit_interval: int | None = flag(None, "save and exit at a step that is a multiple of N", least=1)
    exit_duration_in_mins: float | None = flag(None, "save and exit after this long", above=0)
    stop_file: str | None = flag(None, "save and exit when this file appears (default: `stop` in --save)", path=True)


@dataclass(frozen=True)
class Settings:
    model: ModelFlags = field(default_factory=ModelFlags)
    start: StartFlags = field(default_factory=StartFlags)
    tokenizer: TokenizerFlags = field(default_factory=TokenizerFlags)
    run: RunFlags = field(default_factory=RunFlags)
    optimizer: OptimizerFlags = field(default_factory=OptimizerFlags)
    scaling: LossScaleFlags = field(default_factory=LossScaleFlags)
    layout: LayoutFlags = field(default_factory=LayoutFlags)
    speed: SpeedFlags = field(default_factory=SpeedFlags)
    saving: SavingFlags = field(default_factory=SavingFlags)
    export: ExportFlags = field(default_factory=ExportFlags)
    reports: ReportFlags = field(default_factory=ReportFlags)
