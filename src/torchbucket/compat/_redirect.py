"""Which imports become ours under `torchbucket run`; `_startup/sitecustomize.py` asks here.

A redirected name is an empty module that looks its attributes up in ours, so nothing is loaded
twice. The parts of a package that we do not replace stay the installed ones.
"""

from __future__ import annotations

import importlib
import importlib.abc
import os
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any

# Each of our modules, with those below it in the original, from which scripts import too.
_REPLACED = {
    "LMDataset": "",
    "bostorchconnector": "bos_checkpoint bos_iterable_dataset bos_map_dataset bos_reader "
    "bos_writer bosreader _bos_client _bos_client.bos_client_config",
    "bostorchconnector.dcp": "bos_file_system bos_prefix_strategy",
    "bostorchconnector.lightning": "bos_lightning_checkpoint",
    "c2net.context": "context download moxing_env_check moxing_helper upload",
    "moxing": "framework",
    "moxing.file": "",
    "openi.context": "context download upload",
    "s3torchconnector": "s3checkpoint s3iterable_dataset s3map_dataset s3reader s3writer "
    "_s3client _s3client.s3client_config",
    "s3torchconnector.dcp": "s3_file_system s3_prefix_strategy",
    "s3torchconnector.lightning": "s3_lightning_checkpoint",
}
_OURS = {
    **{name: name for name in _REPLACED},
    **{f"{name}.{inner}": name for name in _REPLACED for inner in _REPLACED[name].split()},
    "moxing.framework.file": "moxing.file",
}
_STARTUP = os.path.join(os.path.dirname(__file__), "_startup")

_lock = threading.RLock()
_real_moxing: dict[str, ModuleType | None] = {}  # its modules; None while it is being imported


def redirect_variables(*, redirect: bool) -> dict[str, str]:
    """For a process and all that it starts."""
    folders = [f for f in os.environ.get("PYTHONPATH", "").split(os.pathsep) if f != _STARTUP]
    return {"PYTHONPATH": os.pathsep.join([_STARTUP] * redirect + folders * any(folders))}


def find_spec(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    top = name.partition(".")[0]
    if top == "moxing" and _real_moxing == {top: None}:
        return None
    found = PathFinder.find_spec(name, path)
    package = found if name == top else getattr(sys.modules.get(top), "__spec__", None)
    if _is_the_users_own(package) or _is_the_users_own(found):
        return None
    is_missing = not (found and found.origin)  # a bare folder of that name is no package
    if ours := _OURS.get(name, name if name == top and is_missing else ""):
        spec = ModuleSpec(name, _Alias(f"torchbucket.compat.{ours}"), is_package=True)
        if found and is_missing:
            spec.submodule_search_locations = list(found.submodule_search_locations or ())
        return spec
    if top == "moxing" and not found and (real := _import_real_moxing()):
        if name in sys.modules:  # such as moxing.tensorflow, which came with the package just now
            return ModuleSpec(name, _Loaded(sys.modules.pop(name)), is_package=True)
        return PathFinder.find_spec(name, [os.path.join(real.__path__[0], *name.split(".")[1:-1])])
    return None


class _Alias(importlib.abc.Loader):
    def __init__(self, target: str) -> None:
        self._target = target

    def exec_module(self, module: ModuleType) -> None:
        ours, own_name = importlib.import_module(self._target), module.__name__

        def look_up(name: str) -> Any:
            if f"{own_name}.{name}" in _OURS:
                return importlib.import_module(f"{own_name}.{name}")
            is_public = name == "__version__" or not name.startswith("__")
            may_be_real = own_name.startswith("moxing") and is_public and not hasattr(ours, name)
            if may_be_real and (real := _import_real_moxing()):
                is_file = own_name.endswith(".file")
                return getattr(real.file if is_file else _real_moxing.get(own_name), name)
            return getattr(ours, name)

        vars(module).update(
            __getattr__=look_up, __dir__=ours.__dir__, __torchbucket__=_import_real_moxing
        )


class _Loaded(importlib.abc.Loader):
    def __init__(self, module: ModuleType) -> None:
        self._module = module

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = self._module


def _is_the_users_own(spec: ModuleSpec | None) -> bool:
    """A module of the project may have been edited, or be something else altogether."""
    if not spec or not spec.origin or "-packages" in spec.origin:
        return False
    depth = spec.name.count(".") + 1 + (spec.submodule_search_locations is not None)
    folder = os.path.realpath(os.path.join(spec.origin, *[os.pardir] * depth))
    # Platforms put their own packages on PYTHONPATH; people also put their project there.
    listed = map(os.path.realpath, os.environ.get("PYTHONPATH", "").split(os.pathsep))
    project = os.getcwd(), os.path.dirname(os.path.realpath(sys.argv[0]))
    return spec.name == "LMDataset" or folder in project or folder not in listed


def _import_real_moxing() -> ModuleType | None:
    """Its modules import each other by name, so ours step aside meanwhile."""

    def take_out() -> dict[str, ModuleType]:
        names = [name for name in _OURS if name.startswith("moxing") and name in sys.modules]
        return {name: sys.modules.pop(name) for name in names}

    with _lock:
        if not _real_moxing and (spec := PathFinder.find_spec("moxing")) and spec.origin:
            ours, _real_moxing["moxing"] = take_out(), None
            try:
                importlib.import_module("moxing")
                _real_moxing.update(take_out())
            except BaseException:
                _real_moxing.clear()
                raise
            finally:
                sys.modules.update(ours)
        return _real_moxing.get("moxing")
