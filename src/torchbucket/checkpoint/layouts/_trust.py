"""Reading the pickles in a sharded checkpoint without running the code that they may name."""

from __future__ import annotations

import io
import pickle
from typing import Any

import torch

from torchbucket._errors import DataError
from torchbucket.checkpoint.layouts._torch_file import refused_type

_PATHS = {"PosixPath", "PurePosixPath", "WindowsPath", "PureWindowsPath"}
# All that torch's own writers put into `.metadata`, apart from dtypes.
_IN_METADATA = {
    "collections": {"OrderedDict"},
    "pathlib": _PATHS,
    "pathlib._local": _PATHS,
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}


def load_metadata(data: bytes, uri: str) -> Any:
    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            is_dtype = module == "torch" and isinstance(vars(torch).get(name), torch.dtype)
            if not is_dtype and name not in _IN_METADATA.get(module, ()):
                raise _refusal(uri, f"{module}.{name}")
            return super().find_class(module, name)

    try:
        return Unpickler(io.BytesIO(data)).load()
    except (DataError, MemoryError):
        raise
    except Exception as error:  # an unpickler can answer a wrong file with any of them
        raise DataError(f"{uri} is not the metadata of a sharded checkpoint: {error!r}") from error


class WeightsOnlyPlanner:
    """Stands in front of a load planner, which unpickles every item that is no tensor."""

    def __init__(self, planner: Any, uri: str) -> None:
        self._planner, self._uri = planner, uri

    def __getattr__(self, name: str) -> Any:
        return getattr(self._planner, name)

    def load_bytes(self, item: Any, data: io.BytesIO) -> None:
        try:
            value = torch.load(data, weights_only=True)
        except MemoryError:
            raise
        except Exception as error:
            place = f"{item.storage_index.fqn!r} in {self._uri}"
            raise _refusal(place, refused_type(error) or "value of another kind") from error
        # Saved anew, so that the planner never reads a stranger's bytes in its own way.
        torch.save(value, checked := io.BytesIO())
        checked.seek(0)
        self._planner.load_bytes(item, checked)


def _refusal(place: str, name: str) -> DataError:
    return DataError(
        f"{place} holds a {name}, and loading that could run code. If you trust whoever wrote the "
        "checkpoint, pass trust=True"
    )
