"""Real models, real text, and things that must be learned."""

import json

import numpy as np
import pytest
import torch
import transformers

from megalm.cli.main import main
from megalm.data.builtin_corpus import documents
from megalm.tasks.pretrain.data import open_corpus, prepare
from support.corpora import write_pair
from support.models import FAMILIES, tiny_model
from support.oracle import adamw_for, loss_of
from support.training import on_ranks, pretrain, random_examples, run_of, settings_of, token_logits

TINY = "--arch llama --num-layers 2 --hidden-size 32 --num-attention-heads 4"


def validation_examples(flags, count=None):
    (part,) = open_corpus(prepare(settings_of(flags + " --overwrite"), None), None).evaluation("valid")
    return part.examples(range(count or part.size))


@pytest.mark.hub
@pytest.mark.parametrize(
    ("name", "split"),
    [
        ("HuggingFaceTB/SmolLM2-135M", "--tp 3"),
        ("EleutherAI/pythia-70m", "--tp 2 --pp 2"),
        ("openai-community/gpt2", "--tp 4"),
    ],
)
def test_real_models_give_transformers_loss(tmp_path, name, split):
    text = tmp_path / "text.jsonl"
    text.write_text("".join(json.dumps({"text": next(texts)}) + "\n" for texts in [documents()] * 8))
    assert (
        main(
            [
                "preprocess",
                "--input",
                str(text),
                "--output-prefix",
                f"{tmp_path}/d",
                "--tokenizer-model",
                name,
                "--append-eod",
            ]
        )
        == 0
    )
    flags = (
        f"--init-from {name} --data-path {tmp_path}/d_text_document --split 1,1 --seq-length 128 --global-batch-size 2 "
    )
    flags += f"--eval-iters 1 --skip-train --metrics-file {tmp_path}/m.jsonl --overwrite"
    with torch.no_grad():
        expected = loss_of(
            transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float64), validation_examples(flags, 2)
        )
    for layout in ("", f"{split} --sequence-parallel"):
        (line,) = pretrain(f"{flags} {layout}", timeout=280)
        print(name, layout, line["eval_loss"], expected.item())
        assert line["eval_loss"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("family", FAMILIES)
def test_an_export_trained_under_tp_and_pp_gives_the_same_logits_in_transformers(tmp_path, family):
    start, examples = tiny_model(family, tmp_path / "hf"), random_examples(1)
    data = write_pair(tmp_path / "data", [np.random.default_rng(0).integers(0, 211, 400)])
    scaling = "--rotary-base 5e4 --rotary-scaling yarn --rotary-scaling-factor 2 --seq-length 96" * (family == "llama")
    run = "--split 1 --seq-length 16 --global-batch-size 2 --train-iters 2 --lr 1e-2 --tp 2 --pp 2"
    pretrain(f"--init-from {tmp_path}/hf --data-path {data} {run} --save {tmp_path}/run {scaling}")
    assert main(["export", "--load", f"{tmp_path}/run", "--to-hf", f"{tmp_path}/out"]) == 0
    exported, tokens = (
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out"),
        torch.from_numpy(examples[0].tokens)[None],
    )
    (ours,) = on_ranks(run_of(f"--init-from {tmp_path}/run"), token_logits, examples)
    torch.testing.assert_close(ours, exported(tokens).logits[0], atol=1e-5, rtol=0)
    assert (ours - start(tokens).logits[0]).abs().max() > 1e-2
    if scaling:
        expected = dict(rope_type="yarn", rope_theta=5e4, factor=2, original_max_position_embeddings=64)
        assert (
            exported.config.rope_parameters.items() >= expected.items()
            and exported.config.max_position_embeddings == 96
        )


@pytest.mark.slow
@pytest.mark.parametrize("masks", ["", "--reset-attention-mask"])
def test_prefix_lm_on_random_tokens_stays_at_chance(tmp_path, masks):
    rng = np.random.default_rng(0)
    data = write_pair(tmp_path / "data", [[*rng.integers(1, 9, 40), 0] for _ in range(4000)])
    flags = f"{TINY} --arch gpt2 --vocab-size 9 --eod-token 0 --data-path {data} --seq-length 16 "
    flags += f"--train-iters 250 --lr 1e-2 --prefix-lm {masks}"
    flags += " --hidden-dropout 0 --attention-dropout 0 --global-batch-size 16 --eval-iters 60"
    honest = pretrain(f"{flags} --loss-on-targets-only --pp 2 --micro-batch-size 16 --metrics-file {tmp_path}/a.jsonl")
    peeking = pretrain(f"{flags} --metrics-file {tmp_path}/b.jsonl")
    honest, peeking = (next(line["eval_loss"] for line in lines if "eval_loss" in line) for lines in (honest, peeking))
    print(honest, peeking)
    assert (
        honest > np.log(8) - 0.02 and peeking < np.log(8) - 0.2
    )  # Scoring the prefix shows that a leak would be found.


@pytest.mark.slow
def test_a_key_on_another_cp_rank_is_retrieved_unless_a_document_ends_between(tmp_path):
    """Each row is a key seven times, an end token, filler, a question mark and the key again."""
    rng = np.random.default_rng(0)
    rows = [[*[key] * 7, 0, *rng.integers(10, 14, 6), 9, key] for key in rng.integers(1, 9, 3000)]
    data, losses = write_pair(tmp_path / "data", rows), []
    flags = f"{TINY} --num-layers 1 --vocab-size 14 --eod-token 0 --data-path {data} --seq-length 16 "
    flags += "--train-iters 150 --lr 1e-2 --cp 2"
    for number, masks in enumerate(("", "--reset-attention-mask")):
        pretrain(f"{flags} {masks} --save {tmp_path}/{number}")
        examples = validation_examples(f"{flags} {masks}")
        (logits,) = on_ranks(run_of(f"--init-from {tmp_path}/{number}"), token_logits, examples)
        tokens, targets = (
            torch.from_numpy(np.concatenate([getattr(e, name) for e in examples])) for name in ("tokens", "targets")
        )
        assert (tokens == 9).nonzero().remainder(16).eq(14).all()  # The keys are on the other rank.
        losses.append(torch.nn.functional.cross_entropy(logits[tokens == 9], targets[tokens == 9]).item())
    print(losses)
    assert losses[0] < 0.1 and losses[1] > np.log(8) - 0.1


@pytest.mark.shared
def test_a_blend_of_mds_folders_trains_under_cp(shared, tmp_path):
    flags = f"{TINY} --vocab-size 5000 "
    flags += f"--data-path 1 {shared}/data/mds/web-2048 2 {shared}/data/mds/web-512 --split 9,1 --seq-length 2048 "
    flags += "--reset-attention-mask --eod-mask-loss --global-batch-size 4 --train-iters 4 --lr 1e-2 "
    flags += "--adam-eps 1e-3 --eval-iters 1 --log-interval 1"
    one, split = (
        [
            line.get("loss") or line["eval_loss"]
            for line in pretrain(f"{flags} {layout} --metrics-file {tmp_path}/{len(layout)}.jsonl")
        ]
        for layout in ("", "--cp 2 --dp 2")
    )
    assert split == pytest.approx(one, abs=1e-5) and one[-1] < one[0] - 0.1


@pytest.mark.shared
@pytest.mark.timeout(900)
def test_openwebtext_reaches_the_loss_of_a_plain_transformers_loop(shared, tmp_path):
    """The plain loop has its own initial weights, sample order, schedule and optimizer."""
    prefix, steps, size, length = shared / "data/openwebtext/owt_text_document", 200, 8, 64
    config = transformers.GPT2Config(
        vocab_size=5000, n_embd=64, n_layer=2, n_head=4, n_positions=length, bos_token_id=0, eos_token_id=0
    )
    config.save_pretrained(tmp_path)
    flags = f"--model-config {tmp_path} --data-path {prefix} --split 95,5 --global-batch-size {size} "
    flags += f"--train-iters {steps} --lr 3e-3 "
    flags += (
        "--lr-warmup-iters 20 --lr-decay-style cosine --eval-iters 24 --overwrite --metrics-file "
        + f"{tmp_path}/m.jsonl"
    )
    lengths = np.fromfile(f"{prefix}.idx", np.int32, 950, offset=34)
    rows = np.fromfile(f"{prefix}.bin", np.uint16, lengths.sum() // (length + 1) * (length + 1)).reshape(-1, length + 1)
    ours, theirs = [], []
    for seed in (1, 2, 3):
        ours.append(pretrain(f"{flags} --seed {seed} --dp 2", timeout=280)[-1]["eval_loss"])
        torch.manual_seed(seed)
        model = transformers.GPT2LMHeadModel(config).train()
        optimizer = adamw_for(model, 3e-3, 1e-8, 0.01)
        schedule = transformers.get_cosine_schedule_with_warmup(optimizer, 20, steps)
        for batch in torch.from_numpy(rows.astype(np.int64))[torch.randperm(len(rows))].split(size)[:steps]:
            model(batch[:, :-1], labels=batch[:, :-1], shift_labels=batch[:, 1:].contiguous()).loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        with torch.no_grad():
            theirs.append(loss_of(model.eval(), validation_examples(f"{flags} --seed {seed}", 24 * size)).item())
    print("megalm", ours, "transformers", theirs)
    assert abs(np.mean(ours) - np.mean(theirs)) < np.ptp(theirs) and max(ours) < 7
