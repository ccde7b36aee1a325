"""What all runs on rows share: resuming, the best step, the work after the last step, and the export."""

import json
import os
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from megalm.checkpoint.load import open_model
from megalm.cli.main import main
from megalm.cli.parser import parse
from megalm.data.builtin_corpus import write_bytes
from megalm.errors import UserError
from megalm.tasks.pretrain import data as pretrain_run
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.sft.data import RECIPE, SftRecipe
from support.finetuning import WORDS, byte_tokenizer, finetune, finetune_run, run_task, write_rows
from support.ranks import RankFailure
from support.training import metrics_in

RUN = (
    "--arch gpt2 --num-layers 1 --hidden-size 16 --num-attention-heads 2 --seq-length 32 --tokenizer-model tokenizer "
    "--train-data train.jsonl --data-cache-path cache --global-batch-size 4 --epochs 2 --lr 3e-2 --log-interval 1 --cpu"
)
SAVED = f"{RUN} --save run --metrics-file metrics.jsonl --export-to out"
# Training teaches the end token first, and then an answer that this set does not have.
BEST = f"{SAVED} --eval-data other.jsonl --eval-interval 1 --keep-best loss --save-interval 1 --keep-last 1 --epochs 4"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("tokenizer").mkdir()
    byte_tokenizer(Path("tokenizer"))
    write_rows(Path("train.jsonl"), [{"prompt": word, "completion": " for"} for word in WORDS])
    write_rows(Path("other.jsonl"), [{"prompt": word, "completion": "Z"} for word in WORDS[:5]])


def losses(records):
    return [(record["step"], record.get("loss"), record.get("eval_loss")) for record in records]


def steps_in(folder):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("step-*"))


def exported():
    return json.loads(Path("out/megalm_export.json").read_text())["source"]["step"]


def test_a_stopped_run_exports_nothing_and_resumes_bitwise():
    whole = finetune(f"{RUN} --eval-share 0.1 --metrics-file whole.jsonl")
    assert whole[-2]["samples"] == 24  # Two epochs of 13, less the incomplete batch.
    finetune(f"{SAVED} --eval-share 0.1 --exit-interval 2")
    assert not Path("out").exists()
    moved = f"{SAVED} --eval-share 0.1 --train-data {Path('train.jsonl').rename('moved.jsonl')}"
    assert losses(finetune(moved)) == losses(whole) and exported() == 6


def test_other_data_needs_leave_and_starts_its_own_epochs():
    finetune(f"{SAVED} --exit-interval 2")
    for change in ("--seed 1", "--eval-share 0.2", "--train-data other.jsonl", "--columns prompt=completion"):
        with pytest.raises(UserError, match="--allow-data-change"):
            finetune_run(f"{SAVED} {change}")
    assert finetune_run(f"{SAVED} --seed 1 --allow-data-change").settings.training.train_iters == 7
    assert finetune_run(f"{SAVED} --global-batch-size 2").settings.training.train_iters == 2 + 11
    assert finetune(f"{SAVED} --train-data other.jsonl --allow-data-change")[-1]["step"] == 2 + 2


def test_the_best_step_survives_pruning_and_a_resume_and_is_exported():
    finetune(f"{BEST} --exit-interval 12")
    scores = {record["step"]: record["eval_loss"] for record in finetune(f"{BEST} --dp 2") if "eval_loss" in record}
    best = min(scores, key=scores.get)
    assert list(scores) == list(range(1, 16)) and 1 < best < 12
    assert steps_in("run") == [best, 15] and exported() == best
    again = "--init-from out --eval-data other.jsonl --skip-train --data-cache-path cache --metrics-file again.jsonl"
    assert finetune(again)[0]["eval_loss"] == pytest.approx(scores[best], abs=1e-5)


def test_what_would_fail_at_the_end_is_refused_before_the_first_step():
    with pytest.raises(RankFailure, match=r"no metric of this run\. Use loss, perplexity"):
        finetune(f"{BEST} --keep-best accuracy")
    Path("out").mkdir()
    Path("out/notes.txt").write_text("mine")
    with pytest.raises(RankFailure, match=r"--export-to .*out holds notes\.txt"):
        finetune(SAVED)
    assert not steps_in("run") and Path("out/notes.txt").read_text() == "mine"


def test_work_after_the_last_step_is_saved_and_made_up_for_after_a_kill():
    recipe = SftRecipe()
    recipe.task = "support.finetuning:Stamped"
    Path("die").touch()
    with pytest.raises(RankFailure, match=f"{signal.SIGKILL.value}|SIGKILL"):
        finetune(BEST, recipe)
    assert steps_in("run")[-1] == 15 and not Path("out").exists()
    Path("die").unlink()
    for _ in range(2):
        finetune(BEST, recipe)
        best, last = (open_model(f"run/step-{step:08}").config.pad_token_id for step in steps_in("run"))
        assert None not in (best, last) and best != last and open_model("out").config.pad_token_id == best


def test_a_finished_command_exits_at_once_unless_its_export_is_missing(capsys, monkeypatch):
    run = finetune_run(f"{SAVED} --no-bf16")
    run_task(run, RECIPE.task)
    launches = []
    monkeypatch.setattr("megalm.cli.train.launch", lambda *args, **_: launches.append(args))
    assert main(["sft", *SAVED.split()]) == 0 and not launches
    assert "the run is finished at step 7" in capsys.readouterr().out
    shutil.rmtree("out")
    main(["sft", *SAVED.split()])
    assert launches
    finetune(SAVED)
    assert exported() == 7


def test_a_finished_run_can_be_branched_and_exported():
    finetune(f"{RUN} --save first")
    finetune(f"{RUN} --load first --save run --export-to out")
    assert steps_in("run") == [7] and exported() == 7


def test_pretraining_exports_and_is_no_run_for_sft_to_resume():
    flags = (
        f"--num-layers 1 --hidden-size 16 --seq-length 32 --vocab-size 300 --data-path {write_bytes(Path('bytes'))} "
        "--train-iters 1 --eval-iters 0 --data-cache-path cache --save run --export-to out"
    )
    run_task(
        pretrain_run.prepare(parse(PretrainSettings, flags.split(), "", ""), None),
        "megalm.tasks.pretrain.task:Pretrain",
    )
    assert transformers.AutoModelForCausalLM.from_pretrained("out")(torch.tensor([[1]])).logits.shape == (1, 1, 300)
    with pytest.raises(UserError, match="of a pretraining run"):
        finetune_run("--load run --tokenizer-model tokenizer --train-data train.jsonl --data-cache-path cache")


@pytest.mark.slow
def test_torchruns_ranks_share_one_cache():
    command = f"-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m megalm sft {SAVED}"
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, *shlex.split(command)], env=environment, check=True)
    assert len(list(Path("cache").glob("rows-*"))) == 1 and metrics_in("metrics.jsonl")[-1]["step"] == exported() == 7
