"""One optimizer step, or one forward pass, over a DP rank's micro-batches, in the order of a pipeline schedule."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from megalm.data.batch import Batch
from megalm.distributed.collectives import Pending, all_reduce, receive, send
from megalm.distributed.lora import dropout_keys
from megalm.distributed.main_grad import WgradWork
from megalm.distributed.mesh import Mesh
from megalm.distributed.pipeline.schedules import BACKWARD, FORWARD, RECEIVE, SEND, WEIGHTS, Action, schedule
from megalm.distributed.seeds import derive_seed
from megalm.models.moe.router import Routing
from megalm.training.loader import TOKEN_KEYS
from megalm.training.model import Model
from megalm.training.objective import Objective, Sums

Finish = Callable[[Any, Tensor, Batch], Tensor]  # From the head and the last hidden states to a scaled loss.


class Outcome(NamedTuple):
    """A step's results. They are still on the device, so the host has not waited for them."""

    sums: Tensor  # This rank's part of the objective's sums, concatenated. `read_sums` all-reduces them.
    grad_norm: Tensor
    router_sums: Tensor | None = None  # A sparse model's, over all ranks. `Balancer.metrics` reads them.


def run_schedule(
    model: Model, name: str, batches: Sequence[Batch], finish: Finish, step: int = 0, routings: Sequence[Routing] = ()
) -> None:
    """Runs the micro-batches through the pipeline. `name` is a --pipeline-schedule, or `forward` for no gradients."""
    pp = model.mesh.pp
    training = name != "forward"
    if model.backend.module.training != training:
        model.backend.module.train(training)
    runner = _Runner(model, batches, finish, step, defer=name == "zero-bubble")
    if model.balancer:
        runner.routings = routings or model.balancer.routings(batches)
    handlers = {FORWARD: runner.forward, BACKWARD: runner.backward, WEIGHTS: runner.weights}
    handlers |= {SEND: runner.send, RECEIVE: runner.receive}
    with torch.set_grad_enabled(training):
        for action in schedule(name, pp.size, len(batches), len(model.stages))[pp.rank]:
            handlers[action.kind](action)
    for sending in runner.sending.values():
        sending.wait("pipeline")


class _Runner:
    def __init__(self, model: Model, batches: Sequence[Batch], finish: Finish, step: int, defer: bool) -> None:
        self.model = model
        self.batches = batches
        self.finish = finish
        self.step = step
        self.defer = defer  # Whether wgrad waits for an action of its own, as in the zero-bubble schedule.
        self.routings: Sequence[Routing] = ()  # One for each micro-batch, if the model is sparse.
        self.arriving: dict[tuple[str, int, int], Pending] = {}
        self.sending: dict[int, Pending] = {}  # The sends in flight, by peer.
        self.result: Tensor | None = None  # The activations or gradients that the next SEND passes on.
        self.graphs: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}  # A forward pass's input and output.
        self.deferred: dict[tuple[int, int], list[WgradWork]] = {}

    def forward(self, action: Action) -> None:
        model, mesh = self.model, self.model.mesh
        batch, stage = self.batches[action.micro_batch], model.stages[action.stage]
        inputs = batch.tokens if stage.first else self._arrived(action).requires_grad_(torch.is_grad_enabled())
        seed = derive_seed(model.settings.training.seed, self.step, action.micro_batch, mesh.dp_cp.rank)
        output = model.backend.forward(
            stage,
            inputs,
            batch.positions,
            batch.segments,
            seed,
            lambda head, hidden: self.finish(head, hidden, batch),
            self.routings[action.micro_batch] if self.routings else None,
            self._dropout_keys(batch),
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
            work.pop(0)()  # Popping frees each wgrad's saved tensors as soon as it is done.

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

    def _dropout_keys(self, batch: Batch) -> Tensor | None:
        """The tokens' keys for LoRA's dropout, with a row for each rank of sequence parallelism."""
        model, mesh = self.model, self.model.mesh
        if not (model.lora and model.lora.dropout and torch.is_grad_enabled()):
            return None
        seed = derive_seed(model.settings.training.seed, self.step, "lora")
        keys = dropout_keys(batch.extras[TOKEN_KEYS] if batch.extras else batch.tokens, seed)
        return keys.view(mesh.tp.size if mesh.layout.sequence_parallel else 1, -1)

    def _arrived(self, action: Action) -> Tensor:
        return self.arriving.pop((action.kind, action.micro_batch, action.stage)).wait("pipeline")


def train_step(
    model: Model,
    objective: Objective,
    batches: Sequence[Batch],
    totals: Sequence[float],
    step: int,
    lr: float,
    loss_scale: float = 1.0,
) -> Outcome:
    """Runs one optimizer step. `totals` is each loss term's weight in the whole global batch."""
    scales = [loss_scale / total if total else 0.0 for total in totals]
    balancer = model.balancer
    routings: Sequence[Routing] = ()
    if balancer:
        without_head = partial(run_schedule, model, "forward", batches, lambda _, hidden, __: hidden, step)
        routings = balancer.start_step(batches, step, loss_scale, without_head)
    sums = _run(model, model.settings.layout.pipeline_schedule, objective, batches, scales, step, routings)
    grad_norm = model.backend.step(lr, loss_scale)
    if balancer is None:
        return Outcome(sums, grad_norm)
    guard, finite = model.backend.spike_guard, grad_norm.isfinite()
    return Outcome(sums, grad_norm, balancer.end_step(finite & ~guard.skipping if guard else finite))


def forward_only(model: Model, objective: Objective, batches: Sequence[Batch]) -> Tensor:
    return _run(model, "forward", objective, batches, [1.0] * objective.terms, 0)


def read_sums(parts: Sequence[Tensor], objective: Objective, mesh: Mesh) -> list[Sums]:
    """All-reduces each of `parts`, and splits it into named sums. It waits for the device, on all ranks together."""
    rows = all_reduce(torch.stack(list(parts)), mesh.world).wait().cpu().numpy()
    edges = np.cumsum(list(objective.sums.values()))[:-1]
    return [dict(zip(objective.sums, np.split(row, edges), strict=True)) for row in rows]


def _run(
    model: Model,
    schedule: str,
    objective: Objective,
    batches: Sequence[Batch],
    scales: list[float],
    step: int,
    routings: Sequence[Routing] = (),
) -> Tensor:
    sums = torch.zeros(sum(objective.sums.values()), dtype=torch.float64, device=model.mesh.device)

    def finish(head: Any, hidden: Tensor, batch: Batch) -> Tensor:
        loss = objective.loss(head, hidden, batch, scales)
        if model.mesh.tp.rank == 0:  # The other TP ranks computed the same sums, which must count once.
            sums.add_(torch.cat([loss.sums[name].detach().double().flatten() for name in objective.sums]))
        return loss.value

    run_schedule(model, schedule, batches, finish, step, routings)
    return sums
