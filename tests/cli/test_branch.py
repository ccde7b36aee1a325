"""A run's folder holds its settings, and a resume or a branch keeps them or says what it lost."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from safetensors.torch import load_file

import megalm
from megalm.checkpoint.load import open_model
from support.commands import TINY, fails, logged, outcome, succeeds, texts, write_corpus
from support.finetuning import write_rows
from support.training import stored

BASE = (
    f"pretrain {TINY} --data-path web_text_document --split 70,30 --train-iters 6 --lr-decay-style constant --seed 7 "
    "--weight-decay 0.2 --reset-attention-mask --log-interval 1 --save-interval 2 --tensorboard-dir base/board "
    "--export-to models/base --save base"
)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        write_corpus("web", texts(40, 0))
        write_corpus("math", texts(40, 1, ["1", "+", "2", "="]))
        succeeds(BASE)
    return folder


@pytest.fixture(autouse=True)
def copied(trained, tmp_path, monkeypatch):
    shutil.copytree(trained, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)


def settings(run):
    return open_model(run).state["settings"]


def printed(flags):
    return yaml.safe_load(succeeds(f"pretrain {flags} --print-config", ranks=0).rpartition(".\n")[2])


def test_a_cool_down_keeps_every_other_setting_and_the_validation_documents():
    blend = "--data-path 1 web_text_document 1 math_text_document"
    schedule = "--train-iters 24 --lr-decay-style WSD --lr-wsd-decay-iters 20"
    output = succeeds(f"pretrain --config base --load base/step-4 --save cool {blend} {schedule}")
    assert "warning" not in output and "--export-to models/base" in output
    old, new = settings("base"), settings("cool")
    assert {name for name in old if old[name] != new[name]} == {
        *("data_path", "allow_data_change", "train_iters", "lr_decay_style", "lr_wsd_decay_iters"),
        *("load", "save", "metrics_file", "tensorboard_dir", "export_to"),
    }
    assert (new["metrics_file"], new["tensorboard_dir"]) == ("cool/metrics.jsonl", "cool/board")
    assert [record["step"] for record in logged("cool")] == list(range(5, 25)) and len(logged("base")) == 6
    shown = "".join(succeeds(f"data inspect --load cool --step {step}", ranks=0) for step in range(5, 25))
    trained_on = {number for number in range(40) if f"web_text_document, document {number}," in shown}
    assert len(trained_on) > 20 and max(trained_on) < 28


def test_a_branch_without_the_settings_keeps_the_split_and_says_what_it_lost():
    flags = "--load base/step-4 --data-path web_text_document --train-iters 5 --seed 7 --global-batch-size 4"
    output = succeeds(f"pretrain {flags} --save bare --clip-grad 1")
    assert settings("bare")["split"] == "70,30" and "data changed" not in output
    for lost in ("--weight-decay was 0.2", "--lr was 0.01", "--reset-attention-mask was true", "--save-interval was 2"):
        assert f"warning: {lost} in the checkpoint, and falls back" in output
    assert not any(f"{kept} was" in output for kept in ("--hidden-size", "--seq-length", "--export-to", "--split"))
    assert "the learning rate jumps from 0.01 to 6e-05 at step 5" in output
    output = succeeds(f"pretrain {flags} --save wider --unset split --allow-data-change")
    assert "11 documents of web_text_document that were held out are now trained on" in output


def test_the_folder_alone_resumes_its_run_after_a_move_and_on_another_layout():
    succeeds("pretrain --config base --save unbroken --train-iters 8")
    shutil.move("base", "moved")
    output = succeeds("pretrain --config moved --train-iters 8 --pp 2 --unset export-to", ranks=2)
    assert "warning" not in output and Path("moved/board").is_dir() and not Path("base").exists()
    losses = [[record["loss"] for record in logged(run)] for run in ("moved", "unbroken")]
    assert losses[0] == pytest.approx(losses[1], abs=1e-5) and len(losses[0]) == 8


def test_an_evaluation_keeps_the_split_of_the_data_that_was_trained_on():
    expected = f"loss {logged('base', 'eval_loss')[-1]['eval_loss']:.4f}"
    assert expected in succeeds("pretrain --config base --skip-train")
    flags = "--load base --skip-train --data-path"
    assert printed(f"{flags} web_text_document")["split"] == "70,30"
    assert "split" not in printed(f"{flags} math_text_document")


def test_a_checkpoint_gives_the_same_settings_as_the_file():
    expected = printed("--config base/config.yaml")
    assert expected["weight-decay"] == 0.2
    assert printed("--config base") == printed("--config base/step-2") == expected
    Path("base/config.yaml").unlink()
    assert printed("--config base") == expected
    assert "weight-decay: 0.01" in succeeds("pretrain --config base --unset weight_decay --print-config", ranks=0)


def test_files_of_the_user_in_the_folder_are_left_alone():
    Path("mine").mkdir()
    for name in ("config.yaml", "metrics.jsonl"):
        Path("mine", name).write_text("lr: 1\n")
    output = succeeds("pretrain --config base --save mine --train-iters 1 --overwrite")
    assert "is not megalm's" in output and "cannot keep its metrics" in output
    assert {Path("mine", name).read_text() for name in ("config.yaml", "metrics.jsonl")} == {"lr: 1\n"}
    assert printed("--config mine")["lr"] == 0.01


def test_a_run_never_brings_code_with_it():
    Path("evil.py").write_text("open('ran', 'w')")
    config = Path("base/config.yaml")
    config.write_text(config.read_text() + "callbacks: [evil.py:Evil]\n")
    assert "never makes megalm run code" in fails("pretrain --config base")
    assert "callbacks" not in printed("--config base --unset callbacks") and not Path("ran").exists()


def test_fine_tuning_keeps_its_epochs_and_its_held_out_share():
    write_rows(Path("rows.jsonl"), [{"text": text} for text in texts(20, 3)])
    flags = "--train-data rows.jsonl --global-batch-size 4 --lr 1e-4 --data-cache-path cache --init-from base"
    succeeds(f"sft {flags} --eval-share 0.2 --epochs 1 --save-interval 2 --save tuned")
    assert "finished at step 4" in succeeds("sft --config tuned")
    succeeds("sft --config tuned --epochs 2")
    succeeds(f"sft {flags} --load tuned/step-2 --train-iters 3 --save branch")
    assert (settings("tuned")["train_iters"], settings("branch")["eval_share"]) == (8, 0.2)


def test_a_token_budget_counts_what_is_left_when_the_length_changes():
    succeeds("pretrain --config base --save budget --train-tokens 3.3e2 --exit-interval 2")
    succeeds("pretrain --config budget --seq-length 8 --allow-data-change --exit-interval 4")
    succeeds("pretrain --config budget --unset exit-interval")
    assert [record["tokens"] for record in logged("budget")] == [64, 128, 160, 192, 224, 256, 288, 320]


def test_checkpoints_are_averaged_on_export():
    succeeds("export --load base --average-last 2 --to-hf last", ranks=0)
    succeeds("export --load base/step-2 base/step-4 models/base --to-hf three", ranks=0)
    steps = {step: stored(f"base/step-{step:08d}", ["weight"])["weight"] for step in (2, 4, 6)}
    names = {
        "norm.weight": "model.norm.weight",
        "layers.1.attention.k.weight": "model.layers.1.self_attn.k_proj.weight",
    }
    for folder, chosen in (("last", (4, 6)), ("three", (2, 4, 6))):
        exported = load_file(f"{folder}/model.safetensors")
        for ours, theirs in names.items():
            expected = torch.stack([steps[step][ours].double() for step in chosen]).mean(0).float()
            assert torch.equal(exported[theirs], expected)
    config = json.loads(Path("last/config.json").read_text())
    Path("last/config.json").write_text(json.dumps(config | {"rms_norm_eps": 0.1}))
    assert "different models (norm_epsilon" in fails("export --load last base --to-hf mixed")


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pretrain --config tokenizer", "holds no megalm run"),
        ("sft --config base", "is a run of another command"),
        ("sft --config base/step-2", "is a run of another command"),
        ("generate --config base", "Only training commands"),
        ("pretrain --config base --unset weight-dekay", "Did you mean --weight-decay"),
        ("pretrain --config base --unset lr --lr 1", "both given and in --unset"),
        ("pretrain --config base --load base/step-3 --save new", "has kept are 2, 4, 6"),
        ("pretrain --config base --save new --train-tokens 10", "less than one batch"),
        ("pretrain --config base --save new --train-tokens 100 --train-iters 2", "Give one"),
        ("export --load base --average-last 4 --to-hf out", "base has 3"),
    ],
)
def test_refusals(line, cause):
    assert cause in fails(line) and not Path("new").exists()


def test_a_later_format_of_the_config_is_refused():
    config = Path("base/config.yaml")
    config.write_text(config.read_text().replace("version 1.", "version 12."))
    assert "Upgrade megalm" in fails("pretrain --config base")


def test_the_version():
    assert outcome("--version", ranks=0) == (0, f"megalm {megalm.__version__}\n")


def test_the_config_file_does_not_let_another_run_replace_the_export():
    succeeds("pretrain --config base --train-iters 7 --overwrite")
    assert "Add --overwrite" in fails("pretrain --config base/config.yaml --save new --unset tensorboard-dir", ranks=1)


def test_a_branch_that_was_resumed_in_place_goes_on_from_its_folder_alone():
    succeeds("pretrain --config base --load base/step-4 --save branch --train-iters 5")
    succeeds("pretrain --config branch --load branch/ --train-iters 6")
    assert "resuming from branch/step-00000006" in succeeds("pretrain --config branch --train-iters 7")
    assert "load" not in printed("--config branch --save other")


def test_a_branch_that_changed_its_data_does_not_allow_the_next_change():
    succeeds("pretrain --config base --load base/step-4 --save cool --data-path math_text_document --train-iters 5")
    assert "--allow-data-change" in fails("pretrain --config cool --train-iters 6 --split 90,10")
    assert "data changed" in succeeds("pretrain --config cool --load base/step-2 --save earlier --train-iters 3")


def test_an_export_with_another_tokenizer_is_not_averaged():
    path = Path("models/base/tokenizer.json")
    tokenizer = json.loads(path.read_text())
    ids = tokenizer["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(tokenizer))
    assert "(the tokenizer)" in fails("export --load models/base base --to-hf mixed")
