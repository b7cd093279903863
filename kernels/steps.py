"""What the ops carry from one denoising step to the next. It lives on the host, so using it never recompiles."""

import collections
import dataclasses
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from typing import Any, ClassVar

from torch import Tensor

Memories = dict[tuple[int, int], dict[str, Tensor]]  # for each chunk of one call

SHARE_STEPS = 2  # a density is measured, and then trusted for one more step


@dataclasses.dataclass
class _Entry:
    step: int
    before: Memories  # what the step started from, in case it is run again
    after: Memories
    born: dict[str, int]  # the step that made each item of `before`


@dataclasses.dataclass
class State:
    """One generation's results, by call and guidance branch."""

    refresh_steps: int
    entries: dict[Hashable, _Entry] = dataclasses.field(default_factory=dict)

    def memories(self, key: Hashable, step: int) -> Memories:
        """What is still fresh for the call named by `key`. The call adds its own results to it."""
        entry = self.entries.get(key)
        if entry is None:
            before, born = {}, {}
        elif entry.step == step:
            before, born = entry.before, entry.born
        else:
            order_age, share_age = (step - entry.born.get(name, entry.step) for name in ("k_order", "shares"))
            fresh = {"history"} if step == entry.step + 1 else set()
            if order_age < self.refresh_steps:  # a density holds only for the order that it was measured in
                fresh |= {"q_order", "k_order", *(["shares"] if share_age < SHARE_STEPS else [])}
            before = {chunk: {n: x for n, x in memory.items() if n in fresh} for chunk, memory in entry.after.items()}
            born = {name: entry.born.get(name, entry.step) for memory in before.values() for name in memory}
        after = {chunk: dict(memory) for chunk, memory in before.items()}
        self.entries[key] = _Entry(step, before, after, born)
        return after


@dataclasses.dataclass
class Step:
    """One run of the model."""

    any_went_dense: ClassVar[bool] = False  # in this process

    state: State
    index: int
    branch: Hashable
    reason: str | None  # why the whole step is dense
    is_last: bool
    saw_attention: bool = False
    idle_reasons: list[str] | None = None  # where set, the backend leaves its reasons here instead of warning
    block: str = ""  # the path of the separately compiled block that is running
    layer_reason: Callable[[str], str | None] = lambda path: None  # why a module stays dense
    overrides: dict[int, dict[str, Any]] = dataclasses.field(default_factory=dict)  # of settings, by token count
    calls: collections.Counter[str] = dataclasses.field(default_factory=collections.Counter)

    def path(self, module: str) -> str:
        return ".".join(filter(None, (self.block, module)))

    def reason_to_stay_dense(self, path: str) -> str | None:
        reason = self.reason or self.layer_reason(path)
        Step.any_went_dense |= reason is not None
        return reason

    def memories(self, path: str, signature: Hashable) -> Memories:
        """Layers that share a graph and a path are told apart by the order in which they run."""
        self.calls[path] += 1
        key = (path, self.calls[path], self.branch, signature)
        found = self.state.memories(key, self.index)
        if self.is_last:
            del self.state.entries[key]
        return found


current: ContextVar[Step | None] = ContextVar("sparse_attn_step", default=None)
