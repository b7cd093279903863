"""What the ops carry from one denoising step to the next. It lives on the host, so using it never recompiles."""

import contextlib
import dataclasses
from collections.abc import Hashable, Iterator
from contextvars import ContextVar
from typing import ClassVar

from sparse_compile.kernels.forward import Memories

LIFETIMES = {"q_order": 4, "k_order": 4, "shares": 2, "history": 2}  # steps for which a result is used, its own too


@dataclasses.dataclass
class _Entry:
    step: int
    before: Memories  # what the step started from, in case the call is repeated
    after: Memories
    born: dict[str, int]  # the step that made each item of `before`


@dataclasses.dataclass
class Run:
    """One generation."""

    any_went_dense: ClassVar[bool] = False  # in this process

    dense_layers: frozenset[int] = frozenset()
    lifetimes: dict[str, int] = dataclasses.field(default_factory=LIFETIMES.copy)
    step: int = 0
    branch: Hashable = None
    dense: bool = False
    entries: dict[Hashable, _Entry] = dataclasses.field(default_factory=dict)

    def reason_to_stay_dense(self, layer: int | None) -> str | None:
        if not self.dense and layer not in self.dense_layers:
            return None
        Run.any_went_dense = True
        return f"step {self.step} is one of the dense steps" if self.dense else "its layer is one of dense_layers"

    def memories(self, key: Hashable) -> Memories:
        """What is still fresh for the call named by `key`. The call adds its own results to it."""
        entry = self.entries.get((key, self.branch))
        if entry is None or entry.step > self.step:
            before, born = {}, {}
        elif entry.step == self.step:
            before, born = entry.before, entry.born
        else:
            made = {name: entry.born.get(name, entry.step) for name in self.lifetimes} | {"history": entry.step}
            fresh = {name for name, step in made.items() if self.step - step < self.lifetimes[name]}
            if "k_order" not in fresh and any("k_order" in memory for memory in entry.after.values()):
                fresh.discard("shares")  # a density holds only for the order that it was measured in
            before = {chunk: {n: x for n, x in memory.items() if n in fresh} for chunk, memory in entry.after.items()}
            born = {name: made[name] for memory in before.values() for name in memory}
        after = {chunk: dict(memory) for chunk, memory in before.items()}
        self.entries[key, self.branch] = _Entry(self.step, before, after, born)
        return after


current: ContextVar[Run | None] = ContextVar("sparse_attn_run", default=None)


@contextlib.contextmanager
def running(run: Run) -> Iterator[None]:
    token = current.set(run)
    try:
        yield
    finally:
        current.reset(token)
