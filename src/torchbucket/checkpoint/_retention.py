"""Which checkpoints to keep, as pure functions."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping


def best_step(scores: Mapping[int, float], mode: str | None) -> int | None:
    """Of equal scores the earliest wins; NaN never does."""
    sign = -1 if mode == "max" else 1
    ranked = [(sign * score, step) for step, score in scores.items() if not math.isnan(score)]
    return min(ranked)[1] if ranked else None


def steps_to_remove(
    steps: Iterable[int], saved: int, keep: int | None, best: int | None
) -> list[int]:
    """Steps beyond the one just saved are from before a roll-back, and must not push it out."""
    so_far = sorted(step for step in steps if step <= saved)
    return [step for step in so_far[:-keep] if step != best] if keep else []
