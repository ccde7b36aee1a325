"""Carries out one rank's list of pipeline actions, whatever the schedule. PP 1 is a schedule like any other."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.engine.model import Model
from megalm.layout.schedules import BACKWARD, FORWARD, RECEIVE, SEND, WEIGHTS, Action, schedule
from megalm.parallel.collectives import Pending, receive, send
from megalm.parallel.seeds import derive_seed
from megalm.parallel.sinks import Work

Finish = Callable[[Any, Tensor, Batch], Tensor]  # From the head and the last hidden states to a scaled loss.


def run_schedule(model: Model, name: str, batches: Sequence[Batch], finish: Finish, step: int = 0) -> None:
    """`name` is a training schedule's, or `forward`."""
    pp, training = model.mesh.pp, name != "forward"
    model.backend.module.train(training)
    runner = _Runner(model, batches, finish, step, defer=name == "zero-bubble")
    handlers = {
        FORWARD: runner.forward,
        BACKWARD: runner.backward,
        WEIGHTS: runner.weights,
        SEND: runner.send,
        RECEIVE: runner.receive,
    }
    with torch.set_grad_enabled(training):
        for action in schedule(name, pp.size, len(batches), len(model.stages))[pp.rank]:
            handlers[action.kind](action)
    for sending in runner.sending.values():
        sending.wait("pipeline")


class _Runner:
    def __init__(self, model: Model, batches: Sequence[Batch], finish: Finish, step: int, defer: bool) -> None:
        self.model, self.batches, self.finish, self.step, self.defer = model, batches, finish, step, defer
        self.arriving: dict[tuple[str, int, int], Pending] = {}
        self.sending: dict[int, Pending] = {}  # By peer.
        self.result: Tensor | None = None  # What the last computation has for another rank.
        self.graphs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # A forward pass's input and output.
        self.deferred: dict[tuple[int, int], list[Work]] = {}

    def forward(self, action: Action) -> None:
        model, mesh = self.model, self.model.mesh
        batch, stage = self.batches[action.micro_batch], model.stages[action.stage]
        inputs = batch.tokens if stage.first else self._arrived(action).requires_grad_(torch.is_grad_enabled())
        seed = derive_seed(model.settings.run.seed, self.step, action.micro_batch, mesh.dp_cp.rank)
        output = model.backend.forward(
            stage, inputs, batch.positions, batch.segments, seed, lambda head, hidden: self.finish(head, hidden, batch)
        )
        if torch.is_grad_enabled():
            self.graphs[action.micro_batch, action.stage] = inputs, output
        self.result = None if stage.last else output.detach()

    def backward(self, action: Action) -> None:
        key, stage = (action.micro_batch, action.stage), self.model.stages[action.stage]
        inputs, output = self.graphs.pop(key)
        grad = None if stage.last else self._arrived(action)
        self.deferred[key] = self.model.backend.backward(output, grad, stage.units if action.last else [], self.defer)
        self.result = inputs.grad

    @torch.no_grad()
    def weights(self, action: Action) -> None:
        work = self.deferred.pop((action.micro_batch, action.stage))
        while work:
            work.pop(0)()  # Each piece's tensors are freed as soon as it is done.

    def send(self, action: Action) -> None:
        assert self.result is not None
        if action.peer in self.sending:
            self.sending[action.peer].wait("pipeline")
        self.sending[action.peer], self.result = send(self.result, self.model.mesh.pp, action.peer), None

    def receive(self, action: Action) -> None:
        model, mesh = self.model, self.model.mesh
        rows = len(self.batches[action.micro_batch].tokens) // (mesh.tp.size if mesh.layout.sequence_parallel else 1)
        buffer = torch.empty((rows, model.config.hidden_size), dtype=model.dtype, device=mesh.device)
        self.arriving[action.flow, action.micro_batch, action.stage] = receive(buffer, mesh.pp, action.peer)

    def _arrived(self, action: Action) -> Tensor:
        return self.arriving.pop((action.kind, action.micro_batch, action.stage)).wait("pipeline")
