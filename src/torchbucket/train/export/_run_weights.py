"""A model from one of a run's checkpoints, which needs neither the run's data nor its code."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from torchbucket import storage
from torchbucket._errors import ConfigError, DataError
from torchbucket.checkpoint import Checkpoints, summarize_checkpoints
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train.export._deployment import model_document

Which = int | Literal["best", "last"] | None


class Saved(NamedTuple):
    """`document` is a deployed model's, if the checkpoint describes its model."""

    state: Any
    document: dict[str, Any] | None


def require_which(which: object, argument: str = "checkpoint") -> None:
    if which not in (None, "best", "last") and type(which) is not int:
        raise ConfigError(f"{argument} must be 'best', 'last' or a step, not {which!r}")


def read_saved(uri: Uri, which: Which, config: StoreConfig | None) -> Saved | None:
    """By default the best. None if there is no checkpoint under `uri`."""
    require_which(which)
    folder = storage.as_folder(str(storage.parse_uri(uri)))
    can_list = storage.connect(folder, config)[0].can_list
    if not can_list or not (at := summarize_checkpoints(folder, config)):
        return None
    step = which if isinstance(which, int) else at.best
    if which == "last" or (which != step and step == at.newest):
        step = None  # type: ignore[assignment]  # so that a damaged one is passed over
    if (checkpoint := Checkpoints(folder, config=config).load(step)) is None:
        return None
    state = checkpoint.state
    run = state.get("run") if isinstance(state, Mapping) else None
    if not isinstance(run, tuple) or "deployed" not in run[0]:
        return Saved(state, None)
    try:
        facts = json.loads(run[0]["deployed"])
    except ValueError as error:
        raise DataError(f"step {checkpoint.step} in {folder} is damaged: {error}") from error
    return Saved(state, model_document(checkpoint.step, facts, folder, checkpoint.metrics))
