"""The sets of options that a comparison tries, and how each reaches calls that bring options of their own."""

import dataclasses
import sys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

from sparse_compile.kernels.methods import method_of
from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.spec.settings import Settings, checked

Item = TypeVar("Item")

TARGETS = ("target_error", "keep")


def variants(options: dict[str, Any]) -> list[dict[str, Any]]:
    """Makes a set of options for each value of a target that is given as a list, or as an array."""
    options = {key: x.tolist() if key in TARGETS and hasattr(x, "tolist") else x for key, x in options.items()}
    swept = next((key for key in TARGETS if isinstance(options.get(key), (list, tuple))), None)
    if swept and not options[swept]:
        raise ValueError(f"option {swept!r} is an empty list")
    return [options | {swept: target} for target in options[swept]] if swept else [options]


class Aim:
    """An override that gives the target that was asked for to every call whose method has such a target."""

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.target = {key: checked(key, options[key]) for key in TARGETS if options.get(key) is not None}
        self.ran: dict[Settings, Settings] = {}

    def __call__(self, settings: Settings) -> Settings:
        if settings not in self.ran:
            applies = any(key in ("keep", *method_of(settings).own_options) for key in self.target)
            changes: Any = dict.fromkeys(TARGETS) | self.target if applies else {}
            self.ran[settings] = dataclasses.replace(settings, **changes)
        return self.ran[settings]

    def label(self, asked: Settings, calls: Sequence[Call]) -> str:
        """Returns what the sparse calls really ran with, or what was asked for if there were none."""
        if not self.ran and any(call.sparse for call in calls):
            return "the model's own blocks"
        return " and ".join(dict.fromkeys(method_of(own).label(own) for own in self.ran.values() or [asked]))


def with_progress(items: Sequence[Item], end: str = "") -> Iterator[Item]:
    """Shows a bar on stderr for several items. An `end` of a new line leaves room for their own bars."""
    for done in range(len(items) + 1):
        if len(items) > 1:
            bar = f"\rsparse_compile.compare [{'#' * done}{'.' * (len(items) - done)}] {done}/{len(items)}"
            print(bar, end="\n" if done == len(items) else end, file=sys.stderr, flush=True)
        yield from items[done : done + 1]
