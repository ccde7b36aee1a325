"""PPO and GRPO under LoRA: the reference is the model that the run started from, on any layout and after a resume."""

import pytest

from megalm.checkpoint.format import open_step
from megalm.checkpoint.load import open_model
from megalm.models.lora import lora_trains
from support import grpo, ppo

pytestmark = pytest.mark.slow


@pytest.fixture(autouse=True)
def _world(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    grpo.write_world(tmp_path)


def column(lines, name):
    return [line[name] for line in lines if name in line]


def test_ppo_trains_adapters_on_both_models_and_resumes_on_another_layout(tmp_path):
    flags = f"{ppo.FLAGS} --lora-rank 4 --lr 2e-2"
    whole = ppo.ppo(f"{flags} --save run --save-interval 1 --metrics-file whole.jsonl")
    first, *later = column(whole, "kl")
    assert abs(first) < 1e-5 < 1e-3 < min(map(abs, later))
    value = open_step(open_model("run").folder, "value")
    assert all(map(lora_trains, value.weights)) and value.config.lora.base.folder == str(tmp_path / "reward")
    resumed = ppo.ppo(f"{flags} --load run/step-00000001 --metrics-file resumed.jsonl --tp 2 --pp 2")
    for name in ("kl", "loss"):
        assert column(resumed, name) == pytest.approx(column(whole, name)[1:], abs=1e-4)


def test_a_run_that_goes_on_from_adapters_keeps_them_in_its_reference():
    flags = f"{grpo.FLAGS} --kl-coef 0.1 --lr 2e-2"
    earlier = column(grpo.grpo(f"{flags} --lora-rank 4 --save first --metrics-file first.jsonl"), "kl")
    later = column(grpo.grpo(f"{flags} --init-from first --metrics-file second.jsonl --dp 2 --zero-stage 3"), "kl")
    assert max(earlier[0], later[0]) < 1e-7 < 1e-4 < min(earlier[-1], later[-1])
