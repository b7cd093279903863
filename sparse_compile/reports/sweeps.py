"""The sets of options that a comparison tries, and how each reaches calls that bring options of their own."""

import dataclasses
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from sparse_compile.kernels.methods import method_of
from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.spec.settings import Settings, checked
from sparse_compile.profiles import TARGETS

Item = TypeVar("Item")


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


def every_block(settings: Settings) -> Settings:
    """An override under which our kernels attend to every block: a second dense kernel."""
    return dataclasses.replace(settings, keep=1.0, target_error=None, precision=None)


@dataclasses.dataclass
class Progress:
    """A bar on stderr. Each turn has a line of its own, because a pipeline draws bars between them."""

    name: str
    total: int
    done: int = 0

    def advance(self, note: str = "") -> None:
        self.done += 1
        bar = f"[{'#' * self.done}{'.' * (self.total - self.done)}] {self.done}/{self.total}"
        print(f"sparse_compile.{self.name} {bar} {note}".rstrip(), file=sys.stderr, flush=True)

    def finish(self) -> None:
        """Fills the bar of a job that needed fewer turns."""
        if self.done < self.total:
            self.done = self.total - 1
            self.advance("done")

    def over(self, items: Iterable[Item]) -> Iterator[Item]:
        """Advances after each item, if there are several."""
        for item in items:
            yield item
            if self.total > 1:
                self.advance()
