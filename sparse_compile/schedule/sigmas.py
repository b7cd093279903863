"""What the noise levels of a generation say about each of its steps."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

STRICTNESS = 1 / 4  # the power of a step's weight that its target falls by


def checked_sigmas(sigmas: Any, total: int) -> list[float]:
    """The level at the start of each step, and the one that the last step ends at."""
    try:
        levels = torch.as_tensor(sigmas, dtype=torch.float64).tolist()
        fits = len(levels) in (total, total + 1) and all(0 <= level < math.inf for level in levels)
    except (TypeError, ValueError, RuntimeError):
        fits = False
    if not fits:
        raise ValueError(f"'sigmas' must be {total} or {total + 1} finite noise levels from 0 up, not {sigmas!r}")
    return [*levels, 0.0][: total + 1]


def as_flow(sigmas: Sequence[float], flow: bool | None) -> list[float]:
    """The noise's share of the sample. A model that is not a flow sees `clean + sigma * noise`, scaled."""
    is_flow = flow is not False and max(sigmas) <= 1 + 1e-6
    return [min(sigma, 1.0) if is_flow else sigma / (1 + sigma) for sigma in sigmas]


def strictness(sigmas: Sequence[float]) -> list[float]:
    """The share of `target_error` that each step of a flow aims for, by how much it weighs in the result.

    The lightest quarter of the steps aim for all of it. Measured against the very lightest, one tiny last step would
    tighten all the others.
    """
    weights = [(now - then) / (1 - then) if now > then else 0.0 for now, then in itertools.pairwise(sigmas)]
    moving = sorted(filter(None, weights)) or [1.0]
    light = moving[(len(moving) - 1) // 4]
    return [max(1, weight / light) ** -STRICTNESS for weight in weights]
