"""A digest of what a piece of Python computes, as far as can be told without running it.

Users' functions and classes count with their code and all that it refers to. Installed libraries
count with their names and versions. When in doubt, two things differ: that costs a refill, where
the other mistake would serve wrong samples.

torchbucket itself counts the same in every release, so that an upgrade refills no cache. A change
to what one of its transforms returns must therefore change that transform's key by other means.
"""

from __future__ import annotations

import dis
import enum
import functools
import hashlib
import importlib.metadata
import io
import itertools
import logging
import os
import re
import site
import sys
import sysconfig
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from torchbucket._util.tensor_bytes import bytes_of, values_of

_PLAIN = (type(None), bool, int, float, complex, bytes, range, slice, type(...))
_IRRELEVANT = (logging.Logger, type(threading.Lock()), type(threading.RLock()))
_LIBRARY_FOLDERS = tuple(
    os.path.join(folder, "")
    for folder in (
        *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
        *site.getsitepackages(),
        site.getusersitepackages(),
    )
)

_OURSELVES = "torchbucket 0.1.0"
# Stored keys hold the modules that these names were first in. They stay, wherever the code moves.
_FIRST_MODULES = {
    name: f"torchbucket.{module}"
    for module, names in {
        "_errors": "AccessError ChangedError ConfigError CopyError DataError Error NotFoundError "
        "SampleError StoreError UnavailableError",
        "_counters": "Counters counters",
        "checkpoint._checkpoints": "Checkpoint Checkpoints",
        "checkpoint._dcp": "StorageReader StorageWriter",
        "checkpoint._files": "load save",
        "compat.LMDataset": "LMDataset",
        "data._loader": "Loader",
        "data._stream": "ObjectStream",
        "data.cache._dataset": "CachedDataset",
        "job._prepare": "Job prepare",
        "recipes._deployed": "DeployedModel load_model",
        "train._check": "CheckReport",
        "train._executor": "Executor",
        "train._task": "Callback Task",
        "compat._connectors": "MapObjects _LateFailures _Objects identity",
        "compat.bostorchconnector": "BosCheckpoint BosClientConfig BosIterableDataset "
        "BosMapDataset BosReader BosWriter",
        "compat.s3torchconnector": "S3Checkpoint S3ClientConfig S3IterableDataset S3MapDataset "
        "S3Reader S3Writer",
        "data._dataset": "ObjectDataset",
        "data._item": "Item",
        "data._read_ahead": "Concatenation ReadTogether prefetch",
        "storage._config": "Credentials StoreConfig",
        "storage._copy": "CopyResult copy",
        "storage._open": "open",
    }.items()
    for name in names.split()
}

# Returns what should stand for a value, or NotImplemented. It gets the attribute's name, if any.
Substitute = Callable[[Any, str], Any]


def digest_of(
    value: Any, substitute: Substitute | None = None, unseen: set[str] | None = None
) -> str:
    """Digest `value`, and add to `unseen` the types of objects whose state cannot be read."""
    digest, seen = hashlib.sha256(), dict[int, tuple[int, Any]]()
    # A stack of our own, since object graphs can be deeper than Python's.
    stack: list[tuple[Iterator[Any], str]] = [(iter([value]), "")]
    while stack:
        value = next(stack[-1][0], stack)
        if value is stack:
            stack.pop()
            digest.update(b")")
            continue
        name, value = value if type(value) is _Attribute else (stack[-1][1], value)
        if substitute and (other := substitute(value, name)) is not NotImplemented:
            value = other
        if type(value) is _Unseen:
            if unseen is not None:
                unseen.add(value)
            continue
        if type(value) is str or type(value) in _PLAIN:
            digest.update(f"{name}={value!r},".encode("utf-8", "backslashreplace"))
        elif type(value) is memoryview:
            digest.update(value)
        elif id(value) in seen:
            digest.update(f"{name}=#{seen[id(value)][0]},".encode())
        else:
            if not isinstance(value, tuple | frozenset):  # whose identity is an accident
                seen[id(value)] = len(seen), value
            digest.update(f"{name}={type(value).__name__}(".encode())
            stack.append((_parts(value), name if type(value) in (list, tuple, dict) else ""))
    return digest.hexdigest()


def short_digest(*parts: object) -> bytes:
    """A 16-byte digest of values whose `repr` says all about them."""
    return hashlib.blake2b(repr(parts).encode(), digest_size=16).digest()


class _Attribute(tuple[str, Any]):
    pass


class _Unseen(str):
    pass


def _attributes(values: dict[str, Any]) -> Iterator[_Attribute]:
    return (_Attribute((str(name), values[name])) for name in sorted(values, key=str))


def _parts(value: Any) -> Iterator[Any]:
    if type(value) in (list, tuple):
        yield from value
    elif type(value) is dict:
        for pair in value.items():
            yield from pair
    elif isinstance(value, set | frozenset):
        yield from sorted(digest_of(member) for member in value)
    elif isinstance(value, torch.Tensor) and value.layout is torch.strided:
        plain = values_of(value.dequantize() if value.is_quantized else value)
        yield from (str(value.dtype), tuple(value.shape), bytes_of(plain).numpy().data)
    elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (str(value.dtype), value.shape)
        yield memoryview(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    elif isinstance(value, types.ModuleType):
        yield _library(value.__name__) or value.__name__
        if _is_users_module(value):  # handed around, so anything could be taken from it
            yield from _attributes({k: v for k, v in vars(value).items() if k[:2] != "__"})
    elif isinstance(value, types.FunctionType):
        yield from _function_parts(value)
    elif isinstance(value, types.CodeType):
        yield from (value.co_code, value.co_consts, value.co_names)
    elif isinstance(value, type):
        yield from _class_parts(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, staticmethod | classmethod):
        yield value.__func__
    elif isinstance(value, property):
        yield value.fget
    elif isinstance(value, enum.Enum):
        yield from (value.name, value.value)
    elif isinstance(value, io.BytesIO | io.StringIO) and not value.closed:
        yield value.getvalue()
    elif isinstance(value, io.IOBase):
        if not value.closed and value.readable():  # one that is only written to is a log
            path = getattr(value, "name", None)
            yield os.path.abspath(path) if isinstance(path, str) else _Unseen(type(value).__name__)
    elif not isinstance(value, _IRRELEVANT):
        yield from _object_parts(value)


def _object_parts(value: Any) -> Iterator[Any]:
    yield type(value)
    if hasattr(type(value), "cache_info") and hasattr(value, "__wrapped__"):
        yield value.__wrapped__  # an lru_cache
        return
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # a handle or the like, which pickle refuses in many ways
        state = getattr(value, "__dict__", None)
        yield from _attributes(state) if state else [_Unseen(type(value).__name__)]
        return
    if isinstance(reduced, str):
        yield reduced
        return
    _, arguments, state, members, pairs = (*reduced, None, None, None)[:5]
    yield arguments
    yield from _attributes(state) if type(state) is dict else [state]
    yield from (*(members or ()), *(pairs or ()))


def _function_parts(function: types.FunctionType) -> Iterator[Any]:
    code = function.__code__
    captured = []
    for cell in function.__closure__ or ():
        try:
            captured.append(cell.cell_contents)
        except ValueError:
            captured.append(None)  # not assigned yet
    # By its globals, not `__module__`, which a decorator copies from what it wraps.
    if library := _library(function.__globals__.get("__name__", "")):
        yield from (library, _module_of(function), code.co_name)
        # Only what it was made from by the user counts, not the library's own state.
        yield [v for v in captured if type(v) in (str, tuple, *_PLAIN) or callable(v)]
        return
    yield from (code, function.__defaults__, function.__kwdefaults__)
    instructions = list(_instructions(code))
    loaded = {i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used = {name: function.__globals__[name] for name in loaded if name in function.__globals__}
    handed_on = {
        first.argval
        for first, second in itertools.pairwise(instructions)
        if first.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
        and second.opname not in ("LOAD_ATTR", "LOAD_METHOD", "EXTENDED_ARG")
    }

    def attributes(values: dict[str, Any]) -> Iterator[_Attribute]:
        only_named = (k for k, v in values.items() if _is_users_module(v) and k not in handed_on)
        return _attributes(values | {name: values[name].__name__ for name in only_named})

    yield from attributes(dict(zip(code.co_freevars, captured, strict=True)))
    yield from attributes(used)
    # Of the user's own modules, follow what the code could be taking from them.
    names = {i.argval for i in instructions if i.opcode in dis.hasname}
    modules = [
        value for value in [*captured, *map(used.get, sorted(used))] if _is_users_module(value)
    ]
    for module in modules:
        members = {name: value for name, value in sorted(vars(module).items()) if name in names}
        yield from attributes(members)
        modules += [m for m in members.values() if _is_users_module(m) and m not in modules]


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _class_parts(kind: type) -> Iterator[Any]:
    yield kind.__qualname__
    if library := _library(kind.__module__):
        yield from (library, _module_of(kind))
        return
    yield kind.__bases__
    # Python adds other special names as it goes, such as `__slotnames__` on the first pickling.
    members = {
        name: value
        for name, value in vars(kind).items()
        if isinstance(value, types.FunctionType) or not name.startswith(("__", "_abc_"))
    }
    yield from _attributes(members)


def _module_of(value: Any) -> Any:
    if _library(value.__module__) != _OURSELVES:
        return value.__module__
    return _FIRST_MODULES.get(value.__qualname__.partition(".")[0], "torchbucket")


def _is_users_module(value: Any) -> bool:
    return isinstance(value, types.ModuleType) and not _library(value.__name__)


def _library(module_name: str | None) -> str:
    """The name and version of the installed package with that module, or "" for users' code."""
    package = (module_name or "").partition(".")[0]
    module = sys.modules.get(package)
    if package in ("__main__", "__mp_main__") or module is None:
        return ""
    if package == "torchbucket":
        return _OURSELVES
    path = getattr(module, "__file__", None) or next(iter(getattr(module, "__path__", ())), "")
    if package in sys.stdlib_module_names or _is_installed(package, path):
        return f"{package} {getattr(module, '__version__', None) or _installed_version(package)}"
    return ""


@functools.cache
def _is_installed(package: str, path: str) -> bool:
    """Also in another folder on the path, as after `pip install --target`.

    The user's own modules may lie there too, so an installer's record must name the package.
    """
    if path.startswith(_LIBRARY_FOLDERS):
        return True
    folder = os.path.dirname(path.removesuffix(f"{os.sep}__init__.py"))
    records = (each.read_text("RECORD") for each in importlib.metadata.distributions(path=[folder]))
    entry = re.compile(rf"^{re.escape(package)}[/.]", re.MULTILINE)
    return any(entry.search(record or "") for record in records)


@functools.cache
def _installed_version(package: str) -> str:
    if package in sys.stdlib_module_names:
        return ""
    names = importlib.metadata.packages_distributions().get(package, [])
    return " ".join(sorted(set(map(importlib.metadata.version, names))))
