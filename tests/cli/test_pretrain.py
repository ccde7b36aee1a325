"""The command line: what it takes, and how it refuses."""

import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from hypothesis import example, given, settings
from hypothesis import strategies as st

from megalm.cli.main import main
from megalm.config.flags import as_yaml, flag_values
from megalm.errors import UserError
from megalm.tasks.pretrain.data import prepare
from support.training import settings_of

ROOT = Path(__file__).resolve().parents[2]
MODEL = "--num-layers 4 --hidden-size 64 --num-attention-heads 8 --vocab-size 100 --train-iters 10 --data-path /absent "


def test_spellings_repeats_and_negation():
    values = flag_values(
        settings_of(
            "--tensor_model_parallel_size=2 --lr 1 --lr 2e-4 --bf16 --no_bf16 --train-samples 73_242_187 --local_rank=3"
        )
    )
    assert [values[name] for name in ("tp", "lr", "bf16", "train_samples")] == [2, 2e-4, False, 73_242_187]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_flags_override_the_file(tmp_path, encoding):
    file = tmp_path / "run.yaml"
    file.write_bytes(
        "lr: 1e-4\r\ntrain_iters: 5\r\nbf16: true\r\ntp: 2\r\nrampup-batch-size: 8 8 1_000\r\nsplit: 90,10\r\n".encode(
            encoding
        )
    )
    values = flag_values(settings_of(f"--tp 4 --config {file} --fp32 --train-samples 64"))
    expected = dict(
        lr=1e-4, train_iters=None, bf16=None, fp32=True, tp=4, rampup_batch_size=(8, 8, 1000), split="90,10"
    )
    assert {name: values[name] for name in expected} == expected


@settings(max_examples=40)
@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc"]), min_size=1)
    | st.sampled_from(["null", "~", "no", "010", "a: b", "${x}"])
)
@example(text="--")
def test_any_text_survives_printing(tmp_path_factory, text):
    first, file = settings_of(shlex.quote(f"--save={text}")), tmp_path_factory.getbasetemp() / "printed.yaml"
    file.write_text(as_yaml(flag_values(first)), encoding="utf-8")
    assert settings_of(f"--config {file}") == first


def test_a_tilde_is_the_home_folder():
    assert settings_of("--save=~/run").saving.save == str(Path.home() / "run")


def test_a_config_file_never_runs_code(tmp_path):
    (tmp_path / "run.yaml").write_text(f"save: !!python/object/apply:os.mkdir ['{tmp_path}/ran']")
    with pytest.raises(UserError, match="takes one value"):
        settings_of(f"--config {tmp_path}/run.yaml")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "flags",
    ["--arch llama --tp 8 --pp 2 --dp 16", "--arch neox --pp 2 --pipeline-schedule interleaved", "--vocab-size 99"],
)
def test_printed_settings_resolve_to_themselves(tmp_path, capsys, flags):
    assert main(["pretrain", *shlex.split(f"--num-attention-heads 16 {flags}"), "--print-config"]) == 0
    printed = capsys.readouterr().out
    assert yaml.safe_load(printed)["kv-channels"] == 48
    (tmp_path / "run.yaml").write_text(printed)
    assert main(["pretrain", "--config", str(tmp_path / "run.yaml"), "--print-config"]) == 0
    assert capsys.readouterr().out == printed


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--global-batch-size 100 --micro-batch-size 8 --dp 4", "--micro-batch-size 8 x 4 replicas. Use 96 or 128."),
        ("--tp 3", "Use --tp 1, 2, 4 or 8."),
        ("--tp 4 --cp 4 --cp-comm-type a2a", "Use --cp-comm-type p2p"),
        ("--pp 5", "Use --pp 4 or less."),
        ("--pp 2 --pipeline-layers 1 2", "Use 2 2"),
        ("--pipeline-schedule zero-bubble", "Use --pp 2"),
        ("--num-query-groups 3", "Use 1, 2, 4, 8."),
        ("--num-attention-heads 7", "Use 8 heads"),
        ("--rampup-batch-size 8 16 100", "Use a global batch of 24."),
        ("--rampup-batch-size 2 2 100 --dp 4", "start 2 is not a multiple of 4 replicas"),
        ("--seq-length 64 --max-position-embeddings 32", "Use --seq-length 32."),
        ("--rotary-base 500", "learned positions"),
        ("--bf16 --fp16", "exclude each other"),
        ("--loss-scale 8", "without --fp16"),
        ("--lr-warmup-iters 2 --lr-decay-samples 100", "Use one unit."),
        ("--lr-decay-style WSD", "--lr-wsd-decay-iters"),
        ("--keep-last 2", "needs --save"),
        ("--load /absent", "holds no megalm checkpoint"),
        ("--lr -1e-4", "at least 0"),
        ("--lr nan", "takes a number"),
        ("--tp 1.5", "whole number"),
        ("--micro-batch 2", "Did you mean --micro-batch-size?"),
        ("--finetune", "use --init-from"),
    ],
)
def test_refusals_come_before_the_data_and_say_what_would_do(capsys, flags, words):
    assert main(["pretrain", *shlex.split(MODEL + flags)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: ") and words in line


def test_the_launchers_ranks_must_fit_the_layout():
    with pytest.raises(UserError, match=r"6 ranks are not a multiple of --tp 4 x --pp 1\. Start 4 or 8\."):
        prepare(settings_of(MODEL + "--tp 4"), 6)


def test_a_model_without_data_is_not_the_demo(capsys):
    assert main(["pretrain", "--num-layers", "2"]) == 2
    assert "there is no data" in capsys.readouterr().err


def test_help_and_validation_do_not_import_torch():
    code = """
import contextlib, sys
from megalm.cli.main import main
with contextlib.suppress(SystemExit):
    main(["pretrain", "--help"])
main(["pretrain", "--tp", "4", "--print-config"])
sys.exit("torch" in sys.modules)"""
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True, check=True)
    assert "Layout:" in done.stdout and "tp: 4" in done.stdout


def test_torchrun_takes_none_of_our_flags():
    from torch.distributed.run import get_args_parser

    words = [f"--{name.replace('_', '-')}" for name in flag_values(settings_of(""))] + ["--config"]
    assert get_args_parser().parse_args(["pretrain.py", *words]).training_script_args == words


def test_the_headline_command_works_as_typed():
    command = [sys.executable, "-m", "torch.distributed.run", "pretrain.py", "--tp", "4", "--pp", "1"]
    done = subprocess.run(
        [*command, "--train-iters", "2", "--eval-iters", "1"], cwd=ROOT, capture_output=True, text=True, check=True
    )
    assert "training the demo model" in done.stdout and "TP 4 x PP 1" in done.stdout and "step 2/2" in done.stdout
