"""Completes stored adapters with their base model, and merges the two. Tensors are computed as they are read."""

import hashlib
import math
import zlib
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from megalm.checkpoint.load import open_model
from megalm.checkpoint.source import BAND, ComputedRows, ModelSource, StoredTensor, some_of
from megalm.checkpoint.tensor_files import TensorReader
from megalm.distributed.sharding import LORA_A, LORA_B, TOKEN_ROWS, VOCAB_TABLES
from megalm.errors import UserError
from megalm.models.config import LoRABase, ModelConfig
from megalm.models.lora import lora_trains
from megalm.models.spec import global_shapes, lora_modules

if TYPE_CHECKING:
    from torch import Tensor

READERS = 8  # The threads that read a base model for its checksum.


def with_base(
    source: ModelSource, given: str | None = None, hints: Iterable[str | None] = (), thorough: bool = True
) -> ModelSource:
    """Adds the frozen weights to stored adapters. Their base is `given`, or else where they or the `hints` say.

    If `thorough`, a base whose files have been touched is read whole, to compare its checksum.
    """
    config, lora = source.config, source.config.lora
    if lora is None or lora.base is None:
        return source
    places = [given] if given else [lora.base.folder, *filter(None, hints), lora.base.name]
    base, found = _find_base(source, lora.base, places, thorough)
    shapes = {name: shape for name, shape in global_shapes(config).items() if not lora_trains(name)}
    frozen = {name: base.weights[name] for name in shapes if name in base.weights}
    for name in frozen.keys() & VOCAB_TABLES if lora.tokens else ():
        frozen[name] = StoredTensor.computed(shapes[name], partial(_table_rows, frozen[name], {}))
    if unfit := [name for name, shape in shapes.items() if name not in frozen or frozen[name].shape != shape]:
        raise UserError(f"the adapters in {source.folder} do not fit their base model ({some_of(unfit)}).")
    return replace(source, config=replace(config, lora=replace(lora, base=found)), weights={**source.weights, **frozen})


def base_folder(config: ModelConfig) -> str | None:
    return config.lora.base.folder if config.lora and config.lora.base else None


def completed(source: ModelSource, config: ModelConfig, lora_base: str | None) -> ModelSource:
    """On a rank: stored adapters with their base's weights, and merged with them unless `config` has adapters too."""
    hints = base_folder(config), lora_base
    source = with_base(source, hints=hints, thorough=False)  # The launcher has compared the checksum.
    return source if config.lora else merged(source)


def _find_base(
    source: ModelSource, recorded: LoRABase, places: list[str], thorough: bool
) -> tuple[ModelSource, LoRABase]:
    faults = {}
    for place in dict.fromkeys(places):
        try:
            base = open_model(place)
        except UserError as error:
            faults[place] = f"cannot be opened ({str(error).rstrip('.')})"
            continue
        same = base.identity == recorded.identity
        stamp = _stamp(base) if thorough and recorded.checksum else recorded.stamp
        if same and (stamp == recorded.stamp or _checksum(base) == recorded.checksum):
            located = recorded if place == recorded.folder else base.as_base(place)
            return base, replace(located, checksum=recorded.checksum, stamp=stamp)
        faults[place] = "has other weights than in their training"
    raise UserError(
        f"{source.folder} holds only adapters, and their base model in {places[0]} {faults[places[0]]}. "
        f"Give the place of the {recorded.name} that they were trained on as --lora-base."
    )


def with_checksum(config: ModelConfig) -> ModelConfig:
    """Reads a LoRA model's base whole, unless it has a checksum. A megalm checkpoint's identity already is one."""
    lora = config.lora
    if lora is None or lora.base is None or lora.base.checksum or (base := open_model(lora.base.folder)).state:
        return config
    return replace(config, lora=replace(lora, base=replace(lora.base, stamp=_stamp(base), checksum=_checksum(base))))


def _stamp(base: ModelSource) -> str:
    files = {path.name: path.stat() for pattern in ("*.safetensors", "*.bin") for path in base.folder.glob(pattern)}
    described = sorted((name, status.st_size, status.st_mtime_ns) for name, status in files.items())
    return hashlib.sha256(repr(described).encode()).hexdigest()[:16]


def _checksum(base: ModelSource) -> str:
    tensors = {id(shard.stored): shard.stored for name in sorted(base.weights) for shard in base.weights[name].shards}
    with ThreadPoolExecutor(READERS) as pool:
        return hashlib.sha256(repr(list(pool.map(_crc, tensors.values()))).encode()).hexdigest()


def _crc(tensor: TensorReader | ComputedRows) -> int:
    assert not isinstance(tensor, ComputedRows)
    crc, rows, step = 0, tensor.shape[0], max(1, BAND // math.prod(tensor.shape[1:]))
    for start in range(0, rows, step):
        crc = zlib.crc32(tensor.raw(start, min(start + step, rows)), crc)
    return crc


def merged(source: ModelSource) -> ModelSource:
    """The model without LoRA that computes the same, from adapters `with_base`. Each sum is taken in fp32."""
    lora, stored = source.config.lora, source.weights
    if lora is None:
        return source
    config = replace(source.config, lora=None)
    weights = {name: stored[name] for name in global_shapes(config)}
    for number in range(config.num_layers):
        for modules in lora_modules(config).values():
            layer = f"layers.{number}"
            if a := stored.get(f"{layer}.{modules[0]}.{LORA_A}"):
                for module in modules:
                    weight, b = (stored[f"{layer}.{module}.{kind}"] for kind in ("weight", LORA_B))
                    rows = partial(_merged_rows, weight, a, b, lora.scale)
                    weights[f"{layer}.{module}.weight"] = StoredTensor.computed(weight.shape, rows)
    for name in weights.keys() & VOCAB_TABLES if lora.tokens else ():
        trained = stored[_token_rows_of(name)]
        replaced = dict(zip(lora.tokens, trained.rows(0, len(lora.tokens)), strict=True))
        weights[name] = StoredTensor.computed(weights[name].shape, partial(_table_rows, weights[name], replaced))
    return replace(source, config=config, weights=weights)


def with_token_rows(source: ModelSource, config: ModelConfig, new_tokens: tuple[int, ...]) -> ModelSource:
    """Gives `source` the trained rows of `config`: a token's own row or, for one of `new_tokens`, the mean row."""
    import torch

    if not (config.lora and config.lora.tokens):
        return source
    weights, tables = dict(source.weights), merged(source).weights
    for name in tables.keys() & VOCAB_TABLES:
        table = tables[name]
        mean = table.mean_row(min(*new_tokens, table.shape[0])) if new_tokens else None
        chosen = [mean if token in new_tokens else table.rows(token, token + 1)[0] for token in config.lora.tokens]
        rows = torch.stack(chosen)  # type: ignore[arg-type]
        weights[_token_rows_of(name)] = StoredTensor.computed(tuple(rows.shape), partial(_slice_of, rows))
    return replace(source, weights=weights)


def _token_rows_of(table: str) -> str:
    return table.replace("weight", TOKEN_ROWS)


def _slice_of(rows: "Tensor", start: int, stop: int) -> "Tensor":
    return rows[start:stop]


def _merged_rows(
    weight: StoredTensor, a: StoredTensor, b: StoredTensor, scale: float, start: int, stop: int
) -> "Tensor":
    return weight.rows(start, stop).addmm_(b.rows(start, stop), a.rows(0, a.shape[0]), alpha=scale)


def _table_rows(table: StoredTensor, replaced: Mapping[int, "Tensor"], start: int, stop: int) -> "Tensor":
    """A table's rows with some replaced. Those past its end, for tokens that were added, are zeros."""
    import torch

    rows = torch.zeros(stop - start, table.shape[1], dtype=torch.float32, device="cpu")
    if start < table.shape[0]:
        rows[: table.shape[0] - start] = table.rows(start, min(stop, table.shape[0]))
    for token, row in replaced.items():
        if start <= token < stop:
            rows[token - start] = row
    return rows
