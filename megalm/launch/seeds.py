"""Gives each seed of an array its own outputs, and each later stage the same seed's outputs as its inputs."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

SEED = "{seed}"
FOLDERS = ("export-links", "save", "export-to", "tensorboard-dir", "profile-dir", "samples-dir")
NAMES = ("wandb-exp-name", "push-to-hub")


def per_seed(values: Mapping[str, str], moved: dict[str, str]) -> dict[str, str]:
    """The flags that must differ between seeds. `moved` gathers, over the stages, where each output folder went."""
    changes = {"seed": SEED}
    for name in FOLDERS:
        if name in values and SEED not in values[name] and _followed(values[name], moved) is None:
            moved[values[name]] = os.path.join(values[name], f"seed-{SEED}")
    for name, value in values.items():
        if SEED in value:
            changes[name] = value
        elif name in NAMES:
            changes[name] = f"{value}-seed-{SEED}"
        elif _takes_a_path(name) and (followed := _followed(value, moved)):
            changes[name] = followed
        elif name in ("metrics-file", "stop-file"):
            changes[name] = os.path.join(os.path.dirname(value), f"seed-{SEED}", os.path.basename(value))
    return changes


def with_flags(words: Sequence[str], changes: Mapping[str, str]) -> list[str]:
    """The words with these flags, which take one value each, set anew."""
    kept, replaced = [], False
    for word in words:
        if word.startswith("--"):
            replaced = word[2:].partition("=")[0].replace("_", "-") in changes
        if not replaced:
            kept.append(word)
    return [*kept, *(word for name, value in changes.items() for word in (f"--{name}", value))]


def _takes_a_path(name: str) -> bool:
    return name in (*FOLDERS, "load", "init-from") or name.endswith(("-model", "-config", "-file"))


def _followed(path: str, moved: Mapping[str, str]) -> str | None:
    for old, new in moved.items():
        if Path(os.path.abspath(path)).is_relative_to(os.path.abspath(old)):
            return os.path.normpath(os.path.join(new, os.path.relpath(path, old)))
    return None
