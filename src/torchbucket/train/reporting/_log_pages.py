"""The older rows of a run's log, which lie beside its checkpoints so that those do not grow.

A page is named by its content and written before the first checkpoint that names it. So it never
changes, and a killed or rolled-back run cannot spoil the pages of another checkpoint.
"""

from __future__ import annotations

import hashlib
import json
import warnings
from collections.abc import Callable, Sequence

from torchbucket import storage
from torchbucket._errors import NotFoundError
from torchbucket.storage import Future, StoreConfig

Row = dict[str, float]

_ROWS_A_PAGE = 500


class LogPages:
    def __init__(self, folder: str, require_owner: Callable[[], None], config: StoreConfig | None):
        self._store, self._prefix = storage.connect(folder, config)
        self._require_owner = require_owner
        self._names: list[str] = []

    def store(self, rows: Sequence[Row]) -> tuple[list[str], Sequence[Row]]:
        """Write the full pages that are new. Returns the names of all, and the rows after them."""
        # Never with the last row, which may still grow.
        while (first := len(self._names) * _ROWS_A_PAGE) + _ROWS_A_PAGE < len(rows):
            data = json.dumps(rows[first : first + _ROWS_A_PAGE]).encode()
            self._require_owner()
            storage.run(self._store.put, self._prefix + _name_of(data), data)
            self._names.append(_name_of(data))
        return list(self._names), rows[first:]

    def load(self, names: Sequence[str]) -> list[Row]:
        """A page that is lost only shortens the log, so it does not stop the run."""

        def read(name: str) -> storage.Op[list[Row]]:
            try:
                data = (yield from self._store.get(self._prefix + name, 1 << 30))[1] or b""
            except NotFoundError:
                data = b""
            if _name_of(data) == name:
                return json.loads(data)  # type: ignore[no-any-return]
            uri = self._store.uri(self._prefix + name)
            warnings.warn(f"{uri} is missing or damaged, so the log lacks its rows", stacklevel=1)
            return []

        pages = list(storage.run_all(Future(read, name) for name in names))
        self._names = list(names) if all(pages) else []
        return [row for page in pages for row in page]


def _name_of(data: bytes) -> str:
    return f"{hashlib.sha256(data).hexdigest()[:16]}.json"
