"""Which imports become ours under `torchbucket run`; `_startup/sitecustomize.py` asks here.

A redirected name is an empty module that looks its attributes up in ours, so nothing is loaded
twice. The parts of a package that we do not replace stay the installed ones.
"""

from __future__ import annotations

import importlib
import importlib.abc
import importlib.util
import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# With all that is below them, since scripts import from the modules where the classes are defined.
_REPLACED = (
    "LMDataset",
    "bostorchconnector.dcp",
    "bostorchconnector.lightning",
    "bostorchconnector",
    "c2net.context",
    "moxing.file",
    "openi.context",
    "s3torchconnector.dcp",
    "s3torchconnector.lightning",
    "s3torchconnector",
)
_STARTUP = os.path.join(os.path.dirname(__file__), "_startup")

_lock = threading.RLock()
_real_moxing: list[ModuleType | None] = []  # None while it is being imported


def variables() -> dict[str, str]:
    """With these, a process and all that it starts are redirected."""
    return {"PYTHONPATH": os.pathsep.join(filter(None, [_STARTUP, os.environ.get("PYTHONPATH")]))}


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    top = name.partition(".")[0]
    if top == "moxing" and _real_moxing == [None]:
        return None
    if name == top:
        is_own = _is_the_users_own(PathFinder.find_spec(top))
    else:
        is_own = _is_the_users_own(getattr(sys.modules.get(top), "__spec__", None))
    if is_own:
        return None
    ours = next((each for each in _REPLACED if f"{name}.".startswith(f"{each}.")), None)
    if name == "moxing" or (not ours and name == top and not _find_installed(name)):
        ours = name
    if ours:
        return ModuleSpec(name, _Front(f"torchbucket.compat.{ours}"), is_package=True)
    if top == "moxing" and (real := _import_real_moxing()):
        # Such as moxing.tensorflow, which may have come with the package just now.
        if name in sys.modules:
            return ModuleSpec(name, _Front(sys.modules.pop(name)), is_package=True)
        return PathFinder.find_spec(name, path or real.__path__)
    return None


class _Front(importlib.abc.Loader):
    def __init__(self, target: str | ModuleType) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        if not isinstance(self._target, str):
            sys.modules[module.__name__] = self._target
            return
        ours = importlib.import_module(self._target)

        def look_up(name: str) -> Any:
            if f"{module.__name__}.{name}" in _REPLACED:
                return importlib.import_module(f"{module.__name__}.{name}")
            is_unknown = not name.startswith("_") and not hasattr(ours, name)
            if (
                module.__name__.startswith("moxing")
                and is_unknown
                and (real := _import_real_moxing())
            ):
                return getattr(real.file if module.__name__ != "moxing" else real, name)
            return getattr(ours, name)

        vars(module).update(
            __getattr__=look_up, __dir__=ours.__dir__, __torchbucket__=_import_real_moxing
        )


def _find_installed(name: str) -> ModuleSpec | None:
    spec = PathFinder.find_spec(name)
    return spec if spec and spec.origin else None  # a bare folder of that name is none


def _is_the_users_own(spec: ModuleSpec | None) -> bool:
    """A module of the project may have been edited, or be something else altogether."""
    if not spec or not spec.origin or not sys.path:
        return False
    if spec.name == "LMDataset":  # one file, which people copy anywhere
        return "-packages" not in spec.origin
    folder = os.path.dirname(spec.origin)
    if spec.submodule_search_locations is not None:
        folder = os.path.dirname(folder)
    return os.path.realpath(folder) == os.path.realpath(sys.path[0])


def _import_real_moxing() -> ModuleType | None:
    """Its modules import each other by name, so ours step aside meanwhile."""
    with _lock:
        if not _real_moxing and _find_installed("moxing"):
            names = [name for name in sys.modules if name.partition(".")[0] == "moxing"]
            ours = {name: sys.modules.pop(name) for name in names}
            _real_moxing.append(None)
            try:
                _real_moxing[0] = importlib.import_module("moxing")
            except BaseException:
                _real_moxing.clear()
                raise
            finally:
                sys.modules.update(ours)
        return _real_moxing[0] if _real_moxing else None
