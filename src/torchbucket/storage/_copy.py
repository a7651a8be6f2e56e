"""Copying one object inside a store."""

from __future__ import annotations

from torchbucket.storage._jobs import Job, run, run_all
from torchbucket.storage._store import ObjectInfo, Store
from torchbucket.storage._uploader import MOST_PARTS, aborting_on_failure


def copy_within(
    source: Store, info: ObjectInfo, target: Store, key: str, *, part_size: int = 256 << 20
) -> None:
    """Copy between buckets of one endpoint, or between local paths, without downloading."""
    if info.size <= part_size:
        run(target.copy, source, info, key)
        return
    part_size = max(part_size, -(-info.size // (MOST_PARTS << 20)) << 20)
    upload = run(lambda: target.create_upload(key, for_copy=True))
    with aborting_on_failure(target, upload):
        jobs = (
            Job(target.copy_part, upload, number, source, info, at, min(at + part_size, info.size))
            for number, at in enumerate(range(0, info.size, part_size), start=1)
        )
        run(target.complete_upload, upload, list(run_all(jobs, ahead=16)))
