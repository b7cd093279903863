"""Tells which runs of a model see the same tokens, and so may share a token order.

Guidance branches and neighbouring steps do. Context windows, tiles and segments do not, though their shapes are equal.
"""

import dataclasses
from collections.abc import Hashable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_compile.kernels.runtime.carried import Store

MOST_WINDOWS = 4  # of one model and shape that keep their state; the one that has waited longest gives way
SAMPLED_TOKENS, SAMPLED_CHANNELS = 64, 32
ALIKE = 0.7  # the median cosine between two samples of the same tokens; unrelated ones give about 0
MOST_PARTS = 4  # guidance branches in one batch


@dataclasses.dataclass(eq=False)
class _Window:
    store: Store
    born: int  # the first step that saw it
    step: int = 0  # the latest
    name: Hashable = None
    sample: Any = None
    parts: int = 1  # of the batch, in the run that left the sample


class Windows:
    """One store for each set of tokens. `kind` is what two runs must have in common besides, such as their model."""

    def __init__(self, refresh_steps: int) -> None:
        self.refresh_steps = refresh_steps
        self.recent: dict[Hashable, list[_Window]] = {}

    def named(self, kind: Hashable, name: Hashable, step: int) -> Store:
        """Finds the store for a host that knows its windows."""
        window = self._use(kind, next((x for x in self.recent.get(kind, ()) if x.name == name), None), step)
        window.name = name
        return window.store

    def assumed(self, kind: Hashable, values: Tensor, parts: int | None, step: int) -> tuple[Store, int] | None:
        """Does `recognised` without waiting for the GPU, where there has been one window and its plans have held.

        Other tokens then fail their calls' own checks, which mend the result and end the assumption.
        """
        if len(recent := self.recent.get(kind, [])) != 1:
            return None
        window, histories = recent[0], recent[0].store.histories.values()
        is_settled = window.born < step and histories and all(x.has_held or step in x.rest for x in histories)
        if not is_settled or parts not in (None, window.parts) or len(values) != window.parts * len(window.sample):
            return None
        window.step, window.sample = step, _sample(values[: len(window.sample)])
        return window.store, window.parts

    def recognised(self, kind: Hashable, values: Tensor, parts: int | None, step: int) -> tuple[Store, int]:
        """Finds the store for a host that does not know its windows.

        It also finds how many `parts` of the batch are branches, and waits for the GPU once, when all is compared.
        """
        sample = _sample(values)
        counts = [] if parts else [n for n in range(2, MOST_PARTS + 1) if len(sample) % n == 0]
        pairs = [(sample, sample[: len(sample) // n].repeat(n, 1, 1)) for n in counts]
        known = [x for x in self.recent.get(kind, ()) if _is_a_part(x.sample, sample)]
        pairs += [(sample[: len(x.sample)], x.sample) for x in known]
        found = torch.stack([_likeness(*pair) for pair in pairs]).tolist() if pairs else []
        parts = parts or max((n for n, likeness in zip(counts, found) if likeness >= ALIKE), default=1)
        sample = sample[: len(sample) // parts]
        scored = [(likeness, x) for likeness, x in zip(found[len(counts) :], known) if len(x.sample) == len(sample)]
        likeness, best = max(scored, key=lambda pair: pair[0], default=(0.0, None))
        window = self._use(kind, best if likeness >= ALIKE else None, step)
        window.sample, window.parts = sample, parts
        return window.store, parts

    def expire(self, step: int) -> None:
        ages = range(max(2, self.refresh_steps))
        for windows in self.recent.values():
            windows[:] = [window for window in windows if step - window.step in ages]
            for window in windows:
                window.store.expire(step)

    def _use(self, kind: Hashable, window: _Window | None, step: int) -> _Window:
        window = window or _Window(Store(self.refresh_steps), step)
        window.step = step
        self.recent[kind] = [*(x for x in self.recent.get(kind, ()) if x is not window), window][-MOST_WINDOWS:]
        return window


def _sample(values: Tensor) -> Tensor:
    """Returns unit vectors (batch, tokens, dim), less what all tokens have in common."""
    rows = values.detach()[:, 0, :: max(1, values.shape[2] // SAMPLED_TOKENS) | 1, :SAMPLED_CHANNELS].float()
    return F.normalize(rows - _median(rows)[:, None], dim=2).nan_to_num()


def _is_a_part(other: Tensor | None, sample: Tensor) -> bool:
    if other is None or other.device != sample.device:
        return False
    return other.shape[1:] == sample.shape[1:] and len(sample) % len(other) == 0


def _likeness(sample: Tensor, other: Tensor) -> Tensor:
    """Returns that of the least alike pair in the batch.

    The median overlooks a prompt's tokens, which differ between branches.
    """
    return _median((sample * other).sum(2)).min()


def _median(x: Tensor) -> Tensor:
    """Over the tokens. On a GPU, `torch.median` is refused where algorithms must be deterministic."""
    return x.sort(1).values[:, (x.shape[1] - 1) // 2]
