"""`megalm dpo` against TRL and a plain loop, on every layout, and across a resume."""

import copy
import math
import shutil

import pytest
import torch
import torch.nn.functional as F
import transformers

from megalm.checkpoint.format import open_step
from megalm.checkpoint.run_folder import peek
from megalm.cli.main import main
from megalm.distributed.sharding import TensorShard
from megalm.errors import UserError
from megalm.optim.optimizers import EXP_AVG
from megalm.tasks.dpo.loss import PAIR_METRICS
from support.dpo import BATCH, OPTIMIZER, base_model, dpo, dpo_run, flags_for, in_training_order, pairs, trl_trainer
from support.lora import canonical_adapters
from support.oracle import adamw_for, canonical, reference_steps
from support.ranks import RankFailure

ROWS = pairs(11)
METRICS = ("loss", "grad_norm", *(name for name in PAIR_METRICS if name != "rewards/accuracies"))
EVERYTHING = "--loss-type sigmoid ipo sft --loss-weights 1 0.1 0.5 --eval-share 0.25 --eval-interval 2 "
PRECOMPUTE = "--precompute-ref-log-probs "
slow = pytest.mark.slow


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    base_model(folder := tmp_path_factory.mktemp("base"))
    return folder


@pytest.fixture(scope="module")
def one_process(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("one")
    return dpo(flags_for(base, folder, ROWS) + EVERYTHING, folder / "run"), trained_tensors(folder / "run")


def numbers(lines):
    """The accuracy of the first step is left out: there all margins are zero, up to rounding."""
    names = [*METRICS, "rewards/accuracies"]
    steps = [
        {name: line[name] for name in (names if line["step"] > 1 else METRICS)} for line in lines if "loss" in line
    ]
    return steps + [
        {name: line[name] for name in line if name.startswith("eval_")} for line in lines if "eval_loss" in line
    ]


def trained_tensors(folder):
    """What a checkpoint holds itself, by kind and name. Under LoRA that leaves out the base model."""
    source = open_step(peek(folder).folder)
    tensors = {kind: {} for kind in ("weight", EXP_AVG)}
    for kind, named in tensors.items():
        for name, tensor in source.optimizer_state.tensors[EXP_AVG].items():
            named[name] = torch.empty(tensor.shape)
            source.read_into([TensorShard(kind, name, tensor.shape, (0,) * len(tensor.shape), named[name], True)])
    return tensors


def assert_same_run(lines, folder, expected):
    torch.testing.assert_close(numbers(lines), numbers(expected[0]), atol=1e-5, rtol=1e-5)
    torch.testing.assert_close(trained_tensors(folder), expected[1], atol=1e-5, rtol=0)


@pytest.mark.peers
@pytest.mark.parametrize(
    ("rows", "flags", "options"),
    [
        (ROWS, "", {}),
        (pairs(11, chat=True), f"--loss-type hinge {PRECOMPUTE}", dict(loss_type=["hinge"])),
        (ROWS, "--loss-type ipo --seq-length 14", dict(loss_type=["ipo"], max_length=14)),
        (
            ROWS,
            "--loss-type sigmoid sft --loss-weights 1 0.5",
            dict(loss_type=["sigmoid", "sft"], loss_weights=[1, 0.5]),
        ),
    ],
    ids=["sigmoid", "hinge on chats", "ipo with truncation", "with sft"],
)
def test_steps_follow_trl(base, tmp_path, rows, flags, options):
    pytest.importorskip("trl")
    lines = dpo(flags_for(base, tmp_path, rows) + f"--micro-batch-size 2 {flags}", tmp_path / "run")
    trainer = trl_trainer(None, base, rows, **options)
    torch.testing.assert_close(numbers(lines), numbers(trainer.state.log_history), atol=1e-5, rtol=1e-5)
    ours = trained_tensors(tmp_path / "run")
    # Adam's first moment is a weighted sum of all steps' gradients.
    moments = canonical(trainer.model, lambda parameter: trainer.optimizer.state[parameter]["exp_avg"])
    torch.testing.assert_close(ours[EXP_AVG], moments, atol=1e-6, rtol=0)
    torch.testing.assert_close(ours["weight"], canonical(trainer.model), atol=1e-5, rtol=0)


@pytest.mark.peers
@pytest.mark.parametrize("adapters", ["new", "trained"])
def test_steps_with_lora_follow_trl_with_peft(base, tmp_path, adapters):
    """The reference is the base model for new adapters, and else the model with the adapters that the run got."""
    peft = pytest.importorskip("peft")
    flags, lora = flags_for(base, tmp_path, ROWS), "--lora-rank 3 --lora-alpha 5"
    dpo(f"{flags} {lora} {'--lr 0' if adapters == 'new' else '--lr 3e-2'}", tmp_path / "start")
    assert main(f"export --load {tmp_path}/start --to-hf {tmp_path}/adapter --adapter".split()) == 0
    lines = dpo(flags + (lora if adapters == "new" else f"--init-from {tmp_path}/adapter"), tmp_path / "run")

    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    trainer = trl_trainer(peft.PeftModel.from_pretrained(model, tmp_path / "adapter", is_trainable=True), base, ROWS)
    torch.testing.assert_close(numbers(lines), numbers(trainer.state.log_history), atol=1e-5, rtol=1e-5)
    ours = trained_tensors(tmp_path / "run")
    moments = canonical_adapters(trainer.model, lambda parameter: trainer.optimizer.state[parameter]["exp_avg"])
    torch.testing.assert_close(ours[EXP_AVG], moments, atol=1e-6, rtol=0)
    torch.testing.assert_close(ours["weight"], canonical_adapters(trainer.model), atol=1e-5, rtol=0)


def test_steps_follow_transformers_with_each_answer_as_a_text_of_its_own(base, tmp_path):
    tokenizer = transformers.AutoTokenizer.from_pretrained(base)
    reference = transformers.AutoModelForCausalLM.from_pretrained(base)
    beta = OPTIMIZER["beta"]

    def log_probs(model, row, column):
        start = len(tokenizer(row["prompt"]).input_ids)
        tokens = torch.tensor(tokenizer(row["prompt"] + row[column] + tokenizer.eos_token).input_ids)
        return -F.cross_entropy(model(tokens[None]).logits[0, start - 1 : -1], tokens[start:], reduction="none")

    def loss(model, rows):
        total, chosen = 0, []
        for row in rows:
            chosen.append(log_probs(model, row, "chosen"))
            good = chosen[-1] - log_probs(reference, row, "chosen").detach()
            bad = log_probs(model, row, "rejected") - log_probs(reference, row, "rejected").detach()
            margin = beta * (good.sum() - bad.sum())
            total += F.softplus(-margin) + 0.3 * F.relu(1 - margin) + 0.1 * (good.mean() - bad.mean() - 0.5 / beta) ** 2
        return total / len(rows) - 0.5 * torch.cat(chosen).mean()

    def optimizer_for(model):
        return adamw_for(model, OPTIMIZER["lr"])

    expected = reference_steps(copy.deepcopy(reference), in_training_order(ROWS), BATCH, 1.0, loss, optimizer_for)
    flags = "--loss-type sigmoid hinge ipo sft --loss-weights 1 0.3 0.1 0.5 --micro-batch-size 2"
    lines = dpo(flags_for(base, tmp_path, ROWS) + flags, tmp_path / "run")
    torch.testing.assert_close([line["loss"] for line in lines], expected.losses, atol=1e-5, rtol=0)
    torch.testing.assert_close([line["grad_norm"] for line in lines], expected.norms, atol=0, rtol=1e-5)
    torch.testing.assert_close(trained_tensors(tmp_path / "run")["weight"], expected.weights, atol=1e-5, rtol=0)


@pytest.mark.parametrize(
    ("first", "then"),
    [
        (f"--cp 2 {PRECOMPUTE}", f"--pp 2 --micro-batch-size 1 {PRECOMPUTE}"),
        pytest.param(
            "--tp 2 --sequence-parallel --cp 2 --pp 2 --micro-batch-size 2",
            f"--dp 2 --pp 2 --tp 2 --micro-batch-size 1 --pipeline-schedule zero-bubble {PRECOMPUTE}",
            marks=slow,
        ),
        pytest.param(
            f"--dp 4 --zero-stage 3 {PRECOMPUTE}",
            "--cp 3 --pp 2 --pipeline-schedule interleaved --micro-batch-size 1 --recompute-granularity full",
            marks=slow,
        ),
        pytest.param("--dp 4 --shard-frozen", f"--dp 2 --zero-stage 3 {PRECOMPUTE}", marks=slow),
    ],
)
def test_a_layout_gives_one_process_s_result_and_resumes_on_another(base, tmp_path, one_process, first, then):
    """A run that starts to precompute when it is resumed must take the reference's weights, and then its own again."""
    flags = flags_for(base, tmp_path, ROWS) + EVERYTHING
    dpo(f"{flags} {first} --exit-interval 2", tmp_path / "run")
    assert_same_run(dpo(f"{flags} {then}", tmp_path / "run"), tmp_path / "run", one_process)


@slow
@pytest.mark.parametrize("then", [f"--tp 2 --cp 2 {PRECOMPUTE}", "--pp 2 --dp 2 --zero-stage 3 --micro-batch-size 1"])
def test_lora_gives_one_process_s_result_and_resumes_on_another_layout(base, tmp_path, then):
    flags = f"{flags_for(base, tmp_path, ROWS)} {EVERYTHING} --lora-rank 3 --lr 1e-2"
    expected = dpo(flags, tmp_path / "one"), trained_tensors(tmp_path / "one")
    dpo(f"{flags} --exit-interval 2", tmp_path / "run")
    assert_same_run(dpo(f"{flags} {then}", tmp_path / "run"), tmp_path / "run", expected)


@slow
def test_a_sparse_model_gives_one_process_s_result_under_ep(tmp_path):
    base_model(tmp_path / "base", "mixtral")
    flags = flags_for(tmp_path / "base", tmp_path, ROWS) + EVERYTHING
    expected = dpo(flags, tmp_path / "one"), trained_tensors(tmp_path / "one")
    assert_same_run(dpo(f"{flags} --ep 2", tmp_path / "run"), tmp_path / "run", expected)


@slow
@pytest.mark.parametrize("flags", ["--bf16", "--fp16 --initial-loss-scale 64 --lora-rank 3"])
def test_in_16_bits_the_policy_starts_equal_to_its_reference_and_learns(base, tmp_path, flags):
    first, *_, last = dpo(f"{flags_for(base, tmp_path, ROWS[:BATCH])} {flags} --lr 1e-2", tmp_path / "run")
    assert first["rewards/chosen"] == pytest.approx(0, abs=1e-4)
    assert first["loss"] == pytest.approx(math.log(2), abs=1e-4)
    assert last["rewards/margins"] > 0.1


def test_submit_checks_the_flags_and_writes_the_job(base, tmp_path, capsys):
    words = ["submit", "--dry-run", "dpo", *flags_for(base, tmp_path, ROWS).split(), "--save", f"{tmp_path}/run"]
    assert main([*words, "--loss-weights", "1", "2"]) == 2
    assert main([*words, "--loss-type", "ipo", "sft"]) == 0
    assert "--loss-type ipo sft" in capsys.readouterr().out


@slow
def test_precomputed_results_outlive_the_reference_and_are_computed_again_if_damaged(base, tmp_path):
    start = shutil.copytree(base, tmp_path / "start")
    flags = flags_for(start, tmp_path, ROWS) + EVERYTHING + PRECOMPUTE
    unbroken = dpo(flags, tmp_path / "unbroken"), trained_tensors(tmp_path / "unbroken")
    dpo(f"{flags} --exit-interval 2", tmp_path / "run")
    start.rename(tmp_path / "moved")
    damaged = shutil.copytree(tmp_path / "run", tmp_path / "damaged")
    shutil.copy(tmp_path / "run.jsonl", tmp_path / "damaged.jsonl")

    assert numbers(dpo(flags, tmp_path / "run")) == numbers(unbroken[0])
    torch.testing.assert_close(trained_tensors(tmp_path / "run"), unbroken[1], atol=0, rtol=0)

    (table,) = damaged.glob("reference-log-probs-*")
    table.write_bytes(bytes(8) + table.read_bytes()[8:])
    with pytest.raises((UserError, RankFailure), match="no longer in"):
        dpo(flags, damaged)
    assert_same_run(dpo(f"{flags} --init-from {tmp_path}/moved", damaged), damaged, unbroken)


@slow
def test_the_reference_keeps_the_rows_of_added_tokens_after_a_resume(base, tmp_path):
    """The token takes an unused row of the embedding, so only the checkpoint's record tells that it was added."""
    rows = [row | {"chosen": row["chosen"] + "<new>"} for row in ROWS]
    flags = flags_for(base, tmp_path, rows) + "--add-special-tokens <new>"
    dpo(f"{flags} --exit-interval 2", tmp_path / "run")
    assert numbers(dpo(flags, tmp_path / "run")) == numbers(dpo(flags, tmp_path / "unbroken"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--loss-type ipo ipo", "different losses"),
        ("--loss-type sigmoid sft --loss-weights 1", "one number for each"),
        (f"{PRECOMPUTE} --offload-frozen", "Drop --offload-frozen"),
        ("--hidden-dropout 0.1", "Drop --hidden-dropout"),
        ("--lora-rank 2 --lora-dropout 0.1", "Drop --lora-dropout"),
        ("--pad-token-id 0", "rows of token ids"),
    ],
)
def test_refusals(base, tmp_path, flags, message):
    with pytest.raises(UserError, match=message):
        dpo_run(flags_for(base, tmp_path, ROWS) + flags)


@pytest.mark.parametrize("flags", ["", PRECOMPUTE])
def test_random_weights_are_no_reference(base, tmp_path, flags):
    with pytest.raises(UserError, match="improves a language model"):
        dpo_run(flags_for(base, tmp_path, ROWS).replace("--init-from", "--model-config") + flags)
