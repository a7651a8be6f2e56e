"""What can go wrong around a job. Each trouble lasts as long as its `with` block."""

import contextlib
import ctypes
import os
import resource
import threading
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import torchbucket as tb
from torchbucket.testing import Fault, Server

NO_SMALL_DISK = 77  # an exit code
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_DISK_BYTES = 200 << 20


@dataclass
class World:
    server: Server
    disk: Path
    random: Random
    outage_s: float
    keys_file: Path  # which workers see too
    faults: list = field(default_factory=list)
    inputs: dict = field(default_factory=dict)  # objects that the workload only reads

    @property
    def config(self):
        return tb.StoreConfig(
            endpoint=self.server.endpoint,
            credentials=lambda: tb.Credentials(*self.keys_file.read_text().split()),
            stall_timeout_s=1.0,
            part_size_mib=5,
        )

    @contextlib.contextmanager
    def injected(self, kind, **options):
        fault = Fault(kind, seed=self.random.getrandbits(32), **{"times": None} | options)
        self.faults.append(fault)
        self.server.inject(*self.faults)
        yield
        self.faults.remove(fault)
        self.server.inject(*self.faults)

    @contextlib.contextmanager
    def configured(self, usual, **settings):
        self.server.configure(**settings)
        yield
        self.server.configure(**dict.fromkeys(settings, usual))

    @contextlib.contextmanager
    def meanwhile(self, action):
        """Call `action(has_ended)` once the store has seen some requests."""
        has_ended, wanted = threading.Event(), self.random.randrange(2, 14)

        def wait_and_act():
            seen = 0
            while seen < wanted and not has_ended.wait(0.002):
                seen += len(self.server.take_log())
            action(has_ended)

        self.server.take_log()
        (thread := threading.Thread(target=wait_and_act)).start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()


def one_in_ten(kind, **options):
    return lambda world: world.injected(kind, probability=0.1, **options)


def other_version(data):
    """A checkpoint only grows, so that it still loads."""
    return data + b"new" if data.startswith(b"PK\3\4") else data[::-1] + b"new"


@contextlib.contextmanager
def replaced_object(world):
    key = world.random.choice(sorted(world.inputs, key=lambda key: -len(world.inputs[key]))[:3])
    with world.meanwhile(lambda _: world.server.put({key: other_version(world.inputs[key])})):
        yield
    world.server.put({key: world.inputs[key]})


def expiring_keys(world):
    def expire(has_ended):
        old, new = world.keys_file.read_text().split(), ["RENEWED", "renewed-secret", "token"]
        world.server.set_credentials(*new)
        world.server.set_credentials(*old, expired=True)
        has_ended.wait(0.3)  # their renewal comes late
        (renewed := world.keys_file.with_suffix(".new")).write_text(" ".join(new))
        renewed.replace(world.keys_file)

    return world.meanwhile(expire)


def outage(world):
    def go_away(has_ended):
        with world.injected("reset"):
            has_ended.wait(world.outage_s)

    return world.meanwhile(go_away)


@contextlib.contextmanager
def stuck_cursor(world):
    with world.configured(1000, page_size=7), world.injected("stuck_cursor", probability=0.5):
        yield


@contextlib.contextmanager
def full_disk(world):
    status = os.statvfs(world.disk)
    room = world.random.choice([0, 4096, 100_000, 3 << 20])
    with open(ballast := world.disk / "ballast", "wb") as file:
        os.posix_fallocate(file.fileno(), 0, status.f_bavail * status.f_frsize - room)
    yield
    ballast.unlink()


@contextlib.contextmanager
def few_descriptors(world):
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    highest = max(map(int, os.listdir("/dev/fd")))
    resource.setrlimit(
        resource.RLIMIT_NOFILE, (highest + world.random.randrange(24, 48), limits[1])
    )
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, limits)


def mount_small_disk(folder):
    """A real file system that only this process and its children see. Needs Linux."""
    libc, owner = ctypes.CDLL(None), {"uid_map": os.getuid(), "gid_map": os.getgid()}
    if not hasattr(libc, "unshare") or libc.unshare(_NEW_USERS | _NEW_MOUNTS):
        raise SystemExit(NO_SMALL_DISK)
    try:
        Path("/proc/self/setgroups").write_text("deny")
        for name, number in owner.items():
            Path("/proc/self", name).write_text(f"{number} {number} 1")
    except OSError:
        raise SystemExit(NO_SMALL_DISK) from None
    if libc.mount(b"disk", bytes(folder), b"tmpfs", 0, b"size=%d" % _DISK_BYTES):
        raise SystemExit(NO_SMALL_DISK)


TROUBLES = {
    "throttling": one_in_ten("throttle"),
    "server errors": one_in_ten("error"),
    "errors inside a 200": one_in_ten("error_in_200"),
    "resets": one_in_ten("reset"),
    "lost replies": one_in_ten("lost_reply"),
    "cut bodies": one_in_ten("cut"),
    "stalled bodies": one_in_ten("stall", times=6),
    "damaged uploads": one_in_ten("corrupt"),
    "ignored range": lambda world: world.injected("ignore_range", probability=0.5),
    "stuck cursor": stuck_cursor,
    "replaced object": replaced_object,
    "expiring keys": expiring_keys,
    "skewed clock": lambda w: w.configured(0.0, clock_offset_s=w.random.choice([-7200, 3600])),
    "idle connections closed": lambda world: world.configured(None, idle_timeout_s=0.05),
    "outage": outage,
    "full disk": full_disk,
    "few descriptors": few_descriptors,
}
# With these a job may end in an error that says this. It must get through all others.
MAY_STOP_A_JOB = {
    "ignored range": "does not answer with the range",
    "stuck cursor": "the store ignores the cursor",
    "replaced object": "has changed",
    "full disk": "No space left on device",
    "few descriptors": "Too many open files",
}
