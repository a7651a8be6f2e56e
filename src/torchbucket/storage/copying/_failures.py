"""The message of a copy in which files failed: a line for each cause, and whether to retry."""

from __future__ import annotations

import errno
import re
from collections import defaultdict
from collections.abc import Mapping

from torchbucket._errors import ChangedError, CopyError, Error, NotFoundError, UnavailableError
from torchbucket._util.progress import count_of
from torchbucket._util.text import printable

NO_SPACE = (errno.ENOSPC, errno.EDQUOT)
_MOST_CAUSES = 10
_MOST_EXAMPLES = 3
_TRANSIENT_ERRNOS = (errno.EMFILE, errno.ENFILE, errno.EAGAIN, errno.ESTALE, errno.ETIMEDOUT)
_NAMES = re.compile(r"""'.*'|".*"|\S*/.*?(?= (?:is|would|has|cannot) )|\S*/\S*""", re.DOTALL)


def copy_error(failures: Mapping[str, Error], stopped_by: str, *, may_go_on: bool) -> CopyError:
    """`failures` are by URI. With `may_go_on`, what stopped the copy is transient."""
    by_cause: defaultdict[object, list[str]] = defaultdict(list)
    for uri, failure in failures.items():
        by_cause[_cause_of(failure)].append(uri)
    groups = sorted(by_cause.values(), key=len, reverse=True)

    stopped = f"; stopped early, since {stopped_by}" if stopped_by else ""
    lines = [f"{len(failures):,} of the files could not be copied{stopped}"]
    for uris in groups[:_MOST_CAUSES]:
        examples = ", ".join(uris[:_MOST_EXAMPLES]) + ", ..." * (len(uris) > _MOST_EXAMPLES)
        lines.append(f"{count_of(len(uris), 'file')} ({examples}): {failures[uris[0]]}")
    if rest := sum(map(len, groups[_MOST_CAUSES:])):
        lines.append(f"{count_of(rest, 'file')} for other causes")

    transient = sum(map(_is_transient, failures.values()))
    if any(getattr(failure, "errno", None) in NO_SPACE for failure in failures.values()):
        lines.append("Once there is space, run it again to go on")
    elif transient == len(failures):
        lines.append("Run it again to go on")
    elif transient or may_go_on:
        permanent = len(failures) - transient
        lines.append(f"Run it again to go on, but {permanent:,} will fail again as things are")
    error = CopyError("\n".join(printable(line).replace("\n", "\\n") for line in lines))
    error.failures = failures
    return error


def _cause_of(error: Error) -> object:
    """What failures have in common when only their names differ."""
    if number := getattr(error, "errno", None):
        return number
    if isinstance(error, ChangedError | UnavailableError):
        return type(error)
    if status := getattr(error, "status", None):
        return status, getattr(error, "code", None)
    return _NAMES.sub("", str(error))


def _is_transient(error: Error) -> bool:
    # A source that has changed or gone is listed anew the next time.
    is_gone = isinstance(error, NotFoundError) and error.code != "NoSuchBucket"
    is_busy = getattr(error, "errno", None) in _TRANSIENT_ERRNOS
    return is_gone or is_busy or isinstance(error, ChangedError | UnavailableError)
