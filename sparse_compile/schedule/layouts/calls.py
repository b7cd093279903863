"""What the layout of one run says of each of its attention calls, and whether a user's own layout fits any."""

import warnings
from collections.abc import Callable, Collection

from torch import Tensor

from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.runtime.observers import Observer
from sparse_compile.kernels.spec.layout import Layout, UnusedLayoutWarning
from sparse_compile.kernels.spec.reasons import NoGrid, Reason

LayoutAt = Callable[[int], Layout | None]  # of a call with this many keys


def is_of_a_condition(layout_at: LayoutAt, lengths: Collection[int], queries: int, keys: int) -> bool:
    """Says whether the keys or the queries are a prompt or sound by themselves. `lengths` are those of such inputs."""
    if layout_at(keys):
        return queries != keys and queries in lengths and not layout_at(queries)
    return keys in lengths or (keys < queries and layout_at(queries) is not None)


class FitWatch(Observer):
    """Warns once of a given layout that no call had a use for. Its owner calls `judge` when it has seen them all."""

    def __init__(self) -> None:
        self.given, self.seen = set[int](), set[int]()  # the lengths of the layouts, and of the calls
        self.is_wanted = self.is_settled = False

    def watching(self, layout_at: LayoutAt, tokens: int) -> LayoutAt:
        def noted(keys: int) -> Layout | None:
            self.seen.add(keys)
            self.is_settled |= (layout := layout_at(keys)) is not None
            return layout

        self.given.add(tokens)
        return noted

    def add(self, call: Call, figures: Tensor | None = None) -> None:
        self.is_wanted |= call.sparse or isinstance(call.reason, NoGrid)

    def add_traced(self, reason: Reason) -> None:
        self.is_wanted |= isinstance(reason, NoGrid)

    def judge(self) -> None:
        if self.given and self.is_wanted and not self.is_settled:
            self.is_settled = True
            given, seen = (" or ".join(f"{x:,}" for x in sorted(lengths)) for lengths in (self.given, self.seen))
            calls = f"the attention has {seen} keys" if seen else "no attention has as many"
            advice = "Count the tokens after patching, and list every part of the sequence"
            message = f"sparse_attn did not use your 'layout': it has {given} tokens, and {calls}. {advice}."
            warnings.warn(message, UnusedLayoutWarning, stacklevel=2)
