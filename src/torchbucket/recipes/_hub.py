"""Other libraries' models and tokenizers: by their name on a hub, in a folder, or at a URI."""

from __future__ import annotations

import contextlib
import importlib
import os
import tempfile
from collections.abc import Iterator, Mapping
from typing import Any

from torchbucket import storage
from torchbucket._errors import ConfigError
from torchbucket.storage import StoreConfig

_OTHER_FORMATS = ["*.h5", "*.msgpack", "*.onnx", "*.ot"]
_WEIGHTS = ["*.safetensors", "*.bin", "*.pt", "*.pth"]


def import_package(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError as error:
        raise ConfigError(f"this model needs a package: pip install {name}") from error


@contextlib.contextmanager
def loading(key: str, source: str, store: StoreConfig, *, weights: bool = True) -> Iterator[str]:
    """Gives the name or folder for `from_pretrained`. Its errors are reported under `key`."""
    with contextlib.ExitStack() as stack:
        place = os.path.expanduser(source)
        if "://" in source:
            place = stack.enter_context(tempfile.TemporaryDirectory())
            exclude = _OTHER_FORMATS + _WEIGHTS * (not weights)
            storage.copy(source, place, exclude=exclude, src_config=store)
        try:
            yield place
        except (OSError, ValueError, KeyError, ImportError, RuntimeError) as error:
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(f"{key}: cannot load {source}: {cause}") from error


def safe_config(config: Mapping[str, Any]) -> dict[str, Any]:
    """A config of transformers, without its origin or the keys that can name code to download."""
    unwanted = ("auto_map", "quantization_config", "transformers_version")
    return {
        key: safe_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if not (key in unwanted or key.startswith("_") or key.endswith("_implementation"))
    }
