"""Train PyTorch models straight from object storage.

The names below and the packages `compat`, `integrations` and `testing` are the public interface.
They load on first use, so that working with files never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torchbucket._counters import Counters as Counters
    from torchbucket._counters import counters as counters
    from torchbucket._errors import AccessError as AccessError
    from torchbucket._errors import ChangedError as ChangedError
    from torchbucket._errors import ConfigError as ConfigError
    from torchbucket._errors import CopyError as CopyError
    from torchbucket._errors import DataError as DataError
    from torchbucket._errors import Error as Error
    from torchbucket._errors import NotFoundError as NotFoundError
    from torchbucket._errors import SampleError as SampleError
    from torchbucket._errors import StoreError as StoreError
    from torchbucket._errors import UnavailableError as UnavailableError
    from torchbucket.checkpoint import Checkpoint as Checkpoint
    from torchbucket.checkpoint import Checkpoints as Checkpoints
    from torchbucket.checkpoint import load as load
    from torchbucket.checkpoint import save as save
    from torchbucket.checkpoint.layouts.dcp import StorageReader as StorageReader
    from torchbucket.checkpoint.layouts.dcp import StorageWriter as StorageWriter
    from torchbucket.data import Chunk as Chunk
    from torchbucket.data import Format as Format
    from torchbucket.data import ImageDecoder as ImageDecoder
    from torchbucket.data import Item as Item
    from torchbucket.data import Loader as Loader
    from torchbucket.data import ObjectDataset as ObjectDataset
    from torchbucket.data import ObjectStream as ObjectStream
    from torchbucket.data import mix as mix
    from torchbucket.data import open_image as open_image
    from torchbucket.data import pack as pack
    from torchbucket.data import prefetch as prefetch
    from torchbucket.data.cache import CachedDataset as CachedDataset
    from torchbucket.job import Job as Job
    from torchbucket.job import prepare as prepare
    from torchbucket.recipes import DeployedModel as DeployedModel
    from torchbucket.recipes import Recipe as Recipe
    from torchbucket.recipes import load_model as load_model
    from torchbucket.storage import CopyResult as CopyResult
    from torchbucket.storage import Credentials as Credentials
    from torchbucket.storage import StoreConfig as StoreConfig
    from torchbucket.storage import copy as copy
    from torchbucket.storage import open as open
    from torchbucket.train import Callback as Callback
    from torchbucket.train import CheckReport as CheckReport
    from torchbucket.train import Executor as Executor
    from torchbucket.train import Logger as Logger
    from torchbucket.train import Run as Run
    from torchbucket.train import RunSummary as RunSummary
    from torchbucket.train import Task as Task
    from torchbucket.train import class_metrics as class_metrics
    from torchbucket.train import list_runs as list_runs

__version__ = "0.2.0"

_NAMES = {
    "_counters": "Counters counters",
    "_errors": "AccessError ChangedError ConfigError CopyError DataError Error NotFoundError "
    "SampleError StoreError UnavailableError",
    "checkpoint": "Checkpoint Checkpoints load save",
    "checkpoint.layouts.dcp": "StorageReader StorageWriter",
    "data": "Chunk Format ImageDecoder Item Loader ObjectDataset ObjectStream mix open_image pack "
    "prefetch",
    "data.cache": "CachedDataset",
    "storage": "CopyResult Credentials StoreConfig copy open",
    "job": "Job prepare",
    "recipes": "DeployedModel Recipe load_model",
    "train": "Callback CheckReport Executor Logger Run RunSummary Task class_metrics list_runs",
}
_MODULES = {name: module for module, names in _NAMES.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'torchbucket' has no attribute {name!r}")
        value = globals()[name] = getattr(import_module(f"torchbucket.{_MODULES[name]}"), name)
        return value

    def __dir__() -> list[str]:
        return __all__
