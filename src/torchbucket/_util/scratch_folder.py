"""Temporary folders for large files, which even a killed job does not leave behind for long."""

from __future__ import annotations

import atexit
import contextlib
import fcntl
import os
import shutil
import tempfile
from pathlib import Path

from torchbucket._util.private_folder import private_folder

_LOCK = ".lock"


def scratch_folder() -> str:
    """A new one, which is removed at exit. Those of killed processes are removed now."""
    (root := Path(private_folder(), "scratch")).mkdir(exist_ok=True)
    with open(root / _LOCK, "w") as turn:
        fcntl.flock(turn, fcntl.LOCK_EX)  # so that none is seen before it is locked
        for lock in root.glob(f"*/{_LOCK}"):
            with contextlib.suppress(OSError), open(lock, "w") as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                shutil.rmtree(lock.parent)
        own = tempfile.mkdtemp(dir=root)
        held = os.open(os.path.join(own, _LOCK), os.O_WRONLY | os.O_CREAT)  # until the process ends
        fcntl.flock(held, fcntl.LOCK_EX)
    atexit.register(_remove, own, os.getpid())
    os.mkdir(files := os.path.join(own, "files"))
    return files


def _remove(folder: str, pid: int) -> None:
    if os.getpid() == pid:
        shutil.rmtree(folder, ignore_errors=True)
