"""Text that a run tokenizes for itself: once, however many ranks and jobs ask for it at the same time."""

import fcntl
import os
import shlex
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from megalm.cli.arguments import parse
from megalm.compat.table import Call, Values, words_of
from megalm.config.flags import build_settings
from megalm.config.preprocess import PreprocessConfig, ReadFlags
from megalm.config.tokenizer import TokenizerFlags
from megalm.data.cache import open_cache
from megalm.data.preprocess import preprocess
from megalm.data.preprocess_workers import usable_cores
from megalm.data.rows import split_of
from megalm.data.text.inputs import list_inputs
from megalm.data.text.rows import read_rows
from megalm.data.tokenizer import load_tokenizer
from megalm.errors import UserError


def tokenized(call: Call, inputs: Sequence[str], flags: Values, workers: int | None) -> str:
    """A --data-path for one split's inputs. `flags` are `megalm preprocess`'s, for the reading and the tokenizer."""
    paths, splits = zip(*map(split_of, inputs), strict=True)
    flags = {name: value for name, value in (flags | {"dataset_split": splits[0]}).items() if value}
    # A tokenizer on the hub is known by its name, so that --print-config needs no network.
    named = flags.get("tokenizer_model")
    tokenizer = named if named and not os.path.exists(named) else _tokenizer(flags)
    key = [*map(_version, paths), tokenizer, *(flags.get(name, "") for name in ("dataset_config", "dataset_split"))]
    folder = open_cache(call.native.get("data_cache_path")).path("tokens", tuple(key))
    words = words_of({"input": paths, "output_prefix": folder / "data"} | flags)
    if _whole(folder):
        return str(folder)
    if call.printing:
        call.notes.append(f"first tokenize the data with `{shlex.join(['megalm', 'preprocess', *words])}`")
        return str(folder)
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as lock:  # The system releases a dead process's lock.
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not _whole(folder):
            config = parse(PreprocessConfig, words, "preprocess", "")
            print(f"tokenizing {' '.join(inputs)} into {folder}", flush=True)
            cores, column = min(workers or usable_cores(), usable_cores()), _text_column(paths, config.reading)
            preprocess(replace(config, json_keys=(column,), workers=cores, overwrite=True))
    return str(folder)


def _whole(folder: Path) -> bool:
    return any(folder.glob("*.idx"))  # It is written last.


def _version(name: str) -> str:
    """A name on the hub stands for itself; local files change with their sizes and times."""
    if not os.path.exists(name):
        return name
    files = sorted(os.path.realpath(source.name) for source in list_inputs([name], ReadFlags()))
    return repr([(file, os.stat(file).st_size, os.stat(file).st_mtime_ns) for file in files])


def _tokenizer(flags: Values) -> str:
    tokenizer = load_tokenizer(build_settings(TokenizerFlags, flags))
    if tokenizer is None:
        raise UserError("there is no tokenizer. Give --tokenizer_name.")
    return tokenizer.fingerprint


def _text_column(paths: Sequence[str], reading: ReadFlags) -> str:
    row = next(read_rows(paths, reading), None)
    return "text" if row is None or "text" in row.fields else next(iter(row.fields), "text")
