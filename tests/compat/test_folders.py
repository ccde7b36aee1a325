"""Data as upstream gets it, and the output folder as upstream leaves it."""

import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

from megalm.checkpoint.hf import publish as links
from megalm.checkpoint.lock import Lease
from megalm.cli import main as cli
from megalm.compat.run import main
from megalm.compat.splits import splits_of
from megalm.compat.table import read
from megalm.config.settings import ExportFlags
from megalm.data.pretraining.indexed import open_indexed
from megalm.errors import UserError
from support.compat import flags, isolate, program, resolved
from support.corpora import write_mds
from support.finetuning import WORDS, byte_tokenizer, write_rows
from support.training import metrics_in

ROOT = Path(__file__).resolve().parents[2]
TEXTS = [" ".join(WORDS[n % 7 :]) for n in range(40)]
CLM = (
    "--model_type gpt2 --n_layer 1 --n_embd 12 --tokenizer_name tokenizer --dataset_name text --block_size 8 "
    "--do_train --output_dir out --report_to none --logging_steps 1 --use_cpu --preprocessing_num_workers 1 "
)


@pytest.fixture(autouse=True)
def tokenizer(monkeypatch, tmp_path):
    isolate(monkeypatch, tmp_path)
    for name in ("tokenizer", "text"):
        (tmp_path / name).mkdir()
    write_rows(tmp_path / "text/train.jsonl", [{"body": text, "id": 1} for text in TEXTS])
    return byte_tokenizer(tmp_path / "tokenizer")


def train(words):
    return main(program("run_clm"), shlex.split(CLM + words))


def test_text_is_tokenized_once_and_again_when_it_changes(tokenizer, tmp_path, capsys):
    write_rows(tmp_path / "text/valid.jsonl", [{"id": 1, "text": "the end"}])
    values = flags("run_clm", CLM + "--do_eval --num_train_epochs 2")
    assert flags("run_clm", CLM + "--do_eval --num_train_epochs 2") == values
    assert capsys.readouterr().out.count("tokenizing") == 2
    stored = open_indexed(f"{values['train_data_path'][0]}/data_body_document")
    tokens = tokenizer.encode_batch(TEXTS)
    assert [stored[n].tolist() for n in range(len(TEXTS))] == tokens
    assert values["train_iters"] == 2 * ((sum(map(len, tokens)) - 1) // 8) // 8
    assert flags("run_clm", CLM + "--max_train_samples 16")["train_iters"] == 3 * 16 // 8
    write_rows(tmp_path / "text/train.jsonl", [{"body": text} for text in TEXTS[1:]])
    assert flags("run_clm", CLM)["train_data_path"] != values["train_data_path"]


def test_the_printed_command_tokenizes_ahead_of_the_job(tmp_path, capsys):
    write_rows(tmp_path / "text/train.jsonl", [{"text": text} for text in TEXTS])
    note = resolved("run_clm", CLM + "--max_steps 1 --print-config")[1][0]
    assert cli.main(shlex.split(note.split("`")[1])[1:]) == 0
    assert flags("run_clm", CLM)["train_iters"] and "tokenizing" not in capsys.readouterr().out


def test_an_exports_links_are_refused_without_it_or_inside_it():
    with pytest.raises(UserError, match="needs --export-to"):
        ExportFlags(export_links="out")
    with pytest.raises(UserError, match="cannot be in it"):
        ExportFlags(export_to="out", export_links="out/links")


def test_splits_are_found_as_load_dataset_finds_them(tmp_path, monkeypatch):
    call = read(program("qurater"), [])
    for name in ("data/train-00000-of-00001.jsonl", "data/arxiv_self-00000-of-00001.jsonl", "test/part.jsonl"):
        (tmp_path / "rows" / name).parent.mkdir(parents=True, exist_ok=True)
        write_rows(tmp_path / "rows" / name, [{}])
    assert sorted(splits_of(call, "rows")) == ["arxiv_self", "test", "train"]
    write_rows(tmp_path / "rows/stray.jsonl", [{}])
    with pytest.raises(UserError, match="which split"):
        splits_of(call, "rows")
    answers = [("train", "test")]
    monkeypatch.setattr("megalm.compat.splits._ask_hub", lambda *_: answers.pop())
    assert splits_of(call, "openwebtext") == splits_of(call, "openwebtext")
    assert splits_of(call, "openwebtext")["test"] == ("Skylion007/openwebtext@test",)


def test_passes_over_mds_folders_become_shares(tmp_path):
    for name, count in (("a", 3), ("b", 5)):
        write_mds(tmp_path / name, [{"input_ids": [1, 2]}] * count)
    words = "--do_train --output_dir out --max_steps 1 --per_device_max_tokens 2 --tokenized_mds_train 'a#2' b"
    assert flags("prolong", words)["train_data_path"] == ("6", "a", "5", "b")


def test_padding_follows_the_tokenizer(tokenizer):
    assert flags("tldr_sft", "--base_model=tokenizer")["pad_token_id"] == tokenizer.vocab_size
    assert flags("tldr_sft", "")["pad_token_id"] == 50277


def test_an_output_folder_from_start_to_overwrite(tmp_path, capsys, monkeypatch):
    out = tmp_path / "out"
    out.mkdir()
    (out / "log.out").write_text("theirs")
    assert train("--max_steps 2 --exit-interval 1") == 0 and not (out / "config.json").exists()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert train("--max_steps 2 --overwrite_output_dir") == 0 and "resuming" in capsys.readouterr().out
    weights = (out / "model.safetensors").read_bytes()
    assert json.loads((out / "config.json").read_text())["n_embd"] == 12 and (out / "tokenizer.json").exists()
    monkeypatch.delenv("SLURM_RESTART_COUNT")
    assert train("--max_steps 2") == 0 and "model:" not in capsys.readouterr().out

    with pytest.raises(UserError, match="this run's input"):
        resolved("run_clm", CLM + "--max_steps 1 --overwrite_output_dir --model_name_or_path out")
    lease = Lease(out / "checkpoints")
    assert train("--max_steps 1 --overwrite_output_dir") == 2 and "is writing" in capsys.readouterr().err
    lease.release()
    assert train("--max_steps 1 --overwrite_output_dir") == 0
    assert [len(metrics_in(folder / "metrics.jsonl")) for folder in (out, out / "earlier-1")] == [1, 2]
    assert (out / "earlier-1/model.safetensors").read_bytes() == weights != (out / "model.safetensors").read_bytes()
    assert (out / "earlier-1/checkpoints/step-00000002").is_dir() and (out / "log.out").read_text() == "theirs"

    assert train("--max_steps 1 --save other --metrics-file m") == 2
    assert "holds another run's model" in capsys.readouterr().err


def test_somebody_elses_model_is_never_replaced(tmp_path, capsys):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/config.json").write_text("theirs")
    assert train("--max_steps 1 --overwrite_output_dir --overwrite") == 2
    assert "no export wrote" in capsys.readouterr().err and (tmp_path / "out/config.json").read_text() == "theirs"


@pytest.mark.parametrize("survivors", range(3))
def test_interrupted_linking_leaves_no_model_to_load(tmp_path, monkeypatch, survivors):
    def export(name, weights):
        files = ["config.json", weights, links.MANIFEST]
        (tmp_path / name).mkdir()
        for file in files:
            (tmp_path / name / file).write_text(json.dumps({"files": files}))
        return tmp_path / name

    def dying(source, target, count=iter(range(survivors)), real=os.link):  # noqa: B008
        if next(count, None) is None:
            raise KeyboardInterrupt
        real(source, target)

    out, new = tmp_path / "out", export("new", "model.safetensors")
    links.link(export("old", "model-1.safetensors"), out)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "link", dying)
        links.link(new, out)
    assert not (out / "config.json").exists()
    links.check_links(out, may_replace=True)
    links.link(new, out)
    assert sorted(os.listdir(out)) == sorted(os.listdir(new))


@pytest.mark.slow
def test_a_launchers_ranks_print_an_unknown_flag_once():
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = [*torchrun, "--nproc-per-node=2", "-m", "megalm.compat.prolong", "--nonsense"]
    variables = os.environ | {"PYTHONPATH": f"{ROOT}:{ROOT}/kernels"}
    done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert done.returncode and done.stderr.count("unknown flag --nonsense") == 1
