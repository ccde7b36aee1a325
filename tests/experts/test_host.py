"""What the host does in a sparse layer: how often it waits for the device, and what it overlaps with all-to-alls."""

from dataclasses import replace

import pytest
import torch
from torch import nn

from megalm.data.batch import pack
from megalm.distributed import expert_parallel
from megalm.distributed.collectives import Pending
from megalm.distributed.layout import Layout
from megalm.distributed.main_grad import ParameterProvider, WeightGradStore
from megalm.distributed.mesh import build_mesh
from megalm.distributed.tensor_parallel import BuildContext
from megalm.models.moe.block import MoE
from megalm.models.spec import model_spec
from megalm.training.balancer import Balancer
from megalm.training.objective import NextToken
from megalm.training.step import train_step
from support.experts import DEEPSEEK_LIKE
from support.kernel_backends import triton_kernels
from support.training import build_model, on_ranks, random_examples, run_of

ONE_LAYER = DEEPSEEK_LIKE + "--num-layers 1 --moe-layer-freq 1 --moe-aux-loss-coeff 0.1 --moe-z-loss-coeff 0.1 "


@pytest.mark.parametrize("balancing", ["global_aux_loss", "seq_aux_loss"])
def test_without_ep_the_triton_path_reads_nothing_from_the_device(monkeypatch, balancing):
    """Meta tensors have no values, so a read or a shape that depends on the routing would raise."""
    kernels, launched = replace(triton_kernels(), swiglu=lambda gate_up: gate_up.chunk(2, 1)[0]), []
    for module in ("experts", "routes", "grouped_matmul"):
        monkeypatch.setattr(f"megalm_kernels.gpu.{module}.launch", lambda kernel, *_, **__: launched.append(kernel))
    run = run_of(f"{ONE_LAYER} --moe-router-load-balancing-type {balancing}")
    spec, mesh = model_spec(run.config), build_mesh(Layout(), torch.device("meta"), 1)
    specs = spec.unsharded()
    balancer = Balancer(spec, specs, run.settings.balancing, mesh)
    parameters = {name: nn.Parameter(torch.empty(each.shape, device="meta")) for name, each in specs.items()}
    build = BuildContext(mesh, kernels, ParameterProvider(parameters), buffers=balancer.buffers())
    block = MoE(spec.sparse_layers[0], build / "layers.0.mlp")
    batch = pack(random_examples(2), mesh)
    hidden = torch.empty(len(batch.tokens), 40, device="meta", requires_grad=True)

    block(hidden, balancer.start_step([batch], 1, 1.0, None)[0]).sum().backward()
    balancer.end_step(torch.empty((), dtype=torch.bool, device="meta"))
    assert hidden.grad.is_meta and block.experts.up.grad.is_meta and launched
    assert block(hidden, None).shape == hidden.shape  # Decoding, which a CUDA graph must be able to capture.


def _events(run):
    model, events = build_model(run), []
    step = (model, NextToken(32), [pack(random_examples(2), model.mesh)], [1.0], 1, 1e-2)
    train_step(*step)

    def note(owner, name, event):
        original = getattr(owner, name)
        setattr(owner, name, lambda *arguments: (events.append(event(*arguments)), original(*arguments))[1])

    note(expert_parallel, "uneven_all_to_all", lambda *_: "start")
    note(Pending, "wait", lambda pending, *_: pending.group.role == "ep" and "wait")
    note(WeightGradStore, "flush", lambda store: bool(store.postponed) and "wgrad")
    note(torch.Tensor, "tolist", lambda _: "read")
    block = model.backend.module.layers["0"].mlp
    block.shared.register_forward_hook(lambda *_: events.append("shared"))
    block.shared.up.register_full_backward_hook(lambda *_: events.append("shared"))
    block.register_forward_pre_hook(lambda *_: events.clear())
    train_step(*step)
    return " ".join(filter(None, events))


def test_with_ep_the_counts_are_read_once_and_the_shared_expert_overlaps_both_dispatches():
    forward = "wait read start start shared wait wait start wait"
    backward = "start wait start start wgrad shared wait wait"
    assert on_ranks(run_of(ONE_LAYER + "--ep 2"), _events) == [f"{forward} {backward}"] * 2
