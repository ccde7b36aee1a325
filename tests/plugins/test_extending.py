"""Users' own losses, tasks, callbacks and families, and `megalm.run`."""

import inspect
import os
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
import transformers

import megalm
from megalm.checkpoint.run_folder import saves_in
from megalm.tasks.custom.task import UserLoss
from support.commands import TINY, fails, logged, succeeds, texts, write_corpus
from support.finetuning import byte_tokenizer, write_rows
from support.manual import ROOT
from support.models import tiny_model

PRETRAIN = f"pretrain {TINY} --data-path web_text_document --split 9,1 "
ROWS = [
    {"prompt": a[:length], "chosen": b[:20], "rejected": c[:length], "value": length / 9}
    for length, (a, b, c) in enumerate((texts(3, seed) for seed in range(6)), 1)
]
ONE_STEP = "--init-from model --train-data rows.jsonl --global-batch-size 6 --train-iters 1 --data-cache-path cache"
MINE = """
import megalm

class Regress(megalm.Task):
    num_labels = 2

    def encode(self, row):
        texts = [self.tokenize(row["chosen"]), self.tokenize(row["rejected"])]
        return megalm.Example([], texts, [row["value"]], weight=1 + row["value"])

    def loss(self, outputs, labels):
        return (outputs[0][0] - outputs[1][1] - labels[0]) ** 2

class BadRow(Regress):
    def encode(self, row):
        return row["absent"]

class NoGradient(Regress):
    def loss(self, outputs, labels):
        return labels[0]

class Watch(megalm.Callback):
    def on_log(self, training, metrics):
        return {"twice": 2 * metrics["loss"]}

    def on_step(self, training):
        if training.rank == 1:
            {1: training.save, 3: training.stop}.get(training.step, int)()

    def on_end(self, training):
        training.say(f"wrote {training.generate(['the of'], 5)}")

class Misspelt(megalm.Callback):
    def on_step_end(self, training): ...

class Clashes(megalm.Callback):
    def on_log(self, training, metrics):
        return {"mfu": 1}

class Raises(megalm.Callback):
    def on_start(self, training):
        1 / 0

def mean(log_probs, targets):
    return log_probs.mean()
"""
LAYOUTS = [
    (4, "--tp 2 --cp 2 --sequence-parallel --micro-batch-size 3"),
    pytest.param(4, "--pp 2 --dp 2 --micro-batch-size 1", marks=pytest.mark.slow),
    pytest.param(4, "--cp 2 --cp-comm-type p2p --dp 2 --zero-stage 3", marks=pytest.mark.slow),
]


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", [*sys.path])
    shutil.copytree(ROOT / "examples", "examples")
    Path("mine.py").write_text(MINE)
    write_rows(Path("rows.jsonl"), ROWS)
    yield
    sys.modules.pop("mine", None)


def assert_first_step(loss, model, flags, ranks):
    if "--zero-stage" in flags:
        pytest.importorskip("deepspeed")
    succeeds(f"{flags} {ONE_STEP} --save run", ranks)
    loss.backward()
    norm = torch.stack([parameter.grad.norm() for parameter in model.parameters()]).norm()
    (record,) = logged("run")
    assert record.get("custom_loss", record["loss"]) == pytest.approx(loss.item(), rel=1e-5)
    assert record["grad_norm"] == pytest.approx(norm.item(), rel=1e-5)
    return record


def saved_model(**head):
    model = tiny_model("llama", Path("model"), vocab_size=320, eos_token_id=0, **head)
    return model, byte_tokenizer(Path("model"))


def log_probs(model, tokenizer, prompt, answer):
    prompt, answer = tokenizer.encode_batch([prompt, answer])
    tokens = torch.tensor([*prompt, *answer, 0])
    return -F.cross_entropy(model(tokens[None, :-1]).logits[0], tokens[1:], reduction="none")[-len(answer) - 1 :]


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_a_task_on_log_probabilities_follows_transformers(ranks, layout):
    model, tokenizer = saved_model()
    pairs = [
        [log_probs(model, tokenizer, row["prompt"], row[key]).mean() for key in ("chosen", "rejected")] for row in ROWS
    ]
    margins = torch.stack([chosen - rejected for chosen, rejected in pairs])
    loss = -F.logsigmoid(2 * margins - 0.5).mean()
    record = assert_first_step(loss, model, f"custom --task examples/simpo.py:SimPO {layout}", ranks)
    assert record["accuracy"] == pytest.approx((margins > 0).float().mean().item())


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_a_task_on_scores_follows_transformers(ranks, layout):
    model, tokenizer = saved_model(auto="AutoModelForSequenceClassification", num_labels=2, pad_token_id=319)
    losses = []
    for row in ROWS:
        first, second = (
            model(torch.tensor(tokenizer.encode_batch([row[key]]))).logits[0] for key in ("chosen", "rejected")
        )
        losses.append((1 + row["value"]) * (first[0] - second[1] - row["value"]) ** 2)
    loss = sum(losses) / sum(1 + row["value"] for row in ROWS)
    assert_first_step(loss, model, f"custom --task mine.py:Regress {layout}", ranks)


@pytest.mark.parametrize(("ranks", "layout"), LAYOUTS)
def test_a_loss_for_each_token_follows_transformers(ranks, layout):
    model, tokenizer = saved_model()
    write_rows(Path("rows.jsonl"), [{"text": row["chosen"]} for row in ROWS])
    found = torch.cat([log_probs(model, tokenizer, "", row["chosen"]) for row in ROWS])
    loss = -((1 - found.exp()) ** 2 * found).mean()
    flags = f"sft --loss-function examples/focal_loss.py:focal_loss --logit-block-size 7 {layout}"
    assert assert_first_step(loss, model, flags, ranks)["loss"] == pytest.approx(-found.mean().item(), rel=1e-5)


def test_a_callback_logs_generates_and_saves_or_stops_from_one_rank():
    write_corpus("web", texts(40, 0))
    output = succeeds(f"{PRETRAIN} --train-iters 6 --log-interval 1 --pp 2 --callbacks mine.py:Watch --save run", 2)
    assert [step for step, _ in saves_in(Path("run"))] == [3, 1] and "stopped at step 3 of 6 by a callback" in output
    assert [record["twice"] for record in logged("run")] == [2 * record["loss"] for record in logged("run")]
    text = succeeds("generate --init-from run --prompt 'the of' --greedy --max-new-tokens 5")
    assert f"wrote {[text.removeprefix('the of').removesuffix(chr(10))]}" in output


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (f"custom {ONE_STEP}", "--task is required"),
        (f"custom {ONE_STEP} --task mine.py:Watch", "no subclass of megalm.Task called Watch"),
        (f"custom {ONE_STEP} --task mine.py:BadRow", "mine.py:16: KeyError: 'absent'"),
        (f"custom {ONE_STEP} --task mine.py:NoGradient", "has no gradient"),
        (f"{PRETRAIN} --train-iters 1 --callbacks absent.py:Watch", "no file absent.py"),
        (f"{PRETRAIN} --train-iters 1 --callbacks mine.py:Misspelt", "on_step_end would never be called"),
        (f"{PRETRAIN} --train-iters 1 --callbacks mine.py:Clashes", "megalm uses that name"),
        (f"{PRETRAIN} --train-iters 1 --callbacks mine.py:Raises", "mine.py:42: ZeroDivisionError"),
        (f"{PRETRAIN} --train-iters 1 --loss-function mine.py:mean", "a loss for each token"),
        ("verify --loss-function mine.py:mean", "only the cross entropy"),
    ],
    ids=range(10),
)
def test_mistakes_get_one_message(line, cause):
    saved_model()
    write_corpus("web", texts(40, 0))
    assert cause in fails(line, ranks=1)


@pytest.mark.slow
def test_a_family_from_a_file_follows_transformers_and_exports(monkeypatch):
    sizes = dict(vocab_size=320, hidden_size=32, intermediate_size=24, num_attention_heads=4, num_key_value_heads=2)
    model = transformers.StableLmForCausalLM(
        transformers.StableLmConfig(**sizes, num_hidden_layers=2, use_qkv_bias=True)
    )
    model.save_pretrained("model")
    tokenizer = byte_tokenizer(Path("model"))
    write_rows(Path("rows.jsonl"), [{"text": row["chosen"]} for row in ROWS])
    with pytest.raises(megalm.CommandError, match="model_type"):
        megalm.run("sft", *ONE_STEP.split())
    monkeypatch.setenv("MEGALM_FAMILIES", "mine.py")
    with pytest.raises(megalm.CommandError, match=r"^MEGALM_FAMILIES mine\.py must define FAMILY"):
        megalm.run("sft", *ONE_STEP.split())
    monkeypatch.setenv("MEGALM_FAMILIES", "examples/stablelm.py")
    result = megalm.run("sft", *ONE_STEP.split(), tp=2, pp=2, lr=0, save="run", export_to=Path("out"))
    loss = -torch.cat([log_probs(model, tokenizer, "", row["chosen"]) for row in ROWS]).mean()
    assert result.final["loss"] == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(
        transformers.AutoModelForCausalLM.from_pretrained("out").state_dict(), model.state_dict()
    )


def test_run_gives_the_metrics_the_output_and_the_error():
    write_corpus("web", texts(40, 0))
    result = megalm.run(
        "pretrain", *PRETRAIN.split()[1:], train_iters=3, log_interval=1, iterations_to_skip=[2], seed=None
    )
    assert [record["step"] for record in result.metrics] == [
        1,
        3,
        3,
    ] and f"{result.final['eval_loss']:.4f}" in result.output
    assert megalm.run("data inspect", Path("web_text_document"), reset_position_ids=False).metrics == []
    with pytest.raises(megalm.CommandError, match=r"^--lr must be at least 0") as caught:
        megalm.run("pretrain", lr=-1e-3)
    assert caught.value.status == 2
    with pytest.raises(TypeError, match="top level"):
        megalm.run("pretrain", loss_function=lambda log_probs, targets: log_probs)


@pytest.mark.slow
def test_a_script_without_a_guard_is_told_so():
    Path("script.py").write_text("import megalm\nclass C(megalm.Callback): ...\nmegalm.run('pretrain', callbacks=C)")
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True, env=environment)
    assert done.returncode and 'if __name__ == "__main__"' in done.stderr


def test_the_manual_describes_every_public_name():
    page = (ROOT / "docs/python.md").read_text()
    for name in megalm.__all__:
        public = getattr(megalm, name)
        members = [*vars(public), *inspect.get_annotations(public)] if inspect.isclass(public) else []
        for word in (name, *(member for member in members if not member.startswith("_"))):
            assert any(f"{start}{word}" in page for start in "`.("), word


def test_a_job_that_run_submits_does_not_report_to_the_script(monkeypatch):
    Path("sbatch").write_text("#!/bin/sh\nenv > environment\necho 7\n")
    Path("sbatch").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=":")
    assert "as job 7" in megalm.run("submit", "pretrain", nodes=1).output
    assert "MEGALM_CALLER" not in Path("environment").read_text()


def test_a_metric_that_is_made_on_the_host_joins_the_loss_on_its_device():
    task = SimpleNamespace(loss=lambda outputs, _: {"loss": outputs[0].sum(), "length": torch.tensor(3.0)})
    objective = SimpleNamespace(name="mine", task=task, names=("loss", "length"))
    on_device = torch.ones(3, device="meta")
    assert UserLoss._values(objective, [on_device], on_device).is_meta
