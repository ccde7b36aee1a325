"""PPO's formulas, against a hand-worked case and against plain torch."""

import numpy as np
import pytest
import torch

from megalm.cli.parser import parse
from megalm.errors import UserError
from megalm.tasks.rl.ppo.config import PpoSettings
from megalm.tasks.rl.ppo.loss import adapt_kl_coef, compute_advantages
from megalm.tasks.rl.ppo.task import PPO
from megalm.training.step import read_sums
from support.ppo import FLAGS, NEW, ROWS, PlainPpo, ppo_run, write_world
from support.training import assemble, build_model, on_ranks, pieces_here


def settings_of(flags):
    return parse(PpoSettings, f"--reward-model x {flags}".split(), "ppo", "")


def test_a_case_worked_by_hand():
    junk = 99.0
    kl, values = np.array([[1, junk, junk], [0, 2, 0]]), np.array([[1, 2, junk], [0, 0, 1.0]])
    found = compute_advantages(np.array([1, 3]), np.array([5, -1.0]), kl, values, 0.5, settings_of("--gae-lambda 0.5"))
    assert found.rewards.tolist() == [[-0.5, 5, 0], [0, -1, -1]]
    # The deltas are 0.5, 3 and 0, 0, -2. So the first row's score reaches its only action.
    assert found.returns.tolist() == [[2 + 1, 3 + 2, 0], [-0.5, -1, -2 + 1]]
    raw = np.array([2, -0.5, -1, -2])
    whitened = (raw - raw.mean()) / raw.std()
    np.testing.assert_allclose(found.advantages, [[whitened[0], 0, 0], whitened[1:]], atol=1e-7)


@pytest.mark.parametrize(("kl", "error"), [(0, -0.2), (6.6, 0.1), (60, 0.2)])
def test_the_adaptive_coefficient(kl, error):
    adapted = adapt_kl_coef(0.05, kl, 512, settings_of("--kl-target 6").scoring)
    assert adapted == pytest.approx(0.05 * (1 + error * 0.0512))
    assert adapt_kl_coef(0.05, kl, 512, settings_of("").scoring) == 0.05


def _updates(run, count):
    task, model, updates = PPO(run, None), build_model(run), []
    task.setup(model, None)
    for step in range(1, count + 1):
        samples = range((step - 1) * ROWS, step * ROWS)
        seen = task.experience(samples, step)
        outcome = task.learn(seen, step, run.settings.optimizer.lr, 1.0).outcome
        metrics = task.metrics(read_sums([outcome.sums], task, model.mesh)[0]) | seen.metrics
        metrics["norm"] = float(outcome.grad_norm)
        updates.append((seen, list(task._minibatches(ROWS, step)), metrics))
    return updates, [assemble([pieces_here(trained)]) for trained in (model, task.value)]


def follow(flags, count, **constants):
    """Both sides make so many updates from the same completions, and must agree on the way."""
    run, plain = ppo_run(f"{FLAGS} --weight-decay 0 --clip-grad 0 --micro-batch-size 2 {flags}"), PlainPpo(**constants)
    updates, state = on_ranks(run, _updates, count)[0]
    for seen, minibatches, metrics in updates:
        rollout = seen.rollout
        texts = [(p.tokens.tolist(), c.tolist()) for p, c in zip(rollout.prompts, rollout.completions, strict=True)]
        found = plain.experience(texts)
        for name, ours in {"old": rollout.log_probs, "values": seen.values, **seen.targets._asdict()}.items():
            np.testing.assert_allclose(ours, found[name], atol=1e-4, err_msg=name)
        losses = zip(*(plain.step(texts, found, rows) for rows in minibatches), strict=True)
        policy_loss, value_loss = (float(torch.cat(parts).mean()) for parts in losses)
        expected = dict(policy_loss=policy_loss, value_loss=value_loss, loss=policy_loss + 0.1 * value_loss)
        expected["entropy"] = -float(found["old"].sum(1).mean())
        expected |= {} if plain.whiten else {"reward": float(found["rewards"].sum(1).mean())}
        assert {name: metrics[name] for name in expected} == pytest.approx(expected, abs=2e-5)
        assert metrics["sampler_gap"] < 1e-5  # A root mean square over at most 48 tokens, so each is within 1e-4.
    return updates, state, plain


@pytest.fixture
def world(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_world(tmp_path)


def test_one_step_has_plain_torchs_gradients(world):
    ((seen, _, metrics),), state, plain = follow("--ppo-epochs 1", 1)
    lengths, stopped = seen.rollout.lengths, seen.rollout.stopped
    assert (lengths[1::2] == 1).all() and not stopped.all() and (stopped & (lengths > 1)).any() and lengths.max() == NEW
    assert abs(metrics["kl"]) < 1e-4 and abs(metrics["ratio"] - 1) < 1e-4
    theirs = plain.tensors(lambda parameter: parameter.grad)
    ours = [{name: moment / 0.1 for name, moment in model["exp_avg"].items()} for model in state]
    torch.testing.assert_close(ours, theirs, atol=1e-5, rtol=0)
    norm = torch.cat([gradient.flatten() for model in theirs for gradient in model.values()]).norm()
    assert metrics["norm"] == pytest.approx(float(norm), rel=1e-5)


@pytest.mark.parametrize(
    ("flags", "constants"),
    [
        ("", {}),
        (
            "--ppo-epochs 2 --minibatches 2 --gamma 0.9 --gae-lambda 0.7 --kl-coef 0.3 --temperature 1.1 "
            "--whiten-rewards --missing-eos-penalty none --value-clip-range 0.1",
            dict(gamma=0.9, lam=0.7, beta=0.3, tau=1.1, whiten=True, unfinished=None, value_clip=0.1),
        ),
    ],
)
def test_whole_updates_end_on_plain_torchs_weights(world, flags, constants):
    updates, state, plain = follow(flags, 2, **constants)
    (_, minibatches, first), (_, later, second) = updates
    assert first["policy_clipped"] and first["value_clipped"] and abs(second["kl"]) > 1e-2
    rows = np.concatenate(minibatches).reshape(-1, ROWS)
    assert (np.sort(rows) == np.arange(ROWS)).all() and len(np.unique(rows, axis=0)) > 1 and later != minibatches
    theirs = plain.tensors(lambda parameter: parameter.data)
    torch.testing.assert_close([model["weight"] for model in state], theirs, atol=1e-5, rtol=0)


@pytest.mark.slow
def test_the_value_warm_up_trains_the_value_model_as_usual_and_leaves_the_policy(world):
    def after(count, flags=""):
        updates, state = on_ranks(ppo_run(f"{FLAGS} --ppo-epochs 1 {flags}"), _updates, count)[0]
        return updates[-1][2], *(model["weight"] for model in state)

    _, start, _ = after(1, "--lr 0")
    usual, _, value = after(1)
    warm, policy, warmed_value = after(1, "--value-warmup-iters 1")
    torch.testing.assert_close((policy, warmed_value), (start, value), atol=0, rtol=0)
    assert warm == pytest.approx(usual | {"norm": warm["norm"]}, abs=1e-6) and 0 < warm["norm"] < usual["norm"]
    _, policy, _ = after(2, "--value-warmup-iters 1")
    assert not any(policy[name].equal(start[name]) for name in start)
    with pytest.raises(UserError, match="below 3"):
        ppo_run(f"{FLAGS} --value-warmup-iters 3")
