"""Stands in for Hugging Face's run_clm.py, with the --n_* flags that BigScience added."""

import math
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megalm.cli.parser import parse
from megalm.compat import trainer
from megalm.compat.run import NEVER, run, start_afresh
from megalm.compat.splits import Splits, split_in, splits_of
from megalm.compat.table import Call, Option, Program, Values
from megalm.config.data import DataFlags, ReadFlags
from megalm.config.flags import build_settings, words_of
from megalm.config.settings import TokenizerFlags
from megalm.data.cache import load_or_build, open_cache
from megalm.data.preprocess.config import PreprocessConfig
from megalm.data.preprocess.pipeline import default_workers, preprocess
from megalm.data.pretraining.samples import samples_of
from megalm.data.pretraining.sources import open_sources
from megalm.data.readers.inputs import inputs_of, split_of
from megalm.data.readers.reader import read_rows
from megalm.errors import UserError
from megalm.tokenizer.load import load_tokenizer


def tokenized(call: Call, inputs: Sequence[str], flags: Values, workers: int | None) -> str:
    """Tokenizes one split into the cache, and returns its --data-path. `flags` are passed to `megalm preprocess`."""
    paths, splits = zip(*map(split_of, inputs), strict=True)
    flags = {name: value for name, value in (flags | {"dataset_split": splits[0]}).items() if value}
    # A hub tokenizer is keyed by its name, so that --print-config needs no network.
    named = flags.get("tokenizer_model")
    tokenizer = named if named and not os.path.exists(named) else _tokenizer_fingerprint(flags)
    key = [*map(_cache_key, paths), tokenizer, *(flags.get(name, "") for name in ("dataset_config", "dataset_split"))]
    folder = open_cache(call.native.get("data_cache_path")).path("tokens", tuple(key))
    words = words_of({"input": paths, "output_prefix": folder / "data"} | flags)

    def build() -> None:
        config = parse(PreprocessConfig, words, "preprocess", "")
        print(f"tokenizing {' '.join(inputs)} into {folder}", flush=True)
        cores = min(workers or default_workers(), default_workers())
        column = _text_column(paths, config.reading)
        preprocess(replace(config, json_keys=(column,), workers=cores, overwrite=True), summarize=False)

    if not call.printing:
        load_or_build(folder, _index_in, build)
    elif not _index_in(folder):
        call.notes.append(f"first tokenize the data with `{shlex.join(['megalm', 'preprocess', *words])}`")
    return str(folder)


def _index_in(folder: Path) -> Path | None:
    return next(folder.glob("*.idx"), None)  # Preprocessing writes the .idx last.


def _cache_key(name: str) -> str:
    """An input's part of the cache key: a hub data set's name, or the paths, sizes and times of local files."""
    if not os.path.exists(name):
        return name
    files = sorted(os.path.realpath(source.name) for source in inputs_of(name, ReadFlags()))
    return repr([(file, os.stat(file).st_size, os.stat(file).st_mtime_ns) for file in files])


def _tokenizer_fingerprint(flags: Values) -> str:
    tokenizer = load_tokenizer(build_settings(TokenizerFlags, flags))
    if tokenizer is None:
        raise UserError("there is no tokenizer. Give --tokenizer_name.")
    return tokenizer.fingerprint


def _text_column(paths: Sequence[str], reading: ReadFlags) -> str:
    row = next(read_rows(paths, reading), None)
    return "text" if row is None or "text" in row.fields else next(iter(row.fields), "text")


ARCHITECTURES = {"gpt2": "gpt2", "gpt_neox": "neox", "llama": "llama"}
SIZES = dict(n_layer="num_layers", n_embd="hidden_size", n_inner="ffn_hidden_size", n_head="num_attention_heads")
GPT2 = {"num_attention_heads": 12, "max_position_embeddings": 1024}  # GPT-2's defaults that differ from megalm's.

OPTIONS = trainer.OPTIONS | {
    "model_type": Option(choices=tuple(ARCHITECTURES)),
    **{name: Option(int, least=1) for name in SIZES},
    "dataset_name": Option(),
    "dataset_config_name": Option(),
    "train_file": Option(),
    "validation_file": Option(),
    "validation_split_percentage": Option(float, 5, least=0),
    "block_size": Option(int, to="seq_length"),
    "preprocessing_num_workers": Option(int, least=1),
    "max_train_samples": Option(int, least=1),
    "max_val_samples": Option(int, least=1),
    "max_eval_samples": Option(int, least=1),
}


def translate(call: Call) -> Values:
    values = trainer.trainer_values(call)
    batch = values["global_batch_size"]
    if not (call["model_name_or_path"] or values["model_config"]):
        if not call["model_type"]:
            raise UserError("there is no model. Give --model_type, --config_name or --model_name_or_path.")
        values = (GPT2 if call["model_type"] == "gpt2" else {}) | {"arch": ARCHITECTURES[call["model_type"]]} | values
    values |= {ours: call[name] for name, ours in SIZES.items() if call[name]}
    if trainer.evaluates(call):
        values["eval_iters"] = math.ceil((call.first("max_val_samples", "max_eval_samples") or NEVER * batch) / batch)
    if call["do_train"] and call["overwrite_output_dir"] and "save" in values:
        for name in filter(None, (call["train_file"], call["validation_file"])):
            if not os.path.exists(name) and not call.printing:  # Check before the earlier run is moved away.
                raise UserError(f"{name} does not exist. Check --train_file and --validation_file.")
        inputs = {"init_from": call["model_name_or_path"], "tokenizer_model": call["tokenizer_name"]}
        start_afresh(call, values | inputs)
    if not {"data_path", "train_data_path"} & call.native.keys():
        values |= _data_flags(call)
    steps = trainer.max_steps(call) or (_steps_in_epochs(call, values) if call["do_train"] else None)
    if steps and (cap := call.given.get("max_train_samples")) and cap < steps * batch:
        call.notes.append(f"--max_train_samples does not confine the run to {cap:,} blocks: it goes on to new ones")
    return values | trainer.schedule(call, steps)


def _data_flags(call: Call) -> Values:
    splits: Splits
    if name := call["dataset_name"]:
        splits = splits_of(call, name, call["dataset_config_name"])
    elif call["train_file"]:
        files = {"train": call["train_file"], "validation": call["validation_file"]}
        splits = {split: (file,) for split, file in files.items() if file}
    else:
        raise UserError("there is no data. Give --dataset_name or --train_file.")
    flags = {name: call.native.get(name) for name in ("tokenizer_type", "vocab_file", "merge_file")}
    flags["tokenizer_model"] = call["tokenizer_name"] or (None if flags["vocab_file"] else call["model_name_or_path"])
    flags["dataset_config"] = name and not Path(name).expanduser().exists() and call["dataset_config_name"]
    workers = call["preprocessing_num_workers"]
    train = tokenized(call, split_in(splits, "train", name), flags, workers)
    if "validation" not in splits:
        share = call["validation_split_percentage"]
        return {"data_path": (train,), "split": f"{100 - share:g},{share:g}"}
    valid = (tokenized(call, splits["validation"], flags, workers),) if trainer.evaluates(call) else ()
    return {"train_data_path": (train,), "valid_data_path": valid}


def _steps_in_epochs(call: Call, values: Values) -> int | None:
    """The number of steps that --num_train_epochs comes to."""
    if "train_samples" in call.native:
        return None
    try:
        parts = open_sources(build_settings(DataFlags, values | call.native)).parts["train"]
    except UserError:
        if not call.printing:
            raise
        call.notes.append("the run's length follows from the data: add train-iters, or print this again once tokenized")
        return None
    length = call["block_size"] or 1024
    blocks = sum(samples_of(part.source, part.numbers, length, ()).size for part in parts)
    wanted = int(min(blocks, call["max_train_samples"] or blocks) * call["num_train_epochs"])
    if wanted < values["global_batch_size"]:
        raise UserError(
            f"--num_train_epochs gives {wanted:,} blocks, less than one batch of {values['global_batch_size']}. "
            "Use a smaller batch, more epochs or --max_steps."
        )
    return int(wanted // values["global_batch_size"])


PROGRAM = Program("run_clm", __doc__, "pretrain", OPTIONS, translate, abbreviations=True)

if __name__ == "__main__":
    run(PROGRAM)
