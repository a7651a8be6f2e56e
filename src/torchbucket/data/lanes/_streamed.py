"""One worker's part of an `ObjectStream` over lanes: a few whole lanes, which take turns."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from itertools import chain, zip_longest
from typing import Any

from torchbucket._util.seeds import derive
from torchbucket.data._stacks import is_mixture
from torchbucket.data.lanes._lane import Notes, Sample
from torchbucket.data.lanes._reader import Lanes, Run, SampleMaker
from torchbucket.data.order._lanes import Shape
from torchbucket.data.order._marks import Mark, Marks
from torchbucket.data.order._through_lanes import LANE_BITS, Settings

_RUN = 16  # the samples of a lane in one round, unless they are packed


def stream_settings(dataset: Any, readers: int, seed: int, epoch: int, shuffle: bool) -> Settings:
    """A batch of its shape is a round, in which each lane gives one run.

    A worker's places end with it, so each epoch of a mixture begins with new shuffles.
    """
    fit = dataset._lane_fit()
    lanes = readers * (max(1, fit.shape(64, None).lanes // readers) if shuffle else 1)
    shape = Shape(1, lanes, lanes * (1 if fit.length else _RUN))
    if not is_mixture(dataset):
        return Settings(shape, seed, shuffle, epoch)
    changes = [(0, list(dataset.weights.values()))]
    return Settings(shape, derive(seed, epoch), shuffle, 0, True, changes)


def stream_rounds(
    dataset: Any,
    settings: Settings,
    own: range,
    marks: list[Any],
    maker: SampleMaker,
    replace_bad: bool,
) -> Generator[tuple[list[Mark], list[Any], list[Notes | None]], None, None]:
    """From `marks` on. Each round comes with the marks at its start, and its samples' notes."""
    length = settings.shape.batch_size // settings.shape.width
    now = [Mark(*mark) for mark in marks] or [Mark(lane, 0, None) for lane in own]
    with contextlib.closing(Lanes(dataset, settings, Marks(now), replace_bad)) as lanes:
        lanes.keeps_samples = False
        while True:
            runs = [Run(0, lane, done, done + length) for lane, done, _ in now]
            lanes.prepare(runs)
            taken, after = zip(*map(lanes.read, runs), strict=True)
            samples: list[Sample] = [*filter(None, chain.from_iterable(zip_longest(*taken)))]
            if not samples:
                return
            first = own.start << LANE_BITS | sum(mark.done for mark in now)
            yield now, *maker.make(samples, range(first, first + len(samples)), list)
            now = list(after)
