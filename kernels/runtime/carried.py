"""Keeps what the methods carry from one denoising step to a later one."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..methods.base import Method


class _Entry(NamedTuple):
    born: int  # the step that made it
    state: Any
    previous: Any = None  # what that step started from, in case it is run again


@dataclasses.dataclass
class Store:
    """The state of one set of tokens in one generation."""

    refresh_steps: int
    entries: dict[Hashable, _Entry] = dataclasses.field(default_factory=dict)

    def expire(self, step: int) -> None:
        """Frees what neither this step nor a later one can read, such as the state of an expert that has finished."""
        ages = range(max(2, self.refresh_steps))
        self.entries = {key: entry for key, entry in self.entries.items() if step - entry.born in ages}


class Slot(NamedTuple):
    """One attention call's place in a store."""

    store: Store
    layer: Hashable  # calls with equal layers see the same tokens through the same weights
    step: int
    branches: tuple[Hashable, ...] = (None,)  # the guidance branch of each equal part of the batch

    def read(self, method: Method, branch: int, chunk: Hashable) -> Any:
        """The state that is still fresh, or None. `chunk` says which of the branch's heads, and of what shape."""
        entry = self.store.entries.get(self._key(method, branch, chunk))
        if entry is None:
            return None
        age = self.step - entry.born
        if method.carries_by_branch:
            return entry.previous if age == 0 else entry.state if age == 1 else None
        return entry.state if 0 <= age < self.store.refresh_steps else None

    def write(self, method: Method, branch: int, chunk: Hashable, state: Any) -> None:
        key, previous = self._key(method, branch, chunk), self.read(method, branch, chunk)
        if method.carries_by_branch:
            self.store.entries[key] = _Entry(self.step, state, previous)
        else:
            self.store.entries[key] = _Entry(self.step if previous is None else self.store.entries[key].born, state)

    def _key(self, method: Method, branch: int, chunk: Hashable) -> Hashable:
        return self.layer, self.branches[branch] if method.carries_by_branch else None, chunk
