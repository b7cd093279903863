"""Keeps what the methods carry from one denoising step to a later one."""

import collections
import dataclasses
from collections.abc import Hashable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..methods.base import Method

MOST_READINGS = 8  # more than the calls of one layer in one step


class _Entry(NamedTuple):
    born: int  # the step that made it
    state: Any
    previous: Any = None  # what that step started from, in case it is run again


class History:
    """How one layer's plans have fared. A GPU's figures are read a step later, so that the host need not wait."""

    def __init__(self) -> None:
        self.rest = range(0)  # the steps that run dense, because the last plan gained nothing
        self.has_held = False  # whether a plan passed its last check, in a later step than its own
        self._unread: collections.deque[tuple[int, str, Tensor, Any]] = collections.deque(maxlen=MOST_READINGS)

    def leave(self, step: int, name: str, x: Tensor) -> None:
        copy = x.to("cpu", non_blocking=True)
        self._unread.append((step, name, copy, torch.cuda.current_stream().record_event() if x.is_cuda else None))

    def read_before(self, step: int) -> Iterator[tuple[int, str, Tensor]]:
        while self._unread and self._unread[0][0] < step:
            then, name, copy, arrival = self._unread.popleft()
            if arrival:
                arrival.synchronize()
            yield then, name, copy


@dataclasses.dataclass
class Store:
    """The state of one set of tokens in one generation."""

    refresh_steps: int
    entries: dict[Hashable, _Entry] = dataclasses.field(default_factory=dict)
    histories: dict[Hashable, History] = dataclasses.field(default_factory=lambda: collections.defaultdict(History))
    has_given_up: bool = False

    def expire(self, step: int) -> None:
        """Frees what neither this step nor a later one can read, such as the state of an expert that has finished."""
        ages = range(max(2, self.refresh_steps))
        self.entries = {key: entry for key, entry in self.entries.items() if step - entry.born in ages}

    def give_up(self) -> None:
        """Frees everything, and carries no more, because memory has run out."""
        self.entries.clear()
        self.has_given_up = True


class Slot(NamedTuple):
    """One attention call's place in a store."""

    store: Store
    layer: Hashable  # calls with equal layers see the same tokens through the same weights
    step: int
    branches: tuple[Hashable, ...] = (None,)  # the guidance branch of each equal part of the batch
    kind: Hashable = None  # the call's settings and shapes
    branch: int = 0  # the part that is running

    @property
    def history(self) -> History:
        return self.store.histories[self.layer, self.kind]

    def age(self, method: Method) -> int:
        """Returns the steps since the state was written."""
        return self.step - self.store.entries[self._key(method)].born

    def read(self, method: Method) -> Any:
        """Returns the state that is still fresh, or None."""
        entry = self.store.entries.get(self._key(method))
        if entry is None:
            return None
        age = self.step - entry.born
        if method.carries_by_branch:
            return entry.previous if age == 0 else entry.state if age == 1 else None
        return entry.state if 0 <= age < self.store.refresh_steps else None

    def write(self, method: Method, state: Any) -> None:
        self.store.entries[self._key(method)] = _Entry(self.step, state, self.read(method))

    def forget(self, method: Method) -> None:
        self.store.entries.pop(self._key(method), None)

    def _key(self, method: Method) -> Hashable:
        return self.layer, self.kind, self.branches[self.branch] if method.carries_by_branch else None
