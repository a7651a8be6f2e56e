"""Which job may write to a folder of checkpoints. The format is in docs/formats.md.

`owner.json` names the job. A job writes it to take over, and reads it before each change. That
needs no conditional write, and no lock that a killed job would leave behind. A job is a process;
of several ranks, rank 0 speaks for all.

    this job has                      the file names                a save
    not loaded or saved               another job                   takes over
    loaded, and not saved             a job that began before that  takes over
    loaded, and not saved             a job that began since        stops
    saved                             another job                   stops
    anything                          this job, or is missing       goes on
"""

from __future__ import annotations

import contextlib
import json
import os
import secrets
import socket
import time
from dataclasses import dataclass
from typing import NamedTuple

from torchbucket._errors import AccessError, DataError, NotFoundError
from torchbucket.checkpoint._folder import CheckpointFolder
from torchbucket.storage import RemoteStore, run

VERSION = 1
_FORMAT = "torchbucket.owner"
_NAME = "owner.json"
_LARGEST = 1 << 16
_SAME_CLOCK_S = 2  # a store tells its time in whole seconds


class TakenOverError(DataError):
    """A later job writes to this output."""


class Owner(NamedTuple):
    job: str
    began_s: float
    process: str  # for messages


@dataclass
class Claim:
    """This process's hold on one folder, which its `Checkpoints` objects share."""

    loaded_s: float | None = None
    owner_at_load: Owner | None = None
    is_held: bool = False

    def hold(self, folder: CheckpointFolder) -> None:
        """Call this before a change to the folder. The first time, it takes over.

        Raises:
            TakenOverError: A later job has taken over.
        """
        owner = _read(folder)
        if owner and owner.job == _jobs.get(_place(folder)):
            self.is_held = True
        elif owner and (self.is_held or self._is_later(owner)):
            raise TakenOverError(
                f"a later job ({owner.process}) has taken over {folder.uri}, so this one stops "
                "and changes nothing there. Give each job an output of its own. To go on from "
                "that job's checkpoints, start again, or make a new Checkpoints and call its load()"
            )
        else:
            self.take(folder)

    def take(self, folder: CheckpointFolder) -> None:
        process = f"process {os.getpid()} on {socket.gethostname()}"
        job = _jobs.setdefault(_place(folder), secrets.token_hex(16))
        owner = Owner(job, self.loaded_s or _now(folder), process)
        document = {"format": _FORMAT, "version": VERSION, **owner._asdict()}
        run(folder.store.put, folder.prefix + _NAME, json.dumps(document, indent=1).encode())
        self.is_held = True

    def _is_later(self, owner: Owner) -> bool:
        """Clocks decide only between jobs that overlap, so none can hold up a restart."""
        if self.loaded_s is None or owner == self.owner_at_load:
            return False
        return owner.began_s > self.loaded_s


_claims: dict[tuple[str, str | None], Claim] = {}
# By folder, so that a forked child is part of the job only where its parent has saved.
_jobs: dict[tuple[str, str | None], str] = {}


def claim_on(folder: CheckpointFolder) -> Claim:
    return _claims.setdefault(_place(folder), Claim())


def note_load(folder: CheckpointFolder) -> None:
    """Unless this process holds the folder, a job that saves later has begun now."""
    with contextlib.suppress(DataError):  # a reader has no need to understand the file
        owner = _read(folder)
        if not owner or owner.job != _jobs.get(_place(folder)):
            _claims[_place(folder)] = Claim(_now(folder), owner)


def _now(folder: CheckpointFolder) -> float:
    """By the store's clock, which all jobs share, if this machine's is off."""
    ahead_s = 0.0
    if isinstance(folder.store, RemoteStore):
        ahead_s = run(folder.store.client.clock_skew, folder.prefix + _NAME) or 0
    return time.time() - (ahead_s if abs(ahead_s) > _SAME_CLOCK_S else 0)


def _place(folder: CheckpointFolder) -> tuple[str, str | None]:
    return folder.uri, folder.store.config.endpoint


def _read(folder: CheckpointFolder) -> Owner | None:
    try:
        _, data = run(folder.store.get, folder.prefix + _NAME, _LARGEST)
    except (NotFoundError, AccessError):  # keys that may only write must still save
        return None
    try:
        document = json.loads(data or b"")
        if document["version"] <= VERSION:
            return Owner(document["job"], float(document["began_s"]), str(document["process"]))
    except (ValueError, KeyError, TypeError, RecursionError):
        return None
    raise DataError(f"{folder.uri}{_NAME} has version {document['version']}; upgrade torchbucket")
