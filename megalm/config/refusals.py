"""Gathers everything that is wrong with a command line or a settings file, to refuse it in one message."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from difflib import SequenceMatcher
from fnmatch import fnmatchcase
from pathlib import Path

from megalm.config.flags import flag_name, shortened
from megalm.errors import UserError
from megalm.limits import SETTINGS_FILE_BYTES

MOST_SHOWN = 200


@dataclass
class Refusals:
    """`advice` says what to use in place of other trainers' flags. Its keys are names, or patterns such as `moe_*`."""

    advice: Mapping[str, str] = field(default_factory=dict)
    prefix: str = ""  # The text that starts the error message.
    messages: list[str] = field(default_factory=list)
    flags_by_advice: dict[str, list[str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.messages) + sum(map(len, self.flags_by_advice.values()))

    def add(self, message: str, place: str = "") -> None:
        """Records an error. `place` is the file and line at fault, if there is one."""
        self.messages.append(f"{place}: {message}" if place else message)
        if len(self) >= MOST_SHOWN:  # A file of another kind could have a million unknown keys.
            self.raise_any()

    @contextmanager
    def collecting(self, place: str = "") -> Iterator[None]:
        """Records a UserError from the block, and goes on after it."""
        try:
            yield
        except UserError as error:
            self.add(str(error), place)

    def add_unknown(self, typed: str, spellings: Mapping[str, str], place: str = "") -> None:
        """`spellings` has every known flag, from its name with underscores to how it is shown."""
        name, shown = shortened(typed).replace("-", "_"), f"--{shortened(typed)}"
        advice = next((text for pattern, text in self.advice.items() if fnmatchcase(name, pattern)), None)
        if advice and len(self) < MOST_SHOWN:
            self.flags_by_advice.setdefault(advice, []).append(f"{shown} ({place})" if place else shown)
            return
        close = " or ".join(spellings[other] for other in _meant(name, spellings))
        self.add(f"unknown flag {shown}." + (f" Did you mean {close}?" if close else ""), place)

    def raise_any(self) -> None:
        advised = [
            f"{', '.join(flags)} {'is not a flag' if len(flags) == 1 else 'are not flags'} of megalm: {advice}"
            for advice, flags in self.flags_by_advice.items()
        ]
        messages = list(dict.fromkeys([*advised, *self.messages]))
        if len(messages) > 1:
            messages = [f"({number}) {message}" for number, message in enumerate(messages, 1)]
        if messages:
            raise UserError(self.prefix + " ".join(messages))


def read_settings_file(path: Path, flag: str) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(SETTINGS_FILE_BYTES + 1)
    except OSError as error:
        raise UserError(f"cannot read {flag} {path}: {error.strerror}.") from None
    if len(content) > SETTINGS_FILE_BYTES:
        raise UserError(f"{flag} {path} is larger than {SETTINGS_FILE_BYTES:,} bytes. Check that it is the right file.")
    return content


def spellings_of(names: Collection[str]) -> dict[str, str]:
    return {name: flag_name(name) for name in names}


def _meant(name: str, known: Collection[str]) -> list[str]:
    """The flags that `name` abbreviates or misspells.

    Merely similar flags are left out, since they mean something else: key/value heads are not attention heads.
    """
    longer = sorted(other for other in known if other.startswith(name))
    return longer[:3] or sorted(other for other in known if is_misspelling(name, other))[:1]


def is_misspelling(typed: str, name: str) -> bool:
    """Whether the two differ only in where their words break, or by slips inside words."""
    if typed.replace("_", "").lower() == name.replace("_", ""):
        return True
    typed_words, words = (text.replace(".", "_").split("_") for text in (typed, name))
    return len(typed_words) == len(words) and all(
        one == other or (one[:1] == other[:1] and SequenceMatcher(None, one, other).ratio() >= 0.75)
        for one, other in zip(typed_words, words, strict=True)
    )
