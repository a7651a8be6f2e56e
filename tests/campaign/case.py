"""One seed of the fault campaign, in a process of its own."""

import contextlib
import itertools
import os
from random import Random

import torchbucket as tb
from campaign.troubles import MAY_STOP_A_JOB, TROUBLES, World, mount_small_disk
from campaign.workloads import WORKLOADS
from support import KEYS
from torchbucket.testing import Server

# Any 85 seeds in a row have every workload with every trouble, since 5 and 17 share no factor.
PAIRS = list(itertools.islice(zip(itertools.cycle(WORKLOADS), itertools.cycle(TROUBLES)), 85))


def plan(seed):
    """The workload and its troubles. Beyond the first round, others come on top."""
    workload, trouble = PAIRS[seed % len(PAIRS)]
    others = [name for name in TROUBLES if name not in (trouble, "outage")]
    return workload, [trouble, *Random(seed).sample(others, min(2, seed // len(PAIRS)))]


def run_case(seed, folder, outage_s):
    workload, troubles = plan(seed)
    (disk := folder / "disk").mkdir()
    if "full disk" in troubles:
        mount_small_disk(disk)
    os.environ["XDG_CACHE_HOME"] = str(disk / "home")
    (keys_file := folder / "keys").write_text(f"{KEYS.access_key_id} {KEYS.secret_access_key}")
    with Server() as server:
        world = World(server, disk, Random(seed), outage_s, keys_file)
        work = WORKLOADS[workload](world, world.random.choice(["s3", "bos", "obs"]) + "://bucket/")
        with contextlib.ExitStack() as stack:
            for name in troubles:
                stack.enter_context(TROUBLES[name](world))
            try:
                work()
            except tb.Error as error:
                print("Stopped by:", error)
                if not any(MAY_STOP_A_JOB.get(name, "\0") in str(error) for name in troubles):
                    raise
        assert server.uploads() == []
        work()
        assert server.uploads() == []
