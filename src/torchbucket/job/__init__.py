"""A platform job's inputs and outputs. Nothing here imports torch."""

from torchbucket.job._failures import noting_failures
from torchbucket.job._file_tracker import IN_ORDER, notice_exits
from torchbucket.job._inputs import Staging
from torchbucket.job._places import (
    AS_OPENI,
    CODE,
    DATASET,
    ENCODING_VARIABLE,
    OUTPUT,
    PRETRAINED,
    as_spelt,
    unpack_only_if_told,
)
from torchbucket.job._prepare import Job, prepare
from torchbucket.job._run import run_script
