"""Catches the attention calls that are made while an enabled module runs."""

import types
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch.compiler import is_dynamo_compiling
from torch.overrides import TorchFunctionMode

from sparse_compile.eager import flex
from sparse_compile.eager.calls import MULTI_HEAD, NAMES, Place, attend, name_of
from sparse_compile.kernels import private
from sparse_compile.kernels.runtime import context
from sparse_compile.kernels.sdpa import eager
from sparse_compile.kernels.spec.reasons import OwnBackward, ReturnsWeights

_OWN_BACKWARD = OwnBackward().stored()


class Catcher(TorchFunctionMode):
    """It belongs to one thread. An eager module points it at itself, and a traced one stacks another on it."""

    is_in_subgraph = False

    def __init__(self, place: Place, functions: int = 0) -> None:
        """`functions` counts the autograd.Functions around the module, whose backward passes run it again."""
        self.place, self.functions, self.had_grad = place, functions, torch.is_grad_enabled()

    @private.never_compiled_alone
    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not (func in NAMES or isinstance(func, private.OPS) or is_dynamo_compiling()):  # nearly every torch call
            return func(*args, **kwargs) if kwargs else func(*args)
        name, kwargs = name_of(func), kwargs or {}
        if not is_dynamo_compiling():
            return self._run(name, func, args, kwargs) if name else func(*args, **kwargs)
        # The pass sees more than one call can: the parts of a mask, and repeated heads.
        is_flex = func is torch.ops.higher_order.flex_attention
        if (name or is_flex) and not (self.place.is_for_the_pass and not self.place.reason and not self.place.grid):
            place = self.place_now()
            return func(*flex.marked(args, place)) if is_flex else enabled_attention(name, args, kwargs, *place)
        if func is torch.ops.higher_order.tag_activation_checkpoint:  # a mode is off while it runs a call
            return func(self._caught(args[0]), *args[1:], **kwargs)
        if func is torch.ops.higher_order.cond:
            return func(args[0], self._caught(args[1]), self._caught(args[2]), *args[3:], **kwargs)
        # torch 2.11 cannot trace this one method from inside a mode.
        return (torch.unflatten if func is torch.Tensor.unflatten else func)(*args, **kwargs)

    @torch.compiler.disable
    def _run(self, name: str, func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if context.current().is_decided or (private.is_op(func) and private.is_inside_compiled_graph()):
            return func(*args, **kwargs)  # what a graph has left dense was decided when it was traced
        return enabled_attention(name, args, kwargs, *self.place_now())

    def _caught(self, body: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: Catcher(self.place).run_in_subgraph(body, args, kwargs)

    def run_in_subgraph(self, body: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        """Takes the place of `with`, which Dynamo refuses in a subgraph as a side effect, though it leaves none."""
        self.is_in_subgraph = True
        private.allowing_side_effects(self.__enter__)
        result = body(*args, **kwargs)
        private.allowing_side_effects(self.__exit__, None, None, None)
        return result

    def place_now(self) -> Place:
        """Returns the place of an attention call that is made here."""
        return self.place._replace(reason=_OWN_BACKWARD) if self._has_own_backward() else self.place

    def _has_own_backward(self) -> bool:
        if is_dynamo_compiling():
            return self.had_grad and not torch.is_grad_enabled()
        if not (running := private.running_functions()):  # one with `setup_context` shows no `ctx`
            return self.had_grad and private.is_inside_function()
        inside = running[: len(running) - self.functions]
        return any(map(private.is_differentiated, running)) and not all(map(private.is_checkpoint, inside))


@torch.compiler.allow_in_graph  # one node, which a compiler traces through on fake tensors
def enabled_attention(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], *facts: Any) -> Any:
    """Runs the callable that has this name, sparsely where it can. `facts` make a `Place`."""
    place = Place(*facts)
    return _multi_head(place, args, kwargs) if name == MULTI_HEAD else attend(name, args, kwargs, place)


def _multi_head(place: Place, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """torch hides a function's own calls from the mode that runs it, so this runs a copy that shows its SDPA."""

    def sdpa(*args: Any, **kwargs: Any) -> Any:
        with Catcher(place, len(private.running_functions())):
            return F.scaled_dot_product_attention(*args, **kwargs)  # with any other library's patch

    if kwargs.get("need_weights", True):
        eager.stays_dense(ReturnsWeights(), args[0], place.module)
    original: Callable[..., Any] = F.multi_head_attention_forward
    ours = {"scaled_dot_product_attention": sdpa, "has_torch_function": lambda _: False}
    return types.FunctionType(original.__code__, vars(F) | ours, None, original.__defaults__)(*args, **kwargs)
