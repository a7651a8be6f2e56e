"""The training loop."""

from torchbucket.train._check import CheckReport
from torchbucket.train._executor import Executor
from torchbucket.train._task import Callback, Task

__all__ = ["Callback", "CheckReport", "Executor", "Task"]
