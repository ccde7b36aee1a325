"""The mark by which a metrics file, a TensorBoard folder or a samples folder names the run that it belongs to."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Mark(NamedTuple):
    run: str  # The run's id, as in its checkpoints.
    task: str  # The command, such as `sft`, or `sft --skip-train`.


UNMARKED = Mark("", "")  # The mark of the first release's records, and of the evaluations in a metrics file.


class Entry(NamedTuple):
    """A line of a metrics file, a TensorBoard event, or a table of samples."""

    step: int
    kind: str  # "train", "eval" or "test".
    mark: Mark


def mark_in(fields: Mapping[str, Any]) -> Mark:
    return Mark(str(fields.get("run", "")), str(fields.get("task", "")))
