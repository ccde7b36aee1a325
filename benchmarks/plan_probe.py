"""Runs a layout's steps on real ranks, for their peak tensor memory or their time."""

import json
import statistics
import time
import weakref
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from megalm.cli.parser import parse
from megalm.data.pretraining.masks import Row, make_example
from megalm.distributed.host import host_all_reduce
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.data import outline
from megalm.training.loader import Loader
from megalm.training.model import Model
from megalm.training.objective import NextToken
from megalm.training.run import Run
from megalm.training.start import find_start
from megalm.training.step import train_step
from megalm.training.trainer import mesh_for


class LiveTensors(TorchDispatchMode):
    """Counts each storage from when it is made until it is freed. Scratch inside one operation is not seen."""

    def __init__(self) -> None:
        super().__init__()
        self.sizes: dict[int, int] = {}
        self.held = self.peak = 0

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        for tensor in tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and not tensor.is_meta:
                storage = tensor.untyped_storage()
                if id(storage) not in self.sizes:
                    self.sizes[id(storage)] = storage.nbytes()
                    self.held += storage.nbytes()
                    weakref.finalize(storage, self._free, id(storage))
        self.peak = max(self.peak, self.held)
        return result

    def _free(self, key: int) -> None:
        self.held -= self.sizes.pop(key)


def run_of(words: Sequence[str]) -> Run:
    settings = parse(PretrainSettings, words, "pretrain", "")
    return outline(settings, find_start(settings), None)


def peak_bytes(run: Run) -> int:
    """The fullest rank's, in the second step, when all state exists."""
    with LiveTensors() as live:
        model = _model(run)
        _step(run, model)
        live.peak = live.held
        _step(run, model)
    return int(host_all_reduce([live.peak], model.mesh.host, largest=True)[0])


def probe(_: torch.device, runs: Sequence[Run], rounds: int, path: Path) -> None:
    """The layouts take turns, so that a busy spell does not fall on one of them."""
    peaks, models = [peak_bytes(run) for run in runs], [_model(run) for run in runs]
    times = [[_step(run, model) for run, model in zip(runs, models, strict=True)] for _ in range(rounds + 1)]
    if dist.get_rank() == 0:
        path.write_text(json.dumps([peaks, [statistics.median(each) for each in zip(*times[1:], strict=True)]]))


def _model(run: Run) -> Model:
    model = Model(run.config, run.settings, mesh_for(run, torch.device("cpu")))
    model.initialise()
    return model


def _step(run: Run, model: Model) -> float:
    """Its seconds, until the weights are ready for the next."""

    def read(indices: Sequence[int]) -> list[Any]:
        rows = (
            np.random.default_rng(index).integers(0, run.config.vocab_size, run.seq_length + 1) for index in indices
        )
        return [make_example(Row(row), run.seq_length, run.settings.masks, None, (0,)) for row in rows]

    objective, host = NextToken(run.seq_length), model.mesh.host
    host_all_reduce([0], host)
    start = time.perf_counter()
    with closing(Loader(model, objective, read)) as loader:
        load = loader.load(range(run.settings.training.global_batch_size))
        train_step(model, objective, load.batches, load.totals, 1, 1e-4)
    for _ in model.backend.shards():  # The native back end waits here for its last all-gathers.
        pass
    return float(host_all_reduce([time.perf_counter() - start], host, largest=True)[0])
