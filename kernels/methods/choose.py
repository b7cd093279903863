"""The method that a request's settings name."""

from typing import Any

from sparse_compile.kernels.methods import auto, tiled, top_k
from sparse_compile.kernels.methods.request import Plan, Request

STEPS = ("order", "pool", "rank", "probe", "means")


def plan(request: Request, steps: Any) -> Plan:
    """`steps` has the modules named in STEPS, from `portable` or from `plain`."""
    method = auto if request.settings.preset == "auto" else tiled if request.settings.spans else top_k
    return method.plan(request, steps)
