"""Features that need a later PyTorch than the datasets do."""

import torch

from torchbucket._errors import ConfigError

_NEEDED = {
    "precision 'fp16'": (2, 3),
    "StorageReader and StorageWriter": (2, 4),
    "ONNX": (2, 6),
    "sharded state": (2, 7),
    "fsdp": (2, 7),
}


def has_torch_for(feature: str) -> bool:
    return tuple(map(int, torch.__version__.split(".")[:2])) >= _NEEDED[feature]


def require_torch_for(feature: str) -> None:
    if not has_torch_for(feature):
        needed = ".".join(map(str, _NEEDED[feature]))
        raise ConfigError(f"for {feature}, upgrade PyTorch from {torch.__version__} to {needed}")
