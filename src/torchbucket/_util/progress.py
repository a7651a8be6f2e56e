"""Progress on standard error: a bar on a terminal, an occasional line in a log."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from torchbucket._util.ranks import find_ranks
from torchbucket._util.text import printable

if TYPE_CHECKING:
    import rich.progress

_QUIET_S = 0.5  # quick work shows nothing
_REDRAW_S = 0.1
_LOG_EVERY_S = 30.0


class Progress:
    """Shown by rank 0 only. It starts no thread, so it is safe to fork beside."""

    def __init__(self, title: str, *, total: int | None = None, done: int = 0, show: bool = True):
        self._title, self._total, self._done = printable(title), total, done
        self._show = show and find_ranks().rank == 0
        self._on_terminal = self._show and sys.stderr is not None and sys.stderr.isatty()
        self._due = time.monotonic() + (_QUIET_S if self._on_terminal else _LOG_EVERY_S)
        self._bar: rich.progress.Progress | None = None

    @property
    def is_due(self) -> bool:
        """Whether the next `advance` draws, so that a costly note is only made then."""
        return self._show and time.monotonic() >= self._due

    def advance(self, count: int = 1, note: str = "") -> None:
        self._done += count
        if not self.is_due:
            return
        self._due = time.monotonic() + (_REDRAW_S if self._on_terminal else _LOG_EVERY_S)
        amount = f"{self._done:,}" + (f"/{self._total:,}" if self._total is not None else "")
        text = f"{amount}  {printable(note)}".rstrip()
        if not self._on_terminal:
            print(f"{self._title}  {text}", file=sys.stderr, flush=True)
            return
        bar = self._bar = self._bar or self._start_bar()
        bar.update(
            bar.task_ids[0], total=self._total, completed=self._done, text=text, refresh=True
        )

    def move_to(self, done: int, total: int | None, note: str) -> None:
        """For work whose end is found on the way."""
        self._total = total
        self.advance(done - self._done, note)

    def __enter__(self) -> Progress:
        return self

    def __exit__(self, *exc_info: object) -> None:
        if self._bar:
            self._bar.stop()

    def _start_bar(self) -> rich.progress.Progress:
        from rich import console, progress

        bar = progress.Progress(
            progress.TextColumn("{task.description}", markup=False),
            progress.BarColumn(bar_width=20),
            progress.TextColumn("{task.fields[text]}", markup=False),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
        )
        bar.add_task(self._title, total=self._total, completed=self._done, text="")
        bar.start()
        return bar


def say(message: str) -> None:
    """Tell the user something on standard error, from rank 0 only."""
    if find_ranks().rank == 0:
        print(printable(message), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    """From any rank. It needs no lock, so a signal handler may call it."""
    with contextlib.suppress(OSError):
        os.write(2, f"torchbucket: {printable(message)}\n".encode(errors="backslashreplace"))


def in_columns(header: Sequence[str], rows: Iterable[Sequence[str]], left: int = 1) -> list[str]:
    """The lines of a table. The first `left` columns are set to the left, and the others right."""
    from rich import console, table  # slow to import

    columns = [
        table.Column(name, justify="left" if at < left else "right")
        for at, name in enumerate(header)
    ]
    grid = table.Table(*columns, box=None, pad_edge=False)
    for row in rows:
        grid.add_row(*row)
    lines = console.Console(width=10_000, markup=False, emoji=False).render_lines(grid, pad=False)
    return ["".join(segment.text for segment in line).rstrip() for line in lines]


def first_few(names: Iterable[str]) -> str:
    names = list(names)
    return ", ".join(names[:10]) + f" and {len(names) - 10:,} more" * (len(names) > 10)


def count_of(count: int, thing: str) -> str:
    return f"{count:,} {thing}" + "s" * (count != 1)


def format_bytes(count: float) -> str:
    units = ["KiB", "MiB", "GiB", "TiB"]
    power = sum(count >= 1024**n for n in range(1, len(units) + 1))
    return f"{count / 1024**power:,.1f} {units[power - 1]}" if power else f"{count:.0f} bytes"
