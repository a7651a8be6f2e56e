"""The training loop."""

from torchbucket.train._executor import Executor
from torchbucket.train._task import Task

__all__ = ["Executor", "Task"]
