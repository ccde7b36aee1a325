"""The manual's pages, their fenced blocks, and the commands in those."""

import re
import shlex
from pathlib import Path
from typing import NamedTuple

from megalm.cli.main import COMMANDS

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
COMMAND = re.compile(r"^[ \t]*([^#\s].*<<'(\w+)'\n(?:.*\n)*?\2|[^#\s].*)$", re.MULTILINE)
SHELLS = ("sh", "bash")
SCRIPTS = {"pretrain.py": "pretrain", "tools/preprocess_data.py": "preprocess", "tools/convert_checkpoint.py": "export"}


class Step(NamedTuple):
    """A shell command, or the whole of a block in another language."""

    language: str
    text: str


def steps_of(page):
    for language, block in FENCE.findall(page.read_text()):
        if language in SHELLS:
            yield from (Step("sh", match[1]) for match in COMMAND.finditer(re.sub(r" *\\\n *", " ", block)))
        else:
            yield Step(language, block)


def prose_of(page):
    return FENCE.sub("", page.read_text())


def ours_in(text):
    """The innermost command of ours, under whatever launcher, and its words; or None. `compat.NAME` is one too."""
    words = shlex.split(text.partition("\n")[0], comments=True)
    words = words[: words.index(">")] if ">" in words else words
    for at, word in reversed(list(enumerate(words))):
        rest = words[at + 1 :]
        if word in SCRIPTS or word.startswith("megalm.compat."):
            return SCRIPTS.get(word, word.removeprefix("megalm.")), rest
        for name in COMMANDS if word == "megalm" else ():
            if rest[: len(name.split())] == name.split():
                return name, rest[len(name.split()) :]
    return None
