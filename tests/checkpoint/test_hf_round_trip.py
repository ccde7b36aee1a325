"""From a Hugging Face folder, through training and a checkpoint, to an export that transformers 4 and 5 both run."""

import json
import os
import shlex
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file

from megalm.checkpoint.format import amend
from megalm.checkpoint.load import open_model
from megalm.cli.main import main
from megalm.data.example import Example
from megalm.models.families import families
from megalm.tasks.sft.task import SFT
from megalm.tokenizer.export import exported_files
from megalm.tokenizer.load import tokenizer_in
from megalm.tokenizer.resolve import with_bos
from megalm.training.trainer import train
from support import check_exports
from support.check_exports import check_export
from support.checkpoints import save_steps, small_config
from support.finetuning import finetune_run, write_rows
from support.huggingface import their_model
from support.models import tiny_model
from support.ranks import run_ranks
from support.tokenizer_folders import BARE_MODELS, KINDS, TEXTS, write_tokenizer
from support.training import pretrain, run_of, this_device, token_logits

WITH_CHATML = ["json", "json and merges", "gpt2 older files", "qwen2 merges", "model", "mistral model", "both"]
CASES = [*KINDS, *(f"{kind}+chatml" for kind in WITH_CHATML), *(f"bare {kind}" for kind in BARE_MODELS)]
ONLY_IN_5 = ["json of 5", "neox merges"]  # transformers 4 cannot open these sources, but must open their exports.
CHATML = "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\nthere<|im_end|>\n"
EXTRA_KEYS = {"use_cache": False, "house_rule": {"tide": 3}}
STEP = "--train-iters 1 --global-batch-size 1 --lr 1e-2 --seq-length 32 --cpu"


def edit_json(path, **entries):
    path.write_text(json.dumps(json.loads(path.read_text()) | entries))


def make_run(folder, case):
    kind, _, template = case.partition("+")
    source = folder / "source"
    flags = f"--chat-template {template}" if template else ""
    if kind in KINDS:
        arch = write_tokenizer(source, kind)
    else:
        arch = "llama"
        folder.mkdir()
        (folder / "bare.model").write_bytes(BARE_MODELS[kind.removeprefix("bare ")]())
        flags = f"--tokenizer-model {folder}/bare.model"
    ends = {"bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    tiny_model(arch, source, vocab_size=502, max_position_embeddings=64, **ends)
    edit_json(source / "config.json", **EXTRA_KEYS, auto_map={"AutoModel": "code.Model"}, _name_or_path="/home/me")
    rows = write_rows(folder / "rows.jsonl", [{"prompt": "return", "completion": " self"}])
    places = f"--save {folder}/run --export-to {folder}/export --data-cache-path {folder}/cache"
    return finetune_run(f"--init-from {source} --train-data {rows} {places} {STEP} {flags}")


def train_and_record(runs):
    """Trains each run, and writes what its checkpoint gives in megalm."""
    for case, (folder, run) in runs.items():
        train(this_device(), run, SFT)
        tokenizer = tokenizer_in(folder / "run" / "step-00000001")
        ids = tokenizer.encode_batch(TEXTS)
        prompt = np.array(with_bos(ids[0], run.vocabulary.bos))
        size = len(prompt)
        example = Example(
            prompt, prompt, np.ones(size, np.float32), np.arange(size), np.array([0, size]), np.array([0])
        )
        with torch.no_grad():
            no_dropout = "--hidden-dropout 0 --attention-dropout 0"
            logits = token_logits(run_of(f"--init-from {folder}/run {no_dropout}"), [example])[:size]
        expected = {"texts": TEXTS, "ids": ids, "prompt": prompt.tolist(), "logits": logits.tolist()}
        expected["source_opens_in"] = [] if case not in KINDS else ["5"] if case in ONLY_IN_5 else ["4", "5"]
        expected["eos"] = tokenizer.eod
        expected["chat"] = tokenizer.encode_batch([CHATML])[0] if "+" in case else None
        (folder / "expected.json").write_text(json.dumps(expected))


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("round-trip")
    folders = {case: root / case.replace(" ", "-") for case in CASES}
    run_ranks(1, train_and_record, {case: (folder, make_run(folder, case)) for case, folder in folders.items()})
    return folders


@pytest.mark.parametrize("case", CASES)
def test_transformers_5_gives_the_sources_ids_and_the_trained_logits(trained, case):
    check_export(trained[case])


@pytest.mark.slow
def test_transformers_4_gives_the_sources_ids_and_the_trained_logits(trained, transformers_4):
    command = [sys.executable, "-P", check_exports.__file__, *trained.values()]
    done = subprocess.run(command, env=os.environ | transformers_4, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr[-2000:]
    assert done.stdout.startswith("transformers 4.") and f" {len(CASES)} exports passed" in done.stdout


def changed_files(folder):
    paths = [path.relative_to(folder / "source") for path in (folder / "source").rglob("*") if path.is_file()]
    exported = {path: (folder / "export" / path).read_bytes() for path in paths if (folder / "export" / path).exists()}
    changed = {str(path) for path in paths if exported.get(path) != (folder / "source" / path).read_bytes()}
    return changed - {"config.json", "model.safetensors", "generation_config.json"}


@pytest.mark.parametrize("kind", KINDS)
def test_the_sources_files_are_carried_byte_for_byte(trained, kind):
    """tokenizer_config.json may gain entries that the source left to defaults, but keeps those that it had."""
    assert changed_files(trained[kind]) <= {"tokenizer_config.json"}
    if changed_files(trained[kind]) and kind != "json of 5":
        old, new = (
            json.loads((trained[kind] / side / "tokenizer_config.json").read_text()) for side in ("source", "export")
        )
        if kind.startswith("mistral"):  # LlamaTokenizer has other rules than transformers 5 gives a Mistral model.
            old["tokenizer_class"] = "PreTrainedTokenizerFast"
        assert old.items() <= new.items()


def test_a_complete_configuration_is_not_rewritten(trained):
    for kind in "both", "model", "neox merges", "qwen2 merges", "gpt2 older files":
        assert changed_files(trained[kind]) == set(), kind


def test_training_patches_only_the_added_tokens_and_the_template(trained):
    folder = trained["both+chatml"]
    assert changed_files(folder) == {"tokenizer.json", "tokenizer_config.json"}
    old, new = (json.loads((folder / side / "tokenizer.json").read_text()) for side in ("source", "export"))
    assert [token["content"] for token in new.pop("added_tokens")[len(old.pop("added_tokens")) :]] == [
        "<|im_start|>",
        "<|im_end|>",
    ]
    assert old == new
    assert not (trained["json+chatml"] / "export" / "additional_chat_templates").exists()
    added = json.loads((trained["gpt2 older files+chatml"] / "export" / "added_tokens.json").read_text())
    assert added == {"<|user|>": 500, "<|tool|>": 501, "<|im_start|>": 502, "<|im_end|>": 503}


def test_config_keys_that_megalm_does_not_model_are_kept_if_they_are_safe(trained, tmp_path):
    folder = trained["json and merges"]
    assert main(["export", "--load", str(folder / "source"), "--to-hf", str(tmp_path / "direct")]) == 0
    for export in folder / "export", tmp_path / "direct":
        config = json.loads((export / "config.json").read_text())
        assert EXTRA_KEYS.items() <= config.items()
        assert not config.keys() & {"auto_map", "_name_or_path", "transformers_version"}
        assert config["n_ctx"] == config["n_positions"] == 64
        assert not (export / "source_config.json").exists()


def test_an_export_with_named_templates_can_be_replaced_and_exported_again(trained, tmp_path):
    template = "additional_chat_templates/tool_use.jinja"
    for load in trained["json"] / "run", trained["json"] / "export":
        assert main(["export", "--load", str(load), "--to-hf", str(tmp_path), "--overwrite"]) == 0
        assert (tmp_path / template).read_bytes() == (trained["json"] / "source" / template).read_bytes()
    (tmp_path / "additional_chat_templates" / "mine.jinja").touch()
    assert main(["export", "--load", str(load), "--to-hf", str(tmp_path), "--overwrite"]) == 2


@pytest.mark.parametrize("named", [True, False])
def test_a_tokenizer_that_extends_the_models_grows_the_embedding(tmp_path, named):
    model, wider = tmp_path / "model", tmp_path / "wider"
    tiny_model(write_tokenizer(model, "json"), model, vocab_size=500, tie_word_embeddings=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    tokenizer.add_tokens(["tidegate", "sluiceway"])
    tokenizer.save_pretrained(wider)
    rows = write_rows(tmp_path / "rows.jsonl", [{"text": "the tidegate and the sluiceway " * 20}])
    words = f"preprocess --input {rows} --output-prefix {tmp_path}/d --tokenizer-model {wider} --workers 1"
    assert main(shlex.split(words)) == 0
    flags = f"--init-from {model} --data-path {tmp_path}/d_text_document --split 1 --eval-iters 0 {STEP} --lr 1e-9 "
    flags += f"--save {tmp_path}/run --export-to {tmp_path}/out " + (f"--tokenizer-model {wider}" if named else "")
    pretrain(flags)
    pretrain(f"{flags} --train-iters 2")
    old, new = (load_file(folder / "model.safetensors") for folder in (model, tmp_path / "out"))
    for name in "model.embed_tokens.weight", "lm_head.weight":
        torch.testing.assert_close(new[name], torch.cat([old[name], old[name].mean(0).expand(2, -1)]))
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("sluiceway").input_ids == [501]

    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "tidegate", "completion": "sluiceway"}])
    flags = f"--init-from {model} --tokenizer-model {wider} --train-data {rows} --data-cache-path {tmp_path}/c {STEP}"
    assert finetune_run(f"{flags} --chat-template chatml").config.vocab_size == 504


@pytest.mark.parametrize("bos", [None, 1])
def test_the_export_of_a_bare_sentencepiece_model_adds_bos_if_training_did(tmp_path, bos):
    tiny_model("llama", tmp_path / "in", vocab_size=500)
    (tmp_path / "in" / "tokenizer.model").write_bytes(BARE_MODELS["bpe"]())
    (tmp_path / "in" / "tokenizer_config.json").write_text('{"tokenizer_class": "SentencePieceBackend"}')
    (tmp_path / "in" / "megalm_export.json").write_text(json.dumps({"source": {"bos": bos}}))
    assert main(["export", "--load", str(tmp_path / "in"), "--to-hf", str(tmp_path / "out")]) == 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("").input_ids == ([bos] if bos else [])


def test_a_larger_tokenizer_with_other_ids_is_still_refused(tmp_path, capsys):
    tiny_model(write_tokenizer(tmp_path / "model", "json"), tmp_path / "model", vocab_size=500)
    write_tokenizer(tmp_path / "other", "model legacy")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    words = f"sft --init-from {tmp_path}/model --tokenizer-model {tmp_path}/other --train-data {rows} {STEP}"
    assert main(shlex.split(words)) == 2
    assert "or one that extends it" in capsys.readouterr().err


@pytest.mark.parametrize("architectures", [["LlamaForCausalLM"], ["LlamaForSequenceClassification"], None])
def test_a_reward_model_without_num_labels_has_the_outputs_of_its_weights(tmp_path, architectures):
    auto = "AutoModelForSequenceClassification"
    model = tiny_model("llama", tmp_path / "rm", auto=auto, num_labels=1, tie_word_embeddings=False)
    edit_json(tmp_path / "rm/config.json", architectures=architectures, id2label=None, label2id=None)
    assert main(["export", "--load", str(tmp_path / "rm"), "--to-hf", str(tmp_path / "out")]) == 0
    tokens = torch.tensor([[5, 6, 7]])
    exported = getattr(transformers, auto).from_pretrained(tmp_path / "out")
    torch.testing.assert_close(exported(tokens).logits, model(tokens).logits)


def test_a_reward_model_that_stays_in_doubt_is_refused_with_the_key_to_set(tmp_path, capsys):
    tiny_model("llama", tmp_path / "rm", auto="AutoModelForSequenceClassification", num_labels=1)
    words = ["export", "--load", str(tmp_path / "rm"), "--to-hf", str(tmp_path / "out")]
    edit_json(tmp_path / "rm/config.json", num_labels=3)
    assert main(words) == 2 and 'Set "num_labels": 1' in capsys.readouterr().err
    edit_json(tmp_path / "rm/config.json", architectures=["LlamaForCausalLM"], tie_word_embeddings=True)
    assert main(words) == 2 and '["LlamaForSequenceClassification"]' in capsys.readouterr().err


@pytest.mark.parametrize("command", ["pretrain", "sft", "pretrain --print-config", "submit --dry-run pretrain"])
@pytest.mark.parametrize("model", ["--arch gpt2 --num-query-groups 2", "--arch llama --normalization LayerNorm"])
def test_what_cannot_be_exported_is_refused_before_training(tmp_path, capsys, command, model):
    flags = f"{model} --train-iters 1 --save {tmp_path}/run --export-to {tmp_path}/out"
    assert main(shlex.split(f"{command} {flags}")) == 2
    assert "--export-to cannot be written: transformers' " in capsys.readouterr().err
    assert not list(tmp_path.iterdir())


def test_a_family_that_this_megalm_lacks_is_named(tmp_path, capsys):

    save_steps(tmp_path / "run", [1])
    amend(tmp_path / "run" / "step-00000001", replace(small_config(), arch="kelp"))
    assert main(["export", "--load", str(tmp_path / "run"), "--to-hf", str(tmp_path / "out")]) == 2
    assert "family is 'kelp'" in capsys.readouterr().err


def test_a_qwen2_model_with_another_tokenizer_gets_a_warning(tmp_path, capsys):
    their_model("qwen2", vocab_size=500).save_pretrained(tmp_path / "in")
    write_tokenizer(tmp_path / "in", "json")
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    places = f"--save {tmp_path}/run --export-to {tmp_path}/out --data-cache-path {tmp_path}/cache"
    run = finetune_run(f"--init-from {tmp_path}/in --train-data {rows} {places} {STEP}")
    assert any("applies Qwen2's rules" in notice for notice in run.notices)
    assert main(["export", "--load", str(tmp_path / "in"), "--to-hf", str(tmp_path / "out")]) == 0
    assert "applies Qwen2's rules" in capsys.readouterr().err
    assert open_model(str(tmp_path / "out")).config.arch == "qwen2"


@pytest.mark.parametrize("kind", ["json prefix space", "model legacy"])
@pytest.mark.parametrize("arch", sorted(families().keys() - {"qwen2"}))
def test_a_tokenizer_keeps_its_ids_and_end_token_beside_any_family(tmp_path, arch, kind):
    """Both kinds leave their end token to their class, and one its leading space too."""
    write_tokenizer(tmp_path, kind)
    ours, out = tokenizer_in(tmp_path), tmp_path / "out"
    transformers.AutoConfig.for_model(families()[arch].model_type).save_pretrained(out)
    for name, content in exported_files(ours.files(), tmp_path, arch, trained_with_bos=False).items():
        (out / name).write_bytes(content)
    theirs = transformers.AutoTokenizer.from_pretrained(out)
    assert theirs(TEXTS, add_special_tokens=False).input_ids == ours.encode_batch(TEXTS)
    assert theirs.eos_token_id == ours.eod


@pytest.mark.slow
def test_a_llama_with_experts_exports_its_tokenizer_as_a_mixtral_needs_it(tmp_path):
    tiny_model(write_tokenizer(tmp_path / "in", "model"), tmp_path / "in", vocab_size=500)
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "a", "completion": "b"}])
    places = f"--save {tmp_path}/run --export-to {tmp_path}/out --data-cache-path {tmp_path}/cache"
    run = finetune_run(f"--init-from {tmp_path}/in --num-experts 2 --train-data {rows} {places} {STEP}")
    run_ranks(1, train_and_record, {"model": (tmp_path, run)})
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "out").eos_token == "</s>"
