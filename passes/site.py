"""One attention in a graph: what was found, and what became of it."""

import dataclasses
import fnmatch
import re
from collections.abc import Sequence

from torch.fx import Node


@dataclasses.dataclass(frozen=True)
class Site:
    module: str
    rewritten: bool
    reason: str | None = None  # why it stays dense
    shape: str = ""  # batch x heads x queries x keys x head size
    condition: str | None = None  # where lengths are symbolic, the lengths at which the op goes sparse


def module_path(node: Node) -> str:
    """The innermost module's dotted path, from any of Dynamo's and export's spellings."""
    stack = node.meta.get("nn_module_stack")
    path = list(stack.values())[-1][0] if stack else ""
    path = re.sub(r"getattr\(|(?<=')\)|\.__dict__|\['_modules'\]|\._modules", "", path)
    path = re.sub(r"^[LG]\['args'\]\[\d+\]|^[LG]\['\w+'\]", "", path)
    path = re.sub(r"\.\w+\.__self__", "", path)  # a hook reaches its module through the bound `forward`
    path = re.sub(r"\[slice\([^\]]*\]", "", path)
    return re.sub(r"(?:\[|, )'?([\w-]+)'?\]?", r".\1", path).lstrip(".")


def matches(path: str, globs: Sequence[str]) -> bool:
    """A glob that names a module covers everything inside it, and "*.attn" also names a top-level "attn"."""
    parts = path.split(".")
    prefixes = [".".join(parts[:end]) for end in range(1, len(parts) + 1)]
    return any(fnmatch.fnmatchcase(dot + prefix, glob) for glob in globs for prefix in prefixes for dot in ("", "."))
