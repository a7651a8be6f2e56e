"""What OpenI's two `context` modules have in common."""

from __future__ import annotations

from torchbucket.job import Job, prepare
from torchbucket.job._places import CODE, DATASET, PRETRAINED, unpack_only_if_told

_jobs: list[Job] = []


def prepare_job(*, restore: bool = True) -> Job:
    unpack_only_if_told([DATASET, PRETRAINED, CODE])
    _jobs[:] = [prepare(argv=[], restore=restore)]  # they never read the script's flags
    return _jobs[0]


def upload() -> Job:
    job = _jobs[0] if _jobs else prepare_job(restore=False)
    job.upload()
    return job
