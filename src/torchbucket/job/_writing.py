"""Telling a finished file from one that is being written, or was left half written."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import re
import zipfile

_LOG = re.compile(r"\.(log|txt|out|err|csv|tsv|jsonl)$|tfevents|(^|/)log[^/.]*$", re.IGNORECASE)
_CHECKPOINT = re.compile(
    r"ckpt|checkpoint|\.(pt|pth|safetensors|bin|pkl|h5|pdparams|pdopt|onnx|tar)$", re.IGNORECASE
)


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


def is_whole_zip(path: str) -> bool | None:
    """torch.save's and NumPy's files are zips, whose end shows. None for any other file."""
    try:
        with open(path, "rb") as file:
            return zipfile.is_zipfile(file) if file.read(4) == b"PK\3\4" else None
    except OSError:
        return None  # the upload will say what is wrong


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
