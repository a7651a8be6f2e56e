"""The commands. Each imports what it needs when it runs, so that the others start at once."""

import sys
from pathlib import Path
from typing import Annotated

import typer

import torchbucket as tb
from torchbucket._text import printable

app = typer.Typer(
    help="Train PyTorch models straight from BOS, OBS and S3.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, and so secrets
    rich_markup_mode=None,
)

Endpoint = Annotated[str | None, typer.Option(help="The store's address, if not the default.")]
Anonymous = Annotated[bool, typer.Option("--anonymous", help="Send no credentials.")]


@app.command()
def demo(
    folder: Annotated[Path, typer.Option(help="For the config and model.")] = Path(
        "torchbucket-demo"
    ),
) -> None:
    """Train on Fashion-MNIST through a bucket on this machine; needs no account."""
    from torchbucket.cli._demo import run_demo

    run_demo(folder)


@app.command()
def train(config: Annotated[str, typer.Argument(help="A TOML file, by path or URI.")]) -> None:
    """Train as CONFIG says, going on from the newest checkpoint if there is one."""
    from torchbucket.recipes import build_executor, read_config

    settings = read_config(config)
    for name, value in build_executor(settings).train().items():
        _print(f"{name}: {value:.4f}")
    _print(f"Model: {settings.output.rstrip('/')}/model.pt")


@app.command()
def index(
    uri: Annotated[str, typer.Argument(help="The folder to list.")],
    output: Annotated[
        str | None, typer.Option("--output", "-o", help="[default: URI/.torchbucket-manifest]")
    ] = None,
    include: Annotated[list[str] | None, typer.Option(help="A pattern such as '*.jpg'.")] = None,
    exclude: Annotated[list[str] | None, typer.Option(help="A pattern to leave out.")] = None,
    hidden: Annotated[bool, typer.Option("--hidden", help="Keep hidden files.")] = False,
    endpoint: Endpoint = None,
    anonymous: Anonymous = False,
) -> None:
    """List a folder once and save its manifest, so that jobs start without listing."""
    config = tb.StoreConfig(endpoint=endpoint, anonymous=anonymous)
    dataset = tb.ObjectDataset.from_prefix(
        uri, include=include, exclude=exclude, hidden=hidden, config=config
    )
    output = output or f"{uri.rstrip('/')}/.torchbucket-manifest"
    dataset.save_manifest(output)
    _print(
        f"{len(dataset):,} objects, {len(dataset.classes):,} classes, {dataset.skipped:,} skipped"
    )
    _print(f"Manifest: {output}")


def main() -> None:
    try:
        app(prog_name="torchbucket")
    except tb.Error as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)


def _print(text: str) -> None:
    print(printable(text))
