"""Ready tasks, and the config file that puts them together."""

from torchbucket.recipes._assemble import build_executor
from torchbucket.recipes._config import read_config

__all__ = ["build_executor", "read_config"]
