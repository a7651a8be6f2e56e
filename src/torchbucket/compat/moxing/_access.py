"""How `mox.file` reaches a URL: by our client, or without keys by the platform's own MoXing."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any, ParamSpec, TypeVar

from torchbucket._errors import CopyError, NotFoundError, StoreError, UnavailableError
from torchbucket.storage import MoxingStore, Store, StoreConfig, Uri, connect_to_copy

P = ParamSpec("P")
T = TypeVar("T")

_REMOTE = re.compile(r"(obs|s3)://", re.IGNORECASE)
_ERRORS = {
    "MoxFileNameDuplicateException": CopyError,
    "MoxFileNotExistsException": NotFoundError,
    "MoxFileReadException": UnavailableError,
    "MoxFileRespException": StoreError,
}
_settings: dict[str, Any] = {}


def set_auth(
    ak: str | None = None,
    sk: str | None = None,
    server: str | None = None,
    port: int | None = None,
    is_secure: bool | None = None,
    ssl_verify: bool | None = None,
    long_conn_mode: bool | None = None,
    path_style: bool | None = None,
    retry: int | None = None,
    retry_wait: float | None = None,
    client_timeout: float | None = None,
    list_max_keys: int | None = None,
) -> None:
    """Set the keys and server for OBS. They go into the environment, for child processes too."""
    given = {name: value for name, value in locals().items() if value is not None}
    if ak and sk:
        os.environ.update(OBS_ACCESS_KEY_ID=ak, OBS_SECRET_ACCESS_KEY=sk, OBS_SECURITY_TOKEN="")
    if server:
        protocol = "" if "://" in server else "http://" if is_secure is False else "https://"
        os.environ["OBS_ENDPOINT"] = protocol + server.rstrip("/") + (f":{port}" if port else "")
    settings = {
        "verify_tls": None if ssl_verify is None else bool(ssl_verify),
        "addressing": None if path_style is None else "path" if path_style else "auto",
        "max_attempts": None if retry is None else max(1, retry),
        "stall_timeout_s": client_timeout,
    }
    _settings.update({name: value for name, value in settings.items() if value is not None})
    with contextlib.suppress(ValueError, OSError):  # it shows when a URL is used
        if isinstance(store := connect("obs://any/")[0], MoxingStore):
            store.file.set_auth(**given)


def is_remote(url: object) -> bool:
    return isinstance(url, str) and bool(_REMOTE.match(url))


def uri_of(url: Uri) -> str:
    path = os.fspath(url)
    return _REMOTE.sub("obs://", path, count=1) if is_remote(path) else path


def config() -> StoreConfig:
    return StoreConfig(**_settings)


def connect(url: Uri) -> tuple[Store, str]:
    return connect_to_copy(uri_of(url), config())


def falling_back_to_moxing(function: Callable[P, T]) -> Callable[P, T]:
    """Hand the whole call to the real MoXing if one of its URLs needs that."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        url_names = function.__code__.co_varnames[: 1 + ("dst_url" in function.__annotations__)]
        urls = [*args[: len(url_names)], *map(kwargs.get, url_names)]
        for url in filter(is_remote, urls):
            if isinstance(store := connect(str(url))[0], MoxingStore):
                with _as_our_errors():
                    return getattr(store.file, function.__name__)(*args, **kwargs)  # type: ignore[no-any-return]
        try:
            return function(*args, **kwargs)
        except StoreError as error:
            reply = SimpleNamespace(
                status=error.status, errorCode=error.code, errorMessage=str(error)
            )
            vars(error).setdefault("resp", reply)
            raise

    return call


@contextlib.contextmanager
def _as_our_errors() -> Iterator[None]:
    """Scripts catch `mox.file.MoxFile...Exception`, and those names are ours."""
    try:
        yield
    except Exception as error:
        names = (kind.__name__ for kind in type(error).__mro__)
        if not (kind := next(filter(None, map(_ERRORS.get, names)), None)):
            raise
        ours = kind(str(error))
        vars(ours).update(vars(error))
        raise ours from error
