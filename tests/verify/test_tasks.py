"""`megalm verify sft` and `megalm verify dpo`."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from megalm.cli.main import main
from megalm.data.example import shared_prompt
from megalm.tasks.dpo import task as dpo
from megalm.training import loader, objective
from megalm.verify import tasks
from megalm.verify.plain import PlainDecoder
from megalm.verify.rows import ROW_FORMATS
from megalm_kernels import Segments
from support.finetuning import END, byte_tokenizer, write_rows
from support.models import tiny_model
from support.oracle import canonical
from support.training import run_of
from support.verify import SMALL, trial_of, verdict

slow = pytest.mark.slow


def test_the_plain_model_reads_a_shared_prompt_as_transformers_reads_each_text(tmp_path):
    theirs = tiny_model("mistral", tmp_path, sliding_window=6)
    plain = PlainDecoder(run_of(f"--init-from {tmp_path}").config, canonical(theirs))
    prompt, *answers = np.split(np.random.default_rng(0).integers(0, 211, 21), [8, 17])
    expected = []
    for answer in answers:
        logits = theirs(torch.tensor([[*prompt, *answer]])).logits[0, len(prompt) - 1 : -1]
        expected.append(torch.nn.functional.cross_entropy(logits, torch.tensor(answer), reduction="none"))
    torch.testing.assert_close(plain.cross_entropies(shared_prompt(prompt, answers))[7:], torch.cat(expected))


@pytest.mark.parametrize(
    ("task", "flags"),
    [
        ("dpo", "--arch llama --pp 2 --loss-type sigmoid sft --loss-weights 1 0.3 --lr 1e-3"),
        pytest.param("sft", "--tp 2 --pp 2 --sequence-parallel --z-loss-coeff 0.01 --micro-batch-size 2", marks=slow),
        pytest.param("sft", "--arch llama --dp 2 --lora-rank 2 --bf16 --lr-warmup-iters 100", marks=slow),
        pytest.param("dpo", "--arch mistral --sliding-window 5 --cp 3 --loss-type ipo hinge --lr 1e-3", marks=slow),
        pytest.param("dpo", "--arch llama --tp 2 --lora-rank 2 --bf16 --micro-batch-size 2", marks=slow),
        pytest.param("dpo", "--dp 2 --lora-rank 2 --precompute-ref-log-probs --lr 1e-3", marks=slow),
        pytest.param("dpo", "--arch llama --num-experts 4 --ep 2 --moe-aux-loss-coeff 0.01", marks=slow),
        pytest.param("dpo", "--dp 2 --deepspeed --zero-stage 3 --frozen-dtype bf16", marks=slow),
    ],
)
def test_sound_layouts_agree(task, flags):
    if "--deepspeed" in flags:
        pytest.importorskip("deepspeed")
    assert verdict(f"{task} {SMALL} {flags}") == 0


@slow
@pytest.mark.parametrize("flags", ["--tp 2", "--tp 2 --dp 3 --global-batch-size 3", "--tp 2 --dp 2 --zero-stage 3"])
def test_large_experts_gradients_are_summed_over_tp_ranks(flags):
    model = "--arch mixtral --num-experts 8 --num-layers 1 --hidden-size 256 --ffn-hidden-size 512 --vocab-size 211"
    batch = "--seq-length 16 --global-batch-size 2 --micro-batch-size 1 --verify-steps 1"
    assert verdict(f"sft {model} --num-attention-heads 4 {batch} {flags}") == 0


@slow
@pytest.mark.parametrize("flags", ["", "--precompute-ref-log-probs", "--seed 2 --pp 2 --ep 2 --dp 2"])
def test_near_ties_in_a_sparse_reference_model_are_no_fault(flags):
    model = "--arch mixtral --num-experts 8 --num-layers 2 --hidden-size 64 --ffn-hidden-size 64 --vocab-size 211"
    batch = "--seq-length 64 --global-batch-size 4 --micro-batch-size 2"
    assert verdict(f"dpo {model} --num-attention-heads 4 --init-method-std 0.1 {batch} --bf16 {flags}") == 0


def texts_see_each_other():
    build = Segments.build
    Segments.build = lambda offsets, *_: build(np.array([0, offsets[-1]]))


def each_replica_takes_its_own_mean():
    load = loader.Loader.load

    def by_replica(self, *arguments):
        result = load(self, *arguments)
        return replace(result, totals=[2 * sum(float(batch.weights.sum()) for batch in result.batches)])

    loader.Loader.load = by_replica


def answers_miss_their_prompt():
    build = Segments.build
    Segments.build = lambda offsets, prefixes=None, continues=None: build(offsets, prefixes)


def the_policy_is_its_own_reference():
    tasks._Dpo.reference_model = lambda self: self.model


def cp_ranks_keep_their_own_sums():
    all_reduce = objective.all_reduce
    objective.all_reduce = lambda tensor, group: all_reduce(tensor, type(group)())


def references_reach_the_wrong_pairs():
    annotate = dpo.DPO.annotate

    def swapped(self, load):
        load = annotate(self, load)
        for batch in load.batches:
            batch.extras[dpo.REFERENCE] = batch.extras[dpo.REFERENCE].roll(2)
        return load

    dpo.DPO.annotate = swapped


@pytest.mark.parametrize(
    ("task", "fault", "flags"),
    [
        ("sft", texts_see_each_other, "--micro-batch-size 2"),
        ("dpo", the_policy_is_its_own_reference, ""),
        pytest.param("sft", each_replica_takes_its_own_mean, "--dp 2", marks=slow),
        pytest.param("dpo", answers_miss_their_prompt, "", marks=slow),
        pytest.param("dpo", cp_ranks_keep_their_own_sums, "--cp 2", marks=slow),
        pytest.param("dpo", references_reach_the_wrong_pairs, "--micro-batch-size 2 --bf16", marks=slow),
    ],
)
def test_faults_are_named(task, fault, flags):
    assert "at step 1. First, the gradient of norm." in str(verdict(f"{task} {SMALL} {flags}", fault))


@slow
@pytest.mark.parametrize("task", ["sft", "dpo"])
def test_a_start_and_rows_are_used_and_nothing_is_written(task, tmp_path, capfd):
    tiny_model("llama", tmp_path / "model", vocab_size=320, eos_token_id=0, max_position_embeddings=512)
    byte_tokenizer(tmp_path / "model", (END,))
    answers = [{"completion": "y" * n} if task == "sft" else {"chosen": "y" * n, "rejected": "no"} for n in (1, 9, 90)]
    rows = write_rows(tmp_path / "rows.jsonl", [{"prompt": "why? " * 20, **answer} for answer in answers])
    flags = f"{task} --init-from {tmp_path}/model --train-data {rows} --data-cache-path {tmp_path}/cache --cpu "
    flags += f"--global-batch-size 2 --verify-steps 2 --save {tmp_path}/out --chat-template chatml"
    assert verdict(flags) == verdict(f"{flags} --shrink") == 0
    whole, shrunk, _ = capfd.readouterr().out.split("agrees")
    assert "random tokens" not in whole and "shrunk" not in whole and "seq_length 512 -> 64" in shrunk
    assert not (tmp_path / "out").exists() and max(len(row["tokens"]) for row in trial_of(flags).data.rows) > 128


def test_a_cut_pair_fits_and_keeps_a_token_of_each_part():
    generator = np.random.default_rng(0)
    for length in generator.integers(2, 30, 200):
        row = ROW_FORMATS["dpo"].random(generator, 99, 30)
        prompt, *answers = ROW_FORMATS["dpo"].cut(row, length)["lengths"]
        assert min(prompt, *answers) > 0 and prompt + max(answers) <= length
        assert np.array_equal(ROW_FORMATS["dpo"].cut(row, 30)["tokens"], row["tokens"])


@pytest.mark.parametrize(
    ("words", "cause"),
    [("ppo", "Use one of pretrain, sft, dpo"), ("sft --preview 1", "takes none"), ("sft --beta 1", "unknown flag")],
)
def test_what_cannot_be_verified_is_refused(words, cause, capsys):
    assert main(["verify", *words.split()]) == 2 and cause in capsys.readouterr().err
