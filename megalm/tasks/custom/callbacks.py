"""--callbacks: calls users' callbacks, and gives them a narrow view of the trainer."""

from collections.abc import Sequence
from functools import cached_property
from types import MappingProxyType
from typing import Any

import numpy as np

from megalm.distributed.host import host_all_reduce
from megalm.distributed.mesh import Mesh
from megalm.errors import UserError
from megalm.inference.completions import complete, completion_text
from megalm.inference.config import SamplingParams
from megalm.plugins import interface
from megalm.plugins.load import as_user_error, load
from megalm.tasks.evaluate.config import BATCH_SIZE
from megalm.tokenizer.load import Tokenizer, tokenizer_from
from megalm.tokenizer.resolve import with_bos
from megalm.training import mailbox
from megalm.training.loop import Callback, Trainer
from megalm.training.objective import Metrics, check_metric_names
from megalm.training.run import Run

FLAG = "--callbacks"
HOOKS = [name for name in vars(interface.Callback) if name.startswith("on_")]


class _Training(interface.Training):
    def __init__(self, trainer: Trainer) -> None:
        self._trainer = trainer
        self._asked = {"save": False, "stop": False}

    @property
    def step(self) -> int:
        return self._trainer.progress.step

    @property
    def rank(self) -> int:
        return self._trainer.mesh.world.rank

    def say(self, line: str) -> None:
        self._trainer.say(str(line))

    def save(self) -> None:
        if not self._trainer.run.settings.saving.save:
            raise UserError("a callback asks for a checkpoint, but the run has no folder for one. Give --save.")
        self._asked["save"] = True

    def stop(self) -> None:
        self._asked["stop"] = True

    def generate(self, prompts: Sequence[str], max_new_tokens: int) -> list[str]:
        if isinstance(prompts, str):
            raise TypeError("generate takes a list of prompts")
        run, tokenizer = self._trainer.run, self._tokenizer
        stops = tuple({*run.config.eos_token_ids, *run.vocabulary.stops})
        sampling = SamplingParams(max_new_tokens, greedy=True, stop_tokens=stops, batch_size=BATCH_SIZE)
        rows = [np.array(with_bos(ids, run.vocabulary.bos), np.int64) for ids in tokenizer.encode_batch(prompts)]
        with self._trainer.paused():
            done = complete(self._trainer.task.model, rows, range(len(rows)), sampling)
        return [completion_text(tokenizer, row, each.tokens, stops) for row, each in zip(rows, done, strict=True)]

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        if (tokenizer := tokenizer_from(self._trainer.run.vocabulary.files)) is None:
            raise UserError("a callback generates text, and so needs a tokenizer. Give --tokenizer-model.")
        return tokenizer


class UserCallbacks(Callback):
    def __init__(self, run: Run, mesh: Mesh) -> None:
        self.callbacks = []
        for name in run.settings.training.callbacks:
            kind = load(FLAG, name, interface.Callback)
            if unknown := [hook for hook in dir(kind) if hook.startswith("on_") and hook not in HOOKS]:
                raise UserError(f"{FLAG} {name}: {unknown[0]} would never be called. The hooks are {', '.join(HOOKS)}.")
            with as_user_error(FLAG, name):
                self.callbacks.append((name, kind()))

    def on_train_start(self, trainer: Trainer) -> None:
        self.training = _Training(trainer)
        self._call("on_start")

    def step_metrics(self, trainer: Trainer, so_far: Metrics) -> Metrics:
        return self._added("on_log", so_far, "")

    def evaluation_metrics(self, trainer: Trainer, so_far: Metrics) -> Metrics:
        record = {"step": trainer.progress.step, **{f"eval_{name}": value for name, value in so_far.items()}}
        return self._added("on_evaluate", record, "eval_")

    def on_step_end(self, trainer: Trainer) -> None:
        self._call("on_step")
        asked = self.training._asked
        save, stop = host_all_reduce([asked["save"], asked["stop"]], trainer.mesh.host)
        asked["save"] = False
        trainer.save_requested |= bool(save)
        if stop and not trainer.leaving:
            trainer.stop_reason = mailbox.CALLBACK

    def on_train_end(self, trainer: Trainer) -> None:
        self._call("on_end")

    def _call(self, hook: str, *arguments: Any) -> list[tuple[str, Any]]:
        results = []
        for name, callback in self.callbacks:
            with as_user_error(FLAG, name):
                results.append((name, getattr(callback, hook)(self.training, *arguments)))
        return results

    def _added(self, hook: str, record: Metrics, prefix: str) -> Metrics:
        """The metrics that the callbacks return, without `prefix`."""
        added: Metrics = {}
        for name, result in self._call(hook, MappingProxyType(record)):
            with as_user_error(FLAG, name):
                values = {key.removeprefix(prefix): float(value) for key, value in (result or {}).items()}
            check_metric_names(f"{FLAG} {name}", values, {key.removeprefix(prefix) for key in record} | set(added))
            added |= values
        return added
