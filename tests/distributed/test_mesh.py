"""How the mesh makes its process groups. NCCL is absent here, so its options are recorded."""

import ast
from datetime import timedelta
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from megalm.distributed.layout import Layout
from megalm.distributed.mesh import build_mesh, nccl_options

TIMEOUT = timedelta(minutes=3)


class Options:
    def __init__(self, is_high_priority_stream=False):
        self.is_high_priority_stream = is_high_priority_stream
        self.config = SimpleNamespace()


def gpu_mesh(monkeypatch, layout, rank, kv_heads=8):
    """A mesh whose handles are the arguments of `new_group`, and the ranks of every group made, in order."""
    made = []

    def new_group(ranks, **arguments):
        made.append(ranks)
        return SimpleNamespace(ranks=ranks, **arguments)

    monkeypatch.setattr(dist, "ProcessGroupNCCL", SimpleNamespace(Options=Options), raising=False)
    monkeypatch.setattr(dist, "new_group", new_group)
    monkeypatch.setattr(dist, "get_rank", lambda: rank)
    return build_mesh(layout, torch.device("cuda", 0), kv_heads, TIMEOUT), made


def stubbed_fields(name):
    """The fields that torch's type stubs give to a class inside ProcessGroupNCCL."""
    stubs = ast.parse((Path(torch.__file__).parent / "_C/_distributed_c10d.pyi").read_text())
    (nccl,) = (node for node in stubs.body if getattr(node, "name", "") == "ProcessGroupNCCL")
    (inner,) = (node for node in nccl.body if getattr(node, "name", "") == name)
    return {node.target.id for node in inner.body if isinstance(node, ast.AnnAssign)}


def test_roles_with_the_same_ranks_have_their_own_communicators(monkeypatch):
    mesh, _ = gpu_mesh(monkeypatch, Layout(cp=4, pp=2), rank=5)
    assert mesh.cp.handle.ranks == mesh.dp_cp.handle.ranks == [4, 5, 6, 7]
    assert mesh.pp.handle.ranks == mesh.embedding.handle.ranks == [1, 5]
    assert mesh.cp.handle is not mesh.dp_cp.handle and mesh.pp.handle is not mesh.embedding.handle
    assert mesh.tp.handle is None and mesh.tp.ranks == (5,)


def test_every_rank_makes_the_same_groups_in_the_same_order(monkeypatch):
    layout = Layout(tp=4, cp=2, dp=2, pp=3)
    orders = [gpu_mesh(monkeypatch, layout, rank, kv_heads=2)[1] for rank in range(layout.world)]
    assert all(order == orders[0] for order in orders)


def test_nccl_streams_have_priority_and_only_the_pipeline_is_held_to_few_multiprocessors(monkeypatch):
    mesh, _ = gpu_mesh(monkeypatch, Layout(2, 2, 2, 2), rank=3)
    options = {group.role: group.handle.pg_options for group in (mesh.tp, mesh.cp, mesh.dp_cp, mesh.pp, mesh.embedding)}
    assert all(each.is_high_priority_stream and each._timeout == TIMEOUT for each in options.values())
    assert {role: vars(each.config) for role, each in options.items() if vars(each.config)} == {"pp": {"max_ctas": 4}}
    assert set(vars(options["pp"])) - {"_timeout"} <= stubbed_fields("Options")
    assert "max_ctas" in stubbed_fields("NCCLConfig")
    assert mesh.host.handle.backend == "gloo" and not hasattr(mesh.host.handle, "pg_options")


@pytest.mark.skipif(not dist.is_nccl_available(), reason="needs a build of torch with NCCL, but no GPU")
def test_torchs_own_options_keep_what_is_set():
    options = nccl_options("pp", TIMEOUT)
    assert (options.is_high_priority_stream, options.config.max_ctas, options._timeout) == (True, 4, TIMEOUT)
    assert callable(torch._C._distributed_c10d._dump_nccl_trace_json)  # The stall report reads it.
