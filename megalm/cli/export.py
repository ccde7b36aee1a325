"""`megalm export`: writes a checkpoint as a Hugging Face folder."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Literal

from megalm.checkpoint.hf.load import CONFIG
from megalm.checkpoint.run_folder import check_not_superseded, saves_in
from megalm.checkpoint.source import ModelSource
from megalm.checkpoint.tensor_files import read_json
from megalm.cli.parser import parse
from megalm.config.flags import flag, non_default
from megalm.config.lora import LORA_BASE_HELP
from megalm.config.model import differences
from megalm.errors import UserError
from megalm.models.config import ModelConfig
from megalm.models.hf_config import DROPOUTS, from_hf, is_multimodal, to_hf
from megalm.tokenizer.files import VOCABULARY_FILES

ABOUT = "Writes a checkpoint as a Hugging Face folder: safetensors, config.json and the tokenizer."
SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")


@dataclass(frozen=True)
class ExportFlags:
    """Export."""

    load: tuple[str, ...] = flag(
        help="model to export: a checkpoint, a run's folder (newest intact step), or a Hugging Face folder or hub "
        "name; several are averaged",
        checkpoint=True,
    )
    to_hf: str = flag(help="folder to write the Hugging Face model to")
    dtype: Literal["float32", "bfloat16", "float16"] | None = flag(
        None, "dtype of the exported weights; by default the run's training precision, or a Hugging Face model's own"
    )
    max_shard_size: str = flag("5GB", "maximum size of each safetensors file, such as 500MB or 2GiB")
    overwrite: bool = flag(False, "replace an earlier export in the --to-hf folder")
    average_last: int | None = flag(None, "average the newest N checkpoints of the run in --load", least=2)
    adapter: bool = flag(False, "write only a LoRA model's adapters, in PEFT's format and by default in float32")
    lora_base: str | None = flag(None, LORA_BASE_HELP, path=True, checkpoint=True)

    def __post_init__(self) -> None:
        if self.average_last and len(self.load) > 1:
            raise UserError("--average-last takes its checkpoints from one run's folder. Give one --load, or drop it.")
        if self.adapter and (self.average_last or len(self.load) > 1):
            raise UserError("the mean of adapters is not the mean of their models. Drop --adapter to average.")
        if self.adapter and "max_shard_size" in non_default(self):
            raise UserError("PEFT's adapters are one file, so --max-shard-size has no effect on --adapter. Drop it.")


def main(words: Sequence[str]) -> None:
    flags = parse(ExportFlags, words, "export", ABOUT)
    shard_bytes = _parse_size(flags.max_shard_size)
    names, out = _models(flags), Path(flags.to_hf).expanduser()
    from megalm.checkpoint.average import averaged
    from megalm.checkpoint.hf.export import check_destination, check_keeps_base, export, export_adapter
    from megalm.checkpoint.load import open_model
    from megalm.checkpoint.lora import merged
    from megalm.tokenizer.export import export_warnings

    for name in names:
        check_destination(out, Path(name).expanduser(), flags.overwrite)
    notices: list[str] = []
    sources = [_open(name, flags, notices) for name in names]
    for each in sources:
        check_keeps_base(out, each.config, "--to-hf")
    source = averaged(list(map(merged, sources))) if len(sources) > 1 else sources[0]
    dtype = flags.dtype or ("float32" if flags.adapter else source.dtype)
    config = replace(source.config, lora=None)
    if flags.adapter and (lora := source.config.lora) and lora.base:
        notices += _adapter_notices(source, open_model(lora.base.folder))
    else:
        notices += _dropout_notices(config, dtype)
    if not source.files().keys() & VOCABULARY_FILES:
        notices.append(f"{source.folder} has no tokenizer, so neither has the export.")
    for notice in notices:
        print(f"notice: {notice}", file=sys.stderr)
    for warning in export_warnings(source.files(), config.arch):
        print(warning, file=sys.stderr)
    if flags.adapter:
        export_adapter(source, out, dtype, flags.overwrite)
    else:
        export(source, out, dtype, shard_bytes, flags.overwrite)
    what = "the adapters of " if flags.adapter else "the mean of " if len(sources) > 1 else ""
    origins = (str(each.folder) if each.state else name for name, each in zip(names, sources, strict=True))
    print(f"Exported {what}{', '.join(origins)} to {out} in {dtype}.")


def _models(flags: ExportFlags) -> Sequence[str]:
    if not flags.average_last:
        return flags.load
    folder = Path(flags.load[0]).expanduser()
    saves = saves_in(folder) if folder.is_dir() else []
    if len(saves) < flags.average_last:
        raise UserError(
            f"--average-last {flags.average_last} needs that many checkpoints, and {folder} has {len(saves)}."
        )
    return [str(path) for _, path in reversed(saves[: flags.average_last])]


def _open(name: str, flags: ExportFlags, notices: list[str]) -> ModelSource:
    """Opens a model with its checksums verified, and adds to `notices`."""
    from megalm.checkpoint.load import open_model
    from megalm.checkpoint.lora import with_base
    from megalm.checkpoint.recovery import newest_intact
    from megalm.distributed.mesh import Group

    path = Path(name).expanduser()
    source, damage = newest_intact(path, Group(), repair=False) if name and path.is_dir() else (None, [])
    source = source or open_model(name, lora_base=flags.lora_base)
    check_not_superseded(path, source)
    if (flags.adapter or flags.lora_base) and not source.config.lora:
        given = "--adapter" if flags.adapter else "--lora-base"
        raise UserError(
            f"{given} is for a model that was trained with LoRA, and {name} has no adapters. Drop it, or if they were "
            "merged into this model, give their run's checkpoints as --load."
        )
    source = with_base(source, flags.lora_base)
    notices += damage + source.notices
    return source


def _dropout_notices(config: ModelConfig, dtype: str) -> list[str]:
    exported = from_hf(to_hf(config, dtype))
    return [
        f"transformers' {config.arch} has no {name} of {getattr(config, name)}. That matters only for further training."
        for name in DROPOUTS
        if getattr(exported, name) != getattr(config, name)
    ]


def _adapter_notices(source: ModelSource, base: ModelSource) -> list[str]:
    """PEFT builds the model from the base's config.json. Refuses adapters that were trained under other settings."""
    from megalm.tokenizer.resolve import generation_stop_tokens

    config = replace(source.config, lora=None)
    if base.state is None and is_multimodal(read_json(base.folder / CONFIG)):
        raise UserError("the base model is multimodal, and names its modules otherwise in PEFT. Drop --adapter.")
    head = ("vocab_size", "num_labels", "label_names", "score_bias")
    alike = replace(config, **{name: getattr(base.config, name) for name in (*head, *DROPOUTS)})
    if changes := differences(base.config, alike):
        raise UserError(
            f"PEFT would use the base model's settings, which this run changed ({', '.join(changes)}). Drop --adapter "
            "to export the merged model."
        )
    known_stops = generation_stop_tokens(base) or base.config.eos_token_ids
    new_stops = (
        [] if config.num_labels else [stop for stop in generation_stop_tokens(source) if stop not in known_stops]
    )
    notices = {
        f"PEFT generates with the base model's end tokens, which lack {new_stops}. Set the model's generation_config "
        "to GenerationConfig.from_pretrained of this export.": new_stops,
        f"The base is a megalm checkpoint. Give PEFT its export: megalm export --load {base.folder}": base.state,
        f"Before PEFT loads them, resize the base model's embedding to {config.vocab_size} tokens, as "
        "AutoPeftModel does.": config.vocab_size != base.config.vocab_size,
        f"PEFT does not subtract the score offset, {config.score_offset:.4f}.": config.score_offset,
    }
    return [notice for notice, applies in notices.items() if applies]


def _parse_size(text: str) -> int:
    match = SIZE.fullmatch(text.strip().upper())
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")) if match else 0
    if size < 1:
        raise UserError(f"--max-shard-size cannot be {text!r}. Use a size such as 500MB or 2GiB.")
    return size
