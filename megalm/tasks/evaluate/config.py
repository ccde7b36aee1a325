"""The flags of `megalm eval`."""

from dataclasses import dataclass, field

from megalm.config.benchmarks import BenchmarkFlags
from megalm.config.data import ReadFlags
from megalm.config.flags import flag, flag_name, non_default
from megalm.config.settings import LayoutFlags, TokenizerFlags
from megalm.errors import UserError
from megalm.tasks.generate.config import GenerateSettings, PlacementFlags, PromptFlags, copy_flag

MICRO_BATCH_TOKENS, BATCH_SIZE = 4096, 32


@dataclass(frozen=True)
class EvalPlacementFlags(PlacementFlags):
    """Layout and device."""

    cp: int = copy_flag(LayoutFlags, "cp")


@dataclass(frozen=True)
class ScoringFlags:
    """Scoring."""

    output: str | None = flag(None, "a JSONL file with a line for each row, in order", path=True)
    overwrite: bool = copy_flag(PromptFlags, "overwrite")
    metrics_file: str | None = flag(None, "a JSONL file to add the scores to, as one line", path=True)
    columns: tuple[str, ...] = flag((), "short for --eval-choice-columns")
    seq_length: int | None = flag(
        None, "the most tokens that the model reads; longer prompts lose their start (default: the model's)", least=2
    )
    micro_batch_tokens: int = flag(MICRO_BATCH_TOKENS, "the most tokens in a micro-batch of packed rows", least=1)
    batch_size: int = flag(BATCH_SIZE, "completions that each DP rank generates at once", least=1)
    prepend_bos: bool | None = copy_flag(PromptFlags, "prepend_bos")
    chat_template: str | None = copy_flag(PromptFlags, "chat_template")
    chat_template_kwargs: str | None = copy_flag(PromptFlags, "chat_template_kwargs")


@dataclass(frozen=True)
class EvalSettings:
    """Model."""

    init_from: str = copy_flag(GenerateSettings, "init_from")
    lora_base: str | None = copy_flag(GenerateSettings, "lora_base")
    benchmarks: BenchmarkFlags = field(default_factory=BenchmarkFlags)
    scoring: ScoringFlags = field(default_factory=ScoringFlags)
    placement: EvalPlacementFlags = field(default_factory=EvalPlacementFlags)
    tokenizer: TokenizerFlags = field(default_factory=TokenizerFlags)
    reading: ReadFlags = field(default_factory=ReadFlags)

    def __post_init__(self) -> None:
        benchmarks, given = self.benchmarks, non_default(self.scoring) + non_default(self.reading)
        if not benchmarks.given:
            raise UserError("there is nothing to score. Give --eval-choices FILE or --eval-tasks NAME.")
        if self.scoring.columns and benchmarks.eval_choice_columns:
            raise UserError("--columns is short for --eval-choice-columns. Give one of them.")
        needs = {
            "overwrite": ("--output", self.scoring.output),
            "batch_size": ("--eval-tasks", benchmarks.eval_tasks),
            **dict.fromkeys(("columns", *non_default(self.reading)), ("--eval-choices", benchmarks.eval_choices)),
        }
        for name in given:
            if name in needs and not needs[name][1]:
                raise UserError(f"{flag_name(name)} has no effect without {needs[name][0]}. Drop it.")


SETTINGS = EvalSettings
ABOUT = "Scores a language model on multiple-choice rows and on the tasks of lm-evaluation-harness, on any layout."
REPLACED = {
    "load": "use --init-from.",
    "tasks": "use --eval-tasks.",
    "num_fewshot": "use --eval-num-fewshot.",
    "limit": "use --eval-limit.",
    "apply_chat_template": "use --eval-chat.",
    "include_path": "give each task's YAML file in --eval-tasks.",
    **dict.fromkeys(("output_path", "log_samples"), "use --output and --metrics-file."),
}
