"""Options and output that several commands share."""

from typing import Annotated

import typer

from torchbucket._util.text import printable

Endpoint = Annotated[str | None, typer.Option(help="The store's address, if not the default.")]
Anonymous = Annotated[bool, typer.Option("--anonymous", help="Send no credentials.")]
Recursive = Annotated[
    bool, typer.Option("--recursive", "-r", help="Take everything under a folder.")
]
Include = Annotated[
    list[str] | None, typer.Option(metavar="PATTERN", help="Take only these, such as '*.jpg'.")
]
Exclude = Annotated[list[str] | None, typer.Option(metavar="PATTERN", help="Leave these out.")]


def show(text: str) -> None:
    print(printable(text))


def one_line(text: str) -> str:
    return text if text.isprintable() else printable(text).replace("\n", "\\n")
