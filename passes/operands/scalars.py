"""Reads the numbers in a graph. Dynamo makes tensors of NumPy's."""

from typing import Any

import torch
from torch import Tensor

from sparse_compile.kernels import private

from ..effects import Effects
from ..graph import argument, constant, name, value


def known_number(x: Any, effects: Effects) -> float | None:
    """Returns a Python number, or a tensor that holds one which is known and never changes."""
    if not isinstance(tensor := value(x), Tensor):
        return constant(x) if isinstance(tensor, (int, float, torch.SymInt, torch.SymFloat)) else None
    if tensor.dim() or tensor.requires_grad or tensor.is_complex() or effects.writers(x):
        return None
    given = argument(x, 1, "fill_value") if name(x) == "full" else None
    if name(x) in ("tensor", "scalar_tensor"):
        given = argument(x, 0, "data")
    if given is None or isinstance(value(given), Tensor):
        given = getattr(tensor, "constant", None)  # a fake that is computed from literals knows its value
    if given is None:
        return None
    with private.unset_fake_temporarily():
        return torch.as_tensor(constant(given), dtype=torch.float64, device="cpu").to(tensor.dtype).item()


def is_numpy_input(x: Any) -> bool:
    """Says whether it is a NumPy float that the graph takes as an input, and so may differ in every call."""
    given = value(x)
    return isinstance(given, Tensor) and not (given.dim() or given.requires_grad) and given.dtype == torch.float64


def with_scale_inside(q: Tensor, scale: Tensor) -> Tensor:
    """On tensors: queries for the default scale. They stay as they are where `scale` equals that."""
    return q * (scale * q.shape[-1] ** 0.5)
