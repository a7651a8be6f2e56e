"""`tb.copy`."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field

from torchbucket._errors import (
    ConfigError,
    CopyError,
    Error,
    NotFoundError,
    StoreError,
    UnavailableError,
)
from torchbucket._util.progress import Progress, count_of, format_bytes
from torchbucket.storage._config import StoreConfig
from torchbucket.storage._selection import Patterns, Selection, is_folder_marker
from torchbucket.storage._store import Store
from torchbucket.storage._trees import checked_filter, file_at, is_folder
from torchbucket.storage._uri import Uri, as_folder
from torchbucket.storage.backends._local import translated
from torchbucket.storage.copying._atomic_file import safe_name
from torchbucket.storage.copying._failures import NO_SPACE, copy_error
from torchbucket.storage.copying._moxing import MOST_THREADS, connect_to_copy
from torchbucket.storage.copying._runner import Plan, run_plans
from torchbucket.storage.copying._transfer import File, Transfer
from torchbucket.storage.http._futures import run

_MOST_FAILURES_IN_A_ROW = 1000


@dataclass
class CopyResult:
    """What `copy` has done, or in a dry run would do.

    Attributes:
        files: How many files were copied.
        bytes: The total size of those files, in bytes.
        unchanged: How many files were skipped because the destination has the same content.
        planned: After a dry run, the source and the destination of each file that would be copied.
            It is empty after a real copy.
    """

    files: int = 0
    bytes: int = 0
    unchanged: int = 0
    planned: list[tuple[str, str]] = field(default_factory=list)

    def __str__(self) -> str:
        return f"{count_of(self.files, 'file')} ({format_bytes(self.bytes)})"


def copy(
    src: Uri,
    dst: Uri,
    *,
    include: Patterns = None,
    exclude: Patterns = None,
    dry_run: bool = False,
    progress: bool = True,
    config: StoreConfig | None = None,
    src_config: StoreConfig | None = None,
    dst_config: StoreConfig | None = None,
) -> CopyResult:
    """Copy a file, or the contents of a folder, between any two stores or local paths.

    Files and their parts are copied many at a time, and no file has its name before it is whole.
    A file is skipped only if the destination provably has the same content, so a second call
    finishes an interrupted copy. Hidden files are copied too, and nothing is deleted. A copy from
    bucket to bucket keeps the content type and the user metadata.

    Args:
        src: The URI or path of a file or a folder.
        dst: The URI or path to copy to. The contents of a folder go directly into it. A single
            file goes into it if it is a folder or ends in "/", and otherwise gets this name.
        include: One shell pattern or several, such as "*.{jpg,png}", for the names relative to
            `src` that are to be copied. Case is ignored, `*` also matches "/", and a folder's name
            stands for all that is in it. None copies everything.
        exclude: Patterns of the same kind for names to leave out, even if `include` matches them.
            Write "**/name" for a name at any depth. None leaves nothing out.
        dry_run: Whether to copy nothing, and only report what would be copied.
        progress: Whether to show progress on standard error.
        config: The settings for both stores. None means the defaults.
        src_config: The settings for the source's store. None means `config`.
        dst_config: The settings for the destination's store. None means `config`.

    Returns:
        How many files were copied, their size, and how many were skipped.

    Raises:
        NotFoundError: There is no file or folder at `src`.
        ConfigError: The source and the destination are the same, or a pattern in `exclude` matches
            nothing as it stands but would match at another depth.
        CopyError: Some files of a folder failed. The others were copied, unless a full disk, a
            store that does not answer or 1,000 failures in a row ended the copy early.
        StoreError: A single file could not be copied, or a folder could not be listed.
    """
    selection = Selection(include, exclude, hidden=True)
    source, key = connect_to_copy(src, src_config or config)
    target, goal = connect_to_copy(dst, dst_config or config)
    details = file_at(source, key)
    if details is None:
        copying = Copying(source, target, as_folder(goal), dry_run=dry_run, progress=progress)
        accepts = checked_filter(source, as_folder(key), selection)
        return copying.run(copying.files_under(as_folder(key), accepts))

    name = details.info.key.rpartition("/")[2]
    if goal == as_folder(goal) or is_folder(target, goal):
        goal = as_folder(goal) + safe_name(name)
    elif target.is_local:
        goal = os.path.realpath(goal)  # write through a link, not over it
        if os.path.exists(goal) and not os.path.isfile(goal):
            raise StoreError(f"{goal} is a device or a pipe, and cannot be replaced by a file")
    if _place_in(source, target, goal) == _place_in(source, source, details.info.key):
        raise ConfigError(f"{target.uri(goal)} cannot be copied onto itself")
    try:
        files = [File(details.info, goal, details.modified_s)] * selection.accepts(name)
        return Copying(source, target, None, dry_run=dry_run, progress=progress).run(files)
    except CopyError as error:
        raise next(iter(error.failures.values())) from None


class Copying:
    """Many files on their way to the folder `root`. `options` are those of `Transfer`."""

    def __init__(
        self, source: Store, target: Store, root: str | None, *, progress: bool, **options: bool
    ) -> None:
        self._source, self._target, self._root = source, target, root
        self._is_dry, self._shows_progress = options.get("dry_run", False), progress
        self._transfer = Transfer(source, target, root, self._count_bytes, **options)
        self._result, self._failures = CopyResult(), dict[str, Error]()
        self._listed = self._bytes = self._failures_in_a_row = 0
        self._is_listed, self._stopped_by = False, ""
        self.on_done: Callable[[File], None] = lambda file: None

    def files_under(self, prefix: str, accepts: Callable[[str], bool]) -> Iterator[File]:
        source, target, root = self._source, self._target, self._root or ""
        own, inner = _place_in(source, source, prefix), _place_in(source, target, root)
        if inner == own:
            raise ConfigError(f"{source.uri(prefix)} cannot be copied onto itself")
        # A destination inside the source must not be copied again, and again.
        inner = inner[len(own) :] if inner and own is not None and inner.startswith(own) else None
        if target.is_local and not self._is_dry:
            self._transfer.destination.make_folder(root)
        for page in source.scan(prefix):
            files = []
            for info, modified in zip(page, page.times, strict=True):
                name = info.key[len(prefix) :]
                if not accepts(name) or (inner and name.startswith(inner)):
                    continue
                try:
                    if not (is_folder_marker(name) and info.size <= 0):
                        files.append(File(info, root + self._name_for(prefix, name), modified))
                    elif target.is_local and name.endswith("/") and not self._is_dry:
                        self._transfer.destination.make_folder(root + safe_name(name))
                except OSError as error:
                    self._fail(info.key, root + name, error)
            self._listed += len(files)
            yield from files
        self._is_listed = True

    def run(self, files: Iterable[File]) -> CopyResult:
        remote = self._source if self._target.is_local else self._target
        most = MOST_THREADS if self._transfer.by_moxing else remote.config.max_requests
        plans = run_plans(self._plans(files), most=most, budget=remote.budget)
        started_at, may_go_on = time.monotonic(), False
        with Progress("Copying", show=self._shows_progress) as bar, contextlib.closing(plans):
            try:
                for _ in plans:
                    if bar.is_due:
                        self._draw(bar, time.monotonic() - started_at)
            except OSError as error:  # of the listing
                if not self._failures:
                    raise translated(error, error.filename) from error.__cause__
                self._stopped_by, may_go_on = str(error), isinstance(error, UnavailableError)
        if self._failures:
            raise copy_error(self._failures, self._stopped_by, may_go_on=may_go_on)
        return self._result

    def _name_for(self, prefix: str, name: str) -> str:
        if not self._target.is_local:
            return name
        safe = safe_name(name)
        if safe != name:
            if name.endswith("/") or not safe:
                raise StoreError(f"{name!r} has content, but is no name for a file")
            with contextlib.suppress(NotFoundError):
                run(self._source.head, prefix + safe)
                raise StoreError(f"{name!r} and {safe!r} would be the same file")
        return safe

    def _plans(self, files: Iterable[File]) -> Iterator[Plan[None]]:
        for file in files:
            if self._stopped_by:
                return
            yield self._plan(file)

    def _plan(self, file: File) -> Plan[None]:
        try:
            if not self._target.is_local and not file.key.isascii():
                _require_utf8(file.key)
            size = yield from self._transfer.plan(file)
        except (OSError, Error) as error:
            self._fail(file.info.key, file.key, error)
            return
        result, self._failures_in_a_row = self._result, 0
        if size is None:
            result.unchanged += 1
        else:
            result.files, result.bytes = result.files + 1, result.bytes + size
            if self._is_dry:
                result.planned.append((self._source.uri(file.info.key), self._target.uri(file.key)))
        self.on_done(file)

    def _fail(self, key: str, goal: str, error: OSError | Error) -> None:
        if not isinstance(error, Error):
            error = translated(error, goal if self._target.is_local else key)
        # A traceback would keep the file's content in memory.
        error.__traceback__ = error.__cause__ = error.__context__ = None
        self._failures[self._source.uri(key)] = error
        self._failures_in_a_row += 1
        if getattr(error, "errno", None) in NO_SPACE:
            self._stopped_by = "the disk is full"
        elif isinstance(error, UnavailableError):
            self._stopped_by = "the store does not answer"
        elif self._failures_in_a_row >= _MOST_FAILURES_IN_A_ROW:
            self._stopped_by = "one file after another fails"

    def _count_bytes(self, count: int) -> None:
        self._bytes += count

    def _draw(self, bar: Progress, seconds: float) -> None:
        done = self._result.files + self._result.unchanged + len(self._failures)
        note = f"files  {format_bytes(self._bytes)}  {format_bytes(self._bytes / seconds)}/s"
        bar.move_to(
            done,
            self._listed or None,
            note + "  still listing" * (self._listed and not self._is_listed),
        )


def _place_in(source: Store, store: Store, key: str) -> str | None:
    """What `key` of `store` is called in `source`, if they are one."""
    if source.is_local and store.is_local:
        return os.path.realpath(key) + "/" * key.endswith("/")
    is_one = store is source or (source.bucket == store.bucket and source.shares_endpoint(store))
    return key if is_one else None


def _require_utf8(name: str) -> None:
    try:
        name.encode()
    except UnicodeEncodeError:
        raise StoreError(f"the name {name!r} is not UTF-8, which a key must be") from None
