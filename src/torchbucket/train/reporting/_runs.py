"""The runs below a folder, side by side."""

from __future__ import annotations

import json
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torchbucket import storage
from torchbucket._errors import DataError, NotFoundError
from torchbucket.checkpoint import summarize_checkpoints
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train.reporting._status import NAME, read_status, settings_in

_DEEPEST = 4
_FOLDERS_AT_ONCE = 16
_MOST_FILES = 5000  # a folder with more holds data, and is not looked through


@dataclass
class RunSummary:
    """What `list_runs` tells of one run. A field that is not known is None or empty.

    Attributes:
        name: Its folder, below the one that was listed.
        uri: Its output folder.
        state: "running", "finished", "stopped", "failed" or "killed"; "unfinished" or "unreadable"
            if its files do not tell.
        step: The step of its newest checkpoint.
        total_steps: The steps that it is to take in all.
        best_step: The step of its best checkpoint.
        goal: The score that picks its best checkpoint.
        scores: Those of the best checkpoint, or without a goal the latest. A finished run has its
            test scores too.
        settings: Its settings, under dotted names such as "optimizer.lr".
        differences: Those of its settings that are not the same in all the listed runs.
    """

    name: str
    uri: str
    state: str
    step: int | None = None
    total_steps: int | None = None
    best_step: int | None = None
    goal: str | None = None
    scores: dict[str, float] = field(default_factory=dict)
    settings: dict[str, Any] = field(default_factory=dict)
    differences: dict[str, Any] = field(default_factory=dict)


def list_runs(uri: Uri, *, config: StoreConfig | None = None) -> list[RunSummary]:
    """Find the runs in a folder, or up to four levels below it. No tensor is read.

    Args:
        uri: The folder.
        config: How to reach the store. None uses the defaults and the environment.

    Returns:
        A summary of each run, sorted by name.

    Raises:
        NotFoundError: There is no run.
    """
    top, runs = storage.as_folder(str(storage.parse_uri(uri))), list[RunSummary]()
    folders = [top]
    with ThreadPoolExecutor(_FOLDERS_AT_ONCE) as pool:
        for _ in range(_DEEPEST + 1):
            found = list(pool.map(partial(_look_into, top, config), folders))
            runs += [each for each in found if isinstance(each, RunSummary)]
            folders = [folder for each in found if isinstance(each, list) for folder in each]
    if not runs:
        raise NotFoundError(
            f"there is no run in {top}, nor in the {_DEEPEST} levels below it. The outputs of "
            "Lightning and Hugging Face do not count; `torchbucket ls` shows those"
        )
    known = [run for run in runs if run.settings]
    for name in dict.fromkeys(name for run in known for name in run.settings):
        values = [run.settings.get(name) for run in known]
        if any(value != values[0] for value in values):
            for run, value in zip(known, values, strict=True):
                run.differences[name] = value
    return sorted(runs, key=lambda run: run.name)


def _look_into(top: str, config: StoreConfig | None, folder: str) -> RunSummary | list[str]:
    """The run that it is, or else its folders."""
    store, prefix = storage.connect(folder, config)
    names: set[str] = set()
    inner: list[str] = []
    for page in store.scan(prefix, recursive=False):
        names.update(key[len(prefix) :] for key in page.keys)
        inner += [key[len(prefix) :] for key in page.folders]
        if len(names) > _MOST_FILES:
            return []
    if NAME in names or "checkpoints/" in inner:
        name = folder[len(top) : -1] or top.rstrip("/").rpartition("/")[2]
        try:
            if run := _summary(name, folder, "results.json" in names, config):
                return run
        except DataError:
            return RunSummary(name, folder, "unreadable")
    return [folder + each for each in inner if not each.startswith(".")]


def _summary(
    name: str, uri: str, has_results: bool, config: StoreConfig | None
) -> RunSummary | None:
    status, saved = read_status(uri, config), summarize_checkpoints(f"{uri}checkpoints", config)
    if not (status or saved):
        return None
    run = RunSummary(name, uri, "finished" if has_results else "unfinished")
    if saved:
        run.step, run.best_step, run.goal, scores = saved
        run.scores = scores[run.best_step] or next(filter(None, reversed(scores.values())), {})
    if status:
        run.state, run.total_steps = status["state"], status["total_steps"]
        run.settings = settings_in(status)
        run.settings.pop("output", None)
        if run.state == "finished" and saved and saved.newest < status["step"]:
            run.state = "stopped"  # it was rewound
    if run.state == "finished" and has_results:
        with storage.open(f"{uri}results.json", config=config) as file:
            try:
                results = json.load(file)
                run.best_step = results["step"]
                run.scores |= {n: v for n, v in results["scores"].items() if v is not None}
            except (ValueError, KeyError, TypeError) as error:
                raise DataError(f"{file.uri} is damaged") from error
    return run
