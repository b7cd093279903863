"""Times the kernel that the user has, such as SageAttention, against SDPA."""

import math
import weakref
from collections.abc import Hashable
from typing import Any

import torch

from sparse_compile.integrations.comfyui.hook import HookCall
from sparse_compile.kernels.runtime.timing import Stopwatch, Work

RUNS = 2  # the first may compile
STEP = 0.5  # speeds are rounded to this, so that a little noise changes no result

_speeds: weakref.WeakKeyDictionary[Any, dict[Work, float]] = weakref.WeakKeyDictionary()


def dense_speed(call: HookCall, override: Any) -> float:
    """Returns how many times as fast as SDPA `override` is, or ComfyUI's kernel for None, and at least 1.

    The first call of a kind runs twice more for it, whole, since another node's kernel may need every token.
    """
    call, attention = call.borrowed(), call.read().attention
    if override is None and getattr(call.func, "__name__", "") == "attention_pytorch":
        return 1.0
    work = Work.of(attention.query, attention.key, is_masked=attention.attn_mask is not None)
    kernel = override or call.func
    known = _speeds.setdefault(kernel if isinstance(kernel, Hashable) else type(kernel), {})
    if (kind := work._replace(heads=0, queries=0, keys=0)) not in known:
        try:
            ratio = work.dense_seconds() / min(_seconds(call, override, work) for _ in range(RUNS))
        except torch.OutOfMemoryError:  # the kernel cannot free its inputs here
            ratio = math.nan
        known[kind] = STEP * round(ratio / STEP) if 1 < ratio < math.inf else 1.0
    return known[kind]


def _seconds(call: HookCall, override: Any, work: Work) -> float:
    stopwatch = Stopwatch(work)
    call.pass_to(override)
    stopwatch.stop()
    return stopwatch.seconds()
