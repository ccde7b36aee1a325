"""`megalm export`: writes a checkpoint as a Hugging Face folder."""

import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from megalm.cli.parser import parse
from megalm.config.flags import flag
from megalm.errors import UserError
from megalm.models.hf_config import DROPOUTS, from_hf, to_hf
from megalm.tokenizer.files import VOCABULARY_FILES

ABOUT = "Writes a checkpoint as a Hugging Face folder: safetensors, config.json and the tokenizer."
SIZE = re.compile(r"(\d+(?:\.\d+)?) ?(?:([KMGT])(I?))?B?")


@dataclass(frozen=True)
class ExportFlags:
    """Export."""

    load: str = flag(
        help="model to export: a checkpoint, a run's folder (newest intact step), or a Hugging Face folder or hub name"
    )
    to_hf: str = flag(help="folder to write the Hugging Face model to")
    dtype: Literal["float32", "bfloat16", "float16"] | None = flag(
        None, "dtype of the exported weights; by default the run's training precision, or a Hugging Face model's own"
    )
    max_shard_size: str = flag("5GB", "maximum size of each safetensors file, such as 500MB or 2GiB")
    overwrite: bool = flag(False, "replace an earlier export in the --to-hf folder")


def main(words: Sequence[str]) -> None:
    flags = parse(ExportFlags, words, "export", ABOUT)
    shard_bytes = _parse_size(flags.max_shard_size)
    load, out = Path(flags.load).expanduser(), Path(flags.to_hf).expanduser()
    from megalm.checkpoint.hf.export import check_destination, export
    from megalm.checkpoint.load import open_model
    from megalm.checkpoint.recovery import newest_intact
    from megalm.checkpoint.run_folder import check_not_superseded
    from megalm.distributed.mesh import Group
    from megalm.tokenizer.export import export_warnings

    check_destination(out, load, flags.overwrite)
    source, notices = newest_intact(load, Group(), repair=False) if flags.load and load.is_dir() else (None, [])
    source = source or open_model(flags.load)
    check_not_superseded(load, source)
    dtype = flags.dtype or source.dtype
    config = source.config
    exported = from_hf(to_hf(config, dtype))
    notices += source.notices + [
        f"transformers' {config.arch} has no {name} of {getattr(config, name)}. That matters only for further training."
        for name in DROPOUTS
        if getattr(exported, name) != getattr(config, name)
    ]
    if not source.files().keys() & VOCABULARY_FILES:
        notices.append(f"{source.folder} has no tokenizer, so neither has the export.")
    for notice in notices:
        print(f"notice: {notice}", file=sys.stderr)
    for warning in export_warnings(source.files(), config.arch):
        print(warning, file=sys.stderr)
    export(source, out, dtype, shard_bytes, flags.overwrite)
    print(f"Exported {flags.load if source.state is None else source.folder} to {out} in {dtype}.")


def _parse_size(text: str) -> int:
    match = SIZE.fullmatch(text.strip().upper())
    size = int(float(match[1]) * (1024 if match[3] else 1000) ** " KMGT".index(match[2] or " ")) if match else 0
    if size < 1:
        raise UserError(f"--max-shard-size cannot be {text!r}. Use a size such as 500MB or 2GiB.")
    return size
