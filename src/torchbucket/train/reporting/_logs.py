"""The history as files under the output.

They are only ever made from the history, which a checkpoint holds. So a resumed run replaces what
a killed one wrote beyond that checkpoint, and no step appears twice.
"""

from __future__ import annotations

import importlib.util
import io
import time
from collections.abc import Callable, Collection, Sequence
from functools import partial

from torchbucket import storage
from torchbucket._errors import ConfigError, require_one_of
from torchbucket.checkpoint import Background
from torchbucket.storage import StoreConfig
from torchbucket.train.reporting._loggers import Logger, Loggers, Row
from torchbucket.train.reporting._tables import Table
from torchbucket.train.reporting._trackers import TRACKERS

FORMATS = ("jsonl", "csv", "tensorboard")
_EVERY_S = 60.0
_EVENTS = "tensorboard/events.out.tfevents."


def formats_and_loggers(logs: Sequence[str | Logger] | str | Logger) -> tuple[list[str], Loggers]:
    """Sort the entries of the setting `logs` into the two kinds."""
    formats, loggers = list[str](), list[Logger]()
    for entry in logs if isinstance(logs, Collection) and not isinstance(logs, str) else [logs]:
        if isinstance(entry, Logger) and not isinstance(entry, type):
            loggers.append(entry)
        elif not isinstance(entry, str):
            raise ConfigError(
                f"logs takes names, and objects with the methods of tb.Logger, not {entry!r}"
            )
        elif entry in TRACKERS:
            loggers.append(TRACKERS[entry]())
        else:
            require_one_of((*FORMATS, *TRACKERS), logs=entry)
            formats.append(entry)
    return formats, Loggers(loggers)


class Logs:
    def __init__(
        self,
        output: str,
        formats: Sequence[str],
        require_owner: Callable[[], None],
        config: StoreConfig | None,
    ) -> None:
        self._require_owner = require_owner
        self._formats = list(formats)
        if "tensorboard" in self._formats and not importlib.util.find_spec("tensorboard"):
            raise ConfigError("TensorBoard logs need a package: pip install tensorboard")
        self._store, self._prefix = storage.connect(output, config)
        self._writing: Background | None = None
        self.start_over()

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def start_over(self) -> None:
        self._due = time.monotonic() + _EVERY_S
        self._files = self._rows_sent = 0
        self._last_sent: Row = {}
        self._lines = bytearray()  # of every row but the last, which may still grow

    def write(self, rows: Sequence[Row]) -> None:
        """Upload in the background."""
        self.wait()
        self._due = time.monotonic() + _EVERY_S
        if rows and self._formats:
            self._writing = Background(
                partial(self._write, [*rows[:-1], dict(rows[-1])]), "logging"
            )

    def wait(self) -> None:
        if self._writing:
            self._writing.wait()

    def _write(self, rows: list[Row]) -> None:
        self._require_owner()
        fresh = rows[max(0, self._rows_sent - 1) :]
        if "jsonl" in self._formats:
            self._lines += Table(".jsonl").encode(fresh[:-1])
            self._put("log.jsonl", bytes(self._lines) + Table(".jsonl").encode(fresh[-1:]))
        if "csv" in self._formats:
            columns = list(dict.fromkeys(name for row in rows for name in row))
            self._put("log.csv", Table(".csv", columns).encode(rows))
        if "tensorboard" in self._formats:
            unsent = {name: v for name, v in fresh[0].items() if name not in self._last_sent}
            self._add_events([{**unsent, "step": fresh[0]["step"]}, *fresh[1:]])
        self._rows_sent, self._last_sent = len(rows), rows[-1]

    def _add_events(self, rows: list[Row]) -> None:
        """A file for each upload, since TensorBoard follows new files but not replaced ones."""
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        if not self._files:
            old = [key for page in self._store.scan(self._prefix + _EVENTS) for key in page.keys]
            storage.run(self._store.delete_many, old)
        writer = RecordWriter(file := io.BytesIO())
        writer.write(Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString())
        for row in rows:
            event = Event(wall_time=time.time(), step=int(row["step"]))
            for name in row.keys() - {"step"}:
                event.summary.value.add(tag=name, simple_value=row[name])
            writer.write(event.SerializeToString())
        self._put(f"{_EVENTS}{int(time.time())}.{self._files:06}", file.getvalue())
        self._files += 1

    def _put(self, name: str, data: bytes) -> None:
        storage.run(self._store.put, self._prefix + name, data)
