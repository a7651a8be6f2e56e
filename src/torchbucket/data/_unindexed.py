"""Large compressed files of lines, as a dataset that is indexed only if it has to be."""

from __future__ import annotations

import copy
from typing import Any

from torchbucket._counters import FamilyTie
from torchbucket.data._checks import require_transform
from torchbucket.data.lanes._files import FileLane, Line, TextFiles
from torchbucket.data.lanes._lane import Fit, Lane, Opening
from torchbucket.data.manifest._compression import compression_of
from torchbucket.data.manifest._manifest import Manifest
from torchbucket.data.order._fingerprint import fingerprint_of_values

LARGEST_INDEXED_AT_ONCE = 16 << 20  # of compressed bytes, which takes about half a second


def are_slow_to_index(objects: Manifest) -> bool:
    sizes = (objects.sizes[n] for n in range(len(objects)) if compression_of(objects.key(n)))
    return sum(sizes) > LARGEST_INDEXED_AT_ONCE


class Unindexed:
    """Comes before `ObjectDataset` among the bases of a class.

    A loader reads it through lanes, whether or not it has been indexed by then. Whatever asks for
    the manifest, such as `len` or `split`, has `index` make the ordinary dataset.
    """

    def __init__(self, files: TextFiles, transform: Any, index: Any) -> None:
        require_transform(transform)
        self.transform, self.classes, self.skipped = transform, list[str](), files.objects.skipped
        self._files, self._index = files, index  # `_index` is None once it is read by index
        self._family = FamilyTie()
        self._lineage: Any = None

    def __getattr__(self, name: str) -> Any:
        if name not in ("_manifest", "_fetcher", "_labels", "_name_prefix"):
            raise AttributeError(name)
        vars(self).update(vars(self._index()) | vars(self))
        return vars(self)[name]

    def __repr__(self) -> str:
        objects = self._files.objects
        return f"<ObjectDataset of the lines of {len(objects):,} files in {objects.root}>"

    def fingerprint(self) -> str:
        if not self._has_lanes():
            return super().fingerprint()  # type: ignore[misc, no-any-return]
        return fingerprint_of_values([self._files.objects.fingerprint, self._files.encoding])

    def _take(self, rows: Any) -> Any:
        part = super()._take(rows)  # type: ignore[misc]
        part._index = None
        return part

    def _indexed(self) -> Any:
        """As an ordinary dataset, with the order of one."""
        self._manifest  # noqa: B018 - so that the two share it
        other = copy.copy(self)
        other._index = None
        return other

    def _has_lanes(self) -> bool:
        return self._index is not None

    def _open_lane(self, opening: Opening, place: Any) -> Lane:
        return FileLane(self._files, self.transform, opening, place)

    def _from_portable(self, row: Any) -> Line:
        return Line(row, self.transform)

    def _lane_fit(self, is_for_packing: bool = False) -> Fit:
        return self._files.fit(is_for_packing)

    def _estimate(self) -> int:
        return self._files.estimate

    def _passes_at(self, place: list[int]) -> float:
        return sum(place[-2:]) / self._files.estimate
