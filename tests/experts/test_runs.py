"""Whole runs of sparse models: resuming, upcycling, exporting, generating, the other tasks, and `verify`."""

import functools
import math

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers

from megalm.checkpoint.load import open_model
from megalm.cli.main import main
from megalm.distributed.sharding import WEIGHT
from megalm.errors import UserError
from megalm.inference.config import SamplingParams
from megalm.metrics import plots
from megalm.training.loader import Loader
from megalm.training.objective import NextToken
from megalm.training.step import train_step
from support.corpora import write_pair
from support.experts import DEEPSEEK_LIKE
from support.finetuning import WORDS, byte_tokenizer, finetune, write_rows
from support.generation import generated, random_prompts, their_greedy
from support.models import SPARSE_FAMILIES, tiny_model
from support.oracle import canonical, logits_of
from support.ppo import DATA, RUN, ppo, write_world
from support.preferences import CLASSIFIER, REWARD
from support.ranks import run_ranks
from support.training import (
    assert_same,
    build_model,
    metrics_in,
    on_ranks,
    pieces_here,
    pretrain,
    random_examples,
    run_of,
    run_steps,
    stored,
    token_logits,
)

pytestmark = pytest.mark.slow
EXAMPLES = random_examples(8)
COMPARED = ("loss", "aux_loss", "grad_norm", "expert_load_max", "idle_experts", "eval_loss")


@pytest.fixture
def flags(tmp_path):
    rng = np.random.default_rng(0)
    data = write_pair(tmp_path / "data", [[*rng.integers(1, 200, n), 0] for n in rng.integers(2, 24, 80)])
    return lambda name, more: (
        f"--data-path {data} --split 80,20,0 --eod-token 0 --seq-length 15 --global-batch-size 8 --lr 1e-2 "
        f"--adam-eps 1e-3 --train-iters 6 --log-interval 1 --save {tmp_path / name} "
        f"--metrics-file {tmp_path / name}.jsonl {more}"
    )


def compared(lines):
    return [{name: line[name] for name in COMPARED if name in line} for line in lines]


@pytest.mark.parametrize(
    ("balancing", "layouts"),
    [
        ("global_aux_loss --moe-aux-loss-exact-iters 3", ("--ep 4", "--pp 2 --tp 2 --ep 2", "--dp 2 --zero-stage 3")),
        ("seq_aux_loss", ("", "--ep 8", "--cp 2 --dp 2 --ep 2 --micro-batch-size 1")),
    ],
)
def test_a_resume_on_another_layout_follows_one_process(flags, tmp_path, balancing, layouts):
    model = f"{DEEPSEEK_LIKE} --moe-aux-loss-coeff 0.5 --moe-router-load-balancing-type {balancing}"
    alone = pretrain(flags("alone", model))
    for layout in layouts:
        lines = pretrain(flags("moved", f"{model} {layout} --exit-interval 2"))
    torch.testing.assert_close(compared(lines), compared(alone), atol=1e-5, rtol=1e-5)
    weights = [stored(tmp_path / name, [WEIGHT]) for name in ("moved", "alone")]
    torch.testing.assert_close(*weights, atol=1e-5, rtol=0)
    assert weights[0][WEIGHT]["layers.1.mlp.router.expert_bias"].any()


def test_a_resume_on_the_same_layout_is_bitwise_equal_and_is_plotted(flags, tmp_path):
    model = f"{DEEPSEEK_LIKE} --moe-aux-loss-coeff 0.5 --moe-aux-loss-exact-iters 1 --ep 2 --hidden-dropout 0.1"
    unbroken = pretrain(flags("unbroken", model))
    for _ in range(2):
        lines = pretrain(flags("resumed", f"{model} --exit-interval 3"))
    assert compared(lines) == compared(unbroken)
    torch.testing.assert_close(*(stored(tmp_path / run, [WEIGHT]) for run in ("resumed", "unbroken")), atol=0, rtol=0)

    (panel,) = (panel for panel in plots.draw({"run": lines}).axes if panel.get_ylabel() == "layer")
    loads = [[load for _, load in line["expert_load_by_layer"]] for line in lines if "aux_loss" in line]
    assert panel.collections[0].get_array().T.tolist() == loads
    assert main(["plot", f"{tmp_path}/resumed.jsonl", "--output", f"{tmp_path}/load.png"]) == 0


def reloaded(folder):
    options = dict(experts_implementation="eager", output_loading_info=True)
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    assert not any(report.values())
    return model


@pytest.mark.parametrize("family", SPARSE_FAMILIES)
def test_an_export_loads_in_transformers(flags, tmp_path, family):
    tiny_model(family, tmp_path / "start")
    pretrain(flags("run", f"--init-from {tmp_path}/start --ep 2 --train-iters 2 --export-to {tmp_path}/out"))
    model = reloaded(tmp_path / "out")
    torch.testing.assert_close(canonical(model), stored(tmp_path / "run", [WEIGHT])[WEIGHT], atol=0, rtol=0)
    (ours,) = on_ranks(run_of(f"--init-from {tmp_path}/run"), token_logits, EXAMPLES[:1])
    torch.testing.assert_close(ours, logits_of(model, EXAMPLES[0]), atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("family", "experts", "exported"),
    [
        ("llama", "--ep 2", "mixtral"),
        ("qwen3", "--moe-layer-freq 2 --tp 2 --ep 2", "qwen3_moe"),
        ("qwen2", "--moe-shared-expert-intermediate-size 9 --moe-router-enable-expert-bias --ep 4", None),
    ],
)
def test_an_upcycled_model_starts_as_the_dense_one(flags, tmp_path, family, experts, exported):
    dense = tiny_model(family, tmp_path / "dense")
    start = f"--init-from {tmp_path}/dense --train-iters 1 --lr 0 "
    expected = pretrain(flags("as-it-is", start))
    export = f"--export-to {tmp_path}/out" if exported else ""
    lines = pretrain(flags("run", f"{start} --num-experts 4 {experts} {export}"))
    assert lines[0]["loss"] == pytest.approx(expected[0]["loss"], abs=1e-5) and "aux_loss" in lines[0]
    assert open_model(str(tmp_path / "run")).config.num_experts == 4
    if exported:
        model = reloaded(tmp_path / "out")
        assert model.config.model_type == exported
        torch.testing.assert_close(logits_of(model, EXAMPLES[0]), logits_of(dense, EXAMPLES[0]), atol=1e-5, rtol=0)
    with pytest.raises(UserError, match="Use --moe-ffn-hidden-size 53"):
        run_of(start + "--num-experts 4 --moe-ffn-hidden-size 8")


@pytest.fixture(scope="module")
def greedy(tmp_path_factory):
    @functools.cache
    def make(family):
        folder = tmp_path_factory.mktemp(family)
        model = tiny_model(family, folder)
        return folder, [their_greedy(model, prompt, 6) for prompt in random_prompts()]

    return make


@pytest.mark.parametrize(
    ("family", "layout"),
    [
        ("mixtral", ""),
        ("mixtral", "--tp 2 --ep 2 --sequence-parallel"),
        ("qwen3_moe", "--tp 2 --dp 2 --pp 2 --ep 4"),
        ("qwen3_moe", "--dp 2 --zero-stage 3"),
        ("olmoe", "--tp 8 --ep 2"),  # The last two TP ranks get none of the 12 experts.
        ("olmoe", "--ep 3 --global-batch-size 6"),
    ],
)
def test_generation_follows_transformers(greedy, family, layout):
    folder, expected = greedy(family)
    (completions,) = generated(f"--init-from {folder} {layout}", random_prompts(), SamplingParams(6, greedy=True))
    assert [completion.tokens.tolist() for completion in completions] == expected


@pytest.mark.parametrize("task", ["sft", "reward", "ppo"])
def test_other_tasks_do_not_depend_on_the_layout(tmp_path, monkeypatch, task):
    monkeypatch.chdir(tmp_path)
    balancing = "--moe-aux-loss-coeff 0.1 --moe-router-enable-expert-bias "
    if task == "ppo":  # A dense reward model beside an upcycled policy.
        write_world(tmp_path)
        run = lambda more: ppo(f"{DATA} {RUN} --reward-model reward --num-experts 4 {balancing} {more}")  # noqa: E731
    else:
        tiny_model("mixtral", tmp_path / "start", vocab_size=320, max_position_embeddings=128)
        byte_tokenizer(tmp_path / "start")
        keys = ("completion",) if task == "sft" else ("chosen", "rejected")
        texts = [{key: " ".join(WORDS[n + at :]) for at, key in enumerate(keys)} for n in range(8)]
        write_rows(tmp_path / "rows.jsonl", [{"prompt": WORDS[n]} | text for n, text in enumerate(texts)])
        start = f"--init-from start --train-data rows.jsonl --data-cache-path cache {RUN} {balancing}"
        run = lambda more: finetune(f"{start} {more}", *(REWARD if task == "reward" else ()))  # noqa: E731
    if task == "ppo":
        with pytest.raises(UserError, match="hold different experts"):
            run("--ep 2 --shard-frozen")
    alone = run("--metrics-file alone.jsonl")
    spread = run("--metrics-file spread.jsonl --tp 2 --dp 2 --ep 4 --micro-batch-size 2")
    assert len(alone) == 3 and "aux_loss" in alone[0]
    torch.testing.assert_close(compared(spread), compared(alone), atol=1e-4, rtol=1e-4)


def test_the_commands_that_only_run_a_model_take_ep(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_rows(tmp_path / "rows.jsonl", [{"text": " ".join(WORDS[n:]), "prompt": WORDS[n]} for n in range(3)])
    commands = {"generate": ("AutoModelForCausalLM", "--max-new-tokens 4"), "score": (CLASSIFIER, "--text-field text")}
    for command, (head, more) in commands.items():
        tiny_model("mixtral", tmp_path / command, head, vocab_size=320, num_labels=1)
        byte_tokenizer(tmp_path / command)
        for ep in (1, 2):
            flags = f"--init-from {command} --input rows.jsonl --output {command}{ep}.jsonl --cpu --ep {ep} {more}"
            assert run_ranks(ep, _main, [command, *flags.split()]) == [0] * ep
    texts = [[row["completion"] for row in metrics_in(f"generate{ep}.jsonl")] for ep in (1, 2)]
    scores = [[row["score"] for row in metrics_in(f"score{ep}.jsonl")] for ep in (1, 2)]
    assert texts[0] == texts[1] and len(scores[0]) == 3 and scores[1] == pytest.approx(scores[0], abs=1e-5)


def _main(words):
    return main(words)


@pytest.mark.parametrize("family", ["mixtral", "qwen3_moe"])
@pytest.mark.parametrize("file", ["model.safetensors", "pytorch_model.bin"])
def test_stacked_experts_are_imported(tmp_path, family, file):
    model = tiny_model(family, tie_word_embeddings=False)
    model.config.save_pretrained(tmp_path)
    (torch.save if file.endswith(".bin") else safetensors.torch.save_file)(model.state_dict(), tmp_path / file)
    torch.testing.assert_close(stored(tmp_path, [WEIGHT])[WEIGHT], canonical(model), atol=0, rtol=0)


def _skipped_step(run):
    model, objective = build_model(run), NextToken(32)
    load = Loader(model, objective, lambda indices: [EXAMPLES[index] for index in indices]).load(range(8))
    train_step(model, objective, load.batches[:1], load.totals, 1, 1e-2)
    before = pieces_here(model)
    norm = train_step(model, objective, load.batches, load.totals, 2, 1e-2, math.inf).grad_norm
    return float(norm), all(old[4].equal(new[4]) for old, new in zip(before, pieces_here(model), strict=True))


def test_a_skipped_step_leaves_the_bias_and_the_load_alone():
    run = run_of(DEEPSEEK_LIKE + "--moe-aux-loss-coeff 0.1 --moe-aux-loss-exact-iters 1 --ep 2 --micro-batch-size 2")
    assert all(not math.isfinite(norm) and unchanged for norm, unchanged in on_ranks(run, _skipped_step))


def test_compiling_changes_nothing():
    model = DEEPSEEK_LIKE + "--moe-aux-loss-coeff 0.1 --num-layers 2 --moe-layer-freq 2 "
    examples = random_examples(8, longest=16)
    assert_same(run_steps(model + "--compile --ep 2", examples, timeout=600), run_steps(model, examples))
