"""Catches the attention calls that are made while an enabled module runs."""

from collections.abc import Callable
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from sparse_compile.eager.calls import Place, enabled_attention, name_of
from sparse_compile.kernels import private
from sparse_compile.kernels.sdpa import eager, flash


class Catcher(TorchFunctionMode):
    """It belongs to one thread. An eager module points it at itself, and a traced one stacks another on it."""

    def __init__(self, place: Place) -> None:
        super().__init__()
        self.place, self.had_grad = place, torch.is_grad_enabled()

    @private.never_compiled_alone
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(func), kwargs or {}
        if not torch.compiler.is_dynamo_compiling():
            return self._run(name, func, args, kwargs) if name else func(*args, **kwargs)
        if name:
            return enabled_attention(name, args, kwargs, *self._place(self.had_grad and not torch.is_grad_enabled()))
        # torch 2.11 cannot trace this one method from inside a mode.
        return (torch.unflatten if func is torch.Tensor.unflatten else func)(*args, **kwargs)

    @torch.compiler.disable
    def _run(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if eager.is_decided.get() or (private.is_op(func) and private.is_inside_compiled_graph()):
            return func(*args, **kwargs)  # what a graph has left dense was decided when it was traced
        return enabled_attention(name, args, kwargs, *self._place(self.had_grad and private.is_inside_function()))

    def _place(self, has_own_backward: bool) -> Place:
        return self.place._replace(reason=flash.OWN_BACKWARD) if has_own_backward else self.place
