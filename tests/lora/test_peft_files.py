"""Adapters go to PEFT and come from it, and a setting of PEFT's that megalm does not compute is refused by name."""

import json
import warnings

import pytest
import torch
import transformers
from safetensors.torch import load_file

from megalm.checkpoint.load import open_model
from megalm.cli.main import main
from megalm.errors import UserError
from support.finetuning import WORDS, byte_tokenizer, finetune, finetune_run, write_rows
from support.lora import peft_model
from support.models import tiny_model
from support.preferences import CLASSIFIER, REWARD

peft = pytest.importorskip("peft")
pytestmark = pytest.mark.peers
RUN = "--train-data rows.jsonl --data-cache-path cache --global-batch-size 4 --train-iters 2 --lr 1e-2 --save run "


@pytest.fixture(autouse=True)
def _in_a_folder(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [dict(prompt=word, completion=" the<new>") for word in WORDS[:4]])


def trained(family, tmp_path, flags, *task, **changes):
    """Trains adapters, and exports them to `adapter`, and merged to `merged`."""
    size = byte_tokenizer().vocab_size
    tiny_model(family, tmp_path / "base", vocab_size=size, **changes)
    byte_tokenizer(tmp_path / "base")
    finetune(f"{RUN} --init-from base --lora-rank 3 --lora-alpha 20 --export-to merged {flags}", *task)
    assert main(["export", "--load", "run", "--to-hf", "adapter", "--adapter"]) == 0
    return torch.tensor([[5, 9, size - 1, 100, size if "<new>" in flags else 7]])


@pytest.mark.parametrize(
    ("family", "flags"),
    [
        ("gpt2", "--add-special-tokens <new> --lora-targets c_attn mlp.c_proj"),
        ("neox", "--add-special-tokens <new>"),
        ("llama", "--add-special-tokens <new> --lora-targets v_proj up_proj"),
        ("phi3", ""),
        ("qwen3_moe", ""),
    ],
)
def test_peft_computes_with_our_adapters_what_the_merged_model_does(family, flags, tmp_path):
    tokens = trained(family, tmp_path, flags)
    options = dict(experts_implementation="eager") if family == "qwen3_moe" else {}
    with warnings.catch_warnings(record=True) as caught:
        theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter", **options).eval()
    assert not [warning for warning in caught if "missing" in str(warning.message).lower()]
    merged = transformers.AutoModelForCausalLM.from_pretrained("merged", **options)
    torch.testing.assert_close(theirs(tokens).logits, merged(tokens).logits, atol=1e-5, rtol=1e-5)
    with theirs.disable_adapter():
        assert (theirs(tokens).logits - merged(tokens).logits).abs().max() > 1e-2


def test_a_reward_model_goes_to_peft_and_back(tmp_path):
    write_rows(tmp_path / "rows.jsonl", [dict(prompt=word, chosen=" the", rejected=" not") for word in WORDS[:4]])
    tokens = trained("llama", tmp_path, "", *REWARD)
    theirs = peft.AutoPeftModelForSequenceClassification.from_pretrained("adapter", num_labels=1).eval()
    merged = getattr(transformers, CLASSIFIER).from_pretrained("merged")
    torch.testing.assert_close(theirs(tokens).logits, merged(tokens).logits, atol=1e-5, rtol=1e-5)
    theirs.save_pretrained("saved")
    assert main(["export", "--load", "saved", "--to-hf", "again"]) == 0
    torch.testing.assert_close(
        *(load_file(f"{name}/model.safetensors") for name in ("again", "merged")), atol=0, rtol=0
    )
    assert open_model("adapter").config.score_offset == open_model("run").config.score_offset != 0


@pytest.mark.parametrize("family", ["gpt2", "neox", "qwen2"])
def test_merging_follows_peft(family, tmp_path):
    tokens = {} if family == "neox" else dict(trainable_token_indices=[9, 4, 200])
    model = peft_model(family, tmp_path, use_rslora=True, **tokens)
    model.save_pretrained("pickled", safe_serialization=False, save_embedding_layers=False)
    (tmp_path / "base").rename("moved")
    for folder in ("adapter", "pickled"):
        assert main(["export", "--load", folder, "--to-hf", "ours", "--lora-base", "moved", "--overwrite"]) == 0
    ours = transformers.AutoModelForCausalLM.from_pretrained("ours")
    torch.testing.assert_close(ours.state_dict(), model.merge_and_unload().state_dict(), atol=1e-6, rtol=0)


def test_adapters_without_a_tokenizer_use_their_bases(tmp_path):
    peft_model("llama", tmp_path, dict(vocab_size=320))
    tokenizer = byte_tokenizer(tmp_path / "base")
    assert finetune_run(f"{RUN} --init-from adapter").vocabulary.fingerprint == tokenizer.fingerprint


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (dict(use_dora=True), '"use_dora": true'),
        (dict(bias="all"), '"bias": "all"'),
        (dict(lora_bias=True), '"lora_bias"'),
        (dict(rank_pattern={"q_proj": 2}), '"rank_pattern"'),
        (dict(alpha_pattern={"q_proj": 2}), '"alpha_pattern"'),
        (dict(layers_to_transform=0), '"layers_to_transform": 0'),
        (dict(target_parameters=["mlp.experts.down_proj"]), '"target_parameters"'),
        (dict(init_lora_weights="pissa"), '"init_lora_weights": "pissa"'),
        (dict(modules_to_save=["score", "lm_head"]), r'"modules_to_save": \["lm_head"\]'),
        (dict(peft_type="IA3"), '"peft_type": "IA3"'),
        (dict(a_later_setting=3), '"a_later_setting"'),
        (dict(trainable_token_indices=[1]), '"trainable_token_indices"'),
        (dict(r="8"), '"r": "8"'),
        (dict(r=4), "wrong shape"),
        (dict(base_model_name_or_path="/no/such/folder"), "--lora-base"),
        (dict(base_model_name_or_path="adapter"), "holds adapters itself"),
    ],
)
def test_what_megalm_does_not_compute_is_refused_by_name(tmp_path, settings, message):
    peft_model("llama", tmp_path)
    path = tmp_path / "adapter" / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | settings))
    with pytest.raises(UserError, match=message):
        open_model("adapter")


@pytest.mark.parametrize(
    ("targets", "message"),
    [(["q_proj", "lm_head"], "unused: .*lm_head.*merge_and_unload"), (r".*\.1\..*q_proj", "missing: .*layers.0")],
)
def test_adapters_on_a_head_or_on_only_some_layers_are_refused(tmp_path, targets, message):
    peft_model("llama", tmp_path, target_modules=targets)
    with pytest.raises(UserError, match=message):
        open_model("adapter")


def test_peft_gets_no_adapters_that_need_another_config(tmp_path, capsys):
    peft_model("llama", tmp_path, dict(vocab_size=320))
    byte_tokenizer(tmp_path / "base")
    finetune(f"{RUN} --init-from adapter --rotary-base 500")
    assert main(["export", "--load", "run", "--to-hf", "out", "--adapter"]) == 2
    assert "rotary_base 10000.0 -> 500.0" in capsys.readouterr().err


@pytest.mark.parametrize("flags", ["", "--chat-template chatml"])
def test_an_end_token_that_peft_would_not_stop_at_is_noticed(tmp_path, capsys, flags):
    trained("llama", tmp_path, flags, eos_token_id=0)
    theirs = peft.AutoPeftModelForCausalLM.from_pretrained("adapter").generation_config.eos_token_id
    assert theirs == 0
    assert ("PEFT generates with the base model's end tokens" in capsys.readouterr().err) == bool(flags)
