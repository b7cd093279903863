"""NumPy's numbers as Python's, in code that Dynamo may trace."""

from typing import Any

import torch


def python_numbers(x: Any) -> Any:
    """Returns `x`, which may be options or other nested arguments.

    Dynamo would put a NumPy number in the graph as a tensor.
    """
    if x is None or type(x) in (bool, int, float, str):
        return x
    if isinstance(x, dict):
        return {key: python_numbers(item) for key, item in x.items()}
    if isinstance(x, (list, tuple)):
        return tuple([python_numbers(item) for item in x])
    if type(x).__module__ != "numpy":
        return x
    if x.ndim:
        return tuple(python_numbers(item) for item in x)
    # Dynamo cannot trace NumPy's own `item` of a number that the graph has already fixed.
    return torch.as_tensor(x).item() if torch.compiler.is_compiling() else x.item()
