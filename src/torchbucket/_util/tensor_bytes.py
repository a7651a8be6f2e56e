"""A tensor's bytes, without a copy."""

from __future__ import annotations

import ctypes
from typing import Any

import torch
from torch import Tensor


def bytes_of(tensor: Tensor) -> Tensor:
    """The bytes of a contiguous tensor, as a flat tensor."""
    return tensor.as_strided([tensor.numel()], [1]).view(torch.uint8)


def memory_of(tensor: Tensor) -> memoryview:
    """The bytes of a contiguous CPU tensor. Unlike `numpy()`, this leaves it resizable."""
    assert tensor.device.type == "cpu"
    if not (size := tensor.numel() * tensor.element_size()):
        return memoryview(bytearray())
    # ctypes keeps a class for each length, so there are only powers of two.
    memory: Any = (ctypes.c_ubyte * (1 << size.bit_length())).from_address(tensor.data_ptr())
    memory.owner = tensor.untyped_storage()
    return memoryview(memory).cast("B")[:size]


def values_of(tensor: Tensor) -> Tensor:
    """Any dense tensor, in a form whose bytes are its values in order."""
    return tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
