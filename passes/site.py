"""One attention in a graph: what was found, and what became of it."""

import dataclasses
import fnmatch
from collections.abc import Sequence

from sparse_compile.kernels.runtime.timing import Work
from sparse_compile.kernels.spec.reasons import Reason


@dataclasses.dataclass(frozen=True)
class Site:
    module: str
    rewritten: bool
    reason: Reason | None = None  # why it stays dense
    shape: str = ""  # batch x heads x queries x keys x head size
    condition: str | None = None  # where the graph leaves it open, the sizes at which the op goes sparse
    work: Work | None = dataclasses.field(default=None, repr=False, compare=False)  # of a dense one: see `sizes.py`

    @property
    def outcome(self) -> str:
        if self.reason:
            return f"dense: {self.reason}"
        return f"sparse when {self.condition}" if self.condition else "sparse"


def matches(path: str, globs: Sequence[str]) -> bool:
    """A glob that names a module covers everything inside it, and "*.attn" also names a top-level "attn"."""
    parts = path.split(".")
    prefixes = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return any(fnmatch.fnmatchcase(dot + prefix, glob) for glob in globs for prefix in prefixes for dot in ("", "."))
