"""What the ops of flash-attn 2 and 3, and torch's `varlen_attn`, mean: sparse or dense, and the lowering.

They take (batch, tokens, heads, dim), or packed sequences as (tokens, heads, dim). Causality and windows count from
the end of each sequence. Nothing here reads a tensor on the host.
"""

import dataclasses
import math
import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false

from .. import ops, private
from ..methods import decode, parse
from ..spec import reasons
from ..spec.lengths import Size
from ..spec.reasons import Reason
from ..spec.settings import MAX_TOKENS, Settings
from ..spec.shapes import concrete, same
from . import decide
from .arguments import Attention
from .eager import trains

_TORCHS_NAMES = {"query": "q", "key": "k", "value": "v", "is_causal": "causal", "scale": "softmax_scale"}
_TORCHS_NAMES |= {f"cu_seq_{x}": f"cu_seqlens_{x}" for x in "qk"} | {f"max_{x}": f"max_seqlen_{x}" for x in "qk"}
_TUNING = ("num_splits", "pack_gqa", "sm_margin", "scheduler_metadata", "backend", "return_lse")
_IMPLIED = ("enable_gqa", "rotary_interleaved", "is_rotary_interleaved")  # by the shapes, or by refused arguments
_FEATURES = {"dropout_p": "dropout", "alibi_slopes": "ALiBi, an additive bias"}
_FEATURES |= dict.fromkeys(("block_table", "page_table"), "a paged cache")
_REMAINDER = dataclasses.replace(parse({"keep": 1.0, "min_tokens": 0}), auxiliary=True)


@dataclasses.dataclass(frozen=True)
class Flash:
    """One call, in flash-attn's words."""

    op: str
    results: int
    q: Tensor
    k: Tensor
    v: Tensor
    softmax_scale: float | None = None
    window_size_left: int = -1  # negative for no limit
    window_size_right: int = -1  # causal attention has 0
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    max_seqlen_q: Any = None
    max_seqlen_k: Any = None
    deterministic: bool = False
    softcap: float = 0.0  # 0 for none
    others: tuple[str, ...] = ()  # the arguments in use that we have no meaning for

    @staticmethod
    def of(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Flash":
        """Reads a call of an op that `libraries.is_flash` accepts. Arguments go by name, because releases move them."""
        given = {_TORCHS_NAMES.get(key, key): x for key, x in private.bind(op, args, kwargs).items()}
        if window := given.pop("window_size", None):
            given["window_size_left"], given["window_size_right"] = window
        if given.pop("causal"):
            given["window_size_right"] = 0
        known = {field.name: given.pop(field.name) for field in dataclasses.fields(Flash) if field.name in given}
        known = {key: x if key.startswith("max_") else concrete(x) for key, x in known.items()}
        others = [key for key, x in given.items() if key not in _TUNING + _IMPLIED and (isinstance(x, Tensor) or x)]
        return Flash(private.op_name(op), len(private.schema(op).returns), **known, others=tuple(others))

    @property
    def has_own_backward(self) -> bool:
        """Judges a call that is running. flash-attn trains through a Function, whose forward turns gradients off."""
        return not torch.is_grad_enabled() and any(x.requires_grad for x in (self.q, self.k, self.v))

    @property
    def has_window(self) -> bool:
        return max(self.window_size_left, self.window_size_right) >= 0

    @property
    def is_top_left_causal(self) -> bool:
        square = self.cu_seqlens_q is None and same(self.q.shape[1], self.k.shape[1])
        return square and self.window_size_left < 0 and self.window_size_right == 0

    @property
    def samples(self) -> int | None:
        """Counts the samples of packed tokens that look like a batch: one sequence a sample, or the real tokens and
        then the padding.

        Each sample's main sequence then needs only key padding, which allows reordering. The shapes suggest this and
        do not prove it, so the result must not depend on it.
        """
        if self.cu_seqlens_q is None or self.has_window or not isinstance(count := self.cu_seqlens_q.shape[0], int):
            return None
        if count == 2:
            return 1
        sizes = (self.q.shape[0], self.max_seqlen_q), (self.k.shape[0], self.max_seqlen_k)
        if not all(isinstance(most, (int, torch.SymInt)) and guard_or_false(n <= MAX_TOKENS) for n, most in sizes):
            return None
        guesses = [count - 1, count // 2] if count % 2 else [count - 1]
        return next((x for x in guesses if all(guard_or_false(n == x * most) for n, most in sizes)), None)

    def attend(self, *tensors: Any, text: str, module: str, is_causal: bool = False) -> tuple[Tensor, Tensor]:
        """Runs our op on q, k, v and the three parts of a mask, with this call's scale and softcap."""
        softcap = self.softcap if self.softcap > 0 else None
        return ops.attention(*tensors, self.softmax_scale, is_causal, text, None, module, None, softcap)[:2]

    def as_sdpa(self) -> Attention:
        """Returns the tensors as the op that may go sparse gets them."""
        tensors = [self.q, self.k, self.v]
        if self.cu_seqlens_q is not None:
            tensors = [x.unflatten(0, (samples := self.samples or 1, x.shape[0] // samples)) for x in tensors]
        q, k, v = (x.transpose(1, 2) for x in tensors)
        return Attention(q, k, v, is_causal=self.is_top_left_causal, enable_gqa=True)


def reason_to_stay_dense(call: Flash, settings: Settings, trains: bool) -> Reason | None:
    if call.others:
        return reasons.UnknownFeature(", ".join(_FEATURES.get(key, f"the argument {key!r}") for key in call.others))
    packed = call.cu_seqlens_q is not None
    if packed != (call.cu_seqlens_k is not None) or any(x.dim() != 4 - packed for x in (call.q, call.k, call.v)):
        return reasons.UnusualArguments("its queries and keys are not both packed, nor both batched")
    if packed and (reason := decide.too_short(_size_at_longest(call), settings)):
        return reason.noting("each sequence is counted as the longest")
    by_row = call.has_window or (packed and not call.samples)
    return decide.reason_to_stay_dense(call.as_sdpa(), call.q.dtype, settings, by_row, trains and call.has_window)


def sparse_flash(call: Flash, settings: Settings, with_lse: bool, module: str = "") -> tuple[Tensor, ...]:
    """Returns the op's results. Give `with_lse` unless it is known that nothing reads the log-sum-exp."""
    heads_first = call.as_sdpa()
    q, k, v, is_causal = heads_first.query, heads_first.key, heads_first.value, heads_first.is_causal
    is_plain = call.cu_seqlens_q is None and (is_causal or not call.has_window)
    # With a mask, a dense step is better left to our kernels: SDPA would store it whole, and take a slower path.
    settings = decide.for_lse(settings, with_lse, needs_kernels=not is_plain)
    settings = dataclasses.replace(settings, deterministic=True) if call.deterministic else settings
    text = decide.settings_text(settings, trains(q, k, v))
    if is_plain:
        out, lse = call.attend(q, k, v, None, None, None, is_causal=is_causal, text=text, module=module)
    elif call.samples:
        out, lse = _by_sample(call, heads_first, text, module)
    else:
        out, lse = _within(call, *_visible_keys(call), text, module)

    out, lse = out.transpose(1, 2), lse.detach().float()  # no gradient flows through theirs
    if not re.search("flash_attn_?3", call.op):  # FlashAttention 2 gives +inf for a row without keys
        lse = lse.masked_fill(lse == -math.inf, math.inf)
    if call.cu_seqlens_q is not None:
        out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    elif "diffusers" in call.op:
        lse = lse.transpose(1, 2)
    return out, lse, *(q.new_empty(0) for _ in range(call.results - 2))  # what dropout or split keys would leave


def _size_at_longest(call: Flash) -> Size:
    """Returns the size of packed sequences. The op sees them as one, and would take many short ones for a long one."""
    assert call.cu_seqlens_q is not None
    sides = (call.max_seqlen_q, call.q), (call.max_seqlen_k, call.k)
    queries, keys = (most if isinstance(most, (int, torch.SymInt)) else x.shape[0] for most, x in sides)
    heads = (call.cu_seqlens_q.shape[0] - 1) * call.q.shape[1]
    return Size(call.q.device, heads, queries, keys, call.q.shape[2], is_causal=call.window_size_right == 0)


def _visible_keys(call: Flash) -> tuple[Tensor, Tensor]:
    """Returns the first and the last key that each query sees."""
    queries, keys = call.q.shape[-3], call.k.shape[-3]
    row = torch.arange(queries, device=call.q.device)
    if call.cu_seqlens_q is None or call.cu_seqlens_k is None:
        first, last, diagonal = torch.zeros_like(row), torch.full_like(row, keys - 1), row + (keys - queries)
    else:
        q_edges, k_edges = call.cu_seqlens_q.long(), call.cu_seqlens_k.long()
        after = torch.searchsorted(q_edges, row, right=True)  # clamped, a row outside every sequence sees nothing
        start, end = (after - 1).clamp(min=0), after.clamp(max=q_edges.shape[0] - 1)
        first, last, diagonal = k_edges[start], k_edges[end] - 1, row + k_edges[end] - q_edges[end]
    if call.window_size_left >= 0:
        first = first.maximum(diagonal - min(call.window_size_left, MAX_TOKENS))
    if call.window_size_right >= 0:
        last = last.minimum(diagonal + min(call.window_size_right, MAX_TOKENS))
    return first, last


def _within(call: Flash, first: Tensor, last: Tensor, text: str, module: str) -> tuple[Tensor, Tensor]:
    """Attends to a range of keys for each query, with packed tokens as one long sample."""
    q, k, v = ((x if x.dim() == 4 else x[None]).transpose(1, 2) for x in (call.q, call.k, call.v))
    labels, bounds = torch.arange(k.shape[2], device=k.device), torch.stack([first, last], 1)
    rules = labels[None, None, None], bounds[None, None]
    return call.attend(q, k, v, None, *rules, text=text, module=module)


def _by_sample(call: Flash, batch: Attention, text: str, module: str) -> tuple[Tensor, Tensor]:
    """The sequence in the middle of each sample gets the whole method, and the few other tokens are exact."""
    assert call.cu_seqlens_k is not None
    q, k, v, samples = batch.query, batch.key, batch.value, batch.query.shape[0]
    column = torch.arange(call.k.shape[0], device=k.device).view(samples, -1)

    def attend(first: Tensor, last: Tensor) -> tuple[Tensor, Tensor]:
        real = ((column >= first) & (column <= last))[:, None, None]
        return call.attend(q, k, v, real, None, None, text=text, module=module)

    if same(call.cu_seqlens_k.shape[0], 2):  # flash-attn leaves the rows outside its one sequence unwritten
        return attend(call.cu_seqlens_k[0], call.cu_seqlens_k[1] - 1)
    first, last = (x.view(samples, -1) for x in _visible_keys(call))
    main_first, main_last = (x[:, q.shape[2] // 2, None] for x in (first, last))
    served = (first == main_first) & (last == main_last) & (first >= column[:, :1]) & (last <= column[:, -1:])
    out, lse = attend(main_first, main_last)
    left = first.masked_fill(served, call.k.shape[0]).flatten(), last.masked_fill(served, -1).flatten()
    remainder = dataclasses.replace(_REMAINDER, deterministic=decode(text).deterministic)
    rest = _within(call, *left, decide.settings_text(remainder, True), module)
    rest_out, rest_lse = (x[0].unflatten(1, (samples, -1)).transpose(0, 1) for x in rest)
    return out.where(served[:, None, :, None], rest_out), lse.where(served[:, None], rest_lse)
