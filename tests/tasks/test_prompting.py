"""Prompts start alike in every command, and SFT's evaluation samples from them."""

import csv
from pathlib import Path

import pytest
import tokenizers
import transformers

from megalm.cli.parser import parse
from megalm.errors import UserError
from megalm.tasks.generate import data as generation_run
from megalm.tasks.generate.config import GenerateSettings
from support.finetuning import END, byte_tokenizer, finetune, finetune_run, write_rows
from support.generation import their_greedy
from support.models import tiny_model
from support.ppo import ppo_run
from support.preferences import REWARD

RUN = "--train-data rows.jsonl --global-batch-size 2 --data-cache-path cache"
PAIRS = [("one", " for the"), ("that was", " not"), ("what", " with this")]


@pytest.fixture(autouse=True)
def tokenizer(tmp_path, monkeypatch):
    """It asks for a BOS token, whose id is 1."""
    monkeypatch.chdir(tmp_path)
    tiny_model("llama", "base", vocab_size=320, eos_token_id=0)
    tokenizer = byte_tokenizer(special=(END, "<s>"), bos_token="<s>")
    tokenizer.backend.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    for name, content in tokenizer.files().items():
        Path("base", name).write_bytes(content)
    write_rows(Path("rows.jsonl"), [dict(prompt=p, completion=c, chosen=c, rejected=" to") for p, c in PAIRS])
    return tokenizer


def opens_with_bos(flags):
    runs = finetune_run(f"{RUN} {flags}"), finetune_run(f"{RUN} {flags}", *REWARD)
    runs += (ppo_run(f"{RUN} {flags} --max-new-tokens 4 --reward-function json:dumps"),)
    request = generation_run.prepare(parse(GenerateSettings, f"{flags} --prompt one".split(), "", ""), None).data
    return {*(run.data.train.rows[0]["tokens"][0] == 1 for run in runs), request.prompts[0].tokens[0] == 1}


@pytest.mark.parametrize("bos", [True, False])
def test_a_model_is_prompted_as_it_was_trained(bos):
    flags = "--init-from base" + " --no-prepend-bos" * (not bos)
    finetune(f"{RUN} {flags} --save run --export-to out")
    assert opens_with_bos(flags) == opens_with_bos("--init-from run") == opens_with_bos("--init-from out") == {bos}
    assert opens_with_bos("--init-from out --prepend-bos") == {True}


def test_sft_evaluates_sampled_answers(tokenizer):
    flags = f"{RUN} --init-from base --eval-data rows.jsonl --eval-new-tokens 5 --samples-dir samples --lr 3e-2"
    flags += " --epochs 20 --dp 2 --keep-best rougeL --save run --export-to out --metrics-file run.jsonl"
    last = finetune(flags)[-1]
    with open("samples/step-00000030.csv", encoding="utf-8-sig", newline="") as file:
        table = list(csv.DictReader(file))
    model = transformers.AutoModelForCausalLM.from_pretrained("out")
    for row, (prompt, answer) in zip(table, PAIRS, strict=True):
        theirs = their_greedy(model, [1, *tokenizer.encode_batch([prompt])[0]], 5, [0])
        assert (row["reference"], row["completion"]) == (answer, tokenizer.decode(theirs).removesuffix(END))
    assert last["eval_rougeL"] == last["eval_stopped"] == 1


def test_rows_of_token_ids_name_their_prompts():
    write_rows(Path("rows.jsonl"), [{"text": [5, 6, 7, 0, 999], "query": [999, 5, 6]}] * 2)
    flags = f"{RUN} --init-from base --eval-data rows.jsonl --token-column text --pad-token-id 999"
    run = finetune_run(f"{flags} --eval-new-tokens 5 --prompt-column query")
    assert run.data.train.rows[0]["asked"].tolist() == [2]
    with pytest.raises(UserError, match="Add --eval-new-tokens"):
        finetune_run(f"{flags} --samples-dir samples")
