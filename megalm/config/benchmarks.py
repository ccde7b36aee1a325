"""The flags that score a model on benchmarks, in `megalm eval` and at each evaluation of a training run."""

from dataclasses import dataclass

from megalm.config.flags import flag, flag_name, non_default
from megalm.errors import UserError


@dataclass(frozen=True)
class BenchmarkFlags:
    """Benchmarks."""

    eval_choices: tuple[str, ...] = flag(
        (), "[NAME=]PATH[@SPLIT] ...: multiple-choice rows, with `prompt`, `choices`, and `answer` as an index from 0"
    )
    eval_choice_columns: tuple[str, ...] = flag(
        (), "OURS=THEIRS ...: read the column THEIRS of --eval-choices as OURS, such as prompt=question"
    )
    eval_choice_delimiter: str = flag("", "text to put between a prompt and each choice, such as a space")
    eval_tasks: tuple[str, ...] = flag(
        (), "tasks of lm-evaluation-harness: names, quoted patterns, or YAML files of your own", code=True
    )
    eval_num_fewshot: int | None = flag(
        None, "solved examples before each question of --eval-tasks (default: the task's own number)", least=0
    )
    eval_chat: bool = flag(False, "wrap each benchmark's prompts in the chat template")
    eval_limit: int | None = flag(None, "score only the first N rows of each benchmark", least=1)

    @property
    def given(self) -> bool:
        return bool(self.eval_choices or self.eval_tasks)

    def __post_init__(self) -> None:
        needs = {
            **dict.fromkeys(("eval_choice_columns", "eval_choice_delimiter"), ("--eval-choices", self.eval_choices)),
            "eval_num_fewshot": ("--eval-tasks", self.eval_tasks),
            **dict.fromkeys(("eval_chat", "eval_limit"), ("--eval-choices or --eval-tasks", self.given)),
        }
        for name in non_default(self):
            if name in needs and not needs[name][1]:
                raise UserError(f"{flag_name(name)} has no effect without {needs[name][0]}. Drop it.")
