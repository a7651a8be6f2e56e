"""Predictions for all of a dataset, in its order."""

from __future__ import annotations

import contextlib
import inspect
import os
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

from torch import Tensor

from torchbucket import storage
from torchbucket._errors import ConfigError
from torchbucket._util.progress import say
from torchbucket.data import Cursor
from torchbucket.storage import StoreConfig, Uri
from torchbucket.train._changes import checksum_of
from torchbucket.train._prediction_parts import PredictionParts
from torchbucket.train.feeding._feed import Feed
from torchbucket.train.reporting._metrics import plain
from torchbucket.train.reporting._tables import Table
from torchbucket.train.step._batches import Batch
from torchbucket.train.step._oom_retry import Passes

ERROR = "error"


def predict(
    passes: Passes,
    function: Callable[..., Any],
    options: Mapping[str, Any],
    feed: Feed,
    output: Uri | None,
    config: StoreConfig | None,
) -> list[Any]:
    """Return plain results in the order of the inputs, or write them to `output` from rank 0.

    A recipe's inputs may have `_results_key()`, which tells all that their results depend on but
    for the model. Then a killed job goes on where it was, and a result with an "error" has failed.
    With `output`, only those that failed are returned.
    """
    ranks, model, found = passes.replica.ranks, passes.replica.model, list[Any]()
    key_of, function = getattr(feed.dataset, "_results_key", None), _given(function, options)
    kept: list[Any] = []
    failed: list[Any] = []
    files: list[Any] = []

    def work(batch: Batch) -> None:
        found.clear()
        for results, size in passes.infer(batch, function):
            rows = plain(results if isinstance(results, Tensor) else list(results))
            if len(rows) != size:
                raise ConfigError(f"predict gave {len(rows)} results for {size} samples")
            found.extend(rows)

    def note(rows: list[Any]) -> None:
        failed.extend(row for row in rows if key_of and ERROR in row)
        if output is None:
            kept.extend(rows)
        elif files:
            files[0].write(table.encode(rows))

    with contextlib.ExitStack() as stack:
        parts = None
        if output is not None:
            table = Table(os.fspath(output), rare=ERROR if key_of else "")
            create = partial(storage.open, output, "wb", config=config)
            ranks.first(lambda: files.append(stack.enter_context(create())))
        if output is not None and key_of and not passes.replica.is_sharded:
            kind = type(model.forward).__name__  # which tells of ONNX
            parts = PredictionParts(
                output, config, lambda: (key_of(), options, checksum_of(model, buffers=True), kind)
            )
            done, failed[:] = ranks.first(lambda: (parts.replay(note), failed[:]))
            feed.place(Cursor(0, done))
        for _ in stack.enter_context(
            contextlib.closing(passes.over_split(feed, "Predicting", work))
        ):
            rows = [row for own in ranks.each(lambda: found) for row in own]
            ranks.each(partial(note, rows))
            if parts:
                ranks.first(partial(parts.add, rows))
        ranks.each(stack.close)
    if parts:
        ranks.first(parts.remove)
    if failed:
        first = failed[0][ERROR]
        say(
            f"{len(failed):,} of {len(feed.dataset):,} inputs failed, and have an error in "
            f"place of a result; the first is {first}"
        )
    return kept if output is None else failed


def _given(function: Callable[..., Any], options: Mapping[str, Any]) -> Callable[[Any, Any], Any]:
    if not options:
        return function
    try:
        inspect.signature(function).bind_partial(**options)
    except TypeError:
        raise ConfigError(f"this task's predict does not take {' and '.join(options)}") from None
    return partial(function, **options)


def rows_of_output(model_inputs: Callable[[Any], Any], model: Any, batch: Any) -> Any:
    """The default `predict`. Of a dict or tuple of tensors, each sample gets one of its rows."""
    output = model(*model_inputs(batch))
    if isinstance(output, Mapping):
        return [dict(zip(output, row, strict=True)) for row in zip(*output.values(), strict=True)]
    return list(zip(*output, strict=True)) if isinstance(output, tuple) else output
