"""Commands for files at any URI. None of them loads PyTorch."""

import sys
import time
from collections.abc import Iterator
from typing import Annotated

import typer

import torchbucket as tb
from torchbucket._util.native_decoder import library
from torchbucket._util.progress import Progress, count_of
from torchbucket.cli._common import Anonymous, Endpoint, Exclude, Include, Recursive, one_line, show

DryRun = Annotated[bool, typer.Option("--dry-run", "-n", help="Only show what would be done.")]


def cp(
    src: Annotated[str, typer.Argument(help="A file, or a folder whose contents are copied.")],
    dst: Annotated[str, typer.Argument(help="A folder, or a file's new name.")],
    include: Include = None,
    exclude: Exclude = None,
    dry_run: DryRun = False,
    recursive: Annotated[bool, typer.Option("--recursive", "-r", hidden=True)] = False,
    endpoint: Endpoint = None,
    dst_endpoint: Annotated[
        str | None, typer.Option(help="The address of DST's store, if it is another.")
    ] = None,
    anonymous: Annotated[bool, typer.Option("--anonymous", help="Read SRC without keys.")] = False,
) -> None:
    """Copy between any two places. What is the same already is skipped."""
    started_at = time.monotonic()
    result = tb.copy(
        src,
        dst,
        include=include,
        exclude=exclude,
        dry_run=dry_run,
        src_config=tb.StoreConfig(endpoint=endpoint, anonymous=anonymous),
        dst_config=tb.StoreConfig(endpoint=dst_endpoint or endpoint),
    )
    for source, target in sorted(result.planned):
        show(one_line(f"{source} -> {target}"))
    seconds = time.monotonic() - started_at
    done = f"Would copy {result}" if dry_run else f"Copied {result} in {seconds:.1f} s"
    show(f"{done}; {result.unchanged:,} unchanged")


def rm(
    uri: Annotated[str, typer.Argument(help="A file, or with --recursive a folder.")],
    recursive: Recursive = False,
    include: Include = None,
    exclude: Exclude = None,
    dry_run: DryRun = False,
    whole_bucket: Annotated[
        bool, typer.Option("--whole-bucket", help="Allow emptying a whole bucket.")
    ] = False,
    endpoint: Endpoint = None,
) -> None:
    """Remove a file, or a folder's files."""
    from torchbucket.storage import Selection, as_folder, connect, file_at, remove_tree, run

    store, key = connect(uri, tb.StoreConfig(endpoint=endpoint))
    selection = Selection(include, exclude, hidden=True)

    def removed() -> Iterator[str]:
        if file := file_at(store, key):
            if selection.accepts(file.info.key.rpartition("/")[2]):
                if not dry_run:
                    run(store.delete, file.info.key)
                yield file.info.key
        elif not recursive:
            raise tb.ConfigError(f"{store.uri(key)} is a folder; pass --recursive")
        elif not key.strip("/") and (store.is_local or not (whole_bucket or dry_run)):
            hint = "" if store.is_local else "; pass --whole-bucket if you mean that"
            raise tb.ConfigError(f"this would empty all of {store.uri(key)}{hint}")
        else:
            yield from remove_tree(store, as_folder(key), selection, dry_run=dry_run)

    count = 0
    with Progress("Removing", show=not dry_run) as bar:
        for gone in removed():
            count += 1
            show(one_line(store.uri(gone))) if dry_run else bar.advance()
    show(f"{'Would remove' if dry_run else 'Removed'} {count_of(count, 'file')}")


def cat(
    uris: Annotated[list[str], typer.Argument(help="One or more files.")],
    endpoint: Endpoint = None,
    anonymous: Anonymous = False,
) -> None:
    """Write files to standard output, byte for byte."""
    config = tb.StoreConfig(endpoint=endpoint, anonymous=anonymous)
    for uri in uris:
        with tb.open(uri, config=config) as file:
            while piece := file.read1():
                sys.stdout.buffer.write(piece)


def doctor(
    uri: Annotated[str, typer.Argument(help="A bucket, or a folder in one.")],
    read_only: Annotated[bool, typer.Option("--read-only", help="Write no test objects.")] = False,
    endpoint: Endpoint = None,
    anonymous: Anonymous = False,
) -> None:
    """Show the endpoint and keys in use, what they permit and how fast. Exits with 1 on a failure.

    It writes 64 MiB of test objects under URI, and removes them.
    """
    from torchbucket.storage import examine

    has_failed = False
    config = tb.StoreConfig(endpoint=endpoint, anonymous=anonymous)
    for finding in examine(uri, config, may_write=not read_only and not anonymous):
        show(f"{finding.topic:<17}{finding.text}")
        if finding.advice:
            show(f"{'':<17}-> {finding.advice}")
        has_failed |= finding.is_failure
    if native := library():
        vectors = ", with AVX2" * native.torchbucket_has_avx2()
        show(f"{'Pictures':<17}JPEGs are cropped by the native decoder{vectors}")
    else:
        show(f"{'Pictures':<17}decoded by Pillow, since the native decoder is not built")
        show(f"{'':<17}-> For twice the speed, install a C compiler and then torchbucket again")
    raise typer.Exit(has_failed)
