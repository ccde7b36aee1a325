"""Accepts the command line of QuRating's training.train_preference_model."""

import os
import re

from megalm.checkpoint.hf.peft import SCALAR_HEADS
from megalm.compat import trainer
from megalm.compat.run import run, run_in
from megalm.compat.splits import splits_of
from megalm.compat.table import Call, Option, Program, Values
from megalm.errors import UserError
from megalm.tasks.finetune.config import HELD_OUT

METRICS = {
    "loss": "loss",
    "acc": "accuracy",
    "acc_confidence50.0": "accuracy_confidence50",
    "acc_confidence80.0": "accuracy_confidence80",
}

OPTIONS = trainer.OPTIONS | {
    "train_datasets": Option(str, (), many=True),
    "eval_datasets": Option(str, (), many=True),
    "eval_split_size": Option(float, 0.0, least=0),
    "eval_split_size_train": Option(float, least=0),
    "text_field": Option(str, "texts"),
    "label_field": Option(str, ("calibrated_predictions",), "label_field", many=True),
    "max_length": Option(int, 2048, "seq_length"),
    "confidence_threshold": Option(float, 0.0, "confidence_threshold"),
    "label_temperature": Option(float, 1.0, "label_temperature"),
    "load_best_model_at_end": Option(bool),
    "metric_for_best_model": Option(str, "loss"),
    "greater_is_better": Option(bool),
    "lora": Option(bool),
    "lora_path": Option(str),
    "lora_r": Option(int, 8, least=1),
    "lora_alpha": Option(float, 16.0),
    "lora_dropout": Option(float, 0.05),
    "lora_target_modules": Option(str, ("q_proj", "v_proj"), many=True),  # PEFT's default for Llama.
    "lora_modules_to_save": Option(str, (), many=True),
}


def translate(call: Call) -> Values:
    values = trainer.trainer_values(call)
    steps = trainer.max_steps(call)
    share = call.first("eval_split_size_train", "eval_split_size") if call["train_datasets"] else None
    sets = _dataset_splits(call, "eval_datasets") if trainer.evaluates(call) and call["eval_split_size"] else {}
    if sets and call["eval_split_size"] < 1:
        call.notes.append("--eval_datasets are evaluated whole, whatever --eval_split_size is")
    if share and HELD_OUT in sets:
        sets[f"own_{HELD_OUT}"] = sets.pop(HELD_OUT)
    if call["do_train"] and call["load_best_model_at_end"]:
        values["keep_best"] = _best_metric(call, [*sets, HELD_OUT] if share else list(sets))
    values |= trainer.schedule(call, steps) | _lora(call)
    return values | {
        "epochs": None if steps else call["num_train_epochs"],
        "train_data": tuple(path for paths in _dataset_splits(call, "train_datasets").values() for path in paths),
        "eval_share": share or None,
        "eval_data": tuple(f"{name}={path}" for name, paths in sets.items() for path in paths),
        "columns": () if call["text_field"] == "texts" else (f"texts={call['text_field']}",),
        "weight_decay_on": "all",  # Upstream decays norms too: the Trainer does not recognise its RMSNorm class.
    }


def _lora(call: Call) -> Values:
    """With --lora_path the adapters are those of that folder, whatever the other flags say."""
    if path := call["lora_path"]:
        return {"init_from": run_in(path), "lora_base": call["model_name_or_path"]}
    if not (call["lora"] or call.native.get("lora_rank")):
        return {}
    if whole := [module for module in call["lora_modules_to_save"] if module not in SCALAR_HEADS]:
        raise UserError(
            f"--lora_modules_to_save {whole[0]} is not supported: beside the adapters, only score is trained."
        )
    values = {"lora_rank": call["lora_r"], "lora_targets": call["lora_target_modules"]}
    return values | {name: call[name] for name in ("lora_alpha", "lora_dropout")}


def _dataset_splits(call: Call, option: str) -> dict[str, list[str]]:
    """The paths of every split of the option's data sets. A data set with only `train` is keyed by its name."""
    sets: dict[str, list[str]] = {}
    for name in call[option]:
        splits = splits_of(call, name)
        for split, paths in splits.items():
            title = os.path.basename(os.path.normpath(name)) if list(splits) == ["train"] else split
            sets.setdefault(re.sub(r"[^\w.+-]", "_", title), []).extend(paths)
    return sets


def _best_metric(call: Call, sets: list[str]) -> str:
    """megalm's name for --metric_for_best_model. With one evaluation set, metrics have no `/SET` suffix."""
    known = METRICS | {f"all_{theirs}": ours for theirs, ours in METRICS.items()}
    for name in sets:
        known |= {f"{name}_{theirs}": f"{ours}/{name}" if len(sets) > 1 else ours for theirs, ours in METRICS.items()}
    metric = known.get((call["metric_for_best_model"] or "loss").removeprefix("eval_"))
    if metric is None:
        raise UserError(
            f"--metric_for_best_model cannot be {call['metric_for_best_model']}. Use eval_SET_METRIC, with a set of "
            f"{', '.join([*sets, 'all'])} and a metric of {', '.join(METRICS)}."
        )
    if call["greater_is_better"] == metric.startswith("loss"):
        raise UserError(f"--greater_is_better would keep the step with the worst {metric}. Drop it.")
    return metric


PROGRAM = Program("qurater", __doc__, "rater", OPTIONS, translate, abbreviations=True)

if __name__ == "__main__":
    run(PROGRAM)
