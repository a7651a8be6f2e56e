"""The keys that lead to a sample's record."""

from __future__ import annotations

import os
import struct
from collections.abc import Sequence
from typing import Any

from torchbucket._util.digest import short_digest
from torchbucket.data._stacks import resolve
from torchbucket.data.cache._database import FILE_DIGEST, RECORD, SHORTCUT, Database
from torchbucket.data.cache._filler import Filler
from torchbucket.data.cache._sources import Source, content_digest
from torchbucket.storage import translated

_STATUS = struct.Struct("<Qqq")
_LONGEST_KEY = 511  # LMDB's


class Keys:
    def __init__(
        self, dataset: Any, sources: Sequence[Source], database: Database, filler: Filler
    ) -> None:
        self._dataset, self._sources = dataset, sources
        self._database, self._filler = database, filler
        self._source_of = {id(source.leaf): source for source in sources}
        self._is_pinned = dataset is None or any(s.leaf is dataset and s.is_pinned for s in sources)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._source_of = {id(source.leaf): source for source in self._sources}  # this process's

    def of_record(self, index: int) -> bytes:
        """A digest of what the sample is."""
        leaf, index = resolve(self._dataset, index)
        source = self._source_of[id(leaf)]
        identity: object = index
        if source.has_files:
            paths, identity = source.files_of(index)
            identity = identity, *map(self._content, paths)
        elif source.has_ids:
            identity = leaf.sample_id(index)
        return RECORD + short_digest(source.recipe, identity)

    def shortcut(self, index: int, link: bytes) -> bytes:
        """A key whose value is `of_record`, which costs more than verifying the record does.

        It is the view's own link if the view pins the sample, and else that link with the status
        of the sample's files. For any other sample there is none.
        """
        if self._is_pinned:
            return link
        leaf, index = resolve(self._dataset, index)
        if not (source := self._source_of[id(leaf)]).has_files:
            return b""
        shortcut = SHORTCUT + link[1:]
        try:
            for path in source.files_of(index)[0]:
                status = os.stat(path)
                shortcut += _STATUS.pack(status.st_ino, status.st_mtime_ns, status.st_ctime_ns)
        except OSError:
            return b""  # `of_record` names it
        return shortcut if len(shortcut) <= _LONGEST_KEY else b""

    def _content(self, path: str) -> bytes:
        """A digest of a file, which is read only when it was not seen in this state before."""
        try:
            status = os.stat(path)
        except OSError as error:
            raise translated(error, path) from error
        times = status.st_mtime_ns, status.st_ctime_ns
        key = FILE_DIGEST + short_digest(path, status.st_size, *times)
        if (content := self._database.get(key)) is None:
            self._filler.add_spare(key, content := content_digest(path))
        return content
