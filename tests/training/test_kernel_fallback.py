"""A Triton kernel that fails its probe on one rank alone, as when the ranks share a compile cache that breaks."""

from functools import partial

import torch.distributed as dist

from megalm.training import model
from megalm_kernels import Kernels, choice
from support.training import build_model, on_ranks, run_of


def with_a_failure_on_rank_one(run):
    def checked_version(name, *_):
        if name == "rms_norm" and dist.get_rank() == 1:
            raise OSError("Stale file handle")
        return partial(getattr(Kernels, choice.OPERATIONS[name][1]))

    choice._checked_triton_version = checked_version
    choice.matmul.accumulation_notices = lambda *_: ()
    model.select = lambda mode, _, *rest: choice.select(mode, "cuda", *rest)
    built = build_model(run)
    return built.kernels.rms_norm is Kernels.rms_norm, built.kernels.swiglu is Kernels.swiglu, built.notices


def test_all_ranks_fall_back_and_have_the_notice():
    run = run_of("--arch llama --num-layers 1 --hidden-size 32 --num-attention-heads 4 --vocab-size 211 --tp 2")
    notice = "Using torch for rms_norm: Triton failed for rank 1 on cuda (OSError: Stale file handle)."
    assert on_ranks(run, with_a_failure_on_rank_one) == [(True, False, [notice])] * 2
