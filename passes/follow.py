"""Runs a rewritten graph under the paths of the module that it runs in.

After a graph break, which offloading, fp8 storage and step caches cause, one graph serves every block of a model.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from torch.fx import GraphModule

from sparse_compile.kernels.runtime import context, records, timing
from sparse_compile.kernels.sdpa.decide import too_short
from sparse_compile.kernels.spec.lengths import Size
from sparse_compile.kernels.spec.reasons import Reason, Short

from .place import Place, moved
from .rewrite import Rewriter
from .site import Site
from .sizes import sizer

Listener = Callable[[Place, list[Site]], None]


def followed(
    compiled: Callable[..., Any],
    graph: GraphModule,
    rewriter: Rewriter,
    place: Place,
    sites: list[Site],
    listener: Listener | None,
) -> Callable[..., Any]:
    """`place` is where the graph was rewritten. The listener hears of each run, with the sites as they are there."""
    # A CUDA graph's replays tell a log of no sparse call, so it must not hear of the dense ones alone.
    sized, dense = sizer(graph), [(x.module, x.reason, x.work) for x in sites if x.reason and place.follows]
    origin, deferred = place.prefix, place.deferred  # the place itself would keep the model alive

    @functools.cache
    def translation(prefix: str, is_enabled: bool) -> tuple[dict[str, tuple[str, Reason | None]], list[Site]]:
        """Returns what differs from the graph's own paths and verdicts, and the sites."""
        paths = {site.module: moved(site.module, origin, prefix) for site in sites}
        reasons = {old: rewriter.deselected(new) for old, new in paths.items() if old in deferred}
        found = [_moved(site, paths[site.module], reasons.get(site.module)) for site in sites]
        if is_enabled:  # the context has the running module's path already
            paths = {old: moved(old, origin, "") for old in paths}
        return {old: (new, reasons.get(old)) for old, new in paths.items() if new != old or reasons.get(old)}, found

    def tell_of(module: str, reason: Reason, work: timing.Work | None) -> None:
        """The pass may have had a reason before it looked at the length, and short attention is no work left undone."""
        size = work and Size(work.device, *work[2:6], is_causal=work.is_causal)
        short = size and too_short(size, rewriter.settings)
        records.add_left(context.current().verdict(module)[0], short or reason, work)

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        changes, found = translation((here := Place()).prefix, context.current().layer is not None)
        if listener:
            listener(here, found)
        with context.updated(moved=changes):
            for module, reason, work in dense if records.is_logging() else ():
                tell_of(module, reason, None if isinstance(reason, Short) else sized(work, args))
            return compiled(*args)

    return run if sites else compiled


def _moved(site: Site, path: str, reason: Reason | None) -> Site:
    return Site(path, False, reason) if reason else dataclasses.replace(site, module=path)
