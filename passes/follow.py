"""Runs a rewritten graph under the paths of the module that it runs in.

After a graph break, which offloading, fp8 storage and step caches cause, one graph serves every block of a model.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

from sparse_compile.kernels.runtime import steps
from sparse_compile.kernels.spec.settings import Settings

from .place import Place, moved
from .rewrite import Rewriter
from .site import Site

Listener = Callable[[Place, list[Site]], None]


def followed(
    compiled: Callable[..., Any], rewriter: Rewriter, place: Place, sites: list[Site], listener: Listener
) -> Callable[..., Any]:
    """`place` is where the graph was rewritten. The listener hears of each run, with the sites as they are there."""
    origin, deferred = place.prefix, place.deferred  # the place itself would keep the model alive

    @functools.cache
    def translation(prefix: str) -> tuple[dict[str, tuple[str, str | None]], list[Site]]:
        """What differs from the graph's own paths and verdicts, and the sites."""
        paths = {site.module: moved(site.module, origin, prefix) for site in sites}
        reasons = {old: rewriter.deselected(new) for old, new in paths.items() if old in deferred}
        changes = {old: (new, reasons.get(old)) for old, new in paths.items() if new != old or reasons.get(old)}
        return changes, [_moved(site, *changes[site.module]) if site.module in changes else site for site in sites]

    @functools.wraps(compiled)
    def run(*args: Any) -> Any:
        changes, found = translation((here := Place()).prefix)
        listener(here, found)
        if not changes:
            return compiled(*args)
        token = steps.current.set(_Translated(changes, steps.current.get()))
        try:
            return compiled(*args)
        finally:
            steps.current.reset(token)

    return run if sites else compiled


def _moved(site: Site, path: str, reason: str | None) -> Site:
    return Site(path, False, reason) if reason else dataclasses.replace(site, module=path)


@dataclasses.dataclass
class _Translated:
    """Stands between a graph's ops and the step that is running, if one is."""

    changes: dict[str, tuple[str, str | None]]
    run: steps.Run | None

    def advise(self, module: str, settings: Settings, *tensors: Any) -> steps.Advice:
        path, reason = self.changes.get(module, (module, None))
        advice = self.run.advise(path, settings, *tensors) if self.run else steps.Advice(path, settings)
        return advice._replace(reason=reason or advice.reason)

    def verdict(self, module: str) -> tuple[str, str | None]:
        path, reason = self.changes.get(module, (module, None))
        path, of_the_step = self.run.verdict(path) if self.run else (path, None)
        return path, reason or of_the_step

    def __getattr__(self, name: str) -> Any:
        return getattr(self.run, name)
