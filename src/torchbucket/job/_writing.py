"""Telling a finished file from one that is being written, or was left half written."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import pickle
import re
import zipfile
from typing import Any

from torchbucket._util.archive_formats import DAMAGE

_LOG = re.compile(r"\.(log|txt|out|err|csv|tsv|jsonl)$|tfevents|(^|/)log[^/.]*$", re.IGNORECASE)
_CHECKPOINT = re.compile(
    r"ckpt|checkpoint|\.(pt|pth|safetensors|bin|pkl|h5|pdparams|pdopt|onnx|tar)$", re.IGNORECASE
)
_LARGEST_PICKLE = 32 << 20
_END_OF_A_SAVE = {"version", "byteorder", ".data/serialization_id"}


def open_for_writing(folder: str, *, only_own: bool = False) -> dict[str, set[int]]:
    """By name in `folder`, the processes that have a file open to write. Needs Linux's /proc."""
    root = os.path.join(os.path.realpath(folder), "")
    writers: dict[str, set[int]] = {}
    for pid in [str(os.getpid())] if only_own else filter(str.isdecimal, _listing("/proc")):
        for descriptor in _listing(f"/proc/{pid}/fd"):
            link = f"/proc/{pid}/fd/{descriptor}"
            with contextlib.suppress(OSError):  # closed meanwhile
                path = os.readlink(link)
                if path.startswith(root) and os.lstat(link).st_mode & 0o200:
                    writers.setdefault(path[len(root) :], set()).add(int(pid))
    return writers


def is_log(name: str) -> bool:
    """Such a file stays open for hours, and any beginning of it is of use."""
    return bool(_LOG.search(name))


def is_checkpoint(name: str) -> bool:
    return bool(_CHECKPOINT.search(name)) and not is_log(name)


def is_whole(path: str) -> bool | None:
    """What the content proves, whoever wrote it and however that ended. None: nothing.

    A zip needs its end. An exception lets a writer add the end all the same, so only a file of
    `torch.save` can be shown to be whole: it names the members that it needs.
    """
    with contextlib.suppress(OSError, *DAMAGE), open(path, "rb") as file:
        if file.read(4) == b"PK\3\4":
            return zipfile.is_zipfile(file) and _has_all_tensors(zipfile.ZipFile(file))
    return None  # if it cannot be read, the upload will say why


def _has_all_tensors(archive: zipfile.ZipFile) -> bool | None:
    members = {entry.filename.partition("/")[2]: entry for entry in archive.infolist()}
    index = members.get("data.pkl")
    if "version" in members and members.keys() <= _END_OF_A_SAVE:  # pickling has failed
        return False
    if "version" not in members or not index or index.file_size > _LARGEST_PICKLE:
        return None
    reader = _StorageKeys(io.BytesIO(archive.read(index)))
    try:
        reader.load()
    except Exception:  # a stand-in does not do for every class
        return None
    return all(f"data/{key}" in members for key in reader.keys)


class _StorageKeys(pickle.Unpickler):
    """Imports and runs nothing that the pickle names."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.keys: set[str] = set()

    def find_class(self, module: str, name: str) -> Any:
        return _StandIn

    def persistent_load(self, reference: Any) -> None:
        self.keys.add(reference[2])


class _StandIn:
    def __init__(self, *args: object, **kwargs: object) -> None:
        """Takes whatever the real class would."""

    __call__ = __setstate__ = __setitem__ = append = extend = __init__


def flush_own_files() -> None:
    """Python closes forgotten files only after the exit handlers have run."""
    for value in gc.get_objects():
        if type(value) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom):
            with contextlib.suppress(OSError, ValueError, RuntimeError):
                value.flush()


def _listing(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except OSError:
        return []
