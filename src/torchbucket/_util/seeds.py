"""Random numbers as a function of where we are, not of what ran before.

Saved positions depend on these values; the tests pin them.
"""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

_MASK = (1 << 64) - 1


def derive(*numbers: int) -> int:
    """Mix whole numbers into 64 bits, with SplitMix64's finaliser."""
    state = 0
    for number in numbers:
        state = (state + number + 0x9E3779B97F4A7C15) & _MASK
        state = ((state ^ (state >> 30)) * 0xBF58476D1CE4E5B9) & _MASK
        state = ((state ^ (state >> 27)) * 0x94D049BB133111EB) & _MASK
        state ^= state >> 31
    return state


def seed_generators(value: int) -> None:
    """Seed torch's CPU generator, NumPy's and Python's from 64 bits."""
    # Different bits for each: with equal seeds torch and NumPy give the same stream.
    torch.default_generator.manual_seed(value & 0xFFFFFFFF)
    np.random.seed(value >> 32)
    random.seed(value)


def seed_all_devices(value: int) -> None:
    """Also the accelerator in use. `torch.manual_seed` does too, but takes far longer."""
    seed_generators(value)
    for kind in ("cuda", "xpu", "npu", "mlu", "musa"):
        if getattr(module := getattr(torch, kind, None), "is_initialized", bool)():
            module.manual_seed(value & 0xFFFFFFFF)  # type: ignore[union-attr]


def were_drawn_from(value: int) -> bool:
    """Whether any generator was used since `seed_generators(value)`. It leaves them used."""
    return _draws() != _first_draws(value)


def _draws() -> tuple[Any, ...]:
    return torch.randint(1 << 62, (), device="cpu").item(), np.random.rand(), random.random()


@functools.lru_cache(8)
def _first_draws(value: int) -> tuple[Any, ...]:
    seed_generators(value)
    return _draws()


@contextlib.contextmanager
def generators_restored() -> Iterator[None]:
    """Leave the three generators as they were found."""
    states = torch.get_rng_state(), np.random.get_state(), random.getstate()
    try:
        yield
    finally:
        torch.set_rng_state(states[0])
        np.random.set_state(states[1])
        random.setstate(states[2])
