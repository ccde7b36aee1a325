"""`megalm ppo` as a whole: layouts, resuming, reward functions, evaluation and refusals."""

import csv
import json
import os
import shlex
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers

from megalm.checkpoint.format import open_step
from megalm.checkpoint.load import open_model
from megalm.cli.parser import parse
from megalm.config.frozen import frozen_settings
from megalm.distributed.sharding import TensorShard
from megalm.errors import UserError
from megalm.models.spec import global_shapes
from megalm.tasks.rl.data import read_prompt
from megalm.tasks.rl.ppo.config import PpoSettings
from megalm.tasks.rl.ppo.task import PPO
from megalm.training.trainer import train
from support.finetuning import END, byte_tokenizer, write_rows
from support.models import tiny_model
from support.ppo import CLASSIFIER, DATA, FLAGS, ROWS, RUN, ppo, ppo_run, write_world
from support.ranks import RankFailure
from support.training import on_ranks, stored, this_device

WHOLE = FLAGS + "--ppo-epochs 2 --minibatches 2 --kl-target 0.1 --kl-horizon 10 --eval-data rows.jsonl "
COMPARED = ("loss", "score", "kl", "kl_coef", "grad_norm", "value_loss", "approx_kl", "eval_score", "eval_kl", "tokens")
RULES = """
import json, os

def length(prompts, completions, row, **others):
    with open(f"calls-{os.getpid()}", "a") as file:
        file.writelines(json.dumps(call) + "\\n" for call in zip(row, prompts, completions))
    return [len(text) + number for text, number in zip(completions, row)]

def fussy(prompts, completions, **others):
    return [1 / (not all(prompt.endswith("!") for prompt in prompts))] * len(prompts)

def even(row, completions, **kwargs):
    return [None if number % 2 else number for number in row]
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    """The models, the rows, and a run in one process."""
    folder = tmp_path_factory.mktemp("ppo")
    write_world(folder)
    (folder / "rules.py").write_text(RULES)
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        return folder, ppo(f"{WHOLE} --save one --metrics-file one.jsonl --export-to out --samples-dir samples")


@pytest.fixture
def alone(home, tmp_path, monkeypatch):
    shutil.copytree(home[0], tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return home[1]


def both_models(run):
    source = open_step(open_model(run).folder, "value")
    value = {name: torch.empty(shape) for name, shape in global_shapes(source.config).items()}
    source.read_into(TensorShard("weight", name, t.shape, (0,) * t.dim(), t, True) for name, t in value.items())
    return stored(run, ["weight"]), value


def assert_follows(lines, alone, tolerance):
    ours, theirs = ([{key: line[key] for key in COMPARED if key in line} for line in run] for run in (lines, alone))
    torch.testing.assert_close(ours, theirs, atol=10 * tolerance, rtol=10 * tolerance)
    torch.testing.assert_close(both_models("run"), both_models("one"), atol=tolerance, rtol=0)


@pytest.mark.parametrize(
    "layout",
    [
        "--tp 2 --pp 2 --sequence-parallel --micro-batch-size 2",
        "--dp 2 --cp 2 --offload-frozen --rollout-batch-size 1",
        pytest.param("--dp 2 --zero-stage 2 --micro-batch-size 1", marks=pytest.mark.slow),
        pytest.param("--dp 2 --zero-stage 3", marks=pytest.mark.slow),
        pytest.param("--dp 2 --pp 2 --zero-stage 2 --shard-frozen --offload-frozen", marks=pytest.mark.slow),
    ],
)
def test_a_layout_follows_one_process(alone, layout):
    assert_follows(ppo(f"{WHOLE} {layout} --save run --metrics-file run.jsonl"), alone, 1e-5)


@pytest.mark.slow
def test_a_reward_model_whose_heads_cp_does_not_divide_gets_a_ring(alone):
    sizes = dict(vocab_size=320, hidden_size=24, num_attention_heads=3, num_key_value_heads=1)
    tiny_model("llama", "reward", CLASSIFIER, num_labels=1, **sizes)
    shutil.rmtree("one")
    alone = ppo(f"{WHOLE} --save one --metrics-file again.jsonl")
    assert_follows(ppo(f"{WHOLE} --cp 2 --save run --metrics-file run.jsonl"), alone, 1e-5)


class Doomed(PPO):
    def train_step(self, samples, next_samples, step, *more):
        taken = super().train_step(samples, next_samples, step, *more)
        if step == 3:  # The second save has waited for the first, which is therefore whole.
            os.kill(os.getpid(), signal.SIGKILL)
        return taken


def _train(run, task):
    try:
        train(this_device(), run, task)
    except UserError as error:
        return str(error)


@pytest.mark.parametrize(("layout", "tolerance"), [("", 0), ("--dp 2", 1e-5)])
def test_a_killed_run_resumes_to_the_same_result(alone, capfd, layout, tolerance):
    flags = f"{WHOLE} --save run --save-interval 1 --metrics-file run.jsonl"
    with pytest.raises(RankFailure, match="died"):
        on_ranks(ppo_run(flags), _train, Doomed)
    assert_follows(ppo(f"{flags} {layout}"), alone, tolerance)
    assert "resuming from" in capfd.readouterr().out and alone[2]["kl_coef"] != alone[1]["kl_coef"] != 0.05


def test_a_resume_needs_the_same_reference_and_reward(alone):
    longer = f"{FLAGS} --save run"
    ppo(f"{longer} --train-iters 1")
    with pytest.raises(UserError, match="reward is not the one"):
        ppo_run(longer.replace("--reward-model reward", "--reward-function rules:length"))
    os.rename("policy", "moved")
    with pytest.raises(UserError, match="no longer in"):
        ppo_run(longer)
    assert ppo_run(f"{longer} --init-from moved").reference.folder.endswith("moved")


def test_the_policy_is_exported_and_its_samples_are_tabled(alone):
    exported = transformers.AutoModelForCausalLM.from_pretrained("out").lm_head.weight.data
    assert torch.equal(exported, stored("one")["weight"]["head.weight"])
    with open("samples/step-00000003.csv", encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    assert len(table) == ROWS and table[0]["reference"] == "the"
    for name in ("score", "kl", "stopped", "rougeL"):
        assert alone[-1][f"eval_{name}"] == pytest.approx(sum(float(row[name]) for row in table) / ROWS)


def test_evaluation_measures_kl_at_the_training_temperature_and_can_pick_the_best(alone, capfd):
    flags = f"{FLAGS} --eval-data a=rows.jsonl b=rows.jsonl --eval-temperature 0.01 --lr 0 --train-iters 1"
    last = ppo(f"{flags} --save run --keep-best score/b --metrics-file run.jsonl")[-1]
    assert abs(last["eval_kl"]) < 1e-4 and last["eval_score"] == pytest.approx(last["eval_score/a"], abs=0.2)
    assert "best: step 1, with eval_score/b" in capfd.readouterr().out


def test_frozen_models_in_16_bits(alone):
    first = ppo(f"{WHOLE} --train-iters 1 --frozen-dtype bf16 --metrics-file run.jsonl")[0]
    assert 1e-4 < abs(first["kl"]) < 0.1 and first["score"] == pytest.approx(alone[0]["score"], abs=0.02)


def test_fp16_follows_fp32(alone):
    first = ppo(f"{WHOLE} --train-iters 1 --fp16 --loss-scale 128 --metrics-file run.jsonl")[0]
    assert (first["loss"], first["grad_norm"]) == pytest.approx((alone[0]["loss"], alone[0]["grad_norm"]), rel=0.05)


def test_a_checkpoint_is_evaluated_alone(alone):
    (line,) = ppo(f"{WHOLE} --load one --skip-train --metrics-file run.jsonl")
    assert line == alone[-1]


def test_a_reward_function_is_called_once_for_each_row(alone):
    flags = f"{DATA} {RUN} --reward-function rules:length --missing-eos-penalty none --train-iters 1 --tp 2 --dp 2"
    (line,) = ppo(f"{flags} --metrics-file run.jsonl")
    calls = sorted(json.loads(call) for file in Path().glob("calls-*") for call in file.read_text().splitlines())
    rows = map(json.loads, Path("rows.jsonl").read_text().splitlines())
    assert [call[:2] for call in calls] == [[row["row"], row["prompt"]] for row in rows]
    assert line["score"] == pytest.approx(sum(row + len(text) for row, _, text in calls) / ROWS)
    assert not any(END in text for *_, text in calls)


def test_a_failure_on_one_rank_is_every_ranks(alone):
    first, second = on_ranks(ppo_run(f"{DATA} {RUN} --reward-function rules.py:fussy --dp 2"), _train, PPO)
    assert first == second and "rules.py:10: ZeroDivisionError" in first


def test_several_rewards_are_weighted_and_logged_apart(alone):
    rewards = "--reward-function rules:length rules:even --reward-weights 0.5 -2 3 --missing-eos-penalty none"
    line, last = ppo(f"{FLAGS} {rewards} --train-iters 1 --eval-data rows.jsonl --metrics-file run.jsonl")
    assert line["rewards/even/mean"] == last["eval_rewards/even/mean"] == 3 and line["unscored"] == 0
    for record, prefix in ((line, ""), (last, "eval_")):
        length, model = (record[f"{prefix}rewards/{name}/mean"] for name in ("length", "model"))
        assert record[f"{prefix}score"] == pytest.approx(0.5 * length - 2 * 3 / 2 + 3 * model)


def test_a_completion_with_no_score_gets_the_mean(alone):
    flags = f"{DATA} {RUN} --reward-function rules:even --missing-eos-penalty none --train-iters 1 --ppo-epochs 1"
    (line,) = ppo(f"{flags} --metrics-file run.jsonl")
    assert (line["score"], line["unscored"]) == (3, 0.5)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("", "either --reward-model"),
        ("--reward-model policy", "one score"),
        ("--reward-model other", "another tokenizer"),
        ("--reward-model reward --init-from reward", "language model"),
        ("--reward-model reward --minibatches 3", "does not divide"),
        ("--reward-model reward --missing-eos-penalty nan", "number or none"),
        ("--reward-model reward --hidden-dropout 0.1", "Drop --hidden-dropout"),
        ("--reward-model reward --kl-horizon 5", "without --kl-target"),
        ("--reward-model reward --seq-length 6", "no room"),
        ("--reward-model reward --pp 3", "for the reward model"),
        ("--reward-model reward --samples-dir samples", "needs an evaluation"),
        ("--reward-model reward --samples-dir samples --eval-share 0.2", "earlier run"),
        ("--reward-function rules", "MODULE:NAME"),
        ("--reward-function absent.rules:f", "no module absent"),
    ],
)
def test_refusals(alone, flags, message):
    byte_tokenizer(Path(shutil.copytree("reward", "other")), special=("<s>", END))
    with pytest.raises(UserError, match=message):
        ppo_run(f"{DATA} {RUN} {flags}")


def test_rows(alone):
    chat = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "two"}]
    write_rows(Path("rows.jsonl"), [{"messages": chat, "level": [3]}, {"prompt": "?" * 59}])
    run = ppo_run(f"{DATA} {RUN} --reward-function rules:length --chat-template chatml")
    prompt, decode = read_prompt(run.data.train.rows[0]), run.data.resources.tokenizer.decode
    assert decode(prompt.tokens.tolist()) == "<|im_start|>user\none<|im_end|>\n<|im_start|>assistant\n"
    assert (decode(prompt.chat_suffix), *prompt[2:]) == ("\n", "two", chat[:1], {"level": [3]})
    assert "1 dropped" in run.data.lines[0]
    write_rows(Path("rows.jsonl"), [{"query": [999, 999, 5, 0, 7]}])
    assert ppo_run(f"{FLAGS} --token-column query --pad-token-id 999").data.train.rows[0]["tokens"].tolist() == [
        5,
        0,
        7,
    ]


@pytest.mark.parametrize(("size", "micro"), [("1b", 16), ("2.8b", 4), ("6.9b", 1)])
def test_the_tldr_recipes(size, micro):
    path = Path(__file__).parents[2] / f"configs/tldr-ppo-{size}.yaml"
    settings = parse(PpoSettings, shlex.split(f"--config '{path}'"), "ppo", "")
    run, frozen = settings.training, frozen_settings(settings).layout
    assert (run.train_iters, run.global_batch_size, run.micro_batch_size) == (1_000_000 // 512, 512, micro)
    assert (frozen.zero_stage, frozen.offload_parameters) == ((3, True) if size == "6.9b" else (0, False))
