"""Writes any `ModelSource` as a Hugging Face folder, holding one tensor in memory at a time."""

import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from megalm.checkpoint.hf.load import ADAPTER_CONFIG, CONFIG, GENERATION, SOURCE_CONFIG, model_files
from megalm.checkpoint.hf.names import Fused, check_exportable, their_tensors
from megalm.checkpoint.hf.peft import ADAPTER_FILES, adapter_settings, adapter_tensors
from megalm.checkpoint.hf.publish import MANIFEST, entries_of, exported_from
from megalm.checkpoint.lora import base_folder, merged, with_base
from megalm.checkpoint.run_folder import is_step
from megalm.checkpoint.source import ModelSource, some_of
from megalm.checkpoint.tensor_files import DTYPES, bytes_of, header, read_json_or_empty, write_file
from megalm.distributed.sharding import WEIGHT, TensorShard
from megalm.errors import UserError
from megalm.files import atomic_write, file_lock
from megalm.models.config import ModelConfig
from megalm.models.hf_config import exported_arch, to_hf, with_source_keys
from megalm.tokenizer.export import exported_files
from megalm.tokenizer.files import Files, json_bytes, json_in, read_files, with_settings
from megalm.tokenizer.load import Tokenizer, tokenizer_in

MANIFEST_VERSION = 1
SHARD_BYTES = 5 * 10**9
Chunks = Iterator[bytes | memoryview]


def export(
    source: ModelSource,
    out: Path,
    dtype: str | None = None,
    shard_bytes: int = SHARD_BYTES,
    overwrite: bool = False,
    flag: str = "--to-hf",
) -> None:
    """Writes the folder `out` atomically, with any adapters merged. Errors call it by `flag`, which named it."""
    out = out.resolve()
    source = with_base(source)
    check_keeps_base(out, source.config, flag)
    source = merged(source)
    dtype = dtype or source.dtype
    check_destination(out, source.folder, overwrite, flag=flag)
    check_exportable(source.config)
    config, files = _config_and_files(source)
    source_config = json_in(files, SOURCE_CONFIG)
    files.pop(SOURCE_CONFIG, None)
    files[CONFIG] = json_bytes(with_source_keys(to_hf(config, dtype), source_config))
    tensors = their_tensors(config)
    sizes = {name: math.prod(fused.shape) * DTYPES[dtype][1] for name, fused in tensors.items()}
    shards = _shards(sizes, shard_bytes)
    if len(shards) > 1:
        weight_map = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": sum(sizes.values())}, "weight_map": weight_map}
        files["model.safetensors.index.json"] = json_bytes(index)
    contents = {file: _contents(source, {name: tensors[name] for name in shards[file]}, dtype) for file in shards}
    files[MANIFEST] = json_bytes(_manifest(source, [*contents, *files]))
    _write(out, contents, files, lambda: check_destination(out, source.folder, overwrite, flag=flag))


def export_adapter(source: ModelSource, out: Path, dtype: str, overwrite: bool = False) -> None:
    """Writes the adapters of a LoRA model, and its tokenizer, as a folder of PEFT's."""
    out = out.resolve()
    check_keeps_base(out, source.config, "--to-hf")
    check_destination(out, source.folder, overwrite)
    check_exportable(source.config)
    config, files = _config_and_files(source)
    assert config.lora and config.lora.base
    files.pop(SOURCE_CONFIG, None)
    files[ADAPTER_CONFIG] = json_bytes(adapter_settings(config))
    contents = {ADAPTER_FILES[0]: _contents(source, adapter_tensors(config), dtype)}
    # What PEFT's format has no place for.
    notes = {name: vars(config.lora.base)[name] for name in ("identity", "checksum", "stamp")}
    notes |= {"label_names": config.label_names, "score_offset": config.score_offset}
    files[MANIFEST] = json_bytes(_manifest(source, [*contents, *files]) | {"adapter": notes})
    _write(out, contents, files, lambda: check_destination(out, source.folder, overwrite))


def _trained_bos(source: ModelSource) -> int | None:
    return (source.state.get("vocabulary", {}) if source.state else exported_from(source.tokenizer_folder)).get("bos")


def _config_and_files(source: ModelSource) -> tuple[ModelConfig, Files]:
    folder = source.tokenizer_folder
    files = (source.files() if source.state else read_files(folder)) | model_files(source)
    arch = exported_arch(source.config)
    files = exported_files(files, folder, arch, trained_with_bos=_trained_bos(source) is not None)
    return _as_classifier(source, files) if source.config.num_labels else (source.config, files)


def _manifest(source: ModelSource, files: list[str]) -> dict[str, Any]:
    origin = {"identity": source.identity, "step": source.step, "run": (source.state or {}).get("run")}
    if source.state:  # Records whether training used a BOS token, which the tokenizer's files do not tell.
        origin["bos"] = _trained_bos(source)
    return {"version": MANIFEST_VERSION, "source": origin, "files": [*files, MANIFEST]}


def _write(out: Path, tensor_files: Mapping[str, Chunks], files: Files, check: Callable[[], None]) -> None:
    try:
        with _replacing(out, check) as temporary:
            for file, chunks in tensor_files.items():
                write_file(temporary / file, chunks)
            for file, data in files.items():
                (temporary / file).parent.mkdir(exist_ok=True)
                (temporary / file).write_bytes(data)
    except OSError as error:
        cause = error.strerror if error.errno else "another export is writing it"
        raise UserError(f"cannot write {out}: {cause}.") from None


@contextmanager
def _replacing(out: Path, check: Callable[[], None]) -> Iterator[Path]:
    """Yields a new folder, which takes the place of `out` if the block succeeds and `check` does not refuse."""
    with file_lock(out, wait=False):
        _clean_up(out)
        check()
        try:
            with atomic_write(out) as temporary:
                temporary.mkdir()
                yield temporary
                check()  # A large export takes minutes, in which the folder may have changed.
                if out.exists() and any(out.iterdir()):
                    out.rename(out.with_name(f"{out.name}.replaced-{os.urandom(4).hex()}"))
        finally:
            _clean_up(out)


def _clean_up(out: Path) -> None:
    """Removes what exports to `out` have left beside it, even killed ones. An export that nothing replaced returns."""
    name = re.escape(out.name)
    for path in sorted(out.parent.iterdir()):
        replaced = re.fullmatch(rf"{name}\.replaced-[0-9a-f]{{8}}", path.name)
        if replaced and not out.exists():
            path.rename(out)
        elif replaced or re.fullmatch(rf"\.{name}\.[0-9a-f]{{8}}\.partial", path.name):
            shutil.rmtree(path, ignore_errors=True)


def check_destination(out: Path, source: Path, overwrite: bool, *, flag: str = "--to-hf") -> None:
    """Refuses to write to `out` unless it is new, empty or, with `overwrite`, an earlier export and nothing else."""
    out, source = out.resolve(), source.resolve()
    if source.is_relative_to(out):
        raise UserError(f"{flag} {out} would replace its own input. Use another folder.")
    if any(map(is_step, (out, *out.parents))):
        raise UserError(f"{flag} {out} is a checkpoint, or inside one. Use another folder.")
    if not out.exists():
        return
    if not out.is_dir():
        raise UserError(f"{flag} {out} is a file. Use a new or empty folder.")
    exported = read_json_or_empty(out / MANIFEST).get("files", [])
    if others := sorted(name for name in entries_of(out) if name not in exported or (out / name).is_dir()):
        raise UserError(
            f"{flag} {out} holds {some_of(others)}, which no export wrote and even --overwrite does not discard. "
            "Use a new or empty folder."
        )
    if exported and not overwrite:
        raise UserError(f"{flag} {out} already holds an export. Add --overwrite to replace it.")


def check_keeps_base(out: Path, config: ModelConfig, flag: str) -> None:
    """Refuses to replace the base model of adapters, without which none of their checkpoints can be read."""
    if (base := base_folder(config)) and Path(base).resolve().is_relative_to(out.resolve()):
        raise UserError(f"{flag} {out} would replace the base model that these adapters need. Use another folder.")


def _shards(sizes: dict[str, int], limit: int) -> dict[str, list[str]]:
    """Assigns tensors to files of at most `limit` bytes. A larger tensor gets a file to itself."""
    groups: list[list[str]] = []
    room = 0
    for name, size in sizes.items():
        if size > room:
            groups.append([])
            room = limit
        groups[-1].append(name)
        room -= size
    if len(groups) == 1:
        return {"model.safetensors": groups[0]}
    return {f"model-{number:05d}-of-{len(groups):05d}.safetensors": names for number, names in enumerate(groups, 1)}


def _contents(source: ModelSource, tensors: dict[str, Fused], dtype: str) -> Chunks:
    yield header({name: (dtype, fused.shape) for name, fused in tensors.items()})[0]
    for name, fused in tensors.items():
        tensor = torch.empty(fused.shape, dtype=getattr(torch, dtype), device="cpu")
        outputs = tensor.T if fused.transposed else tensor
        for run in fused.runs:
            view = outputs[run.at : run.at + run.size]
            source.read_into([TensorShard(WEIGHT, run.name, run.global_shape, run.global_offset, view, True)])
        if not all(map(math.isfinite, tensor.aminmax())):
            advice = " Use --dtype bfloat16 or float32." if dtype == "float16" else ""
            raise UserError(f"{name} of {source.folder} is not finite in {dtype}.{advice}")
        yield bytes_of(tensor)


def _as_classifier(source: ModelSource, files: Files) -> tuple[ModelConfig, Files]:
    """The config and tokenizer files of a sequence classifier, made to agree on the padding token."""
    files = {name: content for name, content in files.items() if name != GENERATION}
    tokenizer = tokenizer_in(source.tokenizer_folder)
    pad, token = _padding(source.config, tokenizer)
    if tokenizer and token != tokenizer.config.get("pad_token"):
        files = with_settings(files, {"pad_token": token})
    return replace(_without_score_bias(source), pad_token_id=pad), files


def _padding(config: ModelConfig, tokenizer: Tokenizer | None) -> tuple[int | None, str | None]:
    """The padding id, and its text if it is a special token: naming any other token would change how text is split.

    transformers scores the last token that is not padding, so a reward model must not pad with its end token.
    """
    special = {tokenizer.vocabulary[token]: token for token in tokenizer.special_tokens()} if tokenizer else {}
    named = [tokenizer.vocabulary.get(tokenizer.config.get("pad_token") or "")] if tokenizer else []
    ends = {*config.eos_token_ids, tokenizer and tokenizer.eod} if config.is_reward_model else set()
    preferred = [config.pad_token_id, *named]
    last_rows = range(config.vocab_size - 1, config.vocab_size - 2 - len(ends), -1)
    choices = [*(pad for pad in preferred if pad in special), *special, *preferred, *last_rows]
    pad = next((pad for pad in choices if pad is not None and 0 <= pad < config.vocab_size and pad not in ends), None)
    return pad, None if pad is None else special.get(pad)


def _without_score_bias(source: ModelSource) -> ModelConfig:
    """transformers' classification heads have no bias, so the bias is folded into `score_offset`."""
    config = source.config
    if not config.score_bias:
        return config
    bias = torch.empty(1, dtype=torch.float64, device="cpu")
    source.read_into([TensorShard(WEIGHT, "score.bias", (1,), (0,), bias, True)])
    return replace(config, score_bias=False, score_offset=config.score_offset - bias.item())
