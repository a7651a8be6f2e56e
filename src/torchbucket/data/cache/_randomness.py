"""Noticing that reading a sample drew random numbers, which a cache would freeze."""

from __future__ import annotations

import ctypes
import pickle
import random
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from torchbucket._util.digest import digest_of
from torchbucket.data.cache._records import decode, encode

GENERATORS = (random.Random, np.random.RandomState, np.random.Generator, torch.Generator)
_MT19937_BYTES = 4 * 625


def generator_states(own: Sequence[Any]) -> list[Any]:
    """The states of the three global generators, and of a dataset's `own`."""
    bits = np.random.get_bit_generator()  # type: ignore[attr-defined, unused-ignore]
    if type(bits) is np.random.MT19937:  # its `state` would cost more than many a sample
        of_numpy = ctypes.string_at(bits.ctypes.state_address, _MT19937_BYTES)
    else:
        of_numpy = _state(bits)
    return [of_numpy, random.getstate(), _state(torch.default_generator), *map(_state, own)]


def content_of(sample: Any) -> str:
    """A digest that is equal for samples that the cache would store alike."""
    return digest_of(decode(memoryview(encode(b"", sample))))


def _state(generator: Any) -> bytes:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    return pickle.dumps(generator)
