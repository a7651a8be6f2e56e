"""The page. It has no script and loads nothing, and every text goes through `escape`."""

from __future__ import annotations

import json
import math
import re
import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from html import escape
from importlib import resources
from typing import Any

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError, Error, NotFoundError
from torchbucket._util.progress import say
from torchbucket._util.scores import headline
from torchbucket.checkpoint import summarize_checkpoints
from torchbucket.report._charts import Marks, Points, chart
from torchbucket.report._mistakes import CLASSIFIER_SCORE, Mistake, find_mistakes
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train import Confusion, Executor, RunSummary, list_runs, read_status

_POLICY = "default-src 'none'; style-src 'unsafe-inline'; img-src data:"
_MOST_IN_A_MATRIX, _MOST_PAIRS = 30, 30
_TRAINING_LOSS = re.compile(r"train/([^/]+/loss)")
_TIMES = {
    "data": "Waiting for data",
    "step": "Steps",
    "validation": "Validation",
    "saving": "Saving",
}


def write_report(
    output: Uri, file: Uri, executor: Callable[[], Executor] | None, config: StoreConfig | None
) -> None:
    """`executor` makes the run's Executor, to find mistakes with. None leaves those out."""
    folder = storage.as_folder(str(storage.parse_uri(output)))
    if (run := list_runs(output, config=config)[0]).uri != folder:
        raise ConfigError(f"{folder} is no run, but has some below it, such as {run.uri}")
    jobs = (read_status(folder, config) or {}).get("jobs", [])
    rows = _read_log(f"{folder}log.jsonl", config)
    saved = summarize_checkpoints(f"{folder}checkpoints", config)
    if saved and run.step is None:  # the summary of an "unreadable" run is empty
        run.step = saved.newest
    marks = Marks(
        sorted({job["first_step"] for job in jobs[1:]}),
        list(saved.metrics) if saved else [],
        run.best_step if run.goal else None,
        max([run.step or 0, *(row["step"] for row in rows)]),
    )
    confusions, mistakes, remark = dict[str, Confusion](), dict[str, list[Mistake]](), ""
    if run.state == "finished":
        confusions = json.loads(_read(f"{folder}results.json", config) or "{}").get("confusion", {})
    if executor and any(name.split("/")[1:] == [CLASSIFIER_SCORE] for name in run.scores):
        try:
            fresh, mistakes = find_mistakes(executor())
            confusions |= fresh
        except (Error, OSError) as error:  # a user's own task may open its files itself
            say(remark := f"The worst mistakes are not shown: {error}")
    body = [
        *_summary(run),
        *_curves(rows, marks),
        *_times(jobs),
        *(part for name, each in confusions.items() for part in _confusion(name, each)),
        *(part for name, each in mistakes.items() for part in _mistakes(name, each)),
        f'<p class="dim">{escape(remark)}</p>' * bool(remark),
        *_settings(run.settings),
    ]
    style = resources.files(__package__).joinpath("style.css").read_text("utf-8")
    page = (
        '<!doctype html><html lang="en"><meta charset="utf-8">'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"<title>{escape(run.name)}</title><style>{style}</style>"
    )
    with storage.open(file, "wb", config=config) as writer:
        writer.write("\n".join([page, *body, "</html>\n"]).encode(errors="backslashreplace"))


def _read(uri: str, config: StoreConfig | None) -> bytes:
    try:
        with storage.open(uri, config=config) as file:
            return file.read()
    except NotFoundError:
        return b""


def _read_log(uri: str, config: StoreConfig | None) -> list[dict[str, Any]]:
    """The finite numbers of each row that has a step. A user's own loop may log anything."""
    try:
        rows = [json.loads(line) for line in _read(uri, config).splitlines() if line.strip()]
    except ValueError as error:
        raise DataError(f"{uri} is damaged ({error}); training writes it anew") from error
    numbers = (
        {name: v for name, v in row.items() if isinstance(v, int | float) and abs(v) < math.inf}
        for row in rows
        if isinstance(row, dict)
    )
    return [row for row in numbers if "step" in row]


def _summary(run: RunSummary) -> Iterator[str]:
    steps = f"step {run.step or 0:,}" + (f" of {run.total_steps:,}" if run.total_steps else "")
    best = f" The best by {run.goal} is step {run.best_step:,}." if run.goal and run.scores else ""
    now = time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime())
    yield f"<h1>{escape(run.name)}</h1><small>{escape(run.uri)}, as of {now}</small>"
    saved = f"a checkpoint at {steps}" if run.step is not None else "no checkpoint"
    yield f"<p><b>{escape(run.state.capitalize())}</b>, with {saved}.{escape(best)}</p>"
    yield _table((), [(name, f"{score:.4f}") for name, score in headline(run.scores).items()])


def _curves(rows: Sequence[Mapping[str, Any]], marks: Marks) -> Iterator[str]:
    """A task's training loss shares a chart with its validation loss."""
    series: dict[str, list[tuple[float, float]]] = {}
    for row in rows:
        for name, value in headline(row).items():
            if name not in ("step", "epoch"):
                series.setdefault(name, []).append((row["step"], value))
    charts: dict[str, dict[str, Points]] = {}
    for name in sorted(series, key=lambda n: (not _TRAINING_LOSS.fullmatch(n), "/" not in n)):
        if match := _TRAINING_LOSS.fullmatch(name):
            charts[match[1]] = {"training": series[name]}
        elif name in charts:
            charts[name]["validation"] = series[name]
        else:
            charts[name] = {"": series[name]}
    yield "<h2>Curves</h2>"
    if not charts:
        yield '<p class="dim">There is no log.jsonl yet. It needs "jsonl" among the logs.</p>'
        return
    yield (
        '<p><span class="restart">┆</span> a restart &nbsp; <span class="checkpoint">▲</span> a '
        'checkpoint that is kept &nbsp; <span class="best">▲</span> the best one</p>'
        '<div class="cards">'
    )
    yield from (chart(title, curves, marks) for title, curves in charts.items())
    yield "</div>"


def _times(jobs: Sequence[Mapping[str, Any]]) -> Iterator[str]:
    seconds = {kind: sum(job["seconds"][kind] for job in jobs) for kind in _TIMES}
    if not (total := sum(seconds.values())):
        return
    yield "<h2>Where the time went</h2><table>"
    for kind, title in _TIMES.items():
        share = seconds[kind] / total
        bar = f'<td class="bar"><div style="width:{share:.1%}"></div></td>'
        numbers = f"<td>{_duration(seconds[kind])}</td><td>{share:.0%}</td>"
        yield f"<tr><th>{title}</th>{numbers}{bar}</tr>"
    yield "</table>"


def _confusion(name: str, confusion: Confusion) -> Iterator[str]:
    classes, counts = confusion["classes"], confusion["counts"]
    yield f"<h2>Confusion: {escape(name)}</h2>"
    if len(classes) > _MOST_IN_A_MATRIX:
        pairs = Counter(
            {(a, b): n for a, row in enumerate(counts) for b, n in enumerate(row) if a != b and n}
        )
        rows = [(classes[a], classes[b], f"{n:,}") for (a, b), n in pairs.most_common(_MOST_PAIRS)]
        yield _table(("True class", "Taken for", "Times"), rows)
        return
    header = "".join(
        f"<th>{escape(each)}</th>" for each in ["True class, taken for", *classes, "Recall"]
    )
    yield f'<div class="wide"><table><tr>{header}</tr>'
    for at, (label, row) in enumerate(zip(classes, counts, strict=True)):
        cells, total = [], sum(row)
        for column, count in enumerate(map(int, row)):
            colour = "42 157 75" if column == at else "221 51 51"
            shade = f"background:rgb({colour} / {0.7 * (count / (total or 1)) ** 0.5:.2f})"
            cells.append(f'<td style="{shade}">{count:,}</td>')
        recall = f"{row[at] / total:.1%}" if total else ""
        yield f"<tr><th>{escape(label)}</th>{''.join(cells)}<td>{recall}</td></tr>"
    yield "</table></div>"


def _mistakes(task: str, mistakes: Sequence[Mistake]) -> Iterator[str]:
    yield f"<h2>Worst mistakes: {escape(task)}</h2>"
    yield "" if mistakes else "<p>There are none in the validation data.</p>"
    yield f'<div class="cards{" small" * any(each.picture for each in mistakes)}">'
    for name, true, predicted, probability, picture, text in mistakes:
        shown = f'<img src="{picture}" alt="{escape(name)}">' if picture else ""
        shown += f"<q>{escape(text)}</q>" if text else ""
        yield (
            f"<figure>{shown}<figcaption><b>{escape(true)}</b>, taken for {escape(predicted)} "
            f"({probability:.0%})<br><small>{escape(name)}</small></figcaption></figure>"
        )
    yield "</div>"


def _settings(settings: Mapping[str, Any]) -> Iterator[str]:
    if rows := [(name, json.dumps(value, ensure_ascii=False)) for name, value in settings.items()]:
        yield f'<h2>Settings</h2><details class="settings"><summary>All {len(rows)}</summary>'
        yield f"{_table((), rows)}</details>"


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["".join(f"<th>{escape(name)}</th>" for name in header)] * bool(header)
    for first, *rest in rows:
        lines.append(
            f"<th>{escape(first)}</th>" + "".join(f"<td>{escape(cell)}</td>" for cell in rest)
        )
    return f'<div class="wide"><table>{"".join(f"<tr>{line}</tr>" for line in lines)}</table></div>'


def _duration(seconds: float) -> str:
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
