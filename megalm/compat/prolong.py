"""Accepts the command line of ProLong's training.train_language_model."""

import os
import re
from pathlib import Path

from megalm.checkpoint.hf.load import OPTIMIZER_FILES
from megalm.checkpoint.run_folder import candidates
from megalm.compat import trainer
from megalm.compat.run import NEVER, run
from megalm.compat.table import Call, Option, Program, Values
from megalm.data.cache import open_cache
from megalm.data.datafile import recent_files
from megalm.data.pretraining.sources import open_data_source
from megalm.errors import UserError

SOURCE = re.compile(r"(?P<path>.*?)((?P<mark>[@#])(?P<amount>\d*\.?\d+(e-?\d+)?))?", re.DOTALL)

OPTIONS = trainer.OPTIONS | {
    "config_overrides_json": Option(),
    "tokenized_mds_train": Option(str, (), many=True),
    "tokenized_mds_validation": Option(str, (), many=True),
    "per_device_max_tokens": Option(int, to="seq_length"),
    "single_seq": Option(bool),
    "seq_parallel_size": Option(int, 1, least=1),
    "min_lr_ratio": Option(float, 0.0, least=0),
    # Accepted for compatibility, with no effect.
    **dict.fromkeys(("cuda_empty_cache", "token_scaled_loss", "apply_instruct_masks"), Option(bool)),
}


def translate(call: Call) -> Values:
    values = trainer.trainer_values(call, call["seq_parallel_size"])
    steps = trainer.max_steps(call)
    if call["do_train"] and not (steps or "train_samples" in call.native):
        raise UserError("the run has no length. Give --max_steps.")
    if not call["per_device_max_tokens"]:
        raise UserError("--per_device_max_tokens is required. Give the length of the longest row.")
    if trainer.evaluates(call):
        values |= {"valid_data_path": _data_blend(call, "tokenized_mds_validation"), "eval_iters": NEVER}
    if start := values.pop("load"):
        values |= {"init_from": start, "model_config": None, "init_optimizer": _has_optimizer_state(Path(start))}
    values |= trainer.schedule(call, steps) | trainer.json_overrides(call["config_overrides_json"])
    return values | {
        "train_data_path": _data_blend(call, "tokenized_mds_train"),
        "reset_attention_mask": not call["single_seq"],
        "eod_mask_loss": not call["single_seq"],
        "cp": call["seq_parallel_size"],
        "min_lr": float(f"{call['learning_rate'] * call['min_lr_ratio']:.12g}"),
        "weight_decay_on": "all",  # Upstream decays norms too: the Trainer does not recognise its RMSNorm class.
        "logit_block_size": _logit_block_size(),
    }


def _logit_block_size() -> str | None:
    """Upstream's LOGIT_BLOCK_SIZE. Its 0 turns blocking off, which would only cost memory, so 0 means our default."""
    size = os.environ.get("LOGIT_BLOCK_SIZE") or "0"
    if not size.isdecimal():
        raise UserError(f"the environment variable LOGIT_BLOCK_SIZE must be a whole number, not {size!r}.")
    return size.lstrip("0") or None


def _has_optimizer_state(folder: Path) -> bool:
    """A folder that does not exist yet, as with --print-config, is assumed to have optimizer state."""
    return not folder.is_dir() or bool(candidates(folder)) or any((folder / name).exists() for name in OPTIMIZER_FILES)


def _data_blend(call: Call, name: str) -> tuple[str, ...]:
    """Upstream's sources as `WEIGHT PATH ...`. PATH@SHARE is a fraction of the samples, and PATH#N is N epochs."""
    sources = [match for word in call[name] if (match := SOURCE.fullmatch(word))]
    marks = {source["mark"] for source in sources}
    if "@" in marks and len(marks) > 1:
        raise UserError(f"--{name} needs an @SHARE after every folder or after none.")
    if "@" in marks:
        return tuple(word for source in sources for word in (source["amount"], source["path"]))
    if "#" not in marks:
        return tuple(source["path"] for source in sources)
    cache = open_cache(call.native.get("data_cache_path"))
    opener = recent_files()
    rows = [open_data_source(source["path"], cache, opener).count * float(source["amount"] or 1) for source in sources]
    return tuple(word for n, source in zip(rows, sources, strict=True) for word in (f"{n:.12g}", source["path"]))


PROGRAM = Program("prolong", __doc__, "pretrain", OPTIONS, translate, abbreviations=True)

if __name__ == "__main__":
    run(PROGRAM)
