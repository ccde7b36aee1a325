"""Muon in whole commands: its flags, its checkpoints, `megalm verify` and `megalm plan`."""

import json
import shlex

import numpy as np
import pytest
import torch

from megalm.checkpoint.load import open_model
from megalm.cli.main import main
from megalm.distributed.sharding import TensorShard
from megalm.errors import UserError
from megalm.plan.machine import find_gpu, machine_of
from support.corpora import write_pair
from support.training import pretrain, run_of

MODEL = "--arch llama --num-layers 2 --hidden-size 24 --num-attention-heads 4 --num-query-groups 2 --vocab-size 211 "
MUON = "--optimizer muon "


@pytest.fixture
def flags(tmp_path):
    rng = np.random.default_rng(0)
    data = write_pair(tmp_path / "data", [[*rng.integers(1, 60, length), 0] for length in rng.integers(2, 24, 60)])
    return lambda name, extra: (
        f"{MODEL} --ffn-hidden-size 37 --data-path {data} --split 1,0,0 --eod-token 0 --seq-length 16 --lr 1e-2 "
        f"--global-batch-size 8 --adam-eps 1e-3 --train-iters 4 --save {tmp_path / name} {extra}"
    )


def everything_in(folder):
    source = open_model(str(folder))
    shards = [
        TensorShard(kind, name, tensor.shape, (0,) * len(tensor.shape), torch.empty(tensor.shape), True)
        for kind, tensors in {"weight": source.weights, **source.optimizer_state.tensors}.items()
        for name, tensor in tensors.items()
    ]
    source.read_into(shards)
    return {(shard.kind, shard.name): shard.view for shard in shards}


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ("--tp 2", "--dp 2"),
        pytest.param("--tp 2 --pp 2 --dp 2", "--zero-stage 3 --dp 4", marks=pytest.mark.slow),
        pytest.param("--zero-stage 2 --offload-optimizer --dp 2 --tp 2", "--tp 4 --pp 2", marks=pytest.mark.slow),
    ],
)
def test_a_resume_on_another_layout_follows_an_unbroken_run(flags, tmp_path, first, second):
    if "--zero-stage" in first + second:
        pytest.importorskip("deepspeed")
    pretrain(flags("whole", MUON))
    pretrain(flags("broken", f"{MUON} {first} --exit-interval 2"))
    assert open_model(str(tmp_path / "broken")).step == 2
    pretrain(flags("broken", MUON + second))
    expected = everything_in(tmp_path / "whole")
    torch.testing.assert_close(everything_in(tmp_path / "broken"), expected, atol=1e-5, rtol=0)
    kinds = {name: {kind for kind, other in expected if other == name} - {"weight"} for _, name in expected}
    assert kinds["layers.1.attention.k.weight"] == kinds["layers.0.mlp.down.weight"] == {"momentum_buffer"}
    assert kinds["head.weight"] == kinds["layers.0.mlp_norm.weight"] == {"exp_avg", "exp_avg_sq"}


@pytest.mark.slow
def test_experts_resume_on_another_layout(flags, tmp_path):
    pytest.importorskip("deepspeed")
    sparse = f"{MUON} --num-experts 4 --moe-ffn-hidden-size 9 --moe-shared-expert-intermediate-size 11 "
    pretrain(flags("whole", sparse))
    for layout in (
        "--ep 4 --tp 2 --dp 4 --exit-interval 2",
        "--zero-stage 3 --dp 2 --exit-interval 3",
        "--ep 2 --pp 2",
    ):
        pretrain(flags("broken", sparse + layout))
    expected = everything_in(tmp_path / "whole")
    torch.testing.assert_close(everything_in(tmp_path / "broken"), expected, atol=1e-5, rtol=0)
    assert {("momentum_buffer", f"layers.1.mlp.{name}.weight") for name in ("router", "experts.3.gate")} < set(expected)


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--dp 2 --tp 2", "--dp 2 --bf16"])
def test_a_resume_on_the_same_layout_is_bitwise_equal(flags, tmp_path, layout):
    pretrain(flags("whole", MUON + layout))
    pretrain(flags("broken", f"{MUON} {layout} --exit-interval 2"))
    pretrain(flags("broken", MUON + layout))
    torch.testing.assert_close(everything_in(tmp_path / "broken"), everything_in(tmp_path / "whole"), atol=0, rtol=0)


@pytest.mark.parametrize(("old", "new", "version"), [("adam", "muon", 1), ("muon", "adam", 2)])
def test_only_the_weights_pass_from_one_optimizer_to_the_other(flags, tmp_path, old, new, version):
    pretrain(flags("a", f"--optimizer {old} --exit-interval 1"))
    assert json.loads((tmp_path / "a/step-00000001/index.json").read_text())["version"] == version
    before = sorted(tmp_path.glob("a/**/*"))
    for name, extra, advice in [
        ("a", "", "--init-from and another --save"),
        ("b", f"--load {tmp_path}/a", "--init-from and another --save"),
        ("b", f"--init-from {tmp_path}/a --init-optimizer", "drop --init-optimizer"),
    ]:
        with pytest.raises(UserError, match=f"Give --optimizer {old}, or .*{advice}"):
            pretrain(flags(name, f"--optimizer {new} {extra}"))
    assert sorted(tmp_path.glob("a/**/*")) == before and not (tmp_path / "b").exists()
    pretrain(flags("b", f"--optimizer {new} --init-from {tmp_path}/a --train-iters 1 --lr 0"))
    old_tensors, new_tensors = (everything_in(tmp_path / name) for name in "ab")
    assert all(torch.equal(new_tensors[key], tensor) for key, tensor in old_tensors.items() if key[0] == "weight")


def test_megatrons_flags(capsys):
    theirs = (
        "--muon-momentum 0.9 --muon-use-nesterov --muon-coefficient-type quintic --muon-num-ns-steps 10 "
        "--muon-scale-mode spectral --muon-extra-scale-factor 1 --muon-fp32-matmul-prec medium "
        "--muon-tp-mode duplicated --muon-scalar-optimizer adam"
    )
    muon = run_of(MODEL + MUON + theirs).settings.optimizer.muon
    assert list(vars(muon).values()) == [0.9, True, 10, "quintic", "spectral", 1]
    idle = "--muon-fp32-matmul-prec --muon-tp-mode --muon-scalar-optimizer"
    assert capsys.readouterr().err == f"note: these flags change nothing here: {idle}.\n"


@pytest.mark.parametrize(
    ("extra", "message"),
    [
        ("--muon-momentum 0.9", "--muon-momentum has no effect without --optimizer muon"),
        (MUON + "--muon-coefficient-type quintic --muon-num-ns-steps 7", "Use --muon-num-ns-steps 5"),
        (MUON + "--muon-tp-mode blockwise", "whole matrices"),
        (MUON + "--muon-no-split-qkv", "Q, K and V apart"),
        (MUON + "--muon-scalar-optimizer lion", "AdamW"),
        (MUON + "--deepspeed-config ds.json", "is AdamW, but --optimizer is muon"),
    ],
)
def test_refusals(extra, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "ds.json").write_text('{"optimizer": {"type": "AdamW"}}')
    assert main(["pretrain", *shlex.split(f"{MODEL} --train-iters 1 {extra} --print-config")]) == 2
    assert message in capsys.readouterr().err


def test_the_planner_counts_muons_state_and_time(capsys):
    model = (
        "--arch llama --num-layers 16 --hidden-size 2048 --ffn-hidden-size 4096 --vocab-size 32000 --seq-length 2048"
    )
    layout = "--gpus 1 --device H100 --global-batch-size 4 --micro-batch-size 1 --checkpoint-activations --json"
    plans = []
    for optimizer in ("adam", "muon"):
        assert main(["plan", *shlex.split(f"{model} {layout} --optimizer {optimizer}")]) == 0
        plans.append(json.loads(capsys.readouterr().out)[0])
    adam, muon = plans
    hidden = 16 * (4 * 2048 * 2048 + 3 * 2048 * 4096)
    assert adam["memory_bytes"]["optimizer"] - muon["memory_bytes"]["optimizer"] == pytest.approx(4 * hidden, rel=1e-3)
    flops = 5 * (4 * 2048 * hidden + 16 * 7 * 2 * 2048**3)
    assert muon["step_time"] - adam["step_time"] == pytest.approx(flops / machine_of(find_gpu("H100"), 2, 8).matmul)
    assert "--optimizer muon" in shlex.join(muon["flags"])
