"""What each rank does: the trainer's own steps. The first rank also runs the reference, and judges."""

import math
from contextlib import closing

import numpy as np
import torch

from megalm.engine.loader import Loader
from megalm.engine.model import Model
from megalm.engine.step import read_sums, train_step
from megalm.engine.train import mesh_for
from megalm.errors import UserError
from megalm.parallel.collectives import host_all_reduce
from megalm.parallel.mesh import Group
from megalm.parallel.pieces import EXP_AVG, WEIGHT
from megalm.tasks.language import NextToken
from megalm.verify.reference import Check, Observed, Reference
from megalm.verify.samples import reader
from megalm.verify.trial import Trial
from megalm.verify.wholes import assemble, load_start, whole_start

MOST_LISTED = 6


def compare(device: torch.device, trial: Trial) -> None:
    """Returns only on agreement. Otherwise every rank raises the same error."""
    job, settings = trial.job, trial.job.settings
    model, objective, read = (
        Model(job.config, settings, mesh_for(job, device)),
        NextToken(job.seq_length),
        reader(trial),
    )
    host, size, layout = model.mesh.host, settings.run.global_batch_size, job.layout
    load_start(model, trial.weights)
    weights, faults = assemble(model, WEIGHT)
    reference = None
    if host.rank == 0:
        sizes = f"TP {layout.tp} x PP {layout.pp} x CP {layout.cp} x DP {layout.dp}"
        precision = str(model.dtype).removeprefix("torch.")
        title = f"{sizes}, ZeRO {settings.layout.zero_stage}, {precision} on {device.type}, against one process:"
        print(*job.notices, title, sep="\n", flush=True)
        start = whole_start(job, trial.weights, device)
        faults += [f"the initial value of {name} differs" for name in start if not start[name].equal(weights[name])]
        reference = Reference(job.config, settings.optimizer, model.dtype, start)
    _conclude(faults, "before the first step", host)

    scale = (settings.scaling.loss_scale or settings.scaling.initial_loss_scale) if settings.run.fp16 else 1.0
    with closing(Loader(model, objective, read)) as loader:
        for step in range(1, settings.verify.verify_steps + 1):
            samples = range((step - 1) * size, step * size)
            load = loader.load(samples)
            while True:  # A step that overflows must change nothing, so it is simply tried again.
                outcome = train_step(model, objective, load.batches, load.totals, step, settings.optimizer.lr, scale)
                norm = float(outcome.grad_norm)
                if not host_all_reduce([not math.isfinite(norm)], host)[0] or scale <= 1:
                    break
                scale /= 2
            loss = objective.metrics(read_sums([outcome.sums], objective, model.mesh)[0])["loss"]
            (weights, held), (moments, _) = assemble(model, WEIGHT), assemble(model, EXP_AVG)
            faults = []
            if reference:
                checks = reference.step(read(samples), scale, Observed(loss, norm, weights, moments))
                print(_summary(step, loss, norm, checks), flush=True)
                faults = [_explain(check) for check in checks if not check.passed]
            _conclude(faults + held, f"at step {step}", host)
    if reference:
        print(f"The layout agrees with one process, in all {len(weights)} parameters.", flush=True)


def _summary(step: int, loss: float, norm: float, checks: list[Check]) -> str:
    kinds = ("loss", "gradient norm", "gradient", "update")
    # A gradient that is zero but for rounding, as a key's bias has, has no relative error to speak of.
    worst = [max((c.relative for c in checks if c.what == kind and c.size > c.allowed), default=0) for kind in kinds]
    errors = ", ".join(f"{kind} {error:.0e}" for kind, error in zip(kinds, worst, strict=True))
    return f"step {step}: loss {loss:.6f}, norm {norm:.6f}; largest relative errors: {errors}"


def _explain(check: Check) -> str:
    subject = f"{check.what} of {check.parameter}" if check.parameter else check.what
    return f"the {subject} is off by {check.error:.2e} in {check.size:.2e}, where rounding explains {check.allowed:.1e}"


def _conclude(faults: list[str], when: str, host: Group) -> None:
    """Goes by the first rank's findings."""
    lines = faults[:MOST_LISTED] + [f"and {len(faults) - MOST_LISTED} more"] * (len(faults) > MOST_LISTED)
    text = "\n  ".join(lines).encode() if host.rank == 0 else b""
    if length := int(host_all_reduce([len(text)], host)[0]):
        found = host_all_reduce(list(text.ljust(length, b"\0")), host).astype(np.uint8).tobytes().decode()
        raise UserError(f"the layout disagrees with one process {when}. First, {found}")
