"""`megalm data inspect --load RUN --step N`: the samples that a run trained on in one step."""

import zlib
from contextlib import nullcontext
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from megalm.checkpoint.format import open_step
from megalm.checkpoint.run_folder import candidates, is_step
from megalm.checkpoint.source import ModelSource
from megalm.checkpoint.tensor_files import Damaged
from megalm.cli.main import COMMANDS
from megalm.cli.parser import run_settings
from megalm.cli.train import print_lines
from megalm.config.flags import build_settings, flags_by_name
from megalm.config.settings import ExportFlags, LayoutFlags, RunFlags, SpeedFlags
from megalm.errors import UserError
from megalm.tasks.pretrain.config import PretrainSettings
from megalm.tasks.pretrain.demo import is_demo, with_demo_data
from megalm.training.ownership import task_of
from megalm.training.progress import run_end
from megalm.training.run import ShownExcerpt
from megalm.training.start import Start, find_start

LEAST_RATED_TOKENS = 32  # A shorter excerpt does not compress, whatever its text.


def inspect_step(name: str, step: int, overrides: dict[str, Any]) -> None:
    """`overrides` are flags that replace the run's, such as its tokenizer."""
    folder = Path(name).parent if is_step(Path(name)) else Path(name)
    saves = _checkpoints(folder)
    # The first checkpoint from that step on has the settings and the data that the step was trained with.
    later = next((source for source in saves if source.step >= step), None)
    task = task_of(folder, later.state if later else None) or (saves and task_of(folder, saves[-1].state))
    if not task:
        raise UserError(f"--load {name} holds no megalm run. Give a run's --save folder.")
    if task == "custom":
        raise UserError("only the task's own code can read that run's rows. Use `megalm custom --preview`.")
    kind = import_module(f"{COMMANDS[task].module}.config").SETTINGS
    values = run_settings(later.folder if later else folder, flags_by_name(kind)) | overrides | {"save": str(folder)}
    if later:
        values["allow_data_change"] = False
    for flag in (
        *flags_by_name(LayoutFlags),
        *flags_by_name(SpeedFlags),
        *flags_by_name(ExportFlags),
        "micro_batch_size",
    ):
        values.pop(flag, None)
    settings = build_settings(kind, values)
    start = find_start(settings)
    start = replace(start, source=later) if later else start
    samples = _samples_of(step, settings.training, start, [*_parent(start), *saves], later)
    demo = isinstance(settings, PretrainSettings) and is_demo(settings, ["--config"])
    recipe = import_module(f"{COMMANDS[task].module}.data").RECIPE
    with with_demo_data(settings) if demo else nullcontext(settings) as settings:
        found = dict(zip(samples, recipe.excerpts(settings, start, samples), strict=True))
    skipped = ", which --iterations-to-skip passes over" if step in settings.training.iterations_to_skip else ""
    lines = [f"step {step} of {folder}{skipped}: samples {samples.start:,} to {samples[-1]:,}"]
    if not later and step > (last := settings.training.train_iters or step):
        lines.append(f"note: the run ends at step {last}, so it has not trained on these samples.")
    elif saves and not later:
        lines.append(f"note: the last checkpoint is of step {saves[-1].step}, so the run may not have come this far.")
    print_lines([*lines, *_lines(found)])


def _checkpoints(folder: Path) -> list[ModelSource]:
    found = []
    for path in reversed(candidates(folder) if folder.is_dir() else []):
        try:
            found.append(open_step(path))
        except Damaged:
            continue
    return found


def _parent(start: Start) -> list[ModelSource]:
    """The checkpoint that the run was branched from, if it is still there."""
    return _checkpoints(Path(start.origin["folder"])) if start.origin and start.origin["run"] else []


def _samples_of(step: int, flags: RunFlags, start: Start, saves: list[ModelSource], later: ModelSource | None) -> range:
    """Counts from the last checkpoint before the step, and checks against the next that the batch size has held."""

    def samples_after(last: int, anchor: tuple[int, int]) -> int:
        return run_end(replace(flags, train_iters=last, train_samples=None), *anchor)[1] if last else 0

    progress = [source.state["progress"] for source in saves if source.state and source.step < step]
    anchors = [*((each["step"], each["samples"]) for each in reversed(progress)), (0, 0)]
    if later:
        anchors = [anchor for anchor in anchors if samples_after(later.step, anchor) == start.samples]
    elif start.state:
        anchors = [(start.step, start.samples)] if start.step < step else []
    else:
        anchors = [(0, 0)]
    data = start.state["data"] if start.state else {}
    first = max(data.get("start", 0), data.get("first", 0), data.get("blend", {}).get("start", 0))
    if not anchors or samples_after(step - 1, anchors[0]) < first:
        parent = f" If the run was a branch then, give --load {start.origin['name']}." if start.origin else ""
        raise UserError(
            f"the run had other data or another batch size at step {step} than its checkpoints have.{parent}"
        )
    return range(samples_after(step - 1, anchors[0]), samples_after(step, anchors[0]))


def _lines(samples: dict[int, list[ShownExcerpt]]) -> list[str]:
    lines, ratios = [], {}
    for number, excerpts in samples.items():
        lines.append("")
        for excerpt in excerpts:
            title = f"sample {number}: {excerpt.source}, {excerpt.place}"
            if len(excerpt.tokens) >= LEAST_RATED_TOKENS:
                ratios[title] = _compressed_share(excerpt)
            lines += [f"{title}, {len(excerpt.tokens):,} tokens", f"  {excerpt.text!r}"]
    if len(ratios) > 2:
        median = np.median(list(ratios.values()))
        lines += [
            "",
            f"Repetition and noise are the usual causes of a spike. The median text compresses to {median:.0%}.",
        ]
        for label, pick in (("most repetitive", min), ("most random", max)):
            title = pick(ratios, key=ratios.__getitem__)
            lines.append(f"  {label} ({ratios[title]:.0%}): {title}")
    return lines


def _compressed_share(excerpt: ShownExcerpt) -> float:
    text = excerpt.text.encode(errors="backslashreplace")
    return len(zlib.compress(text, wbits=-15)) / len(text) if text else 1.0
