"""Under `torchbucket run`, every Python starts with this: the replaced imports become ours.

It may be loaded by a Python that is old, or lacks torchbucket, and then it changes nothing.
"""

import importlib
import importlib.machinery
import importlib.util
import os
import sys

_TOP_NAMES = ("LMDataset", "bostorchconnector", "c2net", "moxing", "openi", "s3torchconnector")


class _Finder:
    """Imports nothing of torchbucket until one of those names is asked for."""

    def find_spec(self, name, path=None, target=None):  # type: ignore[no-untyped-def]
        if name.partition(".")[0] in _TOP_NAMES and importlib.util.find_spec("torchbucket"):
            return importlib.import_module("torchbucket.compat._redirect").find_spec(name, path)
        return None


def _run_hidden_sitecustomize() -> None:
    here = os.path.dirname(os.path.realpath(__file__))
    folders = [os.path.realpath(folder) for folder in sys.path]
    # An earlier one has called this one, and would be run again.
    later = [folder for folder in folders[folders.index(here) :] if folder != here]
    spec = importlib.machinery.PathFinder.find_spec("sitecustomize", later)
    if spec and spec.loader:
        sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)


sys.meta_path.insert(0, _Finder())
_run_hidden_sitecustomize()
