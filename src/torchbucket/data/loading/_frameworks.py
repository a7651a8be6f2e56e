"""Frameworks that would mishandle our loaders unless they are told about them."""

import importlib
import sys


def adapt_frameworks() -> None:
    """Called when a loader or a stream is made. It imports no framework that is not loaded."""
    if "accelerate.accelerator" in sys.modules:
        importlib.import_module("torchbucket.integrations.accelerate")
