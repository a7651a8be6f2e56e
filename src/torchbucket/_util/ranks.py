"""Which of a job's processes this one is."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from torchbucket._errors import ConfigError, require_at_least


class Ranks(NamedTuple):
    rank: int
    world_size: int


def find_ranks() -> Ranks:
    """Ask torch.distributed if it is in use, else torchrun's variables. Never imports torch."""
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return Ranks(distributed.get_rank(), distributed.get_world_size())
    rank, world_size = os.environ.get("RANK", ""), os.environ.get("WORLD_SIZE", "")
    if rank.isdecimal() and world_size.isdecimal() and int(rank) < int(world_size):
        return Ranks(int(rank), int(world_size))
    return Ranks(0, 1)


def given_ranks(rank: int | None, world_size: int | None) -> Ranks | None:
    """Check a caller's `rank` and `world_size`; None means that they are to be found."""
    if rank is None and world_size is None:
        return None
    if rank is None or world_size is None:
        raise ConfigError("give both rank and world_size, or neither")
    require_at_least(0, rank=rank)
    require_at_least(rank + 1, world_size=world_size)
    return Ranks(int(rank), int(world_size))
