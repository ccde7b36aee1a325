"""The flags that every training command shares. A flag left at None gets its value from other flags."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

from megalm.config.benchmarks import BenchmarkFlags
from megalm.config.experts import BalanceFlags
from megalm.config.flags import flag
from megalm.config.lora import LORA_BASE_HELP
from megalm.config.model import ModelFlags
from megalm.errors import UserError

ScheduleName = Literal["1f1b", "interleaved", "zero-bubble"]
OtherTrainersTokenizers = Literal["PretrainedFromHF", "HFTokenizer", "SPMTokenizer"]  # BigScience's and GPT-NeoX's.
SentencePieceTokenizers = Literal["SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer"]
TokenizerType = Literal["HuggingFaceTokenizer", "GPT2BPETokenizer", SentencePieceTokenizers, OtherTrainersTokenizers]


@dataclass(frozen=True)
class ReportFlags:
    """Reports."""

    log_interval: int = flag(10, "steps between logs of the training metrics", least=1)
    tensorboard_dir: str | None = flag(None, "folder for TensorBoard events", path=True)
    log_layer_norms: bool = flag(False, "also log each layer's gradient, weight and update norms, at each logged step")
    metrics_file: str | None = flag(
        None, "JSONL file for the metrics of each log and evaluation (default: metrics.jsonl in --save)", path=True
    )
    wandb_project: str | None = flag(None, "log to this Weights & Biases project; WANDB_* variables apply")
    wandb_exp_name: str | None = flag(None, "the run's name in Weights & Biases")
    wandb_entity: str | None = flag(None, "the Weights & Biases team or user that owns the project")
    wandb_save_dir: str | None = flag(None, "folder for Weights & Biases' local files")
    push_to_hub: str | None = flag(None, "upload the folder of --export-to to this Hugging Face repository")
    hub_public: bool = flag(False, "if --push-to-hub creates the repository, make it public")

    @property
    def wandb(self) -> bool:
        return any((self.wandb_project, self.wandb_exp_name, self.wandb_entity, self.wandb_save_dir))


@dataclass(frozen=True)
class ExportFlags:
    """Saving."""

    export_to: str | None = flag(None, "when training finishes, write the model here in Hugging Face format")
    export_links: str | None = flag(
        None, "also link the files of --export-to into this folder, which may hold --save and logs"
    )

    @property
    def folder(self) -> Path | None:
        return Path(self.export_to).expanduser() if self.export_to else None

    @property
    def links(self) -> Path | None:
        return Path(self.export_links).expanduser() if self.export_links else None

    def __post_init__(self) -> None:
        if self.links and not self.folder:
            raise UserError("--export-links needs --export-to, the folder whose files it links.")
        if self.links and self.folder and self.links.resolve().is_relative_to(self.folder.resolve()):
            raise UserError("--export-to is written whole, so --export-links cannot be in it. Name another folder.")


@dataclass(frozen=True)
class TokenizerFlags:
    """Tokenizer."""

    tokenizer_type: TokenizerType | None = flag(None, "the kind of tokenizer (default: inferred from its files)")
    tokenizer_model: str | None = flag(
        None,
        "the tokenizer: a tokenizer.json, a SentencePiece model, a folder that holds one, or a hub name",
        aliases=("--tokenizer-name-or-path",),
    )
    vocab_file: str | None = flag(None, "the vocab.json of a GPT-2 BPE tokenizer")
    merge_file: str | None = flag(None, "the merges.txt of a GPT-2 BPE tokenizer", aliases=("--merges-file",))
    eod_token: str | None = flag(None, "the end-of-document token, as an id or as text (default: the tokenizer's)")

    @property
    def given(self) -> bool:
        """Whether the flags name a tokenizer. --eod-token alone does not."""
        return any((self.tokenizer_type, self.tokenizer_model, self.vocab_file, self.merge_file))


@dataclass(frozen=True)
class StartFlags:
    """Start from."""

    init_from: str | None = flag(
        None,
        "take architecture and weights from this Hugging Face folder, hub name or checkpoint",
        path=True,
        checkpoint=True,
    )
    init_optimizer: bool = flag(False, "also load the optimizer state of --init-from; the run starts at step 0")
    model_config: str | None = flag(
        None, "like --init-from, but randomly initialise the weights", path=True, checkpoint=True
    )
    lora_base: str | None = flag(None, LORA_BASE_HELP, path=True, checkpoint=True)


@dataclass(frozen=True)
class RunFlags:
    """Run."""

    micro_batch_size: int | None = flag(
        None,
        "samples per forward pass (default: up to 4096 tokens' worth, and more for small layers on a GPU)",
        least=1,
    )
    global_batch_size: int = flag(32, "samples in one optimizer step, over all DP ranks", least=1)
    rampup_batch_size: tuple[int, ...] = flag(
        (), "START INCREMENT SAMPLES: grow the global batch from START, by INCREMENT, over SAMPLES", least=1
    )
    train_iters: int | None = flag(
        None, "optimizer steps to train for", least=1, rivals=("train_samples", "train_tokens")
    )
    train_samples: int | None = flag(None, "samples to train on", least=1, rivals=("train_iters", "train_tokens"))
    eval_interval: int = flag(1000, "steps between evaluations; there is also one at the end", least=1)
    eval_iters: int | None = flag(100, "global batches in an evaluation, capped at one epoch; 0 turns it off", least=0)
    seed: int = flag(1234, "random seed for weight initialisation, sample order and dropout", least=0)
    bf16: bool | None = flag(None, "compute in bf16 (the default on a GPU that has it)", rivals=("fp16", "fp32"))
    fp16: bool = flag(False, "compute in fp16, with loss scaling", rivals=("bf16", "fp32"))
    fp32: bool = flag(False, "compute in fp32 (the default on a CPU)", rivals=("bf16", "fp16"))
    cpu: bool = flag(False, "use the CPU even if there are GPUs")
    skip_train: bool = flag(False, "evaluate the model without training it")
    iterations_to_skip: tuple[int, ...] = flag(
        (), "skip the batches of these steps, counted from 1, such as 17 120-125", least=1
    )
    overwrite: bool = flag(False, "replace another run's metrics or exported model")
    callbacks: tuple[str, ...] = flag((), "FILE.py:NAME or MODULE:NAME ...: subclasses of megalm.Callback", code=True)
    print_config: bool = flag(False, "print the resolved settings as YAML, and exit")

    def uses_bf16(self, on_gpu: bool, gpu_has_bf16: bool) -> bool:
        if self.bf16 and on_gpu and not gpu_has_bf16:
            raise UserError("this GPU has no bf16. Use --fp16 or --fp32.")
        return gpu_has_bf16 and not (self.fp16 or self.fp32) if self.bf16 is None else self.bf16


@dataclass(frozen=True)
class MuonFlags:
    """Muon."""

    muon_momentum: float = flag(0.95, "the decay rate of Muon's momentum", least=0, below=1)
    muon_nesterov: bool = flag(True, "use Nesterov momentum in Muon", aliases=("muon-use-nesterov",))
    muon_num_ns_steps: int = flag(5, "the Newton-Schulz iterations that orthogonalise an update", least=1, below=100)
    muon_coefficient_type: Literal["simple", "quintic"] = flag(
        "simple", "the Newton-Schulz coefficients: torch's, or Megatron's default, which differ over five iterations"
    )
    muon_scale_mode: Literal["spectral", "shape_scaling", "unit_rms_norm"] = flag(
        "spectral",
        "multiply an update by the root of max(outputs, inputs), of max(1, outputs / inputs), or of outputs / inputs",
    )
    muon_extra_scale_factor: float | None = flag(
        None,
        "a further factor of Muon's updates (default: 0.2 in the spectral mode, to match AdamW's; else 1)",
        above=0,
    )


@dataclass(frozen=True)
class OptimizerFlags:
    """Optimizer."""

    optimizer: Literal["adam", "muon"] = flag("adam", "AdamW, or Muon for the layers' matrices and AdamW for the rest")
    lr: float = flag(3e-4, "the peak learning rate", least=0)
    min_lr: float = flag(0.0, "the learning rate at the end of the decay", least=0)
    lr_decay_style: Literal["constant", "linear", "cosine", "WSD"] = flag(
        "linear", "how the learning rate decays after the warm-up; WSD is warmup-stable-decay"
    )
    lr_warmup_iters: int | None = flag(
        None, "steps of learning-rate warm-up", least=0, rivals=("lr_warmup_samples", "lr_warmup_fraction")
    )
    lr_warmup_samples: int | None = flag(
        None, "samples of learning-rate warm-up", least=0, rivals=("lr_warmup_iters", "lr_warmup_fraction")
    )
    lr_warmup_fraction: float | None = flag(
        None,
        "learning-rate warm-up as a fraction of the decay's length",
        least=0,
        below=1,
        rivals=("lr_warmup_iters", "lr_warmup_samples"),
    )
    lr_warmup_init: float = flag(0.0, "the learning rate at the start of the warm-up", least=0)
    lr_warmup_style: Literal["linear", "log"] = flag("linear", "how the learning rate rises during the warm-up")
    lr_lag: bool = flag(False, "delay the learning rate by a step and warm up for at least 2, as DeepSpeed does")
    lr_decay_iters: int | None = flag(
        None, "step at which the learning-rate decay ends (default: the last)", least=1, rivals=("lr_decay_samples",)
    )
    lr_decay_samples: int | None = flag(
        None, "sample at which the learning-rate decay ends (default: the last)", least=1, rivals=("lr_decay_iters",)
    )
    lr_wsd_decay_iters: int | None = flag(None, "steps in the final decay of the WSD learning-rate schedule", least=1)
    lr_wsd_decay_samples: int | None = flag(None, "samples in the WSD learning-rate schedule's final decay", least=1)
    lr_wsd_decay_style: Literal["exponential", "linear", "cosine"] = flag(
        "exponential", "how the learning rate falls in the final decay of the WSD schedule"
    )
    weight_decay: float = flag(0.01, "the decoupled weight decay", least=0)
    weight_decay_on: Literal["matrices", "all"] = flag(
        "matrices", "what gets weight decay; matrices skips biases and norms"
    )
    adam_beta1: float = flag(0.9, "Adam's decay rate for the first moment", least=0, below=1)
    adam_beta2: float = flag(0.999, "Adam's decay rate for the second moment", least=0, below=1)
    adam_eps: float = flag(1e-8, "the epsilon that Adam adds to its denominator", above=0)
    clip_grad: float = flag(1.0, "clip the global gradient norm to this value; 0 turns clipping off", least=0)
    skip_grad_norm_ratio: float | None = flag(
        None, "skip an update whose gradient norm is more than X times the median of the recent ones", above=1
    )
    skip_grad_norm_window: int = flag(100, "the recent gradient norms that --skip-grad-norm-ratio looks at", least=3)
    muon: MuonFlags = field(default_factory=MuonFlags)


@dataclass(frozen=True)
class NextTokenFlags:
    """Loss."""

    z_loss_coeff: float = flag(
        0.0, "weight of the z-loss, each token's squared log-sum-exp of the logits; 1e-4 is usual", least=0
    )
    loss_function: str | None = flag(
        None, "FILE.py:NAME or MODULE:NAME: train on f(log_probs, targets), a loss for each token", code=True
    )

    def __post_init__(self) -> None:
        if self.loss_function and self.z_loss_coeff:
            raise UserError("--loss-function replaces the cross entropy and its z-loss. Drop --z-loss-coeff.")


@dataclass(frozen=True)
class SourceReportFlags:
    """Reports."""

    log_loss_by_source: bool = flag(False, "also log the training loss of each source of the blend, over each interval")


@dataclass(frozen=True)
class LossScaleFlags:
    """Loss scale, for fp16."""

    loss_scale: float | None = flag(None, "a static loss scale for fp16 (default: dynamic loss scaling)", above=0)
    initial_loss_scale: float = flag(65536.0, "the initial value of the dynamic loss scale", above=0)
    min_loss_scale: float = flag(1.0, "the minimum of the dynamic loss scale", above=0)
    loss_scale_window: int = flag(1000, "steps without overflow before the dynamic loss scale doubles", least=1)
    hysteresis: int = flag(2, "gradient overflows before the dynamic loss scale halves", least=1)


@dataclass(frozen=True)
class LayoutFlags:
    """Layout."""

    tp: int = flag(1, "tensor-parallel size", aliases=("tensor-model-parallel-size",), least=1)
    pp: int = flag(1, "pipeline-parallel size", aliases=("pipeline-model-parallel-size",), least=1)
    cp: int = flag(1, "context-parallel size: ranks per sequence", aliases=("context-parallel-size",), least=1)
    cp_comm_type: tuple[Literal["a2a", "p2p", "a2a+p2p", "allgather", "all_gather"], ...] = flag(
        (),
        "how CP ranks attend: a2a is Ulysses, p2p is ring attention, and a2a+p2p is a ring of Ulysses groups; "
        "allgather runs as p2p (default: by the heads and the sequence length)",
    )
    hierarchical_context_parallel_sizes: tuple[int, ...] = flag(
        (), "for a2a+p2p, the size of a Ulysses group and of the ring (default: Ulysses inside 8 ranks)", least=1
    )
    dp: int | None = flag(None, "data-parallel size (default: as large as the launcher's ranks allow)", least=1)
    ep: int = flag(
        1,
        "expert-parallel size: spread the experts over N of a stage's TP x CP x DP ranks",
        aliases=("expert-model-parallel-size",),
        least=1,
    )
    sequence_parallel: bool = flag(False, "split norm and residual activations along the sequence across TP ranks")
    pipeline_schedule: ScheduleName = flag("1f1b", "the pipeline-parallel schedule; `megalm schedule` draws each one")
    pipeline_chunks: int | None = flag(
        None,
        "virtual stages per PP rank in the interleaved schedule (default: 2)",
        aliases=("num-virtual-stages-per-pipeline-rank",),
        least=1,
    )
    pipeline_layers: tuple[int, ...] = flag((), "layer count of each pipeline stage (default: by FLOPs)", least=0)
    zero_stage: Literal[0, 1, 2, 3] | None = flag(None, "ZeRO stage; 2 and 3 use DeepSpeed (default: 1 if DP x CP > 1)")
    zero_group_size: int | None = flag(
        None,
        "hybrid sharding: ZeRO shards over N neighbouring ranks of DP x CP, and each such group holds a copy "
        "(default: over all of them)",
        least=1,
        rivals=("num_distributed_optimizer_instances",),
    )
    num_distributed_optimizer_instances: int | None = flag(
        None, "the number of ZeRO groups: sets --zero-group-size to DP x CP / N", least=1, rivals=("zero_group_size",)
    )
    deepspeed: bool = flag(False, "train with DeepSpeed's ZeRO optimizer, even at --zero-stage 0 or 1")
    deepspeed_config: str | None = flag(
        None, 'a DeepSpeed JSON config, whose values override flags unless "auto"; implies --deepspeed', path=True
    )
    offload_optimizer: bool = flag(
        False,
        "keep and update the optimizer state on the CPU; implies --deepspeed",
        aliases=("optimizer-cpu-offload", "cpu-optimizer"),
    )
    offload_parameters: bool = flag(False, "with --zero-stage 3, keep the weights in CPU memory between uses")
    distributed_backend: Literal["nccl", "gloo"] | None = flag(
        None, "torch.distributed's backend (default: nccl on GPUs, gloo on CPUs)"
    )
    distributed_timeout_minutes: float = flag(30.0, "how long a rank waits in a collective before failing", above=0)

    @property
    def dp_without_launcher(self) -> int:
        """--dp, or else the least DP size whose ranks EP divides."""
        return self.dp or self.ep // math.gcd(self.ep, self.tp * self.cp)


@dataclass(frozen=True)
class SpeedFlags:
    """Speed and memory."""

    kernels: Literal["auto", "triton", "torch"] = flag(
        "auto",
        "the fused kernels to use; auto is Triton on a GPU, and torch also turns off CUDA graphs and "
        "FlashAttention-3 and 4",
    )
    compile: bool = flag(False, "compile each transformer layer with torch.compile")
    tp_comm_overlap: bool = flag(True, "overlap tensor-parallel collectives with matmuls, in chunks")
    tp_comm_chunks: int | None = flag(
        None, "chunks for each matmul under --tp-comm-overlap (default: 1 to 4, by the matmul's size)", least=1
    )
    logit_block_size: int | None = flag(
        None, "tokens whose logits the loss holds in memory at once (default: 4096 on a GPU)", least=1
    )
    checkpoint_activations: bool = flag(False, "full activation checkpointing: recompute each layer in backward")
    recompute_granularity: Literal["full", "selective"] | None = flag(
        None, "activation checkpointing: full recomputes whole layers, selective norms and activation functions"
    )
    offload_activations: bool = flag(
        False, "with full activation checkpointing, keep layer inputs in CPU memory", aliases=("checkpoint-in-cpu",)
    )
    mlp_tiles: int = flag(1, "run the MLP on N chunks of the sequence in turn, to save activation memory", least=1)
    profile: bool = flag(False, "write a torch profiler trace for each rank")
    profile_dir: str = flag("profile", "folder for the traces of --profile", path=True)
    profile_step_start: int = flag(3, "the first step to profile, counted from the start or resume", least=1)
    profile_step_end: int = flag(4, "the last step to profile, counted from the start or resume", least=1)

    @property
    def recompute(self) -> str | None:
        return "full" if self.checkpoint_activations else self.recompute_granularity


@dataclass(frozen=True)
class SavingFlags:
    """Saving."""

    save: str | None = flag(None, "folder for checkpoints; a run resumes from its own there", path=True)
    load: str | None = flag(
        None, "resume from this run's folder, or from one step's checkpoint", path=True, checkpoint=True
    )
    save_interval: int | None = flag(None, "steps between checkpoints; one is also saved at the end", least=1)
    keep_last: int | None = flag(None, "delete all but the newest N checkpoints", least=1)
    keep_every: int | None = flag(None, "never delete a checkpoint whose step is a multiple of N", least=1)
    exit_interval: int | None = flag(None, "save a checkpoint and exit at a step that is a multiple of N", least=1)
    exit_duration_in_mins: float | None = flag(None, "save a checkpoint and exit after this many minutes", above=0)
    stop_file: str | None = flag(None, "save and exit when this file appears (default: `stop` in --save)", path=True)


@dataclass(frozen=True)
class Settings:
    model: ModelFlags = field(default_factory=ModelFlags)
    start: StartFlags = field(default_factory=StartFlags)
    tokenizer: TokenizerFlags = field(default_factory=TokenizerFlags)
    training: RunFlags = field(default_factory=RunFlags)
    optimizer: OptimizerFlags = field(default_factory=OptimizerFlags)
    balancing: BalanceFlags = field(default_factory=BalanceFlags)
    scaling: LossScaleFlags = field(default_factory=LossScaleFlags)
    layout: LayoutFlags = field(default_factory=LayoutFlags)
    speed: SpeedFlags = field(default_factory=SpeedFlags)
    saving: SavingFlags = field(default_factory=SavingFlags)
    export: ExportFlags = field(default_factory=ExportFlags)
    reports: ReportFlags = field(default_factory=ReportFlags)
    benchmarks: BenchmarkFlags = field(default_factory=BenchmarkFlags)
