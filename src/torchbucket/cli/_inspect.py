"""The command that says what a folder holds."""

import statistics
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Annotated

import typer

import torchbucket as tb
from torchbucket._util.progress import count_of, format_bytes
from torchbucket._util.text import printable, require_encoding
from torchbucket.cli._common import Anonymous, Endpoint, show

if TYPE_CHECKING:
    from torchbucket.data import Inspection

_MOST_NAMED = 12


def inspect(
    uri: Annotated[str, typer.Argument(help="A folder, a file or a pattern.")],
    encoding: Annotated[
        str, typer.Option(help="The encoding of text, or of the names in archives.")
    ] = "utf-8",
    endpoint: Endpoint = None,
    anonymous: Anonymous = False,
) -> None:
    """Say what data is there, how to open it, and what an epoch will cost."""
    from torchbucket import data

    config = tb.StoreConfig(endpoint=endpoint, anonymous=anonymous)
    for topic, text in _lines(data.inspect(uri, require_encoding(encoding), config)):
        show(f"{topic:<10}" + printable(text).replace("\n", "\\n"))


def _lines(found: "Inspection") -> Iterator[tuple[str, str]]:
    sizes, about = found.sizes, "about " * found.is_estimate
    yield "Format", found.format
    suffixes = {suffix or "no suffix": count for suffix, count in found.suffixes.items()}
    yield "Files", f"{len(sizes):,} with {format_bytes(sum(sizes))}: {_counted(suffixes)}"
    if len(sizes) > 1:
        least, median, most = (format_bytes(f(sizes)) for f in (min, statistics.median_low, max))
        yield "Sizes", f"from {least} to {most}, with a median of {median}"
    if found.samples is not None:
        yield "Samples", f"{about}{found.samples:,}"
    if found.classes:
        where = " in the first file" * found.is_estimate
        yield "Classes", f"{len(found.classes):,}{where}: {_counted(found.classes)}"
    if found.columns:
        yield "Columns", ", ".join(found.columns)
    for number, example in enumerate(found.examples):
        yield "Such as" * (not number), example
    if found.code:
        yield "Python", f"data = {found.code}"
    if found.requests:
        requests = (
            f"{'at least' if found.are_fewest else 'about'} {count_of(found.requests, 'request')}"
        )
        yield (
            "An epoch",
            requests + f" for {format_bytes(found.epoch_bytes)}" * bool(found.epoch_bytes),
        )
    if found.remark:
        yield "Note", found.remark


def _counted(counts: Mapping[str, int]) -> str:
    named = [f"{name} ({count:,})" for name, count in list(counts.items())[:_MOST_NAMED]]
    return ", ".join(named) + ", ..." * (len(counts) > _MOST_NAMED)
