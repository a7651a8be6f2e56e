"""What OpenI's two `context` modules have in common."""

from __future__ import annotations

import os

from torchbucket.job import (
    AS_OPENI,
    CODE,
    DATASET,
    ENCODING_VARIABLE,
    PRETRAINED,
    Job,
    prepare,
    unpack_only_if_told,
)

_jobs: list[Job] = []


def prepare_job(*, restore: bool = True) -> Job:
    unpack_only_if_told([DATASET, PRETRAINED, CODE])
    encoding = os.environ.get(ENCODING_VARIABLE) or AS_OPENI
    # They never read the script's flags.
    _jobs[:] = [prepare(argv=[], restore=restore, encoding=encoding)]
    return _jobs[0]


def upload() -> Job:
    job = _jobs[0] if _jobs else prepare_job(restore=False)
    job.upload()
    return job
