"""Making the process fail from an exit handler, which has no other way to set the status."""

import atexit
import contextlib
import os
import sys

_failures: list[int] = []


def fail_at_exit() -> None:
    """Exit with 1 once our other handlers have run: they were registered later, so come first."""
    _failures.append(os.getpid())


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()


@atexit.register
def exit_if_failed() -> None:
    if os.getpid() in _failures:
        flush_streams()
        os._exit(1)
