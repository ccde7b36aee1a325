"""The flags that the SFT, reward and PPO scripts of summarize_from_feedback_details share."""

import os
import re

from megalm.compat.run import NEVER, accelerate_values, global_batch, outputs_in
from megalm.compat.splits import split_in, splits_of
from megalm.compat.table import Call, Option, Values
from megalm.compat.trainer import SCHEDULES
from megalm.config.settings import TokenizerFlags
from megalm.errors import UserError
from megalm.tokenizer.load import load_tokenizer

MODEL = "EleutherAI/pythia-160m"
QUERIES = "cleanrl/summarize_from_feedback_tldr_3_filtered_oai_preprocessing_1704563162"
PYTHIA_PAD = 50277
QUERY_TOKENS = "query_token"
RESPONSE_LENGTH = 53
EVAL_TEMPERATURE = 0.01
SAVE_INTERVAL = 100
MAX_REPOSITORY_NAME = 96

OPTIONS = {
    "base_model": Option(str, MODEL),
    "query_dataset": Option(str, QUERIES),
    "task.query_dataset": Option(),
    "seed": Option(int, 1, "seed"),
    "cuda": Option(bool, True),
    "run_eval": Option(bool),
    "local_micro_batch_size": Option(int, 1, least=1),
    "lr": Option(float, 3e-6, "lr"),
    "eps": Option(float, 1e-5, "adam_eps"),
    "optimizer": Option(str, "adamw", choices=("adam", "adamw")),
    "scheduler": Option(str, "cosine", choices=tuple(SCHEDULES)),
    "warm_up_steps": Option(int, 0, least=0),
    "num_train_epochs": Option(int, 1, least=1),
    "track": Option(bool),
    "wandb_project_name": Option(str, "tldr_summarize"),
    "wandb_entity": Option(),
    "push_to_hub": Option(bool),
    "hf_entity": Option(),
    "hf_repo_id": Option(),
    # Accepted for compatibility. accelerate's configuration, not --deepspeed, decides whether DeepSpeed is used.
    **dict.fromkeys(("deepspeed", "load_from_cache_file"), Option(bool)),
    **dict.fromkeys(("local_eval_batch_size", "print_sample_output_freq"), Option(int)),
    **dict.fromkeys(("truncate_token", "task.truncate_token"), Option(choices=("eos",))),
    # Upstream computes these itself, whatever the command line says.
    **dict.fromkeys(("world_size", "num_updates", "batch_size", "local_batch_size"), Option(int)),
    **dict.fromkeys(("truncate_token_id", "task.truncate_token_id"), Option(int)),
    **dict.fromkeys(("run_name", "hf_repo_url"), Option()),
}


def stage_options(name: str, output_dir: str, accumulation: int) -> dict[str, Option]:
    """The shared options, plus those whose defaults differ between stages."""
    return OPTIONS | {
        "exp_name": Option(str, name),
        "output_dir": Option(str, output_dir),
        "gradient_accumulation_steps": Option(int, accumulation, least=1),
    }


def stage_values(call: Call, model: str, minibatches: int = 1) -> Values:
    """The megalm flags of a stage that starts from `model`. Its global batch holds `minibatches` optimizer steps."""
    if not (model and call["output_dir"]):
        raise UserError("the model's path and --output_dir cannot be empty. Check the script's variables.")
    micro = call["local_micro_batch_size"]
    values = {
        "init_from": model,
        "hidden_dropout": 0,
        "attention_dropout": 0,
        "pad_token_id": call.native.get("pad_token_id") or _pad_token_id(call.native.get("init_from", model)),
        "micro_batch_size": micro,
        "global_batch_size": global_batch(call, micro * call["gradient_accumulation_steps"] * minibatches),
        "weight_decay": 0.01 if call["optimizer"] == "adamw" else 0,
        "weight_decay_on": "all",
        "cpu": not call["cuda"],
        "eval_interval": NEVER,
        "save_interval": SAVE_INTERVAL,
        "keep_last": 1,
        "log_interval": 1,
        "tensorboard_dir": os.path.join(call["output_dir"], "runs"),
        "push_to_hub": _repository(call) if call["push_to_hub"] else None,
    }
    if call["track"]:
        values |= {"wandb_project": call["wandb_project_name"], "wandb_entity": call["wandb_entity"]}
        values["wandb_exp_name"] = f"{call['exp_name']}__{call['seed']}"
    return values | outputs_in(call, call["output_dir"]) | accelerate_values(call)


def schedule(call: Call) -> Values:
    warmup = None if call["scheduler"] == "constant" else call["warm_up_steps"]
    return {"lr_decay_style": SCHEDULES[call["scheduler"]], "lr_warmup_iters": warmup}


def data_values(call: Call, name: str, evaluated: tuple[str, ...]) -> Values:
    """Trains on the split `train`. --run_eval adds the `evaluated` splits, of which only the first must exist."""
    splits = splits_of(call, name, usual=("train", *evaluated))
    names = [split for split in evaluated if split in splits or split == evaluated[0]] if call["run_eval"] else []
    eval_data = tuple(f"{split}={path}" for split in names for path in split_in(splits, split, name))
    return {"train_data": split_in(splits, "train", name), "eval_data": eval_data}


def updates(call: Call, batch: int) -> int:
    if call["total_episodes"] < batch:
        raise UserError(f"--total_episodes {call['total_episodes']} is less than one batch. Use {batch} or more.")
    return int(call["total_episodes"] // batch)


def queries(call: Call) -> str:
    return str(call.first("task.query_dataset", "query_dataset"))


def _pad_token_id(model: str) -> int:
    """The id of upstream's [PAD] token, which it appends to the tokenizer's vocabulary."""
    try:
        tokenizer = load_tokenizer(TokenizerFlags(tokenizer_model=model))
    except UserError:  # Pretokenized data needs no tokenizer, and a missing model is reported later.
        return PYTHIA_PAD
    assert tokenizer
    last = tokenizer.vocab_size - 1
    return last if tokenizer.token(last) == "[PAD]" else last + 1


def _repository(call: Call) -> str:
    """The hub repository to push to: one for each seed, where upstream uses a branch for each run."""
    if not (name := call["hf_repo_id"]):
        name = f"{call['base_model']}__{call['exp_name']}__tldr__{call['seed']}"
        name = re.sub(r"[^A-Za-z0-9_.-]|[.-]{2,}", "_", name)[-MAX_REPOSITORY_NAME:].lstrip("._-")
    return name if "/" in name or not call["hf_entity"] else f"{call['hf_entity']}/{name}"
