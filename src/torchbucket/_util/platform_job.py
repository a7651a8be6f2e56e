"""Whether this process runs in a job of ModelArts or OpenI."""

import os

_SIGNS_OF_A_JOB = (
    "MA_HOME",
    "MA_JOB_DIR",
    "MA_MOUNT_PATH",
    "MOXING_REQUIRED",
    "DATA_DOWNLOAD_METHOD",
)


def is_platform_job() -> bool:
    return any(map(os.environ.get, _SIGNS_OF_A_JOB))
