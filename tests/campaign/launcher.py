"""Runs the seeds that it is sent, each in a fork, so that imports and the store start once."""

import contextlib
import ctypes
import faulthandler
import gc
import json
import os
import select
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

import torch

from campaign.case import GOOD, run_case
from campaign.troubles import NoSmallDiskError, children_of
from support import KEYS
from torchbucket.testing import Server

LIMIT_S = 300
_ADOPT_ORPHANS = 36  # PR_SET_CHILD_SUBREAPER


def launch(seed, server, folder):
    """The seed's outcome, and all that it printed."""
    folder.mkdir()
    own = set(children_of(os.getpid()))
    if not (pid := os.fork()):
        as_case(seed, server, folder)
    ended = os.pidfd_open(pid)
    has_ended = select.select([ended], [], [], LIMIT_S)[0]
    os.close(ended)
    result = folder / "outcome"
    outcome = result.read_text() if result.exists() else "failed" if has_ended else "hung"
    # A DataLoader's worker looks for its parent every 5 s.
    if left := still_running(own, 15 if has_ended else 0):
        outcome = "left running" if has_ended else outcome
        for each in descendants(left):
            with contextlib.suppress(ProcessLookupError):
                os.kill(each, signal.SIGUSR1)
        time.sleep(1)
    while left:
        for each in left:
            os.kill(each, signal.SIGKILL)
        left = still_running(own, 0.1)
    log = (folder / "log").read_text(errors="replace")
    shutil.rmtree(folder)
    return outcome, log


def as_case(seed, server, folder):
    os.dup2(log := os.open(folder / "log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(log, 2)
    os.chdir(folder)
    faulthandler.register(signal.SIGUSR1)
    try:
        (folder / "outcome").write_text(run_case(seed, server, folder))
    except NoSmallDiskError:
        (folder / "outcome").write_text("skipped")
    except BaseException:
        traceback.print_exc()
    sys.stdout.flush()
    os._exit(0)


def descendants(pids):
    return [each for pid in pids for each in (pid, *descendants(children_of(pid)))]


def still_running(own, patience_s):
    deadline = time.monotonic() + patience_s
    while True:
        for pid in set(children_of(os.getpid())) - own:
            os.waitpid(pid, os.WNOHANG)
        left = set(children_of(os.getpid())) - own
        if not left or time.monotonic() >= deadline:
            return left
        time.sleep(0.01)


def main(folder):
    ctypes.CDLL(None).prctl(_ADOPT_ORPHANS, 1)
    torch.set_num_threads(1)
    torch.optim.Adam([torch.zeros(1)])  # which imports much
    gc.freeze()
    server = Server()
    for seed in map(int, sys.stdin):
        outcome, log = launch(seed, server, folder / str(seed))
        print(json.dumps([outcome, log]), flush=True)
        if outcome not in GOOD or server.uploads():
            server.close()
            server = Server()
        server.set_credentials(KEYS.access_key_id, KEYS.secret_access_key)
        server.configure(public=False)
        for key in server.keys():
            server.delete(key)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
