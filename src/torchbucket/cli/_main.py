"""The list of commands. Each imports what it needs when it runs, so the others start at once."""

import io
import sys

import typer

import torchbucket as tb
from torchbucket._util.text import printable
from torchbucket.cli import _files, _inspect, _jobs, _listing, _runs, _stored, _training

app = typer.Typer(
    help="Train PyTorch models straight from object storage.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # they can show local variables, and so secrets
    rich_markup_mode=None,
)
app.command()(_training.demo)
app.command()(_training.serve)
app.command()(_training.train)
app.command("eval")(_training.evaluate)
app.command()(_training.predict)
app.command()(_training.deploy)
app.command()(_training.check)
app.command()(_training.peek)
app.command()(_training.schema)
app.command()(_runs.runs)
app.command()(_runs.report)
app.command()(_inspect.inspect)
app.command()(_listing.ls)
app.command()(_files.cp)
app.command()(_files.rm)
app.command()(_files.cat)
app.command()(_stored.index)
app.command()(_stored.cache)
app.command()(_stored.checkpoints)
app.command()(_stored.export)
app.command()(_files.doctor)
app.command(context_settings={"allow_interspersed_args": False})(_jobs.run)


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a Chinese key must not crash an ASCII log
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        app(prog_name="torchbucket")
    except tb.Error as error:
        print(printable(f"Error: {error}"), file=sys.stderr)
        sys.exit(1)
