"""Programs written against a release keep working: its flags, their defaults, and megalm_kernels' exports."""

import json
import subprocess
import sys

import pytest
import yaml

from release.frozen import ROOT, differences, each_recorded, output_of, recorded
from tools.freeze_release import flags_in, kernel_signatures

# Their checkpoints store every setting, so test_formats.py holds their defaults, including those that are None.
TRAINING = {f"megalm {name}" for name in ("pretrain", "sft", "reward", "rater", "ppo", "plan", "verify")}
POSITIONAL = ("POSITIONAL_ONLY", "POSITIONAL_OR_KEYWORD")


def programs(groups):
    return sorted({program for group in groups for program in group["programs"]})


def flags_of(release, program):
    groups = [group["flags"] for group in recorded(release, "flags") if program in group["programs"]]
    return {name: flag for group in groups for name, flag in group.items()}


@each_recorded("flags", programs)
def test_every_flag_keeps_its_names_values_and_default(release, key):
    today = flags_in(output_of(f"{key} --help"))
    by_spelling = {spelling: flag for name, flag in today.items() for spelling in (name, *flag.get("aliases", ()))}
    faults = []
    for name, old in flags_of(release, key).items():
        new = by_spelling.get(name)
        if new is None:
            faults.append(f"{name} is gone")
            continue
        faults += [f"{name} lost {alias}" for alias in old.get("aliases", ()) if by_spelling.get(alias) is not new]
        if "choices" in new and not set(old.get("choices", [None])) <= set(new["choices"]):
            faults.append(f"{name} now takes only {new['choices']}")
        kept = {field: old[field] for field in ("values", "default") if field in old}
        if (old["values"], new["values"]) == (1, "+") and name.startswith("--"):
            del kept["values"]  # A flag may come to take several values.
        if "type" in old and "type" in new:  # A placeholder such as FILE does not tell it.
            kept["type"] = old["type"]
        if kept.get("default") is None and (key in TRAINING or "default" not in new):
            kept.pop("default", None)  # A help text may start to describe a default that is worked out at run time.
        faults += differences(kept, new, path=(name,))
    assert not faults


@each_recorded("flags", lambda groups: [name for name in programs(groups) if name.startswith("megalm ")])
def test_every_spelling_is_accepted(release, key):
    """An unknown flag, or one that lacks its values, is an error even before --help."""
    words = []
    for name, flag in flags_of(release, key).items():
        values = [flag.get("choices", ["1"])[0]] * (2 if flag["values"] == "+" else flag["values"])
        for spelling in (name, *flag.get("aliases", ())) if name.startswith("--") else ():
            words += [spelling, *values, "--" + spelling[2:].replace("-", "_"), *values]
            words += [] if values else [f"--no-{spelling[2:]}"]
    output_of(" ".join([key, *words, "--help"]))


@each_recorded("configs")
def test_a_command_line_resolves_to_the_same_settings(release, key, work):
    assert not list(differences(recorded(release, "configs")[key], yaml.safe_load(output_of(f"{key} --print-config"))))


@each_recorded("configs", lambda lines: [line for line in lines if line.startswith("megalm ")])
def test_a_printed_config_is_still_read(release, key, work):
    settings = recorded(release, "configs")[key]
    (work / "old.yaml").write_text(yaml.safe_dump(settings))
    printed = output_of(f"megalm {key.split()[1]} --config old.yaml --print-config")
    assert not list(differences(settings, yaml.safe_load(printed)))


@pytest.mark.parametrize(
    ("script", "command"),
    [
        ("pretrain.py", "pretrain"),
        ("tools/preprocess_data.py", "preprocess"),
        ("tools/convert_checkpoint.py", "export"),
    ],
)
def test_the_scripts_take_their_commands_flags(script, command, monkeypatch):
    monkeypatch.setenv("COLUMNS", "10000")
    done = subprocess.run([sys.executable, ROOT / script, "--help"], capture_output=True, text=True, check=True)
    assert flags_in(done.stdout) == flags_in(output_of(f"megalm {command} --help"))


def test_calls_of_megalm_kernels_still_bind(release):
    """A new parameter needs a default, and comes after the old ones unless it is keyword-only."""
    today = kernel_signatures()
    for name, old in recorded(release, "kernels").items():
        assert name in today
        new = today[name]
        if old is None:
            assert new is None, name
            continue
        positional = [parameter for parameter in old if parameter["kind"] in POSITIONAL]
        assert new[: len(positional)] == positional, name
        assert all(parameter in new for parameter in old), name
        assert all("default" in added or added["kind"].startswith("VAR_") for added in new if added not in old), name


def test_a_released_runs_folder_gives_its_settings(release, work):
    folders = sorted({index.parents[1] for index in work.glob("*/step-*/index.json")})
    assert folders
    for folder in folders:
        stored = json.loads(max(folder.glob("step-*/index.json")).read_text())["state"]["settings"]
        task = folder.name if f"megalm {folder.name}" in TRAINING else "pretrain"
        code = ["--reward-function", stored["reward_function"]] if stored.get("reward_function") else []
        printed = yaml.safe_load(
            output_of(" ".join(["megalm", task, "--config", folder.name, *code, "--print-config"]))
        )
        for name in ("lr", "adam_eps", "global_batch_size", "seq_length", "seed", "split", "tp", "pp", "fp16"):
            assert printed.get(name.replace("_", "-")) == stored.get(name), (folder.name, name)
