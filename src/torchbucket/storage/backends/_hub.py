"""A repository on the Hugging Face Hub.

A file's version is `ID@COMMIT`: the id of its content, and the commit at which it was found.
"""

from __future__ import annotations

import contextlib
import dataclasses
import json
import os
import re
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar
from urllib.parse import quote, unquote, urlsplit

from torchbucket._errors import AccessError, ConfigError, NotFoundError, StoreError
from torchbucket.storage._config import StoreConfig, fits_header
from torchbucket.storage._store import Details, ObjectInfo, Page
from torchbucket.storage.backends._client import Attempts
from torchbucket.storage.backends._dialect import Call, Refusal, bare_etag
from torchbucket.storage.backends._endpoint import origin_of
from torchbucket.storage.backends._web import WebStore
from torchbucket.storage.backends._web_client import WebClient, escaped
from torchbucket.storage.http._futures import run
from torchbucket.storage.http._messages import Op, Response
from torchbucket.storage.http._single_flight import SingleFlight

T = TypeVar("T")

_COMMIT = re.compile(r"[0-9a-f]{40}")
_NEXT = re.compile(r'<([^>]*)>\s*;\s*rel="?next')
_SAME_COMMIT_S = 60  # so that the files of one dataset are of one commit
_MOST_REQUESTS = 64


class _HubClient(WebClient):
    def __init__(self, scheme: str, bucket: str, config: StoreConfig, origin: str) -> None:
        super().__init__(scheme, bucket, config, origin)
        self.token_origin, self.token = _find_token(config)
        self.content_ids: dict[str, str] = {}  # by the addresses that have been inspected

    def _on_own_reply(self, call: Call, response: Response) -> None:
        if self.content_ids.get(url := call.query["url"]) == "" and response.status < 400:
            own = response.header("etag") * (response.status < 300)
            self.content_ids[url] = bare_etag(response.header("x-linked-etag") or own)

    @property
    def advice(self) -> str:
        if self.token:
            return f"Check that the token from {self.token_origin} may read it"
        return "No token was sent; log in with `hf auth login`, or set HF_TOKEN"

    def _correct(self, response: Response, refusal: Refusal, attempts: Attempts) -> bool:
        """The user may have logged in since."""
        before = self.token
        if response.status in (401, 403, 404):
            self.token_origin, self.token = _find_token(self._config)
        return self.token != before

    def _denial(self, response: Response, refusal: Refusal, attempts: Attempts) -> str:
        return self.advice


class HubStore(WebStore):
    can_list = True
    client: _HubClient

    def __init__(self, scheme: str, bucket: str, config: StoreConfig) -> None:
        given = (config.endpoint or os.environ.get("HF_ENDPOINT") or "huggingface.co").strip()
        self._endpoint = "https://" * ("://" not in given) + given.rstrip("/")
        super().__init__(scheme, bucket, config)
        self._repository, _, revision = bucket.partition("@")
        revision = unquote(revision) or "main"
        self._revision = {"~parquet": "refs/convert/parquet"}.get(revision, revision)
        self._is_model = self._repository.count("/") == 1
        kind = "models/" if self._is_model else ""
        self._api = f"{self._endpoint}/api/{kind}{self._repository}"
        self._commit, self._renew_at, self._lookups = "", 0.0, SingleFlight()

    def inspect(self, key: str) -> Op[Details]:
        if {".", ".."} & {*key.split("/")}:
            raise NotFoundError(f"there is no file {self.uri(key)}")
        commit = yield from self._current_commit()
        self.client.content_ids.setdefault(url := self._url(key, commit), "")
        details = yield from self._explained(self._describe(key, commit))
        version = f"{self.client.content_ids[url]}@{commit}"
        return details._replace(info=details.info._replace(etag=version))

    def read(
        self, info: ObjectInfo, start: int, stop: int, into: memoryview | None = None
    ) -> Op[bytes]:
        return (yield from self._explained(super().read(info, start, stop, into)))

    def scan(self, prefix: str, *, recursive: bool = True) -> Iterator[Page]:
        commit, folder = run(self._current_commit), prefix.rpartition("/")[0]
        tree = f"{self._api}/tree/{commit}" + f"/{quote(folder, safe='')}" * bool(folder)
        query, asked = f"recursive={str(recursive).lower()}&expand=false", set[str]()

        def parse(response: Response) -> tuple[Page, str]:
            rows = json.loads(bytes(response.body))
            files = [row for row in rows if row["type"] == "file"]
            folders = [f"{row['path']}/" for row in rows if row["type"] == "directory"]
            keys, sizes = [str(row["path"]) for row in files], [int(row["size"]) for row in files]
            versions = [f"{(row.get('lfs') or row)['oid']}@{commit}" for row in files]
            page = Page(keys, sizes, versions, folders * (not recursive), [0.0] * len(keys))
            # Only its query, since a mirror passes on the Hub's own address.
            link = _NEXT.search(response.header("link"))
            return page.checked(), urlsplit(link[1]).query if link else ""

        while query:
            if query in asked:
                raise StoreError(f"the listing of {self.uri(prefix)} does not move on")
            asked.add(query)
            try:
                page, query = run(self._ask, prefix, f"{tree}?{escaped(query)}", parse)
            except NotFoundError as error:
                if error.code not in ("EntryNotFound", None):
                    raise
                return
            yield page.only(lambda name: name.startswith(prefix))

    def _make_client(self) -> WebClient:
        most = min(self.config.max_requests, _MOST_REQUESTS)
        config = dataclasses.replace(self.config, max_requests=most)
        return _HubClient(self.scheme, self.bucket, config, origin_of(self._endpoint))

    def _url(self, key: str, version: str) -> str:
        commit = quote(version.rpartition("@")[2], safe="")
        return f"{self._endpoint}/{self._repository}/resolve/{commit}/{quote(key)}"

    def _version_in(self, response: Response, asked: str) -> str:
        return asked

    def _current_commit(self) -> Op[str]:
        def look() -> Op[None]:
            url = f"{self._api}/revision/{quote(self._revision, safe='')}?expand=sha"
            self._commit = yield from self._ask("", url, _commit_in)
            self._renew_at = time.monotonic() + _SAME_COMMIT_S

        yield from self._lookups.once("", lambda: time.monotonic() < self._renew_at, look())
        return self._commit

    def _ask(self, key: str, url: str, parse: Callable[[Response], T]) -> Op[T]:
        return self._explained(self.client.send(Call("GET", key, {"url": url}), parse))

    def _explained(self, operation: Op[T]) -> Op[T]:
        try:
            return (yield from operation)
        except (AccessError, NotFoundError) as error:
            name, found = f"{self._repository} on {self._endpoint}", error
            if error.code == "GatedRepo":
                found = AccessError(
                    f"{name} is gated: accept its terms at {self._endpoint}/{self._repository}. "
                    + self.client.advice
                )
            elif error.code == "RevisionNotFound":
                found = NotFoundError(
                    f"{name} has no revision {self._revision!r}, or has lost that commit"
                )
            elif error.code == "RepoNotFound" or (error.status == 401 and not self._commit):
                hint = ", or is a dataset, as in hf://datasets/" if self._is_model else ""
                found = NotFoundError(
                    f"{name} does not exist, or is private{hint}. {self.client.advice}"
                )
            found.status, found.code = error.status, error.code
            raise found from None


def _commit_in(response: Response) -> str:
    commit: Any = json.loads(bytes(response.body))["sha"]
    if not _COMMIT.fullmatch(commit):
        raise ValueError("it names no commit")
    return str(commit)


def _find_token(config: StoreConfig) -> tuple[str, str]:
    """Where it is from, and the token, as huggingface_hub finds it."""
    variables = os.environ
    switch = variables.get("HF_HUB_DISABLE_IMPLICIT_TOKEN", "").upper()
    if config.anonymous or switch in ("1", "ON", "YES", "TRUE"):
        return "", ""
    home = (
        variables.get("HF_HOME") or f"{variables.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
    )
    path = os.path.expandvars(os.path.expanduser(variables.get("HF_TOKEN_PATH") or f"{home}/token"))
    tokens = {name: variables.get(name, "") for name in ("HF_TOKEN", "HUGGING_FACE_HUB_TOKEN")}
    with contextlib.suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
        tokens[path] = file.read(4096)
    for origin, token in tokens.items():
        if token := token.strip():
            if not fits_header(token):
                raise ConfigError(f"the token in {origin} must be one line of ASCII text")
            return origin, token
    return "", ""
