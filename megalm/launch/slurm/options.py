"""Sorts the words of `megalm submit` into its own options, Slurm's, and each stage's training flags."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from megalm.errors import UserError

THEN = "--then"
OURS = ("seeds", "warn-minutes", "dry-run", "setup", "device")

# sbatch's options and submit's own, without and with a value. sbatch also has --profile, but that is left to the task.
SWITCHES = re.compile(
    "dry-run|contiguous|exclusive|get-user-env|hold|nice|no-kill|no-requeue|overcommit|oversubscribe|propagate|reboot"
    "|requeue|spread-job|use-min-nodes|wait"
)
VALUED = re.compile(
    "seeds|warn-minutes|setup|device|"
    "account|acctg-freq|array|batch|bbf?|begin|chdir|clusters|cluster-constraint|comment|constraint"
    "|container|core-spec|cores-per-socket|cpu-freq|cpus-per-(gpu|task)|deadline|delay-boot|dependency|distribution"
    "|error|exclude|export|export-file|extra|extra-node-info|gpu-(bind|freq)|gpus|gpus-per-(node|socket|task)|gres"
    "|gres-flags|hint|job-name|kill-on-invalid-dep|licenses|mail-(type|user)|mcs-label|mem|mem-bind|mem-per-(cpu|gpu)"
    "|mincpus|network|nodefile|nodelist|nodes|ntasks|ntasks-per-(core|gpu|node|socket)|open-mode|output|partition"
    "|prefer|priority|qos|reservation|segment|signal|sockets-per-node|switches|thread-spec|threads-per-core|time"
    "|time-min|tmp|tres-(bind|per-task)|wait-all-nodes|wckey|wrap"
)
SHORT = {
    **dict(A="account", a="array", b="begin", C="constraint", c="cpus-per-task", D="chdir", d="dependency", e="error"),
    **dict(G="gpus", H="hold", J="job-name", L="licenses", M="clusters", m="distribution", N="nodes", n="ntasks"),
    **dict(o="output", p="partition", q="qos", s="oversubscribe", t="time", W="wait", w="nodelist", x="exclude"),
}

Options = dict[str, str | None]  # Slurm options by their long names. A switch has no value.


@dataclass(frozen=True)
class Stage:
    task: str
    words: tuple[str, ...]
    options: Options


def stages_of(words: Sequence[str], tasks: Sequence[str]) -> list[Stage]:
    """Splits submit's arguments into stages, which inherit the first stage's options. `tasks[0]` is the default."""
    parts: list[list[str]] = [[]]
    for word in words:
        if word == THEN:
            parts.append([])
        else:
            parts[-1].append(word)
    first, *later = (_stage(part, tasks) for part in parts)
    for stage in later:
        if not stage.words:
            raise UserError(f"{THEN} needs a task and its flags after it.")
        if shared := {"seeds", "array", "dependency"} & stage.options.keys():
            raise UserError(f"--{min(shared)} is for the whole chain. Give it before the first {THEN}.")
    inherited = {name: value for name, value in first.options.items() if name != "dependency"}
    return [first, *(Stage(stage.task, stage.words, inherited | stage.options) for stage in later)]


def _stage(words: list[str], tasks: Sequence[str]) -> Stage:
    options: Options = {}
    rest = []
    while words:
        word = words.pop(0)
        name, value = _option(word)
        if VALUED.fullmatch(name) and value is None:
            if not words or words[0].startswith("--"):
                raise UserError(f"{word} needs a value.")
            value = words.pop(0)
        while name == "seeds" and words and re.fullmatch(r"[\d,]+", words[0]):
            value = f"{value},{words.pop(0)}"
        if name == "setup" and name in options:
            value = f"{options[name]}\n{value}"
        if VALUED.fullmatch(name) or SWITCHES.fullmatch(name):
            options[name] = value
        else:
            rest.append(word)
    # A site's own options, which no table can list, come before the task as --name=value.
    at = next((at for at, word in enumerate(rest) if not re.match(r"--[\w-]+=", word)), len(rest))
    if at < len(rest) and rest[at] in tasks:
        options |= {word[2:].partition("=")[0]: word.partition("=")[2] for word in rest[:at]}
        return Stage(rest[at], tuple(rest[at + 1 :]), options)
    if rest and not rest[0].startswith("-"):
        raise UserError(f"{rest[0]!r} is not a task. Use {', '.join(tasks)}.")
    return Stage(tasks[0], tuple(rest), options)


def _option(word: str) -> tuple[str, str | None]:
    if word.startswith("--"):
        name, equals, value = word[2:].partition("=")
        return name.replace("_", "-"), value if equals else None
    return (SHORT.get(word[1:2], ""), word[2:] or None) if word.startswith("-") else ("", None)


def count(options: Options, name: str, default: int, least: int = 1) -> int:
    """An option's whole number, which for GPUs may be written as Slurm's `TYPE:N`."""
    if name not in options:
        return default
    text = (options[name] or "").rpartition(":")[2]
    if not text.isdecimal() or int(text) < least:
        raise UserError(f"--{name} takes a whole number of at least {least}, not {options[name]!r}.")
    return int(text)


def seeds_of(options: Options) -> list[int]:
    if "seeds" not in options:
        if "array" in options:
            raise UserError("--array alone would give every task the same --save. Use --seeds, as in --seeds 1 2 3.")
        return []
    texts = (options["seeds"] or "").replace(",", " ").split()
    if not texts or not all(text.isdecimal() for text in texts) or len(set(map(int, texts))) < len(texts):
        raise UserError(f"--seeds takes whole numbers that differ, not {options['seeds']!r}.")
    return [int(text) for text in texts]


def minutes_of(time: str) -> float | None:
    """Reads Slurm's M, M:S, H:M:S, D-H, D-H:M and D-H:M:S. None is no limit."""
    if time.lower() in ("unlimited", "infinite"):
        return None
    if not re.fullmatch(r"(\d+-)?\d+(:\d+){0,2}", time):
        raise UserError(f"--time {time} is not a time. Use minutes, H:MM:SS or D-HH:MM.")
    days, _, clock = time.rpartition("-")
    numbers = [int(number) for number in clock.split(":")]
    units = (60, 1, 1 / 60) if days or len(numbers) == 3 else (1, 1 / 60)
    return 1440 * int(days or 0) + sum(number * unit for number, unit in zip(numbers, units, strict=False)) or None
