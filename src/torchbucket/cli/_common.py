"""Options and output that several commands share."""

from typing import Annotated

import typer

from torchbucket._text import printable

Endpoint = Annotated[str | None, typer.Option(help="The store's address, if not the default.")]
Anonymous = Annotated[bool, typer.Option("--anonymous", help="Send no credentials.")]


def show(text: str) -> None:
    print(printable(text))
