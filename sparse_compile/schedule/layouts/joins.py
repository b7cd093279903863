"""Whether a model's text shares the sequence with its video, and on which side.

No input and no config says so, and a compiled run cannot be watched. But the model's code does: it holds a line such
as `torch.cat([encoder_query, query], dim=1)`.
"""

import ast
import functools
import inspect
import re
import textwrap
import weakref
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from torch import nn

from sparse_compile.schedule.layouts.parts import Part, text

Side = Literal["first", "last"]

_METHODS = ("__call__", "forward", "_forward", "forward_orig")
# The words of a variable's name.
_TEXT = {"encoder", "txt", "text", "context", "cap", "caption", "prompt", "instruct", "c", "y"}
_VIDEO = {"hidden", "img", "image", "vid", "video", "x", "query", "key", "value", "q", "k", "v"}
_NOT_TOKENS = {"mask", "masks", "idx", "embeds", "temb", "mod", "latents"}

_sides: weakref.WeakKeyDictionary[nn.Module, Side | None] = weakref.WeakKeyDictionary()


def with_text(model: Any, pictures: Sequence[Part], tokens: int, side: Side | None = None) -> list[Part]:
    """`pictures` with `tokens` of text where the model puts them, which is nowhere if it uses cross-attention."""
    side = side or text_side(model)
    registers = getattr(model, "register_tokens", None)
    joined = text(tokens + (registers.shape[-2] if isinstance(registers, nn.Parameter) else 0), is_open=True)
    return [*pictures] if side is None else [joined, *pictures] if side == "first" else [*pictures, joined]


def text_side(model: Any) -> Side | None:
    """None if no line joins the two, or if the lines disagree."""
    if not isinstance(model, nn.Module):
        return None
    if model not in _sides:
        owners: set[Any] = {type(x) for module in model.modules() for x in (module, getattr(module, "processor", None))}
        found = {side for owner in owners for side in _joins(owner)}
        _sides[model] = found.pop() if len(found) == 1 else None
    return _sides[model]


@functools.cache
def _joins(owner: type) -> frozenset[Side]:
    """In a class's methods, and in those that they override, since they may call them."""
    bases = [vars(base) for base in owner.__mro__ if not base.__module__.startswith(("torch.", "builtins"))]
    return frozenset(side for base in bases for name in _METHODS if name in base for side in _sides_in(base[name]))


def _sides_in(function: Any) -> Iterator[Side]:
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function)))
    except (OSError, TypeError, SyntaxError):  # it has no source
        return
    for call in ast.walk(tree):
        if isinstance(call, ast.Call) and getattr(call.func, "attr", "") in ("cat", "concat") and call.args:
            dims = [ast.unparse(x) for x in (*call.args[1:], *(keyword.value for keyword in call.keywords))]
            kinds = [_kind(x) for x in getattr(call.args[0], "elts", ())]
            if dims != ["-1"] and set(kinds) == {"text", "video"}:
                yield "first" if kinds[0] == "text" else "last"


def _kind(operand: ast.expr) -> str | None:
    while isinstance(operand, ast.Subscript):
        operand = operand.value
    name = getattr(operand, "id", "").lower()
    words = set(re.sub(r"^([qkv])([xy])$", r"\1_\2", name).split("_"))
    return None if words & _NOT_TOKENS else "text" if words & _TEXT else "video" if words & _VIDEO else None
