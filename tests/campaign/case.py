"""One seed of the fault campaign: a job under trouble, and then the same job again in peace.

Each job is a process of its own, so that it can be killed. This one directs the troubles.
"""

import contextlib
import gc
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
import traceback
from random import Random

import torchbucket as tb
from campaign.troubles import (
    MAY_STOP_A_JOB,
    SCHEMES,
    SIGNALS,
    STANDING,
    TROUBLES,
    World,
    mount_small_disk,
)
from campaign.workloads import IN_FRAMEWORKS, WORKLOADS
from support import KEYS

# In this many seeds each workload meets each trouble, since the two counts share no factor.
ROUND = len(WORKLOADS) * len(TROUBLES)

GOOD = ("finished", "error", "signal", "untouched")  # the last if no trouble has struck


def plan(seed):
    """The workload and its troubles. Beyond the first round, up to two others come on top."""
    workload = list(WORKLOADS)[seed % len(WORKLOADS)]
    trouble = list(TROUBLES)[seed % len(TROUBLES)]
    others = [name for name in TROUBLES if name not in (trouble, "outage")]
    return workload, [trouble, *Random(seed).sample(others, min(2, seed // ROUND))]


def run_case(seed, server, folder):
    """Returns how the job under trouble ended, which is one of `GOOD`."""
    workload, troubles = plan(seed)
    (disk := folder / "disk").mkdir()
    if "full disk" in troubles:
        mount_small_disk(disk)
    os.environ["XDG_CACHE_HOME"] = str(disk / "home")
    tempfile.tempdir = tempfile.mkdtemp(dir=disk)
    (keys_file := folder / "keys").write_text(f"{KEYS.access_key_id} {KEYS.secret_access_key}")
    world = World(server, folder, disk, Random(seed), keys_file)
    world.make_its_config_the_default()
    work = WORKLOADS[workload](world, world.random.choice(SCHEMES) + "://bucket/")

    code, error = attempt(world, work, troubles)
    is_signalled = not SIGNALS.isdisjoint(troubles)
    if error:
        print("Stopped by:", *error)
        is_ours, text = error
        # What a web server first sends with the status 200 can only be taken for the file.
        misleading = {"errors inside a 200", "replaced object"} & set(troubles)
        is_taken_for_data = workload == "following_redirects" and misleading
        assert is_taken_for_data or any(MAY_STOP_A_JOB.get(name, "\0") in text for name in troubles)
        # A framework reports its own files, and torch the workers that die or cannot start.
        is_torchs = "DataLoader worker" in text or text.startswith("[Errno 24]")
        assert is_ours or is_torchs or workload in IN_FRAMEWORKS
    else:
        assert code == 0 or (is_signalled and code in (75, -signal.SIGKILL, -signal.SIGTERM)), code
    assert is_signalled or server.uploads() == []
    left = server.uploads()  # which only a lifecycle rule removes, unless they are a checkpoint's
    assert attempt(world, work, []) == (0, None)
    assert set(server.uploads()) <= set(left)
    has_struck = world.has_struck or not STANDING.isdisjoint(troubles)
    return "error" if error else "signal" if code else "finished" if has_struck else "untouched"


def attempt(world, work, troubles):
    """The job's exit code, and for an exception, whether it is a `tb.Error` and its text."""
    ours, theirs = multiprocessing.Pipe()
    if not (pid := os.fork()):
        os.setpgid(0, 0)
        theirs.recv()
        code = as_job(work, theirs)
        sys.stdout.flush()
        os._exit(code)
    os.setpgid(pid, pid)
    world.job = pid
    world.server.take_log()
    with contextlib.ExitStack() as stack:
        for name in troubles:
            stack.enter_context(TROUBLES[name](world))
        ours.send("go")
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)  # its id stays taken for the troubles
    code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    world.codes.append(code)
    for check in world.invariants:
        check()
    return code, ours.recv() if ours.poll() else None


def as_job(work, channel):
    code = 0
    try:
        work()
    except SystemExit as exit:
        code = exit.code
    except BaseException as error:
        code = 1
        # torch tells of a dead worker from a signal handler, and that can cause a second error.
        earlier = "" if isinstance(error, tb.Error) else f" {error.__context__}"
        channel.send((isinstance(error, tb.Error), f"{error}{earlier}"))
        traceback.print_exc()
    gc.collect()
    for thread in threading.enumerate():  # as the interpreter would, so one that hangs is seen
        if not thread.daemon and thread is not threading.current_thread():
            thread.join()
    return code
