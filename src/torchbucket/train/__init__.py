"""The training loop."""

from torchbucket.train._check import CheckReport
from torchbucket.train._evaluation import score
from torchbucket.train._executor import Executor
from torchbucket.train._peek import peek
from torchbucket.train._predicting import ERROR, predict, rows_of_output
from torchbucket.train._run import Run
from torchbucket.train._run_checkpoints import described_names
from torchbucket.train._task import (
    SPLITS,
    Callback,
    Task,
    choose_task,
    first_field,
    require_samples,
)
from torchbucket.train.export._deploying import Onnx, deploy, require_exportable
from torchbucket.train.export._deployment import read_deployment, read_onnx
from torchbucket.train.export._onnx_runtime import run_with_onnx
from torchbucket.train.export._run_weights import Which, read_saved
from torchbucket.train.feeding._feeds import Reading
from torchbucket.train.feeding._sample_record import SampleRecord, Samples
from torchbucket.train.reporting._classes import Confusion, class_metrics, confusions_of
from torchbucket.train.reporting._loggers import Logger
from torchbucket.train.reporting._metrics import Counts
from torchbucket.train.reporting._results import say_confusions
from torchbucket.train.reporting._runs import RunSummary, list_runs
from torchbucket.train.reporting._status import read_status
from torchbucket.train.reporting._tables import Table, to_json
from torchbucket.train.step._devices import choose_device
from torchbucket.train.step._oom_retry import Passes
from torchbucket.train.step._optimization import DECAYS, MakeScheduler
from torchbucket.train.step._parallel import Replica
