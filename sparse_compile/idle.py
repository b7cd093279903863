"""Warns when a compile or an `enable` leaves all attention dense, or a glob of the backend's options names nothing."""

import atexit
import sys
import warnings

from torch import Tensor
from torch.fx import GraphModule

from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.runtime.observers import Observer
from sparse_compile.kernels.spec.reasons import DenseStep, Reason
from sparse_compile.options import warn_of_unmatched_globs
from sparse_compile.passes.place import Place
from sparse_compile.passes.reasons import GraphBreaks
from sparse_compile.passes.rewrite import Rewriter
from sparse_compile.passes.site import Site

_NO_GRAPH_HAS_ANY = "the compiled code has no attention"
_NO_CALL_WAS_ANY = (
    "the model called neither PyTorch's scaled_dot_product_attention nor flash-attn. If it calls SageAttention or "
    "xformers, have it call one of those. Attention that is written out by hand, or that is in a compiled "
    "nn.TransformerEncoderLayer, needs the torch.compile backend"
)


class NothingRewrittenWarning(UserWarning):
    """A model has no attention that can go sparse, or a generation has no step in which it could."""


class Watch(Observer):
    """Collects what one `torch.compile` or one `enable` meets. Its owner calls `judge` once all of that was seen."""

    def __init__(self, is_eager: bool = False) -> None:
        self.is_eager, self.can_be_sparse, self.is_judged = is_eager, False, False
        self.reasons: dict[Reason, None] = {}
        self.paths: set[str] = set()

    def add(self, call: Call, figures: Tensor | None = None) -> None:
        if call.reason is None or isinstance(call.reason, DenseStep):
            self.can_be_sparse = True
        else:
            self.reasons[call.reason] = None

    def add_traced(self, reason: Reason) -> None:
        if not (self.is_eager and isinstance(reason, GraphBreaks)):
            self.reasons[reason] = None

    def judge(self) -> None:
        was_judged, self.is_judged = self.is_judged, True
        if was_judged or self.can_be_sparse:
            return
        found = sorted(self.reasons, key=lambda reason: isinstance(reason, GraphBreaks))
        why = "; ".join(found) or (_NO_CALL_WAS_ANY if self.is_eager else _NO_GRAPH_HAS_ANY)
        sentences = [
            f"sparse_attn {'left all attention dense' if self.is_eager else 'rewrote nothing'}: {why}",
            *dict.fromkeys(reason.remedy for reason in found if reason.remedy),
            "sparse_compile.explain(model)(*inputs) lists every attention and its reason.",
        ]
        warnings.warn(". ".join(sentences), NothingRewrittenWarning, stacklevel=2)


def note_use() -> None:
    atexit.unregister(warn_if_never_run)


def note_graph(graph: GraphModule, rewriter: Rewriter, place: Place, sites: list[Site], paths: set[str]) -> None:
    """Hears of a graph that was just compiled. Under `enable` or `compare`, their watch speaks for all graphs."""
    is_part = place.prefix or private.ends_at_a_break(graph) or private.is_tracing_after_a_break()
    now, own = context.current(), watch_of(place)
    for observer in (*now.observers, own):
        for reason in [site.reason for site in sites if site.reason] + [GraphBreaks()] * bool(is_part):
            observer.add_traced(reason)
    if now.layer or any(isinstance(observer, Watch) for observer in now.observers):
        return
    own.paths |= paths
    owner = "" if place.root is None else type(place.root).__name__

    def judge() -> None:
        if not own.is_judged and sys.exc_info()[1] is None:  # a call that failed did not get to the end
            warn_of_unmatched_globs(rewriter, sorted(own.paths), owner)
            own.judge()

    if place.call:
        place.call.at_exit.append(judge)
    else:
        own.can_be_sparse = any(site.rewritten for site in sites)
        judge()


def note_run(place: Place, sites: list[Site]) -> None:
    """Hears of each run, also of a graph that another `torch.compile` with the same options left in Dynamo's cache."""
    if not (watch := watch_of(place)).is_judged:
        for site in sites:
            watch.add(Call(site.module, site.rewritten, reason=site.reason))


def watch_of(place: Place) -> Watch:
    return vars(place.call.owner).setdefault("sparse_attn_watch", Watch()) if place.call else Watch()


@atexit.register
def warn_if_never_run() -> None:
    """torch tells a backend nothing until it has a graph, so this cannot be known any sooner."""
    if "sparse_attn" in private.backends_given_to_compile():
        warnings.warn(
            "sparse_attn never got a graph, so what was compiled with it ran dense or did not run. The methods of "
            "torch.compile(model), such as generate(), run the model uncompiled: call "
            "model.compile(backend='sparse_attn'), or sparse_compile.enable(model).",
            NothingRewrittenWarning,
            stacklevel=1,
        )
