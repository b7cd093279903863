"""The backends, and the devices that each serves."""

import functools

import torch

from .base import Backend, Name


@functools.cache
def available(device: torch.device, dtype: torch.dtype) -> tuple[Name, ...]:
    """The backends for these inputs, fastest first."""
    if device.type != "cuda" or torch.version.hip or dtype not in (torch.bfloat16, torch.float16):
        return ("plain",)
    major = torch.cuda.get_device_capability(device)[0]
    return ("hopper", "portable", "plain") if major == 9 else ("portable", "plain") if major >= 8 else ("plain",)


@functools.cache
def load(name: Name) -> Backend:
    """Imported on first use: the ops must register where Triton is missing or has changed."""
    if name == "hopper":
        from .hopper import BACKEND
    elif name == "portable":
        from .portable import BACKEND
    else:
        from .plain import BACKEND
    return BACKEND
