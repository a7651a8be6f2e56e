"""Commands for what torchbucket itself stores: manifests, caches and checkpoints."""

from typing import Annotated, Any

import typer

import torchbucket as tb
from torchbucket._util.progress import format_bytes
from torchbucket._util.scores import headline
from torchbucket.cli._common import Anonymous, Endpoint, Exclude, Include, show


def index(
    uri: Annotated[str, typer.Argument(help="The folder to list, or the files to look into.")],
    output: Annotated[
        str | None,
        typer.Option(
            "--output", "-o", help="Where to save it. [default: URI/.torchbucket-manifest]"
        ),
    ] = None,
    archives: Annotated[
        bool, typer.Option("--archives", help="The samples are in zip or tar files.")
    ] = False,
    lines: Annotated[bool, typer.Option("--lines", help="Each line is a sample.")] = False,
    parquet: Annotated[
        bool, typer.Option("--parquet", help="Each row of Parquet is a sample.")
    ] = False,
    column: Annotated[
        list[str] | None, typer.Option(help="A column to read from Parquet. [default: all]")
    ] = None,
    tokens: Annotated[
        int | None, typer.Option(metavar="LENGTH", help="A sample has this many tokens.")
    ] = None,
    dtype: Annotated[
        str | None, typer.Option(help="The type of the tokens, such as uint16.")
    ] = None,
    by_stem: Annotated[
        bool | None,
        typer.Option(
            help="Whether a.jpg and a.cls are one sample. [default: in tar files]",
            show_default=False,
        ),
    ] = None,
    encoding: Annotated[
        str, typer.Option(help="The encoding of the lines, or of the names in archives.")
    ] = "utf-8",
    include: Include = None,
    exclude: Exclude = None,
    hidden: Annotated[bool, typer.Option("--hidden", help="Keep hidden files.")] = False,
    endpoint: Endpoint = None,
    anonymous: Anonymous = False,
) -> None:
    """Find a dataset's samples once and save its manifest, so that jobs start at once."""
    from torchbucket.data import MANIFEST_NAME

    config = tb.StoreConfig(endpoint=endpoint, anonymous=anonymous)
    given = {"lines": lines, "parquet": parquet, "tokens": tokens is not None}
    kinds = [name for name, is_given in given.items() if is_given]
    if kinds and (kinds[1:] or archives or include or exclude or hidden):
        raise tb.ConfigError(
            f"--{kinds[0]} goes with no other choice of samples; put a * in the URI"
        )
    if (column and not parquet) or (dtype and tokens is None):
        raise tb.ConfigError("--column goes with --parquet, and --dtype with --tokens")
    if (by_stem is not None and not archives) or (encoding != "utf-8" and not (lines or archives)):
        raise tb.ConfigError("--by-stem goes with --archives, and --encoding with that or --lines")
    if (kinds or archives) and not output:
        raise tb.ConfigError("say where the manifest goes, with --output")
    if lines:
        dataset = tb.ObjectDataset.from_lines(
            uri, encoding=encoding, manifest=output, config=config
        )
    elif parquet:
        dataset = tb.ObjectDataset.from_parquet(
            uri, columns=column or None, manifest=output, config=config
        )
    elif tokens is not None:
        dataset = tb.ObjectDataset.from_tokens(uri, length=tokens, dtype=dtype, config=config)
        dataset.save_manifest(output or "")
    else:
        options: dict[str, Any] = {"include": include, "exclude": exclude, "hidden": hidden}
        if archives:
            dataset = tb.ObjectDataset.from_archive(
                uri, by_stem=by_stem, encoding=encoding, manifest=output, config=config, **options
            )
        else:
            dataset = tb.ObjectDataset.from_prefix(uri, config=config, **options)
            dataset.save_manifest(output := output or f"{uri.rstrip('/')}/{MANIFEST_NAME}")
    show(f"{len(dataset):,} samples, {len(dataset.classes):,} classes, {dataset.skipped:,} skipped")
    show(f"Manifest: {output}")


def cache(
    root: Annotated[str, typer.Argument(help="The folder that was given to CachedDataset.")],
    verify: Annotated[
        bool, typer.Option("--verify", help="Check every sample, and drop damaged ones.")
    ] = False,
    clear: Annotated[
        bool, typer.Option("--clear", help="Delete the caches, and nothing else.")
    ] = False,
    only: Annotated[str, typer.Option(metavar="ID", help="Take only the cache with this id.")] = "",
) -> None:
    """Show, verify or clear the caches in a folder."""
    from torchbucket.cli._cache import manage_caches

    raise typer.Exit(0 if manage_caches(root, only, verify=verify, clear=clear) else 1)


def checkpoints(
    uri: Annotated[str, typer.Argument(help="A run's output, or a folder of checkpoints.")],
    verify: Annotated[bool, typer.Option("--verify", help="Read and check every byte.")] = False,
    delete: Annotated[
        list[int] | None, typer.Option(metavar="STEP", help="Remove this checkpoint for good.")
    ] = None,
    rewind: Annotated[
        int | None, typer.Option(metavar="STEP", help="Have the run go on from this checkpoint.")
    ] = None,
    endpoint: Endpoint = None,
    anonymous: Anonymous = False,
) -> None:
    """List checkpoints with their sizes, metrics and health, and mark the best.

    Exits with 1 if one is damaged. A folder without checkpoints is an error too.
    """
    from torchbucket.checkpoint import check_health

    config = tb.StoreConfig(endpoint=endpoint, anonymous=anonymous)
    stored = tb.Checkpoints(uri, config=config)
    known = {row.step for row in check_health(uri, config, verify=False)} if delete else set()
    if unknown := sorted(set(delete or ()) - known):  # before anything is deleted
        raise tb.NotFoundError(f"{uri} has no step {unknown[0]}; it has {sorted(known)}")
    if rewind is not None:
        if rewind in (delete or ()):
            raise tb.ConfigError(f"step {rewind} cannot be both deleted and gone back to")
        show(f"Training will go on from step {rewind}; abandoned: {stored.rewind(rewind)}")
    for step in sorted(set(delete or ()), reverse=True):
        stored.delete(step)
        show(f"Deleted step {step}")
    if delete and known == set(delete):
        return
    rows = list(check_health(uri, config, verify=verify))
    show(f"{'Step':>12}  {'Size':>11}  {'State':<10}  Metrics")
    for row in sorted(rows, key=lambda row: row.step):
        size = "" if row.size is None else format_bytes(row.size)
        notes = [
            *(f"{name}={value:.6g}" for name, value in headline(row.metrics or {}).items()),
            row.reason,
            "(best)" * row.is_best,
        ]
        told = "  ".join(filter(None, notes))
        show(f"{row.step:>12}  {size:>11}  {row.state:<10}  {told}".rstrip())
    raise typer.Exit(any(row.state == "damaged" for row in rows))


def export(
    checkpoint: Annotated[str, typer.Argument(help="A run's output or checkpoints, or one file.")],
    out: Annotated[
        str, typer.Argument(help="The file to write, whose name ends in .safetensors or .pt.")
    ],
    step: Annotated[
        int | None, typer.Option(help="The checkpoint's step. [default: the newest]")
    ] = None,
    key: Annotated[
        str | None, typer.Option(help="Where the weights are in the state, such as objects.ema.")
    ] = None,
    endpoint: Endpoint = None,
    anonymous: Anonymous = False,
) -> None:
    """Write a checkpoint's weights, sharded or not, as one file."""
    from torchbucket.checkpoint import export

    config = tb.StoreConfig(endpoint=endpoint, anonymous=anonymous)
    count, size = export(checkpoint, out, step=step, key=key, config=config)
    show(f"{count:,} tensors, {format_bytes(size)}: {out}")
