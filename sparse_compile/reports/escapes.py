"""Notices attention that Dynamo runs outside every graph, where no pass can see it, and what only running shows."""

import collections
import contextlib
import dataclasses
import pathlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakTensorKeyDictionary

from sparse_compile.eager import calls, mode
from sparse_compile.kernels import ops
from sparse_compile.kernels.private import tree_leaves, without_modes
from sparse_compile.kernels.runtime import context, records
from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.runtime.observers import Observer
from sparse_compile.kernels.sdpa import libraries
from sparse_compile.kernels.spec.reasons import Nested, Reason, Short
from sparse_compile.passes.follow import Listener
from sparse_compile.passes.place import Place, joined
from sparse_compile.passes.reasons import HandwrittenOutsideGraphs, OutsideGraphs
from sparse_compile.passes.site import Site
from sparse_compile.reports.state import BetweenGraphs, Keeper

_ATTENTION_OPS = (
    "aten::scaled_dot_product_attention",  # in inference mode, where no backend has been chosen yet
    "aten::_scaled_dot_product_",
    "aten::_native_multi_head_attention",
    "aten::_transformer_encoder_layer",
    "aten::_safe_softmax",  # SDPA's own, where no fused kernel takes the call
)
_SOFTMAXES = ("aten::softmax", "aten::_softmax")
_PRODUCTS = ("aten::bmm", "aten::matmul", "aten::einsum")

_TORCH, _PACKAGE = pathlib.Path(torch.__file__).parent, pathlib.Path(__file__).parents[1]
_KERNELS = pathlib.Path(ops.__file__).parent


class EscapeWatcher(BetweenGraphs, Observer):
    """Adds a site for each module and line of source that runs attention eagerly."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        self.keeper = Keeper(model)
        self.sites, self.in_graph = list[Site](), False
        self.paths = {id(part): path for path, part in model.named_modules()} if isinstance(model, nn.Module) else {}
        self.weights = WeakTensorKeyDictionary()  # softmaxes, and what was made of them short of a product
        self.outcomes: dict[str, list[Reason | None]] = collections.defaultdict(list)  # of our calls in graphs
        self.seen: dict[tuple[str | None, str | None], Reason | None] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, out = func.name(), func(*args, **(kwargs or {}))
        tensors = [x for x in tree_leaves(args) if isinstance(x, Tensor)]
        is_weighted, is_product = any(x in self.weights for x in tensors), name.startswith(_PRODUCTS)
        is_attention = (name.startswith(_ATTENTION_OPS) and "backward" not in name) or libraries.is_flash(func)
        if (reason := libraries.foreign_reason(func)) or is_attention or (is_product and is_weighted):
            self.add_foreign(any(x.is_nested for x in tensors), reason, can_be_enabled=is_attention)
        elif isinstance(out, Tensor) and out.dim() > 2 and (is_weighted or name.startswith(_SOFTMAXES)):
            self.weights[out] = None
        return out

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with self.keeper.undone(), self.keeper, self, context.observed_by(self):
            yield
        # The pass lists a call that decides by itself, as those of `enable` do, as sparse and with no shape.
        # And only the op knows whether a call is outside a generation, where it needs more work to go sparse.
        for number, site in enumerate(self.sites):
            outcomes = self.outcomes[site.module]
            reason = outcomes.pop(0) if site.rewritten and outcomes else None
            if reason and (not site.shape or (isinstance(reason, Short) and not site.condition)):
                self.sites[number] = dataclasses.replace(site, rewritten=False, reason=reason)

    def unwatched(self, graph: Callable[..., Any]) -> Callable[..., Any]:
        def run(*inputs: Any) -> Any:
            was, self.in_graph = self.in_graph, True
            try:
                with without_modes(), self.keeper:
                    return graph(*inputs)
            finally:
                self.in_graph = was

        return run

    def lister(self) -> Listener:
        """Returns the listener of one graph. Under hooks that runs in many blocks, and each gets its own sites."""
        listed = set()

        def list_sites(here: Place, sites: list[Site]) -> None:
            if (key := (id(here.root), here.prefix)) not in listed:
                listed.add(key)
                part = self.paths.get(id(here.root), "")  # where a part that was compiled beforehand is
                self.sites += [dataclasses.replace(site, module=joined(part, site.module)) for site in sites]

        return list_sites

    def add_foreign(self, is_nested: bool, reason: Reason | None, can_be_enabled: bool) -> None:
        path, line, files = self._caller()
        if not any(map(_decides, files)):  # our own call gives its reason to `add`
            is_jagged = is_nested or any(file.is_relative_to(_TORCH / "nested") for file in files)
            hidden = (OutsideGraphs if can_be_enabled else HandwrittenOutsideGraphs)(line)
            self._add(path, line, reason := Nested() if is_jagged else reason or hidden)
            if self.seen[path, line] == reason:
                records.add_left(path or "", reason)

    def add(self, call: Call, figures: Tensor | None = None) -> None:
        if self.in_graph:
            self.outcomes[call.module].append(call.reason)
        else:
            self._add(*self._caller()[:2], call.reason)

    def _add(self, path: str | None, line: str | None, reason: Reason | None) -> None:
        if (path, line) not in self.seen:
            self.seen[path, line] = reason
            self.sites.append(Site(path or "", reason is None, reason))

    def _caller(self) -> tuple[str | None, str | None, list[pathlib.Path]]:
        """Returns the running module's path, the user's line, and the libraries' files that lie between it and here."""
        frame: Any = sys._getframe()
        line, path, files = None, None, []
        while (frame := frame.f_back) and (line is None or path is None):
            file = pathlib.Path(frame.f_code.co_filename)
            if line is None and any(file.is_relative_to(folder) for folder in (_TORCH, _PACKAGE, _KERNELS)):
                files.append(file)
            elif line is None:
                line = f"{file.name}:{frame.f_lineno}"
            if path is None:
                path = self.paths.get(id(frame.f_locals.get("self")))
        return path, line, files


def _decides(file: pathlib.Path) -> bool:
    return file.is_relative_to(_KERNELS) or str(file) in (calls.__file__, mode.__file__)
