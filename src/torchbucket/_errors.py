"""The exception tree.

Every class is built from its message alone, because that is how a DataLoader raises a worker's
error again in the main process.
"""

import re
from collections.abc import Mapping

_QUERY = re.compile(r"(?i)(https?:/[^\s?]+\?)[^\s'\"]*=[^\s'\"]*")


class Error(Exception):
    """The base of every exception class of torchbucket.

    Its message never shows the query of a web address, which may hold a signature.
    """

    def __str__(self) -> str:
        return without_queries(super().__str__())


class ConfigError(Error, ValueError):
    """An argument, a URI or a setting is wrong. It is also a `ValueError`."""


class DataError(Error, ValueError):
    """A file or a saved state is damaged, is of an unknown version, or belongs to something else.

    It is also a `ValueError`.
    """


class SampleError(Error):
    """A sample could not be decoded or transformed, or an epoch has too many bad samples.

    The message names the sample and the original error.
    """


class StoreError(Error, OSError):
    """A store or the local file system refused a request, or sent a reply that makes no sense.

    It is also an `OSError`, and the base of `NotFoundError`, `AccessError`, `ChangedError`,
    `UnavailableError` and `CopyError`. A failure of the local file system keeps its `errno`.

    Attributes:
        status: The HTTP status of the store's last reply, or None if the error has none.
        code: The store's name for the error, such as "NoSuchKey", or None if it gave none.
    """

    status: int | None = None
    code: str | None = None


class NotFoundError(StoreError, FileNotFoundError):
    """There is no such object, folder or bucket. It is also a `FileNotFoundError`."""


class AccessError(StoreError, PermissionError):
    """Credentials are missing, or the store does not accept them for this request.

    It is also a `PermissionError`.
    """


class ChangedError(StoreError):
    """An object has been replaced since it was listed or opened.

    Open it again, or make the dataset again, to read the new version.
    """


class UnavailableError(StoreError, ConnectionError):
    """The store could not be reached, or kept failing, until every attempt was used up.

    `StoreConfig.max_attempts` sets the number of attempts. It is also a `ConnectionError`.
    """


class CopyError(StoreError):
    """Some files of a folder could not be copied.

    The message has one line for each cause, and says whether copying again can help.

    Attributes:
        failures: The error of each file that failed, by the URI or path of its source.
    """

    failures: Mapping[str, Error] = {}


def without_queries(text: str) -> str:
    """Hide the query of each web address in a text, since it may hold a signature."""
    return _QUERY.sub(r"\1[hidden]", text) if "?" in text else text


def require_at_least(least: float, **arguments: object) -> None:
    """Refuse any of `arguments` that is below `least`, or not whole where `least` is."""
    whole = isinstance(least, int)
    for name, value in arguments.items():
        right_type = hasattr(value, "__index__") or (not whole and isinstance(value, float))
        if isinstance(value, bool) or not right_type or not value >= least:  # type: ignore[operator]
            kind = "a whole number" if whole else "a number"
            raise ConfigError(f"{name} must be {kind} of at least {least}, not {value!r}")


def require_one_of(choices: tuple[object, ...], **arguments: object) -> None:
    for name, value in arguments.items():
        if value not in choices:
            listed = ", ".join(map(repr, choices))
            raise ConfigError(f"{name} must be one of {listed}, not {value!r}")
