"""Runs the engine on real ranks, and puts the ranks' pieces back together as whole tensors."""

import json
import os
import shlex
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

from megalm.checkpoint.load import open_model
from megalm.cli.parser import parse
from megalm.data.batch import pack
from megalm.data.example import Example
from megalm.distributed.sharding import WEIGHT, TensorShard
from megalm.models.spec import global_shapes
from megalm.optim import buckets
from megalm.optim.optimizers import EXP_AVG, EXP_AVG_SQ, MOMENTUM
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.data import outline, prepare
from megalm.tasks.pretrain.task import Pretrain
from megalm.training.callbacks.checkpoint import find_source
from megalm.training.loader import Loader
from megalm.training.model import Model, warm_start
from megalm.training.objective import NextToken
from megalm.training.start import find_start
from megalm.training.step import read_sums, run_schedule, train_step
from megalm.training.trainer import mesh_for, train
from support.ranks import run_ranks

# A large epsilon keeps Adam from blowing rounding noise in tiny gradients up to whole steps.
COMMON = "--seq-length 32 --global-batch-size 8 --train-iters 10 --lr 1e-2 --adam-eps 1e-3 --weight-decay 0.1 "


def settings_of(flags):
    return parse(PretrainSettings, shlex.split(flags), "pretrain", "")


def run_of(flags):
    """A run that needs no data."""
    settings = settings_of(COMMON + flags)
    return outline(settings, find_start(settings), None)


def this_device():
    on_gpu = dist.is_initialized() and dist.get_backend() == "nccl"
    return torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")


def on_ranks(run, function, *args, device="cpu", **options):
    preload = (
        ("deepspeed",) if run.settings.layout.zero_stage > 1 or getattr(run.settings.layout, "deepspeed", 0) else ()
    )
    return run_ranks(run.layout.world, function, run, *args, device=device, preload=preload, **options)


def build_model(run):
    """On a rank: with the weights of --init-from, or fresh ones."""
    model = Model(run.config, run.settings, mesh_for(run, this_device()))
    source, _ = find_source(run, None, model.mesh.host)
    if source and run.config.lora:
        warm_start(model, source)
    elif source:
        model.load(source, moments=False)
    else:
        model.initialise()
    return model


def random_examples(count, vocab=211, seed=0, longest=32, masks=False):
    """Uneven lengths and weights; the second has nothing to score. `masks` adds documents and prefixes."""
    rng, examples = np.random.default_rng(seed), []
    for number in range(count):
        length = int(rng.integers(longest // 2, longest + 1))
        tokens = rng.integers(0, vocab, length + 1)
        weights = (rng.choice([0, 0.5, 1, 2], length) * (number != 1)).astype(np.float32)
        offsets = np.unique([0, length, *rng.integers(1, length, 3 * masks)])
        prefixes = rng.integers(0, np.diff(offsets) + 1) * masks
        positions = np.arange(length) - np.repeat(offsets[:-1], np.diff(offsets))
        examples.append(Example(tokens[:-1], tokens[1:], weights, positions, offsets, prefixes))
    return examples


def token_logits(run, examples):
    """On a single rank."""
    model, found = build_model(run), []
    run_schedule(model, "forward", [pack(examples, model.mesh)], lambda head, x, _: found.append(x @ head.weight.T))
    return found[0][:, : run.config.vocab_size]


def pieces_here(model):
    return [
        (p.kind, p.name, p.global_shape, p.global_offset, p.view.detach().cpu().clone(), p.owned)
        for p in model.backend.shards()
    ]


def assemble(pieces_by_rank):
    """{kind: {name: whole tensor}}. Owned pieces must cover each once, and every other copy equal them bitwise."""
    wholes, pieces = {}, [piece for pieces in pieces_by_rank for piece in pieces]
    for kind, name, whole, corner, view, owned in sorted(pieces, key=lambda piece: not piece[-1]):
        tensor = wholes.setdefault(kind, {}).setdefault(name, torch.full(whole, torch.nan))
        place = tensor[tuple(slice(start, start + size) for start, size in zip(corner, view.shape, strict=True))]
        if owned:
            assert place.isnan().all(), f"{name} is owned twice"
            place.copy_(view)
        else:
            assert torch.equal(place, view), f"copies of {kind} {name} differ"
    assert not any(tensor.isnan().any() for tensors in wholes.values() for tensor in tensors.values())
    return wholes


@dataclass
class Result:
    losses: list
    norms: list
    gradients: dict  # Of the first step, after clipping.
    weights: dict  # After the last step.


def _steps(run, examples, loss_scale):
    model, size = build_model(run), run.settings.training.global_batch_size
    objective = NextToken(run.seq_length, z_loss_coeff=run.settings.next_token.z_loss_coeff)
    loader = Loader(model, objective, lambda indices: [examples[index] for index in indices])
    losses, norms, first = [], [], None
    for step in range(len(examples) // size):
        load = loader.load(range(step * size, (step + 1) * size))
        outcome = train_step(
            model, objective, load.batches, load.totals, step + 1, run.settings.optimizer.lr, loss_scale
        )
        losses.append(objective.metrics(read_sums([outcome.sums], objective, model.mesh)[0])["loss"])
        norms.append(float(outcome.grad_norm))
        first = first or pieces_here(model)
    return losses, norms, first, pieces_here(model)


def run_steps(flags, examples, loss_scale=1.0, **options):
    """One step at a constant rate for each global batch in `examples`."""
    run = run_of(flags)
    return _result(run, on_ranks(run, _steps, examples, loss_scale, **options))


def _steps_of_each(runs, examples, loss_scale):
    buckets.BUCKET_ELEMENTS = 1 << 12  # A tiny model then has several buckets, as a real one does.
    outcomes = []
    for flags, run in runs.items():
        with _naming(flags):
            outcomes.append(_steps(run, examples, loss_scale))
    return outcomes


def run_each(runs, examples, loss_scale=1.0, **options):
    """{flags: what `run_steps` gives}, from one launch. All the runs must have the same number of ranks."""
    prepared_runs = {flags: run_of(flags) for flags in runs}
    (world,) = {run.layout.world for run in prepared_runs.values()}
    preload = ("deepspeed",) if any(run.settings.layout.deepspeed for run in prepared_runs.values()) else ()
    by_rank = run_ranks(world, _steps_of_each, prepared_runs, examples, loss_scale, preload=preload, **options)
    results = {}
    for flags, outcomes in zip(prepared_runs, zip(*by_rank, strict=True), strict=True):
        with _naming(flags):
            results[flags] = _result(prepared_runs[flags], outcomes)
    return results


@contextmanager
def _naming(flags):
    try:
        yield
    except Exception as error:
        error.add_note(f"The flags: {flags}")
        raise


def _result(run, outcomes):
    losses, norms, first, last = zip(*outcomes, strict=True)
    assert all(other == losses[0] for other in losses) and all(
        np.array_equal(o, norms[0], equal_nan=True) for o in norms
    )
    # After one step Adam's first moment, like Muon's momentum, is (1 - beta) x the gradient, on every back end.
    optimizer, state = run.settings.optimizer, assemble(first)
    betas = {EXP_AVG: optimizer.adam_beta1, MOMENTUM: optimizer.muon.muon_momentum}
    gradients = {name: mean / (1 - beta) for kind, beta in betas.items() for name, mean in state.get(kind, {}).items()}
    return Result(losses[0], norms[0], gradients, assemble(last)[WEIGHT])


def assert_same(result, reference, tolerance=1e-5):
    torch.testing.assert_close(result.losses, reference.losses, atol=tolerance, rtol=0)
    torch.testing.assert_close(result.norms, reference.norms, atol=0, rtol=tolerance)
    torch.testing.assert_close(result.gradients, reference.gradients, atol=tolerance, rtol=0)
    torch.testing.assert_close(result.weights, reference.weights, atol=tolerance, rtol=0)


def _train(run, task, callbacks):
    train(this_device(), run, task, callbacks)


def pretrain(flags, task=Pretrain, callbacks=(), **options):
    """The whole command, on ranks that start at once. Returns the lines of --metrics-file, if there is one."""
    run = prepare(settings_of(flags), None)
    on_ranks(run, _train, task, callbacks, **options)
    return metrics_of(run)


def metrics_of(run):
    """None if the run has no metrics file, or stopped before it logged a step."""
    path = run.settings.reports.metrics_file
    return metrics_in(path) if path and os.path.exists(path) else None


def metrics_in(path):
    with open(path) as file:
        return [json.loads(line) for line in file]


def stored(folder, kinds=(WEIGHT, EXP_AVG, EXP_AVG_SQ)):
    """A checkpoint's whole tensors, by kind and name."""
    source = open_model(str(folder))
    shapes = global_shapes(source.config)
    tensors = {kind: {name: torch.empty(shape) for name, shape in shapes.items()} for kind in kinds}
    source.read_into(
        TensorShard(kind, name, shape, (0,) * len(shape), tensors[kind][name], True)
        for kind in kinds
        for name, shape in shapes.items()
    )
    return tensors
