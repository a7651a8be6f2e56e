"""The interface that every store has, and the values that pass through it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from itertools import compress
from typing import Any, NamedTuple, NoReturn

from torchbucket._errors import ChangedError, ConfigError
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._uri import Location
from torchbucket.storage.http._messages import Body, Bytes, Op

BY_TIME = "modified-"  # starts the version of an object that has no ETag
Checksum = dict[str, str] | None  # as from `Store.checksum`


class ObjectInfo(NamedTuple):
    """One version of an object. The ETag is an opaque tag without quotes, never a checksum."""

    key: str
    size: int
    etag: str


@dataclass
class Page:
    """A stretch of a listing, in columns because there may be millions of rows.

    `times` are as the store gave them, since few need them; see `seconds_of`.
    """

    keys: list[str] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    etags: list[str] = field(default_factory=list)
    folders: list[str] = field(default_factory=list)
    times: list[Any] = field(default_factory=list)

    @classmethod
    def of(cls, file: Details) -> Page:
        key, size, etag = file.info
        return cls([key], [size], [etag], [], [file.modified_s])

    def checked(self) -> Page:
        """Raises ValueError if a reply gave an impossible size, or text that is not Unicode."""
        if self.sizes and not 0 <= min(self.sizes) <= max(self.sizes) < 1 << 63:
            raise ValueError("an impossible size")
        "".join([*self.keys, *self.etags, *self.folders]).encode()
        return self

    def only(self, is_wanted: Callable[[str], object]) -> Page:
        """A page with only the keys and folders that `is_wanted` accepts."""
        wanted, folders = list(map(is_wanted, self.keys)), list(filter(is_wanted, self.folders))
        columns: Any = self.keys, self.sizes, self.etags, self.times
        keys, sizes, etags, times = (list(compress(column, wanted)) for column in columns)
        return Page(keys, sizes, etags, folders, times)

    def __iter__(self) -> Iterator[ObjectInfo]:
        return map(ObjectInfo, self.keys, self.sizes, self.etags)


def content_tag(etag: str) -> str:
    """An ETag without the Hub's commit, which changes whenever any other file does."""
    return etag[:-41] if etag[-41:-40] == "@" and len(etag) > 41 else etag


def seconds_of(time: str | float) -> float:
    """A time from a listing, since 1970; 0 if there was none that makes sense."""
    if not isinstance(time, str):
        return time
    try:
        if time.endswith("GMT"):  # Azure's
            from email.utils import parsedate_to_datetime  # slow to import

            return parsedate_to_datetime(time).timestamp()
        return datetime.fromisoformat(time[:19] + "+00:00").timestamp()
    except ValueError:
        return 0.0


class Details(NamedTuple):
    info: ObjectInfo
    modified_s: float
    origin: str  # what a copy was made from; see copying/_stamps.py
    headers: Mapping[str, str] = {}  # to keep in a copy: "content-type", "meta-NAME" and the like


class Upload(NamedTuple):
    key: str
    upload_id: str
    mark: str = ""  # stored with the object, to recognise it if the last reply is lost
    checksum: str = ""
    origin: str = ""
    headers: Mapping[str, str] = {}  # as in `Details`


class Part(NamedTuple):
    number: int
    etag: str
    checksum: str = ""


class Store(ABC):
    """One bucket, or the local file system. Methods that return an `Op` are run as a `Future`.

    One that can only be read needs just `inspect` and `read`. It says below what else it can do.
    """

    can_list = False
    can_list_from_key = False  # so that a listing can be split
    can_write = False  # whole objects and in parts
    can_copy_parts = False
    needs_equal_parts = False
    is_local = False

    def __init__(self, scheme: str, bucket: str, config: StoreConfig) -> None:
        self.scheme, self.bucket, self.config = scheme, bucket, config
        self.budget = config.memory_budget_mib << 20

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.scheme, self.bucket, self.config)

    def uri(self, key: str) -> str:
        return str(Location(self.scheme, self.bucket, key))

    def shares_endpoint(self, other: Store) -> bool:
        """Whether the store itself might copy between the two."""
        return False

    def checksum(self, data: Body, kind: str) -> dict[str, str]:
        """What `put_part` sends along. Any thread may work it out beforehand."""
        return {}

    def head(self, key: str) -> Op[ObjectInfo]:
        return (yield from self.inspect(key)).info

    @abstractmethod
    def inspect(self, key: str) -> Op[Details]: ...

    def get(self, key: str, max_bytes: int) -> Op[tuple[ObjectInfo, bytes | None]]:
        """Read the current version whole, or only describe it if it is over `max_bytes`."""
        info = yield from self.head(key)
        return info, (yield from self.read(info, 0, info.size)) if info.size <= max_bytes else None

    @abstractmethod
    def read(
        self, info: ObjectInfo, start: int, stop: int, into: memoryview | None = None
    ) -> Op[bytes]:
        """Read a range that lies within that version, or raise `ChangedError`.

        With `into`, which must have the range's length, the bytes go there and none are returned.
        """

    def scan(self, prefix: str, *, recursive: bool = True) -> Iterator[Page]:
        """List the keys that start with `prefix`, each once. Pages come in no particular order."""
        raise ConfigError(f"{self.uri(prefix)} cannot be listed; name each of its files")

    def put(
        self, key: str, data: Bytes, *, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Op[None]:
        self.refuse()

    def copy(self, source: Store, info: ObjectInfo, key: str) -> Op[None]:
        """Copy up to 5 GiB from the same endpoint: through memory, unless the store can do it."""
        yield from self.put(key, (yield from source.read(info, 0, info.size)))

    def create_upload(
        self, key: str, *, for_copy: bool = False, origin: str = "", headers: Mapping[str, str] = {}
    ) -> Op[Upload]:
        self.refuse()

    def put_part(
        self, upload: Upload, number: int, offset: int, data: Body, checksum: Checksum = None
    ) -> Op[Part]:
        self.refuse()

    def copy_part(
        self, upload: Upload, number: int, source: Store, info: ObjectInfo, start: int, stop: int
    ) -> Op[Part]:
        self.refuse()

    def complete_upload(self, upload: Upload, parts: Sequence[Part]) -> Op[None]:
        self.refuse()

    def abort_upload(self, upload: Upload) -> Op[None]:
        """Succeeds also if the upload is gone."""
        self.refuse()

    def list_uploads(self, prefix: str) -> Op[list[Upload]]:
        self.refuse()

    def delete(self, key: str) -> Op[None]:
        """Succeeds also if there is no such object."""
        self.refuse()

    def delete_many(self, keys: Sequence[str]) -> Op[None]:
        for key in keys:
            yield from self.delete(key)

    def refuse(self) -> NoReturn:
        raise ConfigError(f"{self.uri('')} can only be read")

    def changed(self, info: ObjectInfo, found: str) -> ChangedError:
        return ChangedError(
            f"{self.uri(info.key)} has changed since it was listed or opened: expected ETag "
            f"{info.etag} and {info.size} bytes, found {found}. List, index or open it again"
        )
