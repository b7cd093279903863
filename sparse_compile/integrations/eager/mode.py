"""Catches the attention calls that are made while an enabled module runs. Dynamo traces all of this file."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sparse_compile.integrations.eager.calls import Place, enabled_attention, name_of
from sparse_compile.kernels import private
from sparse_compile.kernels.sdpa import eager, flash


class Catcher(TorchFunctionMode):
    """It belongs to one thread. An eager module points it at itself, and a traced one stacks another on it."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place, self.had_grad = place, torch.is_grad_enabled()

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, is_traced = name_of(func), torch.compiler.is_dynamo_compiling()
        if is_traced and func is torch.Tensor.unflatten:  # torch 2.11 cannot trace the method from inside a mode
            func = torch.unflatten
        if not name or (not is_traced and eager.is_decided.get()):
            return func(*args, **(kwargs or {}))
        place = self.place
        if self.had_grad and not torch.is_grad_enabled() and (is_traced or private.is_inside_function()):
            place = place._replace(reason=flash.OWN_BACKWARD)
        return enabled_attention(name, args, kwargs or {}, *place)
