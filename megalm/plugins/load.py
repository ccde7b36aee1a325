"""Imports what a flag names as FILE.py:NAME or MODULE:NAME, and reports a failure in that code as one line."""

import importlib
import importlib.util
import os
import sys
import sysconfig
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from megalm.errors import UserError


def check_exists(flag: str, name: str) -> None:
    """Checks that the module exists. Importing it may be slow, and is left to the ranks."""
    module, _ = _locate(flag, name)
    top = module.partition(".")[0]
    if top not in sys.modules and importlib.util.find_spec(top) is None:
        raise UserError(f"{flag} {name}: there is no module {top} in this folder or on PYTHONPATH.")


def load(flag: str, name: str, base: type | None = None) -> Any:
    """The named function or, with `base`, the named subclass of that."""
    module, attribute = _locate(flag, name)
    with as_user_error(flag, name):
        found = getattr(importlib.import_module(module), attribute, None)
    file, imported = name.rpartition(":")[0], getattr(sys.modules[module], "__file__", None)
    if file.endswith(".py") and not (imported and Path(file).expanduser().samefile(imported)):
        raise UserError(f"{flag} {name}: Python already has {sys.modules[module]}. Rename the file.")
    if not (isinstance(found, type) and issubclass(found, base) if base else callable(found)):
        kind = f"subclass of megalm.{base.__name__} called" if base else "function"
        raise UserError(f"{flag} {name}: {sys.modules[module]} has no {kind} {attribute}.")
    return found


@contextmanager
def as_user_error(flag: str, name: str) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except (Exception, SystemExit) as error:
        raise UserError(f"{flag} {name} {describe_failure(error)}.") from None


def describe_failure(error: BaseException) -> str:
    return f"failed{place_of(error)}: {type(error).__name__}: {str(error).rstrip('.')}"


def place_of(error: BaseException) -> str:
    """The first line in the traceback that is neither megalm's nor the standard library's."""
    ours, standard = f"{Path(__file__).parents[1]}{os.sep}", sysconfig.get_path("stdlib")
    for frame in traceback.extract_tb(error.__traceback__):
        installed = frame.filename.startswith(sysconfig.get_path("purelib"))
        if not frame.filename.startswith((ours, "<frozen")) and (installed or not frame.filename.startswith(standard)):
            return f" at {frame.filename}:{frame.lineno}"
    return ""


def _locate(flag: str, name: str) -> tuple[str, str]:
    """Splits the flag's value into a module and a name in it, and puts the module's folder on `sys.path`."""
    module, _, attribute = name.rpartition(":")
    folder = os.getcwd()
    if module.endswith(".py"):
        path = Path(module).expanduser().resolve()
        if not path.is_file():
            raise UserError(f"{flag} {name}: there is no file {module}.")
        folder, module = str(path.parent), path.stem
    if not (module.partition(".")[0] and attribute):
        raise UserError(f"{flag} takes MODULE:NAME or FILE.py:NAME, such as rules:score, not {name!r}.")
    if folder not in sys.path:
        sys.path.insert(0, folder)
    return module, attribute
