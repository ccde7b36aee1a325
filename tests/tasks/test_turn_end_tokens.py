"""Gemma and Phi end a turn with a token that is not their EOS token. Gemma's last token has no embedding."""

import pytest

from megalm.cli.parser import parse
from megalm.errors import UserError
from megalm.tasks.generate.config import GenerateSettings
from megalm.tasks.generate.data import prepare
from megalm.tasks.score import data as score_data
from megalm.tasks.score.config import SETTINGS as ScoreSettings
from megalm.tasks.score.task import main as score
from support.chat_templates import GEMMA
from support.finetuning import END, byte_tokenizer, finetune_run, write_rows
from support.models import tiny_model
from support.training import on_ranks, this_device

PHI = (
    "{% for m in messages %}{{ '<|' ~ m.role ~ '|>' ~ m.content ~ '<|end|>' }}{% endfor %}"
    "{{ '<|assistant|>' if add_generation_prompt else eos_token }}"
)
TEMPLATES = {"gemma3": (GEMMA, "<end_of_turn>"), "phi3": (PHI, "<|end|>")}
IMAGE = "<image_soft_token>"
CHAT = [{"role": "user", "content": "one"}, {"role": "assistant", "content": "for"}]


@pytest.fixture(autouse=True)
def in_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def save(family, folder, **changes):
    template, end = TEMPLATES[family]
    tokenizer = byte_tokenizer(special=(END, "<start_of_turn>", "<|user|>", "<|assistant|>", end), bos_token=END)
    tiny_model(family, folder, vocab_size=tokenizer.vocab_size, eos_token_id=0, sliding_window=64, **changes)
    tokenizer = tokenizer.with_special_tokens([IMAGE] if family == "gemma3" else [])
    tokenizer.config["chat_template"] = template
    for name, content in tokenizer.files().items():
        (folder / name).write_bytes(content)
    return tokenizer


def sft_run(folder, chat, flags=""):
    rows = write_rows(folder / "rows.jsonl", [{"messages": chat}])
    return finetune_run(f"--init-from . --train-data {rows} --global-batch-size 1 --data-cache-path cache {flags}")


@pytest.mark.parametrize("family", TEMPLATES)
def test_the_turns_end_token_is_trained_and_stops_generation(tmp_path, family):
    end = TEMPLATES[family][1]
    token = save(family, tmp_path).vocabulary[end]
    run = sft_run(tmp_path, CHAT)
    assert f"[[for{end}" in run.data.lines[-1] and set(run.config.eos_token_ids) == {0, token}
    write_rows(tmp_path / "prompts.jsonl", [{"messages": CHAT[:1]}])
    request = prepare(
        parse(GenerateSettings, ["--init-from", ".", "--input", "prompts.jsonl"], "generate", ""), None
    ).data
    assert request.sampling.stop_tokens == (0, token)


def test_gemmas_image_token_gets_a_row_only_when_tokens_are_added(tmp_path):
    size = save("gemma3", tmp_path).vocab_size
    assert sft_run(tmp_path, CHAT).config.vocab_size == size - 1
    assert sft_run(tmp_path, CHAT, "--add-special-tokens <new>").config.vocab_size == size + 1
    with pytest.raises(UserError, match=str(size - 1)):
        sft_run(tmp_path, [CHAT[0], {"role": "assistant", "content": IMAGE}])


def _score(run):
    try:
        score(this_device(), run)
    except UserError as error:
        return str(error)


def test_a_text_with_gemmas_image_token_is_not_scored(tmp_path):
    save("gemma3", tmp_path, auto="AutoModelForSequenceClassification", num_labels=1)
    write_rows(tmp_path / "texts.jsonl", [{"text": "one"}, {"text": f"one {IMAGE}"}])
    flags = parse(ScoreSettings, ["--init-from", ".", "--input", "texts.jsonl", "--output", "out.jsonl"], "score", "")
    (error,) = on_ranks(score_data.prepare(flags, None), _score)
    assert f"no embedding for the token {IMAGE}" in error
