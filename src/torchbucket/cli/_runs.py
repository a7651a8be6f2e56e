"""The commands that show runs: side by side, or one as a page."""

import dataclasses
import json
from typing import Annotated, Any

import typer

import torchbucket as tb
from torchbucket._util.progress import in_columns
from torchbucket._util.scores import headline
from torchbucket._util.text import printable
from torchbucket.cli._common import Anonymous, Endpoint, show
from torchbucket.cli._training import Overrides, Trust

_MOST_SCORES, _LONGEST_VALUE = 4, 40


def runs(
    uri: Annotated[str, typer.Argument(help="A folder that has runs' outputs below it.")],
    as_json: Annotated[
        bool, typer.Option("--json", help="Print JSON, with all scores and settings.")
    ] = False,
    endpoint: Endpoint = None,
    anonymous: Anonymous = False,
) -> None:
    """List runs with their state, their best scores and the settings in which they differ."""
    from torchbucket.train import to_json

    found = tb.list_runs(uri, config=tb.StoreConfig(endpoint=endpoint, anonymous=anonymous))
    if as_json:
        return print(to_json(list(map(dataclasses.asdict, found)), 1))
    goals = dict.fromkeys(run.goal for run in found if run.goal)
    scores = [*goals | dict.fromkeys(name for run in found for name in headline(run.scores))]
    scores = scores[: max(len(goals), _MOST_SCORES)]
    settings = list(dict.fromkeys(name for run in found for name in run.differences))
    rows = [
        [
            run.name,
            run.state,
            f"{run.step or 0}" + f"/{run.total_steps}" * bool(run.total_steps),
            f"{run.best_step}" * bool(run.goal),
            *(f"{run.scores[name]:.4f}" if name in run.scores else "" for name in scores),
            *(_shown(run.differences.get(name)) for name in settings),
        ]
        for run in found
    ]
    table = [["Run", "State", "Step", "Best", *scores, *settings], *rows]
    header, *rows = ([printable(cell).replace("\n", "\\n") for cell in row] for row in table)
    for line in in_columns(header, rows, left=2):
        show(line)


def _shown(value: Any) -> str:
    """The end of a long value, since URIs differ there."""
    if isinstance(value, list) and len(value) == 1:
        value = value[0]
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    text = "" if value is None else text
    return text if len(text) <= _LONGEST_VALUE else f"...{text[3 - _LONGEST_VALUE :]}"


def report(
    output: Annotated[str, typer.Argument(help="A run's output. The run may still be going.")],
    file: Annotated[
        str, typer.Argument(help="The file to write: a path or a URI.")
    ] = "report.html",
    mistakes: Annotated[
        bool,
        typer.Option(help="Score a classifier's validation data, and show the worst mistakes."),
    ] = True,
    overrides: Overrides = None,
    trust: Trust = False,
) -> None:
    """Write one HTML file with a run's curves, restarts, times and mistakes."""
    from torchbucket.cli._targets import Target
    from torchbucket.recipes import store_in
    from torchbucket.report import write_report

    if not file.lower().endswith((".html", ".htm")):
        raise tb.ConfigError(f"the report's name must end in .html, and {file} does not")
    target = Target(output, overrides or (), trust=trust)
    executor = (lambda: target.project().executor) if mistakes else None
    write_report(output, file, executor, store_in(target.overrides))
    show(f"Report: {file}")
