"""What can go wrong around a job. Each trouble lasts as long as its `with` block."""

import contextlib
import ctypes
import os
import resource
import signal
import threading
from dataclasses import dataclass, field
from pathlib import Path
from random import Random

import pytest

import torchbucket as tb
from torchbucket.storage import connect
from torchbucket.testing import Fault, Server

SCHEMES = ["s3", "bos", "obs", "oss", "cos", "gs"]
_NEW_MOUNTS, _NEW_USERS = 0x20000, 0x10000000
_DISK_BYTES = 200 << 20
_CAN_HARM = {
    "corrupt": lambda request: request.operation in ("put", "put_part"),
    "cut": lambda request: request.sent and request.operation != "head",
    "stall": lambda request: request.sent and request.operation != "head",
    "ignore_range": lambda request: "range" in request.headers,
    "stuck_cursor": lambda request: (
        {"marker", "continuation-token", "start-after"} & {*request.query}
    ),
}


class NoSmallDiskError(Exception):
    pass


@dataclass
class World:
    server: Server
    folder: Path
    disk: Path  # which may be full
    random: Random
    keys_file: Path  # which workers see too
    job: int = 0  # its process
    faults: list = field(default_factory=list)
    inputs: dict = field(default_factory=dict)  # objects that the workload only reads
    invariants: list = field(default_factory=list)  # checks for after every job, however it ends
    requests: list = field(default_factory=list)
    codes: list = field(default_factory=list)  # the exit code of each job so far
    has_struck: bool = False
    lock: threading.Lock = field(default_factory=threading.Lock)

    def make_its_config_the_default(self):
        """Not every framework's call takes a config."""
        config = tb.StoreConfig(
            endpoint=self.server.endpoint,
            credentials=self.keys,
            stall_timeout_s=1.0,
            part_size_mib=5,
        )
        pytest.MonkeyPatch().setattr("torchbucket.storage._connect._DEFAULTS", config)
        for scheme in SCHEMES:  # before any request
            assert "127.0.0.1" in connect(f"{scheme}://bucket")[0].config.endpoint

    def keys(self):
        return tb.Credentials(*self.keys_file.read_text().split())

    @contextlib.contextmanager
    def injected(self, kind, **options):
        fault = Fault(kind, seed=self.random.getrandbits(32), **{"times": None} | options)
        self.faults.append(fault)
        self.server.inject(*self.faults)
        yield
        self.faults.remove(fault)
        self.server.inject(*self.faults)
        self.has_struck |= any(
            request.fault == kind and _CAN_HARM.get(kind, bool)(request)
            for request in self.look_at_requests()
        )

    def look_at_requests(self):
        with self.lock:
            self.requests += self.server.take_log()
        return self.requests

    def is_job_running(self):
        return not os.waitid(os.P_PID, self.job, os.WEXITED | os.WNOWAIT | os.WNOHANG)

    @contextlib.contextmanager
    def configured(self, usual, **settings):
        self.server.configure(**settings)
        yield
        self.server.configure(**dict.fromkeys(settings, usual))

    @contextlib.contextmanager
    def meanwhile(self, action, counts=lambda request: True, most=None):
        """Call `action(has_ended)` once the store has seen some requests.

        It returns False if it has found nothing to harm.
        """
        most = most or self.random.choice([8, 8, 30, 30, 120])
        has_ended, wanted = threading.Event(), self.random.randint(1, most)

        def wait_and_act():
            while sum(map(counts, self.look_at_requests())) < wanted:
                if has_ended.wait(0.005):
                    return
            if self.is_job_running() and action(has_ended) is not False:
                self.has_struck = True

        (thread := threading.Thread(target=wait_and_act)).start()
        try:
            yield
        finally:
            has_ended.set()
            thread.join()


def children_of(pid):
    found = []
    with contextlib.suppress(OSError):
        for listing in Path(f"/proc/{pid}/task").glob("*/children"):
            found += map(int, listing.read_text().split())
    return found


def one_in_ten(kind, **options):
    return lambda world: world.injected(kind, probability=0.1, **options)


def other_version(data):
    """A checkpoint only grows, so that it still loads."""
    return data + b"new" if data.startswith(b"PK\3\4") else data[::-1] + b"new"


@contextlib.contextmanager
def replaced_object(world):
    if not world.inputs:
        yield
        return
    key = world.random.choice(sorted(world.inputs, key=lambda key: -len(world.inputs[key]))[:3])

    def is_a_read(request):  # which comes after the listing
        return request.operation == "get" and request.key in world.inputs

    with world.meanwhile(
        lambda _: world.server.put({key: other_version(world.inputs[key])}), is_a_read, 4
    ):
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
    seconds = world.random.choice([1] * 16 + [5] * 3 + [60])

    def go_away(has_ended):
        with world.injected("reset"):
            has_ended.wait(seconds)

    return world.meanwhile(go_away)


def signalled(number):
    """The job alone, or with its workers as a launcher would."""

    def trouble(world):
        send = world.random.choice([os.kill, os.killpg, os.killpg, os.killpg])
        return world.meanwhile(lambda _: send(world.job, number))

    return trouble


def killed_child(world):
    """A loader's worker or the helper that uploads, as when memory runs out."""

    def kill(has_ended):
        while not (children := children_of(world.job)) and not has_ended.wait(0.01):
            pass
        try:
            os.kill(children[-1], signal.SIGKILL)
        except (ProcessLookupError, IndexError):
            return False

    return world.meanwhile(kill)


def redirects(world):
    return world.injected("redirect", probability=0.1, location=world.server.endpoint)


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
    highest = max(map(int, os.listdir(f"/proc/{world.job}/fd")))
    most = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    limits = highest + world.random.randrange(24, 48), most
    resource.prlimit(world.job, resource.RLIMIT_NOFILE, limits)
    yield


def mount_small_disk(folder):
    """A real file system that only this process and its children see. Needs Linux."""
    libc, owner = ctypes.CDLL(None), {"uid_map": os.getuid(), "gid_map": os.getgid()}
    if not hasattr(libc, "unshare") or libc.unshare(_NEW_USERS | _NEW_MOUNTS):
        raise NoSmallDiskError
    try:
        Path("/proc/self/setgroups").write_text("deny")
        for name, number in owner.items():
            Path("/proc/self", name).write_text(f"{number} {number} 1")
    except OSError:
        raise NoSmallDiskError from None
    if libc.mount(b"disk", bytes(folder), b"tmpfs", 0, b"size=%d" % _DISK_BYTES):
        raise NoSmallDiskError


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
    "redirects": redirects,
    "late replies": one_in_ten("late", delay_s=0.3, times=6),
    "kill": signalled(signal.SIGKILL),
    "preemption": signalled(signal.SIGTERM),
    "killed child": killed_child,
}
# These are there from the job's start, and the others strike only if it gives them a chance.
STANDING = {"skewed clock", "idle connections closed", "full disk", "few descriptors"}
SIGNALS = {"kill", "preemption"}
# With these a job may end in an error that says this. It must get through all others.
MAY_STOP_A_JOB = {
    "ignored range": "does not answer with the range",
    "stuck cursor": "the store ignores the cursor",
    "replaced object": "has changed",
    "full disk": "No space left on device",
    "few descriptors": "Too many open files",
    "killed child": "DataLoader worker",
    "redirects": "redirects more than 5 times",
}
