"""Sending a run's log to services such as Weights & Biases.

Such a service cannot take a step back. So each row goes out once, when it is complete, and a
resumed run sends only the rows after the last one that the service has.
"""

from __future__ import annotations

import contextlib
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Protocol, runtime_checkable

from torchbucket._errors import ConfigError, Error
from torchbucket._util.progress import warn

Ending = Literal["finished", "stopped", "failed"]
Row = Mapping[str, float]

_RETRY_S = 30.0
_PATIENCE_S = 20.0  # at the end, for each row; torchrun kills a rank 30 s after a signal


@runtime_checkable
class Logger(Protocol):
    """Receives the log of an `Executor`. Any object with these three methods can be in its `logs`.

    Only rank 0 calls them.
    """

    def start(self, run_id: str, name: str, settings: Mapping[str, Any]) -> int:
        """Open a curve, or go on with it.

        An exception here stops a new run before it trains. A resumed run warns, and goes on without
        this logger.

        Args:
            run_id: 21 letters and digits, which stay the same when the run is resumed. They change
                when steps that were logged are trained again in another way, as after a rewind.
            name: The name of the output folder.
            settings: The run's settings, under dotted names such as "optimizer.lr".

        Returns:
            The last step that it has of this curve, or 0. It is sent all later ones.
        """

    def log(self, step: int, values: Mapping[str, float]) -> None:
        """Take one step's values. Steps come in order, from a thread that training never waits for.

        After an exception the user is warned, and the same step is sent again later.

        Args:
            step: Counts from 1.
            values: By names such as "train/flowers/loss".
        """

    def finish(self, state: Ending) -> None:
        """End this job's part of the curve. A job that is killed does not get here.

        Args:
            state: "finished", "failed", or "stopped" after a signal.
        """


class Curve(NamedTuple):
    """`reached` is the last step that the run's earlier jobs can have logged."""

    id: str
    name: str
    settings: Mapping[str, Any]
    reached: int


class Loggers:
    """Passes the rows of a history on to each logger."""

    def __init__(self, loggers: Sequence[Logger]) -> None:
        self.all = list(loggers)
        self._senders: list[_Sender] = []
        self._rows_sent = 0

    @contextlib.contextmanager
    def started(self, curve: Curve, *, is_resume: bool) -> Iterator[None]:
        self._rows_sent = 0
        state: Ending = "finished"
        try:
            for logger in self.all:
                try:
                    self._senders.append(_Sender(logger, curve))
                except ConfigError:
                    raise
                except Exception as error:
                    failure = f"the logger {type(logger).__name__} could not start: {error}"
                    if not is_resume:
                        raise Error(failure) from error
                    # Nobody may be watching a restart, and the rows can be sent later.
                    warn(f"{failure}. It gets this job's steps when the run is next started")
            yield
        except BaseException as error:
            state = "failed" if isinstance(error, Exception) else "stopped"
            raise
        finally:
            while self._senders:
                self._senders.pop().finish(state)

    def send(self, rows: Sequence[Row]) -> None:
        """`rows` is the whole log so far, and nothing may be added to any of them later."""
        if self._senders and len(rows) > self._rows_sent:
            fresh, self._rows_sent = rows[self._rows_sent :], len(rows)
            for sender in self._senders:
                sender.add(fresh)


class _Sender:
    def __init__(self, logger: Logger, curve: Curve) -> None:
        self._logger, self._name = logger, type(logger).__name__
        self._last_step = logger.start(curve.id, curve.name, curve.settings) or 0
        if self._last_step > curve.reached:
            warn(
                f"the logger {self._name} has steps up to {self._last_step} that are not from this "
                "run, and is sent only later ones. Give each Executor a curve of its own"
            )
        self._waiting: deque[Row] = deque()
        self._has_rows, self._is_ending = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=self._work, name="torchbucket-log", daemon=True)
        self._thread.start()

    def add(self, rows: Sequence[Row]) -> None:
        self._waiting.extend(row for row in rows if row["step"] > self._last_step)
        self._has_rows.set()

    def finish(self, state: Ending) -> None:
        self._is_ending.set()
        self._has_rows.set()
        left = None
        while self._thread.is_alive() and left != len(self._waiting):
            left = len(self._waiting)
            self._thread.join(_PATIENCE_S)
        for row in list(self._waiting)[:1]:
            warn(
                f"the logger {self._name} lacks the steps from {row['step']} on. Run the same "
                "command again to send them"
            )
        if not self._thread.is_alive():
            try:
                self._logger.finish(state)
            except Exception as error:  # the model is safe, and the job's own result must show
                warn(f"the logger {self._name} could not finish: {error}")

    def _work(self) -> None:
        has_warned = False
        while True:
            self._has_rows.wait()
            self._has_rows.clear()
            is_last_try = self._is_ending.is_set()
            try:
                while self._waiting:
                    values = dict(self._waiting[0])
                    self._logger.log(int(values.pop("step")), values)
                    self._waiting.popleft()
                    has_warned = False
            except Exception as error:  # a service that is away must not cost the training
                if not has_warned:
                    warn(f"the logger {self._name} failed, and will be tried again: {error}")
                has_warned = True
                self._is_ending.wait(_RETRY_S)
                self._has_rows.set()
            if is_last_try:
                return
