"""`mix`: several datasets as one, each in its share."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils.data import ConcatDataset, Dataset, IterableDataset

from torchbucket._errors import ConfigError, require_at_least
from torchbucket.data._concatenation import with_joint_classes
from torchbucket.data._stacks import has_lanes, is_mixture, offers
from torchbucket.data.lanes._lane import Fit, Lane, Opening
from torchbucket.data.lanes._mixed import MixedLane, with_source
from torchbucket.data.lanes._sources import estimate_length, lane_fit, passes_at
from torchbucket.data.loading._read_ahead import prefetch
from torchbucket.data.order._fingerprint import fingerprint, fingerprint_of_values, tokenizers_of


def mix(
    datasets: Mapping[str, Any],
    weights: Mapping[str, float] | None = None,
    *,
    epoch: int | str = "all",
    with_source: bool = False,
    allow_new_weights: bool = False,
) -> Mixture:
    """Draw from several datasets in chosen shares, for a `Loader`, an `ObjectStream` or a `Task`.

    The mixture is one endless order, and every stretch of it has each source in its share, to
    within a few samples. A source that runs out starts again, with a new shuffle if the loader
    shuffles. Each epoch goes on where the last one stopped. A mixture has no indices, so split,
    cache or wrap the sources before mixing them.

    Args:
        datasets: The sources by name. Each is a map-style dataset, a pack or another mixture. The
            sources of an inner mixture become sources of this one, named `outer/inner`.
        weights: The sources' shares of the samples, by the same names. They need not add up to 1,
            and 0 turns a source off. With None they are equal.
        epoch: When an epoch ends. `"all"` is once every source has been gone through, `"first"`
            once any has, and a source's name once that one has. A number is a count of samples.
        with_source: Whether to add the source's name to each sample: to a dict as `"source"`, to a
            tuple at its end, and to anything else by making a pair.
        allow_new_weights: Whether a `Loader` may go on from a state that was saved with other
            weights. No source then repeats or skips a sample, and epochs keep their length.

    Returns:
        The mixture. Its length is that of an epoch. It has the attributes `datasets` and `weights`
        by name, and `classes`, which are those of all sources joined by name.

    Raises:
        ConfigError: The weights or `epoch` do not fit the sources, or a source is empty or is no
            map-style dataset.
    """
    if not isinstance(datasets, Mapping) or not datasets:
        raise ConfigError(
            'mix takes a dict of datasets by name, such as {"web": web, "code": code}'
        )
    weights = dict.fromkeys(datasets, 1.0) if weights is None else weights
    if not isinstance(weights, Mapping) or weights.keys() != datasets.keys():
        raise ConfigError(f"weights must be a dict with the names {list(datasets)}, not {weights}")
    for name, weight in weights.items():
        if not isinstance(weight, numbers.Real) or not 0 <= float(weight) < math.inf:
            raise ConfigError(f"the weight of {name!r} must be a number from 0 up, not {weight!r}")
    if not (total := math.fsum(weights.values())):
        raise ConfigError("at least one weight must be above 0")
    sources, shares = {}, {}
    for name, dataset in datasets.items():
        _require_source(name, dataset)
        inner = dataset.datasets if is_mixture(dataset) else {"": dataset}
        for own, source in inner.items():
            full = f"{name}/{own}" if own else name
            sources[full] = source
            shares[full] = weights[name] / total * (dataset.weights[own] if own else 1)
    # Rounded, so that 7 and 3 are the same weights as 0.7 and 0.3.
    shares = {name: float(f"{shares[name]:.12g}") for name in sorted(shares)}
    return Mixture({n: sources[n] for n in shares}, shares, epoch, with_source, allow_new_weights)


def _require_source(name: object, dataset: Any) -> None:
    if not isinstance(name, str) or not name:
        raise ConfigError(f"a source's name must be text, not {name!r}")
    if is_mixture(dataset) and type(dataset) is not Mixture:
        raise ConfigError(f'{name!r} is a packed mixture; pack it with weights_count="tokens"')
    if not has_lanes(dataset):
        if isinstance(dataset, IterableDataset | str) or not offers(dataset, "__len__"):
            raise ConfigError(f"{name!r} must be a map-style dataset, not {type(dataset).__name__}")
        if not len(dataset):
            raise ConfigError(f"the source {name!r} is empty")


class Mixture(Dataset[Any]):
    """What `mix` returns. Its length is that of an epoch.

    Attributes:
        datasets: The sources by name, in the order of the names.
        weights: Their shares, which add up to 1.
        classes: Those of all sources, joined by name.
    """

    def __init__(
        self,
        datasets: Mapping[str, Any],
        weights: Mapping[str, float],
        epoch: int | str,
        with_source: bool,
        allow_new_weights: bool,
    ) -> None:
        if not isinstance(epoch, str):
            require_at_least(1, epoch=epoch)
        elif epoch not in ("all", "first") and not weights.get(epoch):
            raise ConfigError(
                f'epoch must be "all", "first", a number of samples, or one of the sources '
                f"{[name for name in weights if weights[name]]}, not {epoch!r}"
            )
        joined, self.classes = with_joint_classes(list(datasets.values()))
        self.datasets, self.weights = dict(zip(datasets, joined, strict=True)), dict(weights)
        self.epoch = epoch if isinstance(epoch, str) else int(epoch)
        self.with_source, self.allow_new_weights = with_source, allow_new_weights

    def __len__(self) -> int:
        return self.epoch if isinstance(self.epoch, int) else self._natural_length

    def __getitem__(self, index: int) -> Any:
        raise ConfigError(
            "a mixture has an order of its own, and no indices. Give it to tb.Loader, "
            "tb.ObjectStream or tb.Task as it is, and split or wrap its sources before mixing them"
        )

    def __repr__(self) -> str:
        return f"<Mixture of {', '.join(f'{n} {w:.3g}' for n, w in self.weights.items())}>"

    def fingerprint(self) -> str:
        """A digest of the sources' names and data, without their weights."""
        return fingerprint_of_values(
            {name: fingerprint(each) for name, each in self.datasets.items()}
        )

    @cached_property
    def _natural_length(self) -> int:
        return self._draws_an_epoch()

    def _draws_an_epoch(self) -> int:
        names = [name for name, weight in self.weights.items() if weight]
        names = names if self.epoch in ("all", "first") else [str(self.epoch)]
        ends = [estimate_length(self.datasets[name]) / self.weights[name] for name in names]
        return max(1, round(min(ends) if self.epoch == "first" else max(ends)))

    @cached_property
    def _joined(self) -> ConcatDataset[Any]:
        """What the indices of `MixedOrder` refer to."""
        sources = self.datasets.items()
        parts: Any = [
            _WithSource(each, name) if self.with_source else each for name, each in sources
        ]
        return ConcatDataset(parts)

    def _documents(self) -> list[Any]:
        return list(self.datasets.values())

    def _tokenizers(self) -> list[str]:
        return [name for dataset in self.datasets.values() for name in tokenizers_of(dataset)]

    def _has_lanes(self) -> bool:
        return any(map(has_lanes, self.datasets.values()))

    def _open_lane(self, opening: Opening, place: Any) -> Lane:
        return MixedLane(self, opening, place)

    def _lane_fit(self, is_for_packing: bool = False) -> Fit:
        datasets = self.datasets.values()
        return Fit.of_all([lane_fit(each, is_for_packing=is_for_packing) for each in datasets])

    def _estimate(self) -> int:
        return len(self)

    def _passes_at(self, place: list[Any]) -> Any:
        return np.array(list(map(passes_at, self.datasets.values(), place[1:])))


class _WithSource:
    def __init__(self, dataset: Any, name: str) -> None:
        self.dataset, self._name = dataset, name

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return with_source(self.dataset[index], self._name)

    def prefetch(self, indices: Iterable[int]) -> None:
        prefetch(self.dataset, indices)
