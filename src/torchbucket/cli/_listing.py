"""The command `ls`. It loads no PyTorch, and `storage` only when it runs."""

import heapq
import itertools
import marshal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Annotated

import typer

import torchbucket as tb
from torchbucket._util.progress import count_of, format_bytes
from torchbucket.cli._common import Anonymous, Endpoint, Exclude, Include, Recursive, one_line

if TYPE_CHECKING:
    from torchbucket.storage import Page, Selection, Store, StoreConfig

Row = tuple[str, str]  # a key, and its line

_SORTED_IN_MEMORY_BYTES = 64 << 20


def ls(
    uri: Annotated[
        str,
        typer.Argument(
            help="A folder, a file, a pattern such as 'bos://b/*/*.jpg', or bos:// for its buckets."
        ),
    ],
    recursive: Recursive = False,
    long: Annotated[
        bool, typer.Option("--long", "-l", help="Add each file's bytes and its time in UTC.")
    ] = False,
    include: Include = None,
    exclude: Exclude = None,
    total: Annotated[
        bool, typer.Option("--total", help="End with the count and bytes of the files shown.")
    ] = False,
    by_folder: Annotated[
        bool, typer.Option("--by-folder", help="Show only each subfolder's totals, as du does.")
    ] = False,
    endpoint: Endpoint = None,
    anonymous: Anonymous = False,
) -> None:
    """List a folder, the matches of a pattern, or buckets, one name on each line."""
    from torchbucket.storage import Selection, bare_scheme, connect

    config = tb.StoreConfig(endpoint=endpoint, anonymous=anonymous)
    selection = Selection(include, exclude, hidden=True)
    if scheme := bare_scheme(uri):
        if recursive or total or by_folder:
            raise tb.ConfigError(
                f"--recursive, --total and --by-folder need more than {scheme}://; name a folder"
            )
        _show_buckets(scheme, config, selection, long)
        return

    store, key = connect(uri, config)
    folder, pages, is_in_order = _find(store, key, recursive or by_folder)
    if include or exclude:
        pages = _selected(pages, store, folder, selection, must_match=bool(include))
    totals = _Totals(len(folder), by_folder)
    pages = map(totals.add, pages)
    if by_folder:
        for _ in pages:
            pass
        sys.stdout.writelines(totals.lines_of_folders())
    else:
        text_of = _text_as_listed if is_in_order else _text_sorted
        sys.stdout.writelines(text_of(pages, len(folder), long))
    if total or by_folder:
        print(totals)


def _find(store: "Store", key: str, recursive: bool) -> tuple[str, Iterator["Page"], bool]:
    """The folder that names are shown within, the pages, and whether those come in order."""
    from torchbucket.storage import Glob, Page, as_folder, file_at, is_pattern

    if is_pattern(store, key):
        glob = Glob(key)
        error = tb.NotFoundError(f"nothing matches {store.uri(key)}")
        return glob.folder, _some(glob.scan(store, recursive=recursive), error), False
    folder = as_folder(key)
    pages = store.scan(folder, recursive=recursive) if store.can_list else iter(())
    if first := next((page for page in pages if page.keys or page.folders), None):
        # A bucket's recursive listing runs in parallel.
        return folder, itertools.chain([first], pages), store.is_local or not recursive
    if file := file_at(store, key):
        return file.info.key[: file.info.key.rfind("/") + 1], iter([Page.of(file)]), True
    return folder, iter(()), True


def _selected(
    pages: Iterable["Page"], store: "Store", folder: str, selection: "Selection", must_match: bool
) -> Iterator["Page"]:
    place = store.uri(folder)
    chosen = (
        page.only(lambda key: selection.accepts(key[len(folder) :], folder, place))
        for page in pages
    )
    error = tb.NotFoundError(
        f"--include leaves nothing of what was listed in {place}; subfolders are searched only "
        "with --recursive"
    )
    return _some(chosen, error) if must_match else chosen


def _some(pages: Iterable["Page"], error: Exception) -> Iterator["Page"]:
    """The pages, and then `error` if all of them were empty."""
    is_empty = True
    for page in pages:
        is_empty = is_empty and not (page.keys or page.folders)
        yield page
    if is_empty:
        raise error


def _rows_of(page: "Page", start: int, long: bool) -> list[Row]:
    from torchbucket.storage import seconds_of

    rows = [(key, _facts("", "") * long) for key in page.folders]
    for key, size, modified in zip(page.keys, page.sizes, page.times, strict=True):
        rows.append((key, _facts(size, _utc(seconds_of(modified))) if long else ""))
    return [
        (key, f"{facts}{one_line(key[start:])}\n") for key, facts in sorted(rows) if key[start:]
    ]


def _text_as_listed(pages: Iterable["Page"], start: int, long: bool) -> Iterator[str]:
    return ("".join(line for _, line in _rows_of(page, start, long)) for page in pages)


def _text_sorted(pages: Iterable["Page"], start: int, long: bool) -> Iterator[str]:
    """Pages of files do not overlap, so they can wait on disk and be ordered by first key."""
    places: list[tuple[list[str], int, int]] = []
    folders: list[Row] = []
    with tempfile.SpooledTemporaryFile(_SORTED_IN_MEMORY_BYTES) as waiting:
        for page in pages:
            rows = _rows_of(page, start, long)
            if page.keys:
                places.append((page.keys[:1], waiting.tell(), waiting.write(marshal.dumps(rows))))
            else:
                folders += rows

        def files() -> Iterator[Row]:
            for _, offset, length in sorted(places):
                waiting.seek(offset)
                yield from marshal.loads(waiting.read(length))

        rows_in_order = heapq.merge(files(), folders)
        while text := "".join(line for _, line in itertools.islice(rows_in_order, 1000)):
            yield text


class _Totals:
    """Counts of files and bytes: of all, or with `by_folder` of each folder right inside ours."""

    def __init__(self, start: int, by_folder: bool) -> None:
        self._start, self._by_folder = start, by_folder
        self._files, self._bytes = Counter[str](), Counter[str]()
        self._unopened = 0

    def add(self, page: "Page") -> "Page":
        self._unopened += len(page.folders)
        for key, size in zip(page.keys, page.sizes, strict=True):
            folder = key[self._start : key.find("/", self._start) + 1] if self._by_folder else ""
            if not key.endswith("/"):  # a folder's marker is no file
                self._files[folder] += 1
                self._bytes[folder] += size
        return page

    def lines_of_folders(self) -> Iterator[str]:
        for folder in sorted(self._files):
            size, files = self._bytes[folder], count_of(self._files[folder], "file")
            yield f"{size:>14}  {format_bytes(size):>11}  {files:>16}  {one_line(folder or './')}\n"

    def __str__(self) -> str:
        size = self._bytes.total()
        text = f"Total: {count_of(self._files.total(), 'file')}, {count_of(size, 'byte')}"
        if size >= 1024:
            text += f" ({format_bytes(size)})"
        if self._unopened:
            text += f"; --recursive also counts what is in {count_of(self._unopened, 'folder')}"
        return text


def _show_buckets(scheme: str, config: "StoreConfig", selection: "Selection", long: bool) -> None:
    from torchbucket.storage import list_buckets, seconds_of

    for name, region, created in list_buckets(scheme, config):
        if selection.accepts(name):
            facts = _facts(region, _utc(seconds_of(created)) * bool(created))
            print(one_line(f"{facts * long}{name}/"))


def _facts(first: object, when: str) -> str:
    return f"{first:>14}  {when:>19}  "


def _utc(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.gmtime(seconds))
