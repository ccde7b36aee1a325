"""Whole LoRA runs: what checkpoints hold, resuming, the base model, exports and generation. None of it needs PEFT."""

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from megalm.checkpoint.load import open_model
from megalm.checkpoint.lora import merged, with_base
from megalm.cli.main import main
from megalm.errors import UserError
from megalm.inference.config import SamplingParams
from megalm.models.lora import lora_trains
from support.finetuning import END, WORDS, byte_tokenizer, finetune, finetune_run, write_rows
from support.generation import generated, random_prompts, their_greedy
from support.lora import whole_tensors
from support.oracle import canonical
from support.preferences import REWARD, run_score, their_scores, tiny_folder
from support.ranks import RankFailure
from support.verify import trial_of, verdict

DATA = "--train-data rows.jsonl --data-cache-path cache --global-batch-size 4 --log-interval 1 "
RUN = DATA + "--train-iters 4 --lr 1e-2 --adam-eps 1e-3 "
NEW_TOKENS = " ".join(f"<new{number}>" for number in range(27))  # The base has 296 tokens, and rows for 320.
LORA = f"--init-from base --lora-rank 3 --lora-alpha 7 --lora-dropout 0.2 --add-special-tokens {NEW_TOKENS} "


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A folder with `base`, and the four steps of `run`. Returns it, and the run's losses."""
    folder = tmp_path_factory.mktemp("lora")
    (folder / "base").mkdir()
    tiny_folder(folder / "base")
    texts = [(" ".join(WORDS[row : 2 * row + 1]), f" {WORDS[row]}<new{3 * row + 5}>") for row in range(8)]
    rows = [dict(prompt=prompt, completion=answer, chosen=answer, rejected=" not") for prompt, answer in texts]
    write_rows(folder / "rows.jsonl", [{key: row[key] for key in ("prompt", "completion")} for row in rows])
    write_rows(folder / "pairs.jsonl", [{key: row[key] for key in ("prompt", "chosen", "rejected")} for row in rows])
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        lines = finetune(f"{RUN} {LORA} --save run --save-interval 2 --metrics-file run.jsonl --export-to merged")
    return folder, losses_in(lines)


@pytest.fixture
def losses(trained, monkeypatch):
    monkeypatch.chdir(trained[0])
    return trained[1]


def losses_in(lines):
    return [line["loss"] for line in lines if "loss" in line]


def test_a_checkpoint_holds_only_what_is_trained(losses):
    source, base = open_model("run"), open_model("base")
    assert all(map(lora_trains, source.weights)) and len(source.weights) == 2 + 3 * 7 * 2
    assert all(tensors.keys() == source.weights.keys() for tensors in source.optimizer_state.tensors.values())
    lora = source.config.lora
    assert (lora.base.folder, lora.base.identity) == (str(base.folder.absolute()), base.identity)
    assert lora.tokens == tuple(range(source.config.vocab_size - 27, source.config.vocab_size))
    assert source.config.vocab_size > base.config.vocab_size > lora.tokens[0]
    assert json.loads((source.folder / "index.json").read_text())["version"] == 2


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "--tp 2 --sequence-parallel --mlp-tiles 2",
        pytest.param("--tp 2 --pp 2 --cp 2 --checkpoint-activations --micro-batch-size 1", marks=pytest.mark.slow),
        pytest.param("--cp 3 --dp 2 --zero-stage 3", marks=pytest.mark.slow),
    ],
)
def test_a_run_with_dropout_resumes_on_another_layout(losses, tmp_path, layout):
    lines = finetune(f"{RUN} --load run/step-00000002 --save {tmp_path}/run --metrics-file {tmp_path}/m.jsonl {layout}")
    tolerance = dict(atol=1e-5 if layout else 0, rtol=0)
    torch.testing.assert_close(losses_in(lines), losses[2:], **tolerance)
    torch.testing.assert_close(*(whole_tensors(open_model(str(run))) for run in (tmp_path / "run", "run")), **tolerance)


def test_the_merged_export_generates_what_the_adapters_do(losses):
    model = transformers.AutoModelForCausalLM.from_pretrained("merged")
    prompts = [*random_prompts(), np.array([5, model.config.vocab_size - 1])]
    (completions,) = generated("--init-from run --tp 2", prompts, SamplingParams(5, greedy=True))
    assert [completion.tokens.tolist() for completion in completions] == [their_greedy(model, p, 5) for p in prompts]
    base = canonical(transformers.AutoModelForCausalLM.from_pretrained("base"))
    changed = {name for name, weight in canonical(model).items() if not weight.equal(base[name])}
    assert changed == {name for name, weight in base.items() if weight.dim() == 2}


def test_adapters_come_back_from_pefts_format_as_they_were(losses, tmp_path):
    assert main(["export", "--load", "run", "--to-hf", str(tmp_path / "adapter"), "--adapter"]) == 0
    again, source = open_model(str(tmp_path / "adapter")), open_model("run")
    assert again.config.lora == source.config.lora
    torch.testing.assert_close(whole_tensors(again), whole_tensors(source), atol=0, rtol=0)
    assert main(["export", "--load", str(tmp_path / "adapter"), "--to-hf", str(tmp_path / "merged")]) == 0
    tensors = (load_file(f"{folder}/model.safetensors") for folder in (tmp_path / "merged", "merged"))
    torch.testing.assert_close(*tensors, atol=0, rtol=0)


def test_rank_0_merges_the_adapters_and_trains_everything(losses, tmp_path):
    finetune(f"{DATA} --init-from run --lora-rank 0 --train-iters 1 --lr 0 --save {tmp_path}")
    source = open_model(str(tmp_path))
    assert source.config.lora is None
    torch.testing.assert_close(whole_tensors(source), whole_tensors(open_model("merged")), atol=0, rtol=0)


def test_a_reward_model_goes_on_from_the_adapters_and_scores_as_its_export_does(losses, tmp_path):
    flags = f"{RUN} --train-data pairs.jsonl --init-from run --save {tmp_path}/rm --export-to {tmp_path}/merged"
    finetune(flags, *REWARD)
    source = open_model(f"{tmp_path}/rm")
    assert "score.weight" in source.weights and source.config.lora.base == open_model("run").config.lora.base
    write_rows(tmp_path / "texts.jsonl", [{"text": "the one<new26>"}])
    (row,) = run_score(f"--init-from {tmp_path}/rm --input {tmp_path}/texts.jsonl --output {tmp_path}/scores.jsonl")
    tokens = [*transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").encode("the one<new26>"), 0]
    expected = their_scores(tmp_path / "merged", [tokens])[0, 0] - source.config.score_offset
    assert row["score"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("flags", ["--init-from run --tp 2", "--init-from base --lora-rank 2 --fp16"])
def test_verify_checks_adapters_on_their_real_base(losses, flags):
    flags += " --global-batch-size 2 --seq-length 16 --verify-steps 2 --cpu"
    assert trial_of(flags).data.weights and verdict(flags) == 0


@pytest.fixture
def moved(losses, trained, tmp_path):
    """Takes the base model to another place."""
    shutil.move(trained[0] / "base", tmp_path / "moved")
    yield tmp_path / "moved"
    shutil.rmtree(trained[0] / "base", ignore_errors=True)
    shutil.move(tmp_path / "moved", trained[0] / "base")


def test_a_base_that_has_moved_is_named_anew(moved, tmp_path, capsys):
    export = ["export", "--load", "run", "--to-hf", str(tmp_path / "out")]
    assert main(export) == 2 and "as --lora-base" in capsys.readouterr().err
    assert main([*export, "--lora-base", str(moved)]) == 0
    for flags in (f"--init-from run --lora-base {moved}", f"--init-from {moved} --save run"):
        assert finetune_run(f"{RUN} {flags}").config.lora.base.folder == str(moved)


@pytest.mark.parametrize("place", [(0, 0), (7, 11)])
def test_a_changed_base_is_refused(moved, place):
    shutil.copytree(moved, "base")
    weights = load_file("base/model.safetensors")
    weights["model.layers.1.mlp.up_proj.weight"][place] += 1e-3
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    for flags in ("--init-from run", "--load run"):
        with pytest.raises(UserError, match="has other weights"):
            finetune_run(f"{RUN} {flags}")
    with pytest.raises(UserError, match="has other weights"):
        merged(with_base(open_model("run")))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--init-from base --lora-alpha 4", "--lora-alpha has no effect without LoRA"),
        ("--init-from base --lora-rank 2 --lora-targets q_proj lm_head", "lm_head is no linear layer .* Use q_proj, "),
        ("--init-from base --lora-rank 2 --lora-targets proj", "proj is no linear layer"),
        ("--init-from base --lora-rank 2 --lora-base base", "--lora-base is for a run that starts from stored"),
        ("--init-from base --lora-rank 2 --num-experts 4 --moe-ffn-hidden-size 53", "which LoRA would freeze"),
        (
            "--init-from base --lora-rank 2 --pp 2 --pipeline-layers 3 0 --zero-stage 2",
            "pipeline rank 1 has no adapter",
        ),
        ("--init-from base --lora-rank 2 --num-layers 1", r"\(num_layers 3 -> 1\)"),
        ("--model-config base --lora-rank 2", "LoRA adapts a trained model"),
        ("--init-from run --lora-rank 4", "rank 3 and alpha 7 on q_proj k_proj .* --lora-rank cannot change"),
        ("--init-from run --lora-targets q_proj", "--lora-targets cannot change"),
        ("--init-from run --lora-base merged", "has other weights"),
        ("--init-from run --lora-rank 0 --init-optimizer", "--init-optimizer has no state"),
        ("--load run --lora-rank 0", r"another model \(lora_rank 3 -> 0"),
    ],
)
def test_refusals(losses, flags, message):
    with pytest.raises(UserError, match=message):
        finetune_run(f"{RUN} {flags}")


def test_the_printed_config_is_the_same_run(losses, capsys, tmp_path):
    flags = f"{RUN} --init-from base --lora-r 2 --lora-target-modules mlp.down_proj,k_proj"
    assert main(["sft", *flags.split(), "--print-config"]) == 0
    (tmp_path / "run.yaml").write_text(capsys.readouterr().out)
    lora = finetune_run(f"--config {tmp_path}/run.yaml").config.lora
    assert lora == finetune_run(flags).config.lora
    assert (lora.scale, lora.targets) == (1, ("attention.k", "mlp.down"))


@pytest.mark.parametrize(
    ("flags", "tokens"), [("--chat-template chatml", (1, 2)), ("--add-special-tokens <|im_end|> ''", (2,))]
)
def test_a_reserved_token_that_the_flags_ask_for_can_be_learnt(tmp_path, monkeypatch, flags, tokens):
    """The base's reserved tokens have equal rows. While those are frozen, none has a probability above 1/4."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "base").mkdir()
    tiny_folder(tmp_path / "base")
    byte_tokenizer(tmp_path / "base", (END, "<|im_start|>", "<|im_end|>", "<a>", "<b>"))
    weights = load_file("base/model.safetensors")
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        weights[name][2:5] = weights[name][1]
    save_file(weights, "base/model.safetensors", {"format": "pt"})
    write_rows(tmp_path / "rows.jsonl", [dict(prompt=word, completion="<|im_end|>") for word in WORDS[:4]])
    finetune(f"{DATA} --init-from base --lora-rank 2 {flags} --train-iters 1 --lr 0 --save start")
    start = merged(with_base(open_model("start")))
    assert whole_tensors(start)["head.weight"].equal(weights["lm_head.weight"])

    finetune(f"{DATA} --init-from base --lora-rank 2 {flags} --train-iters 20 --lr 5e-2 --save run --export-to out")
    assert open_model("run").config.lora.tokens == tokens
    prompt = transformers.AutoTokenizer.from_pretrained("out")(WORDS[0], return_tensors="pt").input_ids
    assert transformers.AutoModelForCausalLM.from_pretrained("out")(prompt).logits[0, -1].softmax(0)[2] > 0.5


def test_no_export_replaces_the_base(losses, tmp_path, capsys):
    base = shutil.copytree("merged", tmp_path / "base")
    finetune(f"{DATA} --init-from {base} --lora-rank 2 --train-iters 1 --save {tmp_path}/first")
    for more in ([], ["--adapter"]):
        assert main(["export", "--load", f"{tmp_path}/first", "--to-hf", str(base), "--overwrite", *more]) == 2
        assert "would replace the base model" in capsys.readouterr().err
    with pytest.raises(RankFailure, match="would replace the base model"):
        finetune(f"{RUN} --init-from {tmp_path}/first --save {tmp_path}/second --export-to {base} --overwrite")
    assert not list(tmp_path.glob("second/step-*"))


def test_a_merged_model_is_sent_to_its_run_for_the_adapters(losses, tmp_path, capsys):
    assert main(["export", "--load", "merged", "--to-hf", str(tmp_path / "adapter"), "--adapter"]) == 2
    assert "give their run's checkpoints as --load" in capsys.readouterr().err
