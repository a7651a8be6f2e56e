"""Choosing a device, and putting batches and seeds on it."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

from torchbucket._errors import ConfigError
from torchbucket._seeds import seed_generators


def choose_device(name: str | torch.device) -> torch.device:
    if name == "auto":
        found = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available()}
        name = next((kind for kind, is_there in found.items() if is_there), "cpu")
    try:
        return torch.empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f"cannot use the device {name!r}: {error}") from error


def to_device(batch: Any, device: torch.device) -> Any:
    if isinstance(batch, torch.Tensor):
        return batch.to(device, non_blocking=device.type == "cuda")
    if device.type == "cpu":
        return batch
    if hasattr(batch, "to"):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {name: to_device(value, device) for name, value in batch.items()}
    if isinstance(batch, list | tuple):
        values = [to_device(value, device) for value in batch]
        return type(batch)(*values) if hasattr(batch, "_fields") else type(batch)(values)
    return batch


def seed_device(device: torch.device, value: int) -> None:
    seed_generators(value)
    if device.type != "cpu":
        torch.manual_seed(value & 0xFFFFFFFF)  # reaches every accelerator, but is slow
