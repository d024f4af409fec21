"""Importing a module with its large libraries quickly, at the start of one of our own processes."""

import atexit
import gc
import sys
from importlib import import_module
from types import ModuleType


def import_without_gc(module: str) -> ModuleType:
    """The garbage collector would keep scanning the libraries' objects, for most of a second in each full pass."""
    name = f"lightning_fer.{module}"
    if name not in sys.modules:
        gc.disable()
        import_module(name)
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or torch's bindings report the frozen objects as leaks
    return sys.modules[name]
