"""Every Python that a job starts begins with this, which starts `_file_tracker.py` in it.

That Python may be old, or lack torchbucket.
"""

import importlib.machinery
import importlib.util
import os
import sys

_HERE = os.path.dirname(os.path.realpath(__file__))


def _load(spec):  # type: ignore[no-untyped-def]
    if spec and spec.loader:
        sys.modules[spec.name] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


def _start() -> None:
    name = "torchbucket.job._file_tracker"
    path = os.path.join(os.path.dirname(_HERE), "_file_tracker.py")
    if hasattr(sys, "_current_exceptions") and name not in sys.modules:
        _load(importlib.util.spec_from_file_location(name, path))  # type: ignore[no-untyped-call]
        sys.modules[name].start_as_told()


def _run_hidden_sitecustomize() -> None:
    folders = [os.path.realpath(folder) for folder in sys.path]
    later = [folder for folder in folders[folders.index(_HERE) :] if folder != _HERE]
    _load(importlib.machinery.PathFinder.find_spec("sitecustomize", later))  # type: ignore[no-untyped-call]


_start()
_run_hidden_sitecustomize()
