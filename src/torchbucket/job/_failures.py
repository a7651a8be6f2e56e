"""Copies that failed inside a script, noted for `torchbucket run`.

Scripts catch such an error, print it and exit with 0, and then the platform reports success.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from typing import ParamSpec

P = ParamSpec("P")

_VARIABLE = "TORCHBUCKET_COPIES"


def noting_failures(copy: Callable[P, None]) -> Callable[P, None]:
    """For a function of (src_url, dst_url, ...). Success makes good an earlier failure."""

    @functools.wraps(copy)
    def call(*args: P.args, **kwargs: P.kwargs) -> None:
        urls = [*args[:2], *(kwargs[name] for name in ("src_url", "dst_url") if name in kwargs)]
        what = " to ".join(str(url).rstrip("/") for url in urls)
        try:
            copy(*args, **kwargs)
        except Exception as error:
            _note(what, f"{type(error).__name__}: {error}")
            raise
        _note(what, None)

    return call


@contextlib.contextmanager
def watching_copies(variables: dict[str, str]) -> Iterator[dict[str, str]]:
    """Adds to a script's `variables`. Afterwards the dict has the reason for each failed copy."""
    failures: dict[str, str] = {}
    with tempfile.NamedTemporaryFile("r", prefix="torchbucket-copies-") as file:
        variables[_VARIABLE] = file.name
        yield failures
        for line in file:
            with contextlib.suppress(ValueError):  # cut off by a kill
                what, reason = json.loads(line)
                failures.pop(what, None)
                failures.update({what: reason} if reason else {})


def _note(what: str, reason: str | None) -> None:
    path = os.environ.get(_VARIABLE)
    with contextlib.suppress(OSError):
        if path and (reason or os.path.getsize(path)):
            descriptor = os.open(path, os.O_WRONLY | os.O_APPEND)
            try:
                os.write(descriptor, f"{json.dumps([what, reason])}\n".encode())
            finally:
                os.close(descriptor)
