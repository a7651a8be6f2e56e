"""A storage writer and reader for torch.distributed.checkpoint."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import os
import re
import secrets
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import torch

from torchbucket import storage
from torchbucket._errors import AccessError, Error, NotFoundError, StoreError
from torchbucket._util.versions import has_torch_for, require_torch_for
from torchbucket.checkpoint._record import FileSum
from torchbucket.checkpoint.layouts._checked_files import SummingWriter, VerifyingReader
from torchbucket.checkpoint.layouts._trust import WeightsOnlyPlanner, load_metadata
from torchbucket.storage import BLOCK, Reader, Span, Store, StoreConfig, Uri

if TYPE_CHECKING or has_torch_for(_FEATURE := "StorageReader and StorageWriter"):
    from torch.distributed.checkpoint import (
        FileSystemReader,
        FileSystemWriter,
        LoadPlan,
        LoadPlanner,
    )
    from torch.distributed.checkpoint.filesystem import FileSystemBase
    from torch.distributed.checkpoint.metadata import StorageMeta
else:

    class FileSystemBase:  # so that the names exist, and say what they need when they are used
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            require_torch_for(_FEATURE)

    FileSystemReader = FileSystemWriter = FileSystemBase

Path = str | os.PathLike[Any]

_DATA_FILE = re.compile(r"__\d+_([0-9a-f]{8}_)?\d+\.distcp")
_LARGEST_GAP = 4 * BLOCK  # that is cheaper to read through than to ask around
_LARGEST_MERGE = 32 << 20


class StorageWriter(FileSystemWriter):
    """A `storage_writer` for `save` and `async_save` of `torch.distributed.checkpoint`.

    Each rank writes one file, in parallel parts, in torch's own format. It needs PyTorch 2.4 or
    later. Its methods are for torch to call.

    Args:
        uri: The checkpoint's folder.
        overwrite: Whether to replace a checkpoint that is at `uri` already. The old one stays
            whole until the new one is. With False, such a save fails.
        config: How to reach the store. None uses the defaults and the environment.

    Raises:
        ConfigError: `uri` is not valid, or PyTorch is too old.
    """

    _replaced: Sequence[str] = ()  # the keys of the old data, on the coordinator

    def __init__(
        self, uri: Uri, *, overwrite: bool = False, config: StoreConfig | None = None
    ) -> None:
        super().__init__(".", sync_files=False, overwrite=overwrite)
        self._attach(uri, config)

    def _attach(self, uri: Uri, config: StoreConfig | None) -> None:
        self.fs: Any = _Files(config)
        self.path = self.fs.init_path(uri)

    def prepare_global_plan(self, plans: list[Any]) -> list[Any]:
        """Give new data other names than the old, so that writing the metadata switches all."""
        plans = super().prepare_global_plan(plans)
        is_together = getattr(self, "use_collectives", True)  # or each rank commits by itself
        self._replaced = ()
        if not (self.overwrite and is_together):
            return plans
        with contextlib.suppress(AccessError):  # keys that may not list must still save
            self._replaced = self.fs.data_keys(self.path)
            if not self._replaced:
                return plans
        token = secrets.token_hex(4)
        return [
            dataclasses.replace(plan, storage_data=type(plan.storage_data)(f"__{rank}_{token}_"))
            for rank, plan in enumerate(plans)
        ]

    def finish(self, metadata: Any, results: Any) -> None:
        """Write the metadata, and then remove the data of the checkpoint that this replaces."""
        super().finish(metadata, results)
        replaced, self._replaced = self._replaced, ()
        try:
            if replaced:
                storage.run(self.fs.connect(self.path)[0].delete_many, replaced)
        except StoreError as error:
            message = f"{self.path} is saved, but the data that it replaces stays: {error}"
            warnings.warn(message, stacklevel=1)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        """Tell whether `checkpoint_id` is a path or URI that torchbucket understands."""
        return _Files.validate_checkpoint_id(checkpoint_id)


class StorageReader(FileSystemReader):
    """A `storage_reader` for `load` of `torch.distributed.checkpoint`, at any world size.

    Items that lie close together are fetched as one range, and ranges in parallel. It needs
    PyTorch 2.4 or later. Its methods are for torch to call.

    Args:
        uri: The checkpoint's folder.
        trust: Whether to load objects of any class, as torch's own reader does, which lets the
            checkpoint run code. Otherwise loading fails unless the metadata holds only torch's
            own classes, and the items only what `weights_only=True` allows.
        config: How to reach the store. None uses the defaults and the environment.

    Raises:
        ConfigError: `uri` is not valid, or PyTorch is too old.
    """

    def __init__(self, uri: Uri, *, trust: bool = False, config: StoreConfig | None = None) -> None:
        super().__init__(".")
        self._trust = trust
        self.fs: Any = _Files(config)
        self.path = self.fs.init_path(uri)

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        """Tell whether `checkpoint_id` is a path or URI that torchbucket understands."""
        return _Files.validate_checkpoint_id(checkpoint_id)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        """Read the metadata. Without `trust`, other classes than torch's raise `DataError`."""
        if self._trust:
            return super().read_metadata(*args, **kwargs)
        rank = kwargs.get("rank")  # for a checkpoint that was saved without collectives
        uri = self.fs.concat_path(self.path, ".metadata" if rank is None else f"__{rank}.metadata")
        with self.fs.open_reader(uri) as file:
            metadata = load_metadata(file.read(), uri)
        metadata.storage_meta = getattr(metadata, "storage_meta", None) or StorageMeta()
        metadata.storage_meta.load_id = self.load_id
        return metadata

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> torch.futures.Future[None]:
        """Fetch the items of `plan`, and hand them to `planner`."""
        guarded: Any = planner if self._trust else WeightsOnlyPlanner(planner, str(self.path))
        groups = deque(self._merged(plan))
        names = {group.name for group in groups}
        readers = {
            name: self.fs.open_reader(self.fs.concat_path(self.path, name)) for name in names
        }
        spans = storage.read_spans((readers[g.name], g.start, g.stop) for g in list(groups))
        with contextlib.closing(spans):
            for span in spans:
                # torch decodes the items, from a file that is by now in memory.
                self.fs.fetched = span
                try:
                    part = dataclasses.replace(plan, items=groups.popleft().items)
                    super().read_data(part, guarded)
                finally:
                    self.fs.fetched = None
        done: torch.futures.Future[None] = torch.futures.Future()
        done.set_result(None)
        return done

    def _merged(self, plan: LoadPlan) -> list[_Group]:
        groups: list[_Group] = []
        places = [(self.storage_data[item.storage_index], item) for item in plan.items]
        for place, item in sorted(places, key=lambda p: (p[0].relative_path, p[0].offset)):
            name, start, stop = place.relative_path, place.offset, place.offset + place.length
            last = groups[-1] if groups and groups[-1].name == name else None
            fits = last and (stop <= last.stop or stop - last.start <= _LARGEST_MERGE)
            if last and fits and start - last.stop <= _LARGEST_GAP:
                groups[-1] = last._replace(stop=max(stop, last.stop))
                last.items.append(item)
            else:
                groups.append(_Group(name, start, stop, [item]))
        return groups


class _Group(NamedTuple):
    name: str
    start: int
    stop: int
    items: list[Any]


class _Files(FileSystemBase):
    """The file system that torch's classes work on. It notes the sums of what it writes."""

    def __init__(self, config: StoreConfig | None) -> None:
        self._config = config
        self._not_renamed: dict[str, bytes] = {}
        self.sums: dict[str, FileSum] = {}
        self.expected: Mapping[str, FileSum] | None = None
        self.fetched: Span | None = None

    @contextlib.contextmanager
    def create_stream(self, path: Path, mode: str) -> Iterator[io.IOBase]:
        uri = os.fspath(path)
        if mode == "rb":
            with self.fetched or self.open_reader(uri) as reader:
                yield reader
        elif uri.endswith(".tmp"):  # the metadata; an object needs no rename to appear whole
            yield (memory := io.BytesIO())
            self._not_renamed[uri] = memory.getvalue()
        else:
            with SummingWriter(*self.connect(uri)) as writer:
                yield writer
            self.sums[os.path.basename(uri)] = writer.file_sum

    def open_reader(self, uri: str) -> Reader:
        if self.expected is None:
            return storage.open(uri, config=self._config)
        store, key = self.connect(uri)
        return VerifyingReader.open(store, key, self.expected[os.path.basename(uri)])

    def connect(self, path: Path) -> tuple[Store, str]:
        return storage.connect(path, self._config)

    def data_keys(self, folder: Path) -> list[str]:
        store, key = self.connect(folder)
        prefix = storage.as_folder(key)
        keys = (key for page in store.scan(f"{prefix}__", recursive=False) for key in page.keys)
        return [key for key in keys if _DATA_FILE.fullmatch(key, len(prefix))]

    def rename(self, path: Path, new_path: Path) -> None:
        with self.create_stream(new_path, "wb") as file:
            file.write(self._not_renamed.pop(os.fspath(path)))

    def rm_file(self, path: Path) -> None:
        """Only ever called for the metadata that `rename` is about to replace."""

    def exists(self, path: Path) -> bool:
        store, key = self.connect(path)
        try:
            storage.run(store.head, key)
        except NotFoundError:
            return False
        return True

    def concat_path(self, path: Path, suffix: str) -> str:
        return storage.as_folder(os.fspath(path)) + suffix

    def init_path(self, path: Path) -> str:
        return str(storage.parse_uri(path))

    def mkdir(self, path: Path) -> None:
        """Folders come with their files."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Path) -> bool:
        try:
            storage.parse_uri(checkpoint_id)
        except Error:
            return False
        return True
