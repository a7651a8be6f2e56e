"""Whether what a script has written is complete, when the script does not say.

The replaced writers store whatever they hold, even when forgotten or after an error. Ours store it
too, unless there is a sign that it is only a part.
"""

from __future__ import annotations

import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable

from torchbucket._util.progress import warn
from torchbucket.job import IN_ORDER, notice_exits


def is_failure(error: BaseException | None) -> bool:
    return error is not None and not (isinstance(error, SystemExit) and not error.code)


def is_flush_of_a_failure() -> bool:
    """For `flush`: torch.save calls it on its way out with an error, from an `__exit__`."""
    frame, error = sys._getframe(2), sys.exc_info()[1]
    if frame.f_code.co_name != "__exit__" or not is_failure(error):
        return False
    values = [v if type(v) is tuple else (v,) for v in frame.f_locals.values()]
    return any(value is error for some in values for value in some)


def warn_of_discarding(uri: str) -> None:
    warn(f"{uri} is not replaced, since an error cut short what was being written to it")


def when_forgotten(owner: object, uri: str, finish: Callable[[bool], None]) -> None:
    """Once `owner` is collected, or at exit, call `finish` with whether the script has failed."""
    pid, exits = os.getpid(), _exits()
    earlier = len(exits)  # the script has caught those, or this is its exit handler

    def call() -> None:
        try:
            if os.getpid() == pid:
                has_crashed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
                finish(has_crashed or (len(exits) > earlier and exits[-1]))
        except OSError as error:
            warn(f"{uri} was never closed, and saving it now failed: {error}")

    weakref.finalize(owner, call)


@functools.cache
def _exits() -> list[bool]:
    """For each `sys.exit` from now on, whether it reports an error that the script is handling.

    A status alone is no sign of a part: a script may write its report, and exit with the verdict.
    """
    exits: list[bool] = []

    def notice(status: object, runs_handlers: bool) -> None:
        if threading.current_thread() is threading.main_thread():
            exits.append(status not in IN_ORDER and is_failure(sys.exc_info()[1]))

    notice_exits(notice)
    return exits
