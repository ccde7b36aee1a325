"""GRPO's formulas, against a hand-worked case, against plain torch, and against TRL on the same completions."""

import runpy
from contextlib import chdir

import numpy as np
import pytest
import torch
import transformers

from megalm.tasks.rl.grpo.loss import group_advantages
from megalm.tasks.rl.grpo.task import GRPO
from megalm.training.step import read_sums
from support.grpo import FLAGS, GENERATIONS, grpo_run, write_world
from support.huggingface import our_tensors
from support.ppo import NEW, ROWS
from support.training import assemble, build_model, on_ranks, pieces_here

LR, STEPS = 2e-3, 2
NAN = np.nan


@pytest.fixture(scope="module", autouse=True)
def world(tmp_path_factory):
    folder = tmp_path_factory.mktemp("grpo")
    write_world(folder)
    with chdir(folder):
        yield


def test_advantages_worked_by_hand():
    scores = np.array([[1, 2, 6], [0.1, 0.1, 0.1], [1, NAN, 5], [NAN, 7, NAN], [NAN, NAN, NAN]])
    centred = np.array([[-2, -1, 3], [0, 0, 0], [-2, 0, 2], [0, 0, 0], [0, 0, 0]])
    assert group_advantages(scores, "none").tolist() == centred.tolist()
    deviations = np.sqrt([[7], [0], [8], [0], [0]])
    np.testing.assert_allclose(group_advantages(scores, "group"), centred / (deviations + 1e-4))
    deviation = np.std([1, 2, 6, 0.1, 0.1, 0.1, 1, 5, 7], ddof=1)
    np.testing.assert_allclose(group_advantages(scores, "batch"), centred / (deviation + 1e-4))


def _updates(run):
    task, model, updates, passed = GRPO(run, None), build_model(run), [], []
    task.setup(model, None)
    forward = model.backend.forward
    model.backend.forward = lambda stage, tokens, *rest: passed.append(len(tokens)) or forward(stage, tokens, *rest)
    for step in range(1, STEPS + 1):
        seen = task.experience(range((step - 1) * ROWS, step * ROWS), step)
        passed.clear()
        outcome = task.learn(seen, step, LR, 1.0).outcome
        metrics = task.metrics(read_sums([outcome.sums], task, model.mesh)[0]) | seen.metrics
        updates.append((seen, metrics | {"grad_norm": float(outcome.grad_norm), "passed": sum(passed)}))
    return updates, assemble([pieces_here(model)])


def ours(flags):
    return on_ranks(grpo_run(f"{FLAGS} --weight-decay 0 --clip-grad 0 --micro-batch-size 2 {flags}"), _updates)[0]


def completions_of(seen):
    return [seen.held[row][:, 0].astype(int).tolist() for row in range(ROWS * GENERATIONS)]


def assert_same_state(state, model, optimizer):
    """Adam's first moment is a weighted sum of every step's gradient."""
    picks = {"weight": lambda tensor: tensor.data, "exp_avg": lambda tensor: optimizer.state[tensor]["exp_avg"]}
    for kind, pick in picks.items():
        theirs = {name: tensor for (_, name), tensor in our_tensors(model, pick).items()}
        torch.testing.assert_close(state[kind], theirs, atol=1e-5 if kind == "weight" else 2e-6, rtol=0)


@pytest.mark.parametrize(
    ("minibatches", "iterations", "beta"), [(1, 1, 0), pytest.param(2, 2, 0.3, marks=pytest.mark.slow)]
)
def test_updates_follow_plain_torch(minibatches, iterations, beta):
    updates, state = ours(f"--minibatches {minibatches} --num-iterations {iterations} --kl-coef {beta}")
    policy, reference = (transformers.AutoModelForCausalLM.from_pretrained("policy") for _ in range(2))
    optimizer = torch.optim.Adam(policy.parameters(), LR, eps=1e-3)

    def log_probs(model, prompt, completion):
        logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
        return logits.log_softmax(1)[range(len(completion)), completion]

    for seen, metrics in updates:
        texts = [
            (seen.prompts[row // GENERATIONS].tokens.tolist(), ids) for row, ids in enumerate(completions_of(seen))
        ]
        with torch.no_grad():
            old, frozen = ([log_probs(model, *text) for text in texts] for model in (policy, reference))
        losses = []
        for rows in np.split(np.arange(len(texts)), minibatches) * iterations:
            loss = 0
            for row in rows:
                new, gain = log_probs(policy, *texts[row]), float(seen.advantages.flat[row])
                ratio, gap = (new - old[row]).exp(), frozen[row] - new
                loss += (beta * (gap.exp() - gap - 1) - torch.min(gain * ratio, gain * ratio.clamp(0.8, 1.2))).sum()
            loss = loss / (sum(map(len, old)) / minibatches)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            losses.append(loss.item())
        assert metrics["loss"] == pytest.approx(np.mean(losses), abs=1e-5) and metrics["sampler_gap"] < 1e-5
    assert_same_state(state, policy, optimizer)

    seen, metrics = updates[0]
    if not beta:  # Only completions with an advantage reach the model, with each of their prompts once.
        trained = seen.advantages != 0
        prompts = sum(len(prompt.tokens) - 1 for prompt, row in zip(seen.prompts, trained, strict=True) if row.any())
        assert metrics["passed"] == prompts + seen.lengths[trained].sum()
        assert 0.5 <= metrics["frac_reward_zero_std"] < 1 and metrics["unscored"] > 0


OFF_POLICY = {"num_iterations": 3}
CASES = {
    "default": {},
    "clipped": OFF_POLICY | {"epsilon": 0.1, "epsilon_high": 0.28, "temperature": 0.8},
    "grpo": OFF_POLICY | {"loss_type": "grpo", "beta": 0.2, "mask_truncated_completions": True},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none", "beta": 0.2, "use_bias_correction_kl": True},
    "gspo": OFF_POLICY | {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 0.05, "beta": 0.1},
    "luspo": OFF_POLICY | {"loss_type": "luspo", "importance_sampling_level": "sequence", "scale_rewards": "batch"},
    "cispo": OFF_POLICY | {"loss_type": "cispo", "epsilon_high": 1.1, "mask_truncated_completions": True},
    "sapo": OFF_POLICY | {"loss_type": "sapo", "sapo_temperature_neg": 2.0},
    "vespo": OFF_POLICY | {"loss_type": "vespo", "vespo_k_pos": 1.5},
}


@pytest.mark.peers
@pytest.mark.parametrize("case", CASES)
def test_updates_follow_trl(case, tmp_path):
    """TRL's trainer gets our completions, and does all the rest itself: rewards, advantages, loss and optimizer."""
    trl, datasets = pytest.importorskip("trl"), pytest.importorskip("datasets")
    options = CASES[case]
    updates, state = ours(" ".join(f"--{name} {'' if value is True else value}" for name, value in options.items()))
    rollouts = iter([seen for seen, _ in updates])

    class Fixed(trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            seen = next(rollouts)
            assert prompt_ids[::GENERATIONS] == [prompt.tokens.tolist() for prompt in seen.prompts]
            return completions_of(seen), None, None

    iterations, marks = options.get("num_iterations", 1), runpy.run_path("marks.py")
    rows = [{"prompt": prompt.original, **prompt.columns} for seen, _ in updates for prompt in seen.prompts]
    arguments = trl.GRPOConfig(
        str(tmp_path),
        **{"use_bias_correction_kl": False, **options},
        **dict(per_device_train_batch_size=ROWS * GENERATIONS, num_generations=GENERATIONS, max_completion_length=NEW),
        **dict(learning_rate=LR, lr_scheduler_type="constant", adam_epsilon=1e-3, max_grad_norm=0, weight_decay=0),
        **dict(max_steps=STEPS * iterations, logging_steps=1, save_strategy="no", report_to=[], disable_tqdm=True),
        **dict(use_cpu=True, bf16=False, gradient_checkpointing=False, shuffle_dataset=False, reward_weights=[1, -0.5]),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained("policy")
    functions = [marks["spread"], marks["sparse"]]
    trainer = Fixed("policy", functions, arguments, datasets.Dataset.from_list(rows), processing_class=tokenizer)
    trainer.train()

    same = {"loss": "loss", "grad_norm": "grad_norm", "score": "reward", "reward_std": "reward_std", "kl": "kl"}
    same |= {name: name for name in ("rewards/spread/mean", "rewards/sparse/mean", "rewards/sparse/std")}
    same |= {"policy_clipped": "clip_ratio/region_mean", "completion_length": "completions/mean_length"}
    if options.get("importance_sampling_level"):
        del same["policy_clipped"]  # TRL then counts completions, and megalm still counts tokens.
    for number, (_, metrics) in enumerate(updates):
        logs = trainer.state.log_history[number * iterations : (number + 1) * iterations]
        theirs = {
            name: np.mean([log[key] for log in logs if key in log]) for name, key in same.items() if key in logs[0]
        }
        assert len(theirs) >= 8 and {name: metrics[name] for name in theirs} == pytest.approx(
            theirs, rel=2e-5, abs=1e-5
        )
    assert_same_state(state, trainer.model, trainer.optimizer)
    if case in ("clipped", "gspo", "cispo"):
        assert updates[0][1]["policy_clipped"] > 0
