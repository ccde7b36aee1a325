"""The published scripts, unchanged and at full size, resolve to their runs' figures. So do the YAML files."""

import math
import os
import subprocess
from pathlib import Path

import pytest

from megalm.cli.parser import parse
from megalm.config.flags import flag_values, with_flags_set
from megalm.models.spec import parameter_count
from megalm.optim.lr_schedule import build_lr_schedule
from megalm.tasks.finetune.config import last_step
from megalm.tasks.pretrain.data import outline
from megalm.training.progress import batch_size, run_end
from megalm.training.start import find_start
from support.compat import isolate, program, resolved

pytestmark = pytest.mark.shared
CONFIGS = Path(__file__).resolve().parents[2] / "configs"
RECORD = (
    'n=$(ls "$CALLS" | wc -l); mkdir "$CALLS/$n"; printf "%s\\0" "$@" > "$CALLS/$n/words"; env -0 > "$CALLS/$n/env"'
)
STAND_INS = {
    **dict.fromkeys(("torchrun", "deepspeed", "python", "accelerate"), RECORD),
    **dict.fromkeys(("conda", "git", "ss", "nvidia-smi"), ":"),
    "scontrol": "echo node",
    "srun": '[ "$1" = --jobid ] && shift 2; exec "$@"',
    "poetry": 'shift; exec "$@"',
}
# What decides the result, as opposed to its speed and its place.
MATHS = """seed global_batch_size rampup_batch_size train_iters train_samples epochs lr min_lr lr_decay_style lr_lag
weight_decay weight_decay_on adam_beta1 adam_beta2 adam_eps clip_grad fp16 initial_loss_scale loss_scale_window
num_layers hidden_size ffn_hidden_size num_attention_heads rotary_base init_optimizer prefix_lm loss_on_targets_only
reset_attention_mask eod_mask_loss label_field confidence_threshold label_temperature eval_share token_column
pad_token_id loss_on accuracy_by max_new_tokens temperature kl_coef gamma gae_lambda clip_range value_clip_range
value_coef ppo_epochs minibatches whiten_rewards"""


@pytest.fixture
def calls(shared, tmp_path, monkeypatch):
    """Runs a script with launchers that only take notes. Gives the settings and notes of each program in it."""
    isolate(monkeypatch, tmp_path)
    run = "checkpoints/tr6b-350M-prefix-lm"
    for folder in ("bin", "calls", f"{run}/code/Megatron-DeepSpeed", f"{run}/logs", "code/bigscience/jz/configs"):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "code/bigscience/jz/configs/deepspeed").symlink_to(shared / "data/deepspeed")
    (tmp_path / "start-prod").touch()
    for name, body in STAND_INS.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / "bin" / name).chmod(0o755)

    def of(script, names, world):
        site = dict.fromkeys(("six_ALL_CCFRSCRATCH", "six_ALL_CCFRWORK", "SCRATCH"), str(tmp_path))
        site |= dict(PATH=f"{tmp_path}/bin:{os.defpath}", CALLS=f"{tmp_path}/calls", NUM_GPUS="8")
        site |= dict(SLURM_JOBID="1", SLURM_PROCID="0", SLURM_ARRAY_TASK_ID="0")
        subprocess.run(["bash", shared / "launch-scripts" / script], env=site, check=True, capture_output=True)
        for name, call in zip(names.split(), sorted((tmp_path / "calls").iterdir()), strict=True):
            words = (call / "words").read_text().split("\0")[:-1]
            variables = dict(line.split("=", 1) for line in (call / "env").read_text().split("\0")[:-1])
            for key, value in (variables | dict(RANK="0", WORLD_SIZE=str(world), GROUP_WORLD_SIZE="1")).items():
                monkeypatch.setenv(key, value)
            monkeypatch.chdir(variables["PWD"])
            at = next(n for n, word in enumerate(words) if word.endswith(".py") or word.startswith("training."))
            yield resolved(name, [*words[at + 1 :], "--print-config"])

    return of


def rates(settings, steps=None):
    run = with_flags_set(settings, train_iters=steps).training if steps else settings.training
    return build_lr_schedule(settings.optimizer, run, *run_end(run))


def parameters(settings, world):
    settings = with_flags_set(settings, vocab_size=50257, save=None, load=None, export_to=None, export_links=None)
    settings = with_flags_set(settings, save_interval=None, keep_last=None)
    return parameter_count(outline(settings, find_start(settings), world).config)


def assert_same_run(settings, name, file, steps=None):
    ours = parse(program(name).settings, ["--config", str(CONFIGS / file)], name, "")
    mine, theirs = ({key: flag_values(side).get(key) for key in MATHS.split()} for side in (ours, settings))
    assert mine == theirs and rates(ours, steps) == rates(settings, steps)


def test_prefix_lm(calls):
    ((settings, notes),) = calls("prefix-lm-350M.slurm", "prefix_lm", 16)
    run, schedule = settings.training, rates(settings)
    assert parameters(settings, 16) == 355_871_744 and run_end(run)[0] == 152_972
    assert [batch_size(run, 32 * steps) for steps in (0, 4166, 4167)] == [32, 32, 64]
    assert (
        run_end(with_flags_set(settings, train_iters=13_828).training)[1] == 2_000_320
        and batch_size(run, 2_000_320) == 512
    )
    for samples in (0, 100_000, 183_105, 2_000_320, 40_000_000, 73_242_187):
        cosine = 1e-5 + 2.9e-4 * (1 + math.cos(math.pi * (samples - 183_105) / (73_242_187 - 183_105))) / 2
        assert schedule.at(0, samples) == pytest.approx(3e-4 * samples / 183_105 if samples < 183_105 else cosine)
    assert (settings.scaling.loss_scale, settings.scaling.initial_loss_scale, settings.layout.tp) == (None, 4096, 4)
    assert len(notes) == 1 and "--data-impl" in notes[0] and "--optimizer" in notes[0]
    assert_same_run(settings, "prefix_lm", "prefix-lm-350m.yaml")


def test_run_clm(calls):
    ((settings, _),) = calls("gpt2_repro_initial.slurm", "run_clm", 8)
    assert parameters(settings, 8) == 6_862_976 and run_end(settings.training) == (15_000, 7_680_000)
    assert (settings.training.fp16, settings.layout.zero_stage, settings.layout.offload_optimizer) == (True, 2, True)
    factors = [rates(settings).at(applied, 0) / 5e-5 for applied in (0, 1, 2, 3, 7501, 14_999)]
    assert factors == pytest.approx([0, 0, 1, 1, 7500 / 14_998, 2 / 14_998])
    assert_same_run(settings, "run_clm", "gpt2-run-clm.yaml")


def test_prolong(calls):
    ((settings, _),) = calls("train_512K.sh", "prolong", 8)
    assert (
        run_end(settings.training) == (2500, 40_000)
        and settings.training.global_batch_size * settings.data.seq_length == 2**23
    )
    rows = [round(40_000 * float(share)) for share in settings.data.train_data_path[::2]]
    assert rows == [6000, 6000, 2000, 10_000, 4000, 4000, 1600, 1600, 1200, 1200, 1200, 1200]
    for step in (0, 100, 250, 1000, 2499):
        factor = step / 250 if step < 250 else 0.1 + 0.9 * (1 + math.cos(math.pi * (step - 250) / 2250)) / 2
        assert rates(settings).at(step, 0) == pytest.approx(5e-6 * factor)
    assert (settings.layout.cp, settings.layout.zero_stage, settings.speed.logit_block_size) == (8, 3, 2048)
    assert_same_run(settings, "prolong", "prolong-512k.yaml")


def test_qurater(calls):
    ((settings, notes),) = calls("TrainQuRater.sh", "qurater", 8)
    run = settings.training
    assert (run.global_batch_size, run.micro_batch_size, run.keep_best) == (512, 16, "accuracy/validation")
    assert last_step(run, 225_000) == 878
    # On one node, hybrid sharding is plain ZeRO stage 2, so there is nothing to note.
    assert (settings.layout.zero_stage, settings.layout.zero_group_size) == (2, None)
    assert not any("FSDP" in note for note in notes)
    assert [rates(settings, 800).at(step, 0) / 5e-5 for step in (0, 40, 80, 440)] == pytest.approx([0, 0.5, 1, 0.5])
    assert_same_run(settings, "qurater", "qurater.yaml", 878)


def test_tldr(calls):
    (sft, _), (reward, _), (ppo, _) = calls("tldr-benchmark.sbatch", "tldr_sft tldr_reward tldr_ppo", 8)
    assert [stage.training.global_batch_size for stage in (sft, reward, ppo)] == [128, 64, 512]
    steps = last_step(sft.training, 116_722), last_step(reward.training, 92_832), ppo.training.train_iters
    assert steps == (911, 1450, 1953)
    for step in (0, 300, 910):
        expected = [(1 + math.cos(math.pi * step / last)) / 2 for last in (911, 1450)] + [1 - step / 1953]
        found = [rates(stage, last).at(step, 0) / 3e-6 for stage, last in zip((sft, reward, ppo), steps, strict=True)]
        assert found == pytest.approx(expected)
    assert reward.start.init_from == ppo.start.init_from == sft.export.export_links
    assert ppo.scoring.reward_model == reward.export.export_links and ppo.frozen.offload_frozen
    assert_same_run(sft, "tldr_sft", "tldr-sft.yaml", 911)
    assert_same_run(reward, "tldr_reward", "tldr-reward.yaml", 1450)
    assert_same_run(ppo, "tldr_ppo", "tldr-ppo-6.9b.yaml")
