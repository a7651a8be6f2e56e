"""Making a dataset's samples from its rows: with labels and fields, and transformed."""

from __future__ import annotations

import json
import sys
import warnings
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Any

from torchbucket._counters import is_first_notice
from torchbucket.data._item import Item
from torchbucket.data.loading._bad_samples import sample_failure
from torchbucket.data.loading._fetch import Fetcher
from torchbucket.data.manifest._manifest import Manifest

LabelTable = Sequence[int | None]  # for each of the manifest's classes, and last for none

_SERIAL_READS_TO_WARN = 100


def read_samples(
    fetcher: Fetcher, labels: LabelTable, transform: Callable[[Any], Any] | None, indices: list[int]
) -> list[Any]:
    """Each run is transformed before the next is taken, so few raw samples are held."""
    manifest = fetcher.manifest
    rows, handled = manifest.all_rows(indices), sys.exc_info()[1]
    samples: list[Any] = []
    while (at := len(samples)) < len(indices):
        if manifest.field_names:
            found: list[Any] = [_with_fields(fetcher, labels, indices[at])]
            parts = list(found[0].values())  # the transform may empty it
        else:
            found, parts = fetcher.take(rows, at), []
            if manifest.labels is not None:
                found[0].label = labels[manifest.labels[indices[at]]]
            elif "label" in manifest.metadata:
                _relabel(found, manifest.metadata["label"], labels)
        if fetcher.serial_reads >= _SERIAL_READS_TO_WARN:
            _warn_of_serial_reads(fetcher)
        try:
            for sample in found:
                samples.append(sample if transform is None else transform(sample))
        except Exception as error:
            name = " and ".join(item.uri for item in (sample, *parts) if isinstance(item, Item))
            name = name or manifest.root + next(names_of(fetcher, [indices[len(samples)]]))
            raise sample_failure(error, name, handled)  # noqa: B904 - it sets the cause
    return samples


def names_of(fetcher: Fetcher, indices: Iterable[int]) -> Iterator[str]:
    """Relative to the root. They stay the same when other samples come or go."""
    name_of = partial(fetcher.format._sample_name, fetcher.manifest)
    return map(name_of, map(fetcher.manifest.rows_of, indices))


def notes_of(manifest: Manifest, labels: LabelTable, index: int) -> list[str]:
    """What a sample depends on beside its rows."""
    notes = [str(None if manifest.labels is None else labels[manifest.labels[index]])]
    if manifest.field_names:
        notes += [_field_of(manifest, row) for row in manifest.rows_of(index)]
    if "values" in manifest.columns:
        notes += manifest.text("values", index), manifest.metadata.get("label", "")
    if manifest.labels is None and "label" in manifest.metadata:
        notes.append(f"{zlib.crc32(repr(labels).encode()):08x}")
    if "encoding" in manifest.metadata:
        notes.append(manifest.metadata["encoding"])
    return notes


def _relabel(rows: list[dict[str, Any]], column: str, labels: LabelTable) -> None:
    """Rows that carry their label in a column of their own. A negative one stands for none."""
    for row in rows:
        if (label := row[column]) is not None and label >= 0:
            row[column] = labels[label]
            for value in row.values():
                if isinstance(value, Item):
                    value.label = row[column]


def _field_of(manifest: Manifest, row: int) -> str:
    return manifest.field_names[manifest.columns["fields"][row]]


def _with_fields(fetcher: Fetcher, labels: LabelTable, index: int) -> dict[str, Any]:
    manifest = fetcher.manifest
    label = labels[manifest.columns["labels"][index]]
    sample = {_field_of(manifest, row): fetcher.take([row])[0] for row in manifest.rows_of(index)}
    for item in sample.values():
        item.label = label
    if "label" in manifest.metadata:
        sample[manifest.metadata["label"]] = label
    if "values" in manifest.columns and (values := manifest.text("values", index)):
        sample |= json.loads(values)
    return sample


def _warn_of_serial_reads(fetcher: Fetcher) -> None:
    fetcher.serial_reads = 0
    if is_first_notice("serial reads"):
        warnings.warn(
            f"{fetcher.manifest.root or 'a dataset'} is being read one object at a time, which is "
            "many times slower. If your own class wraps the dataset, add `def prefetch(self, "
            "indices)`, and in that pass the indices that it will read to `tb.prefetch`",
            stacklevel=4,
        )
