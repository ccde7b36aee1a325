"""Accepts the command line of reward.py of summarize_from_feedback_details."""

from pathlib import Path

from megalm.checkpoint.run_folder import peek
from megalm.compat import tldr
from megalm.compat.run import run, run_in
from megalm.compat.splits import split_in, splits_of
from megalm.compat.table import Call, Option, Program, Values
from megalm.tasks.finetune.config import RowFlags
from megalm.tasks.reward.data import REFERENCE_TOKENS

OPTIONS = tldr.stage_options("reward", "models/reward_model", accumulation=8) | {
    "label_dataset": Option(str, "cleanrl/summarize_from_feedback_oai_preprocessing_1704563162"),
    "sft_model_path": Option(),
    "reward_model_path": Option(),
    "total_episodes": Option(int, least=1),
}


def translate(call: Call) -> Values:
    model = call["reward_model_path"] or call["sft_model_path"] or call["base_model"]
    values = tldr.stage_values(call, model) | tldr.schedule(call)
    values |= tldr.data_values(call, call["label_dataset"], ("validation", "validation_cnndm"))
    if call["total_episodes"]:
        values["train_iters"] = tldr.updates(call, values["global_batch_size"]) * call["num_train_epochs"]
    else:
        values["epochs"] = call["num_train_epochs"]
    if call.native.get("normalize", True):
        values["reference_data"] = _references(call, model)
    return values | {"accuracy_by": ("split", "batch", "extra.confidence") if call["run_eval"] else ()}


def _references(call: Call, model: str) -> tuple[str, ...]:
    """The reference summaries that normalise the reward. With no --query_dataset, they are the SFT run's data."""
    if not {"task.query_dataset", "query_dataset"} & call.given.keys() and Path(model).is_dir():
        source = peek(Path(run_in(model)))
        settings = source.state["settings"] if source and source.state else {}
        if settings.get("token_column") == REFERENCE_TOKENS:
            return tuple(path for _, path in RowFlags(tuple(settings["train_data"])).weighted_sources())
    name = tldr.queries(call)
    return split_in(splits_of(call, name, usual=("train",)), "train", name)


PROGRAM = Program("tldr_reward", __doc__, "reward", OPTIONS, translate)

if __name__ == "__main__":
    run(PROGRAM)
