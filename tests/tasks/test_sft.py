"""SFT's loss and gradients are those of transformers on a padded batch, on every layout."""

import functools

import numpy as np
import pytest
import torch
import transformers

from megalm.checkpoint.load import open_model
from megalm.distributed.sharding import WEIGHT, TensorShard
from megalm.errors import UserError
from megalm.optim.optimizers import EXP_AVG
from support.finetuning import WORDS, byte_tokenizer, finetune, write_rows
from support.models import tiny_model
from support.oracle import canonical

TOKENIZER = byte_tokenizer()


def pairs(count, seed):
    rng = np.random.default_rng(seed)
    return [
        {name: " ".join(rng.choice(WORDS, rng.integers(1, 9))) for name in ("prompt", "completion")}
        for _ in range(count)
    ]


def their_loss(model, rows):
    ids, labels = [], []
    for row in rows:
        prompt, completion = TOKENIZER.encode_batch([row["prompt"], row["completion"]])
        ids.append(torch.tensor([*prompt, *completion, TOKENIZER.eod]))
        labels.append(torch.tensor([*[-100] * len(prompt), *completion, TOKENIZER.eod]))
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
    mask = pad([torch.ones_like(row) for row in ids])
    return model(
        pad(ids, padding_value=TOKENIZER.eod), attention_mask=mask, labels=pad(labels, padding_value=-100)
    ).loss


def stored(folder, kind=WEIGHT):
    source = open_model(str(folder))
    tensors = {name: torch.empty(whole.shape) for name, whole in source.weights.items()}
    source.read_into(TensorShard(kind, name, t.shape, (0,) * t.dim(), t, True) for name, t in tensors.items())
    return tensors


@pytest.fixture(scope="module")
def case(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sft")
    model = tiny_model("llama", folder, vocab_size=TOKENIZER.vocab_size)
    byte_tokenizer(folder)
    sets = {"train": pairs(8, 0), "few": pairs(1, 1), "more": pairs(11, 2)}
    train, *others = (write_rows(folder / f"{name}.jsonl", rows) for name, rows in sets.items())
    with torch.no_grad():
        expected = {f"eval_loss/{name}": their_loss(model, sets[name]).item() for name in ("few", "more")}
        expected["eval_loss"] = their_loss(model, sets["few"] + sets["more"]).item()
    loss = their_loss(model, sets["train"])
    loss.backward()
    flags = f"--init-from {folder} --train-data {train} --eval-data {others[0]} {others[1]} --data-cache-path {folder}"
    return f"{flags} --global-batch-size 8 --lr 0 --clip-grad 0", expected | {"loss": loss.item()}, model


@pytest.mark.parametrize(
    "layout",
    [
        "",
        "--micro-batch-size 1",
        "--tp 2",
        "--tp 2 --sequence-parallel --pp 2",
        "--cp 2 --dp 2",
        "--dp 4 --micro-batch-size 2",  # Three replicas have nothing of the set with one example.
        "--dp 2 --zero-stage 3",
    ],
)
def test_loss_gradients_and_evaluation_match_transformers(case, tmp_path, layout):
    flags, expected, model = case
    if "zero" in layout:
        pytest.importorskip("deepspeed")
    step, evaluation = finetune(f"{flags} {layout} --save {tmp_path}/run --metrics-file {tmp_path}/metrics")
    assert {name: (step | evaluation)[name] for name in expected} == pytest.approx(expected, abs=1e-5)
    gradients = {name: moment / 0.1 for name, moment in stored(tmp_path / "run", EXP_AVG).items()}
    torch.testing.assert_close(gradients, canonical(model, lambda parameter: parameter.grad), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("spare", "layout"), [(0, ""), (0, "--tp 2 --dp 2"), (1, "--pp 2"), (9, "--dp 2")])
def test_added_tokens_start_at_the_mean_and_are_exported_with_the_template(tmp_path, spare, layout):
    size = TOKENIZER.vocab_size
    before = canonical(tiny_model("llama", tmp_path / "base", vocab_size=size + spare))
    byte_tokenizer(tmp_path / "base")
    chat = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "<tool>"}]
    rows = write_rows(tmp_path / "rows.jsonl", [{"messages": chat}] * 4)
    flags = (
        f"--init-from {tmp_path}/base --train-data {rows} --lr 0 "
        f"--chat-template chatml --add-special-tokens <tool> --global-batch-size 4 --data-cache-path {tmp_path} "
        f"--save {tmp_path}/run --export-to {tmp_path}/out {layout}"
    )
    finetune(flags)
    finetune(f"{flags} --epochs 2")  # A resume finds the tokens already there, and replaces its own export.
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "out")
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    for name in ("embedding.weight", "head.weight"):
        old = before[name]
        before[name] = torch.cat([old[:size], old[:size].mean(0).expand(3, -1), old[size + 3 :]])
    torch.testing.assert_close(canonical(model), before, atol=1e-7, rtol=0)
    assert tokenizer.apply_chat_template(chat).input_ids[-3:-1] == [size, size + 2]
    assert model.generation_config.eos_token_id == model.config.eos_token_id == [size + 2, TOKENIZER.eod, 1]


@pytest.mark.hub
def test_a_short_run_lowers_smollm2s_held_out_loss(tmp_path):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    try:
        open_model(name)
    except UserError as error:
        pytest.skip(str(error))
    rows = [
        {
            "messages": [
                {"role": "user", "content": f"{word}?"},
                {"role": "assistant", "content": f"Aye, {word.upper()}."},
            ]
        }
        for word in WORDS
    ]
    flags = (
        f"--init-from {name} --train-data {write_rows(tmp_path / 'rows.jsonl', rows)} --eval-share 0.2 --cpu "
        f"--global-batch-size 4 --lr 1e-4 --data-cache-path {tmp_path} --metrics-file {tmp_path}/metrics --overwrite"
    )
    before, after = (finetune(flags + more, timeout=280)[-1]["eval_loss"] for more in (" --skip-train", ""))
    assert after < 0.7 * before
