"""What a run reports about a spike, and how it gets past one."""

import math
import re
import statistics

import numpy as np
import pytest
import torch

from megalm.metrics.plots import draw
from megalm.optim.optimizers import EXP_AVG
from megalm.optim.spikes import SpikeGuard
from support.commands import TINY, fails, logged, succeeds, texts, write_corpus
from support.training import settings_of, stored

BLEND = f"pretrain {TINY} --data-path 3 web_text_document 1 code_text_document --split 9,1 "
BY_LAYER = ("grad_norm_by_layer", "weight_norm_by_layer", "update_norm_by_layer")
INTERVAL = ("loss_mean", "loss_max", "loss_max_step", "grad_norm_max", "grad_norm_max_step")
LAYOUTS = [
    (4, "--tp 2 --sequence-parallel --pp 2"),
    pytest.param(4, "--cp 2 --dp 2 --micro-batch-size 1", marks=pytest.mark.slow),
    pytest.param(4, "--tp 2 --dp 2 --zero-stage 3", marks=pytest.mark.slow),
    pytest.param(4, "--pp 2 --dp 2 --zero-stage 2 --offload-optimizer", marks=pytest.mark.slow),
]


@pytest.fixture(autouse=True)
def corpora(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_corpus("web", texts(60, 0))
    write_corpus("code", texts(30, 1, ["if", "else", "x = 1", "(y)"]))


def test_an_interval_sums_up_its_steps_even_across_a_resume():
    flags = f"{BLEND} --train-iters 8 --global-batch-size 1 --log-loss-by-source"
    succeeds(f"{flags} --log-interval 1 --save each")
    succeeds(f"{flags} --log-interval 4 --save run --exit-interval 6")
    output = succeeds(f"{flags} --log-interval 4 --save run")
    steps = logged("each")
    for record, part in zip(logged("run"), (steps[:4], steps[4:]), strict=True):
        worst = {name: max(part, key=lambda step: step[name]) for name in ("loss", "grad_norm")}
        assert record["loss_mean"] == pytest.approx(statistics.mean(step["loss"] for step in part))
        for name, step in worst.items():
            assert (record[f"{name}_max"], record[f"{name}_max_step"]) == (step[name], step["step"])
        for source in ("web", "code"):  # A step of one sample has one source, whose loss is the step's.
            own = [step["loss"] for step in part if f"loss/{source}" in step]
            assert len(own) == {"web": 3, "code": 1}[source]
            assert record[f"loss/{source}"] == pytest.approx(statistics.mean(own))
    assert f"max {record['grad_norm_max']:.3f} at step {record['grad_norm_max_step']}" in output


def test_the_norms_by_layer_are_those_of_the_checkpoints():
    flags = "--train-iters 2 --log-interval 1 --save-interval 1 --clip-grad 0 --log-layer-norms --save run"
    succeeds(f"{BLEND} {flags} --no-untie-embeddings-and-output-weights --fp16 --loss-scale 64")
    before, after = stored("run/step-00000001"), stored("run/step-00000002")
    gradients = {name: (after[EXP_AVG][name] - 0.9 * mean) / 0.1 for name, mean in before[EXP_AVG].items()}
    updates = {name: after["weight"][name] - weight for name, weight in before["weight"].items()}
    prefixes = {"embedding": "embedding", "0": "layers.0.", "1": "layers.1.", "head": "norm"}
    record = logged("run")[1]
    for field, tensors in zip(BY_LAYER, (gradients, after["weight"], updates), strict=True):
        expected = {
            layer: math.hypot(*(float(tensor.norm()) for name, tensor in tensors.items() if name.startswith(prefix)))
            for layer, prefix in prefixes.items()
        }
        assert dict(record[field]) == pytest.approx(expected, rel=1e-4)
    assert math.hypot(*dict(record["grad_norm_by_layer"]).values()) == pytest.approx(record["grad_norm"])


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_the_diagnostics_and_the_skips_agree_between_layouts_and_across_a_resume(ranks, layout):
    if "--zero-stage" in layout:
        pytest.importorskip("deepspeed")
    flags = f"{BLEND} --train-iters 12 --log-interval 3 --log-layer-norms --log-loss-by-source --save-interval 1 "
    flags += "--no-untie-embeddings-and-output-weights --skip-grad-norm-ratio 1.01 --skip-grad-norm-window 3"
    output = succeeds(f"{flags} --save one")
    skipped = [int(step) for step in re.findall(r"skipped an update at step (\d+)", output)]
    assert 0 < len(skipped) < 8 and logged("one")[-1]["skipped_spikes"] == len(skipped)
    for step in range(2, 13):
        before, after = (stored(f"one/step-{number:08d}") for number in (step - 1, step))
        same = [torch.equal(after[kind][name], tensor) for kind in before for name, tensor in before[kind].items()]
        assert all(same) == any(same) == (step in skipped)

    succeeds(f"{flags} --save many --exit-interval {skipped[-1] - 1}")
    succeeds(f"{flags} --save many --exit-interval 12 {layout}", ranks)
    for ours, theirs in zip(logged("many"), logged("one"), strict=True):
        for name in (*INTERVAL, "loss/web", "loss/code", "skipped_spikes"):
            assert ours[name] == pytest.approx(theirs[name], rel=1e-5), name
        for name in BY_LAYER:
            assert dict(ours[name]) == pytest.approx(dict(theirs[name]), rel=1e-4), name
    titles = {axes.get_title() for axes in draw({"many": logged("many", "step")}).axes}
    assert {"Gradient norm", "Learning rate", "Loss by source", "Update norm by layer"} <= titles


@pytest.mark.parametrize("window", [3, 10, 25])
def test_the_guard_compares_with_the_median_of_the_recent_norms(window):
    generator = np.random.default_rng(window)
    norms = generator.choice([1, 1, 1, 1, 1, 1, 8, 0, math.inf, math.nan], 200) * generator.uniform(0.5, 2, 200)
    norms = norms.astype(np.float32).tolist()
    guard, skips = SpikeGuard(3.0, window, torch.device("cpu")), 0
    for step, norm in enumerate(norms):
        recent = [value if 0 < value < math.inf else math.inf for value in norms[max(0, step - window) : step]]
        expected = len(recent) >= min(10, window) and math.inf > norm > 3 * statistics.median_high(recent)
        assert bool(guard.check(torch.tensor(norm))) == expected
        skips += expected
        if step % 7 == 0:
            kept, guard = guard.stored(), SpikeGuard(3.0, window, torch.device("cpu"))
            guard.restore(kept)
    assert skips


def test_the_guard_never_reads_a_norm_on_the_host():
    guard = SpikeGuard(3.0, 3, torch.device("meta"))
    assert all(guard.check(torch.empty((), device="meta")).is_meta for _ in range(5))


def test_steps_to_skip_may_be_ranges():
    assert settings_of("--iterations-to-skip 3 7-9 20-20").training.iterations_to_skip == (3, 7, 8, 9, 20)
    assert "- 7-9\n" in succeeds(f"{BLEND} --iterations-to-skip 7 8 9 --print-config", ranks=0)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--iterations-to-skip 9-7", "FIRST-LAST"),
        ("--iterations-to-skip 1-1000000000", "up to 100,000"),
        ("--iterations-to-skip 0-3", "at least 1"),
        ("--skip-grad-norm-window 5", "needs --skip-grad-norm-ratio"),
    ],
)
def test_refusals(flags, cause):
    assert cause in fails(f"{BLEND} --train-iters 2 {flags}")


def test_sft_reports_the_loss_of_each_weighted_file():
    succeeds(f"{BLEND} --train-iters 1 --save base")
    flags = "sft --init-from base --global-batch-size 1 --train-iters 4 --log-loss-by-source --data-cache-path cache"
    succeeds(f"{flags} --train-data 3 web.jsonl 1 code.jsonl --log-interval 1 --save run")
    by_step = [{name: value for name, value in step.items() if name.startswith("loss/")} for step in logged("run")]
    assert sorted(name for names in by_step for name in names) == ["loss/code.jsonl", *["loss/web.jsonl"] * 3]
    assert [value for values in by_step for value in values.values()] == [step["loss"] for step in logged("run")]
    assert "needs a blend" in fails(f"{flags} --train-data web.jsonl")
