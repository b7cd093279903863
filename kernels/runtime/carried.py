"""Keeps what the methods carry from one denoising step to a later one."""

import dataclasses
from collections.abc import Hashable
from typing import Any, NamedTuple

from ..methods.base import Method

DRIFT = 1.12  # a plan serves the steps that aim at most this factor higher than its own


class _Entry(NamedTuple):
    born: int  # the step that made it
    strictness: float
    state: Any
    previous: Any = None  # what that step started from, in case it is run again


class _Rest(NamedTuple):
    """The steps in which a layer runs dense, because its last plan gained nothing."""

    since: int
    steps: int


@dataclasses.dataclass
class Store:
    """The state of one set of tokens in one generation."""

    refresh_steps: int
    entries: dict[Hashable, _Entry] = dataclasses.field(default_factory=dict)
    rests: dict[Hashable, _Rest] = dataclasses.field(default_factory=dict)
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

    def read(self, method: Method, strictness: float) -> Any:
        """Returns the state that is still fresh, or None."""
        entry = self.store.entries.get(self._key(method))
        if entry is None:
            return None
        age = self.step - entry.born
        if method.carries_by_branch:
            return entry.previous if age == 0 else entry.state if age == 1 else None
        return entry.state if 0 <= age < self.store.refresh_steps and strictness <= entry.strictness * DRIFT else None

    def write(self, method: Method, strictness: float, state: Any) -> None:
        self.store.entries[self._key(method)] = _Entry(self.step, strictness, state, self.read(method, strictness))

    def note_gain(self, gains: bool, rest: int) -> None:
        """A plan that gains nothing starts a rest of so many steps, or of twice the last rest if it ends one."""
        last = self.store.rests.pop((self.layer, self.kind), None)
        if not gains:
            self.store.rests[self.layer, self.kind] = _Rest(self.step, 2 * last.steps if last else rest)

    @property
    def is_resting(self) -> bool:
        rest = self.store.rests.get((self.layer, self.kind))
        return rest is not None and 0 <= self.step - rest.since < rest.steps

    def _key(self, method: Method) -> Hashable:
        return self.layer, self.kind, self.branches[self.branch] if method.carries_by_branch else None
