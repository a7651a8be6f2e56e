"""Classes and functions that a config names."""

from __future__ import annotations

import difflib
import inspect
import os
import pkgutil
import sys
from collections.abc import Callable, Mapping
from typing import Any

from torchbucket._errors import ConfigError, Error


def find(key: str, name: str, built_in: Mapping[str, Any]) -> Callable[..., Any]:
    """A built-in name, in any case, or else "package.module:name"."""
    by_name = {_plain(known): known for known in built_in}
    if _plain(name) in by_name:
        return built_in[by_name[_plain(name)]]  # type: ignore[no-any-return]
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # the user's own modules, as with `python script.py`
    try:
        found = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError) as error:
        close = difflib.get_close_matches(_plain(name), by_name, n=1)
        hint = "write it as package.module:name"
        if close:
            hint = f"did you mean {by_name[close[0]]!r}?"
        elif isinstance(error, ModuleNotFoundError) and ":" in name:
            hint = f"pip install {str(error.name).partition('.')[0]}, or check its spelling"
        elif key == "model.name":
            hint += ", such as torchvision.models:resnet18"
        raise ConfigError(f"{key}: cannot import {name!r} ({error}); {hint}") from error
    if not callable(found):
        raise ConfigError(f"{key}: {name!r} is not a class or a function")
    return found  # type: ignore[no-any-return]


def classes_in(module: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(module).items() if isinstance(value, type)}


def taken_by(function: Callable[..., Any], offered: Mapping[str, Any]) -> dict[str, Any]:
    """Those of the offered arguments that `function` has by name."""
    parameters = inspect.signature(function).parameters
    return {name: value for name, value in offered.items() if name in parameters}


def call(key: str, function: Callable[..., Any], /, *first: Any, **arguments: Any) -> Any:
    try:
        return function(*first, **arguments)
    except Error:
        raise
    except (TypeError, ValueError) as error:
        name = getattr(function, "__name__", "it")
        raise ConfigError(f"{key}: cannot build {name}: {error}") from error


def _plain(name: str) -> str:
    return name.lower().replace("-", "").replace("_", "")
