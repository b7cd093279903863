"""The backends, and the devices that each serves."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor

from .planning import Planner
from .spec.problem import Problem

Name = Literal["hopper", "portable", "plain"]
AMD_FAMILIES = ("gfx11", "gfx12", "gfx942", "gfx95")  # RDNA 3 and 4, and CDNA 3 and 4


@dataclasses.dataclass(frozen=True)
class Backend:
    name: Name
    # Fills the output and the log-sum-exp.
    forward: Callable[[Problem, Tensor, Tensor], None]
    # From the output, its gradient, the log-sum-exp and its gradient: those of q, k, v and any summaries.
    backward: Callable[[Problem, Tensor, Tensor, Tensor, Tensor], list[Tensor]]
    planner: Planner | None  # None leaves planning to the next backend
    takes_forward: Callable[[Problem], bool] = lambda problem: True
    takes_backward: Callable[[Problem], bool] = lambda problem: True


@functools.cache
def available(device: torch.device, dtype: torch.dtype) -> tuple[Name, ...]:
    """The backends for these inputs, fastest first."""
    if device.type != "cuda" or dtype not in (torch.bfloat16, torch.float16):
        return ("plain",)
    if torch.version.hip:
        has_matrix_cores = torch.cuda.get_device_properties(device).gcnArchName.startswith(AMD_FAMILIES)
        return ("portable", "plain") if has_matrix_cores else ("plain",)
    major = torch.cuda.get_device_capability(device)[0]
    return ("hopper", "portable", "plain") if major == 9 else ("portable", "plain") if major >= 8 else ("plain",)


@functools.cache
def load(name: Name) -> Backend:
    """Imported on first use: the ops must register where Triton is missing or has changed."""
    if name == "hopper":
        from .attention.hopper import backward, forward

        return Backend(name, forward.forward, backward.backward, None, forward.supports, backward.supports)
    if name == "portable":
        from .attention import portable
        from .planning.portable import PLANNER

        takes = portable.forward.supports
        return Backend(name, portable.attend, portable.backward.backward, PLANNER, takes, takes)
    from .attention.reference import blocks
    from .planning import reference

    return Backend(name, blocks.forward, blocks.backward, reference.PLANNER)
