"""Imports the large libraries quickly. Needs no torch."""

import gc
import importlib
import sys


def preload(*modules: str) -> None:
    """Imports modules with the garbage collector off, and hides what exists by then from later collections.

    Importing torch makes objects that live for ever, and scanning them again and again takes a tenth of its time.
    """
    if all(name in sys.modules for name in modules):
        return
    automatic = gc.isenabled()
    gc.disable()
    try:
        for name in modules:
            importlib.import_module(name)
        gc.freeze()
    finally:
        if automatic:
            gc.enable()
