"""Which of a model's layers a user wants dense."""

import dataclasses
import numbers
from collections.abc import Iterable
from typing import Any

from torch import nn

from sparse_compile.kernels.spec.reasons import DenseLayer, Reason
from sparse_compile.passes.rewrite import Rewriter
from sparse_compile.passes.site import matches

SIDE_BRANCHES = ("vace", "control", "refiner", "adapter")  # in the names of lists of blocks that are not the main ones


class Selection:
    """`dense_layers`, `include` and `exclude`, for one model. Call it with a path for the reason to stay dense.

    The model's paths begin with `prefix`. A glob holds for the rest of a path, and may itself begin with `name`, the
    model's in its pipeline.
    """

    def __init__(
        self, model: nn.Module, rewriter: Rewriter, dense_layers: Any, name: str = "", prefix: str = ""
    ) -> None:
        include, exclude = (_inside(name, globs or ()) for globs in (rewriter.include, rewriter.exclude))
        rewriter = dataclasses.replace(rewriter, include=rewriter.include and include, exclude=exclude)
        self.prefix, blocks = prefix, main_blocks(model)
        layers = list(dense_layers) if isinstance(dense_layers, Iterable) else [None]
        if not all(isinstance(x, numbers.Integral) and -len(blocks) <= int(x) < len(blocks) for x in layers):
            raise ValueError(
                f"'dense_layers' must be a list of numbers of the model's {len(blocks)} blocks, not {dense_layers!r}"
            )
        self.rewriter, self.dense = rewriter, [blocks[layer] for layer in layers]  # type: ignore[index]
        self._reasons: dict[str, Reason | None] = {}

    def __call__(self, path: str) -> Reason | None:
        if path not in self._reasons:
            own = path.removeprefix(self.prefix).lstrip(".")
            self._reasons[path] = DenseLayer("block") if matches(own, self.dense) else self.rewriter.deselected(own)
        return self._reasons[path]


def _inside(name: str, globs: tuple[str, ...]) -> tuple[str, ...]:
    """Adds what the globs that spell out the model's name, or that of a part which holds it, mean inside it."""
    own = ["*" for glob in globs if f"{name}.".startswith(f"{glob.removesuffix('.*')}.")]
    own += [glob.removeprefix(f"{name}.") for glob in globs if glob.startswith(f"{name}.")]
    return (*globs, *own) if name else globs


def main_blocks(model: nn.Module) -> list[str]:
    """Returns the paths of the model's own lists of blocks, or else of the list that has the most weights."""
    lists = {path: part for path, part in model.named_modules() if isinstance(part, (nn.ModuleList, nn.Sequential))}
    lists = {path: part for path, part in lists.items() if not any(word in path for word in SIDE_BRANCHES)}
    main = [
        path for path, part in lists.items() if "block" in path and "." not in path and isinstance(part, nn.ModuleList)
    ]
    if lists and not main:
        main = [max(lists, key=lambda path: sum(weight.numel() for weight in lists[path].parameters()))]
    return [f"{path}.{name}".lstrip(".") for path in main for name, _ in lists[path].named_children()]
