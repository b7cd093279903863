"""fp32 attention in the 16-bit kernels, with the rounding inside the target.

Softmax ignores a shift of the keys, and carries one of the values through, so both are centred. Powers of two then
bring each head into fp16's range. A head whose sampled rows still lose too much is computed densely, in fp32. The host
reads nothing.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..methods import method_of
from ..methods.auto import DEFAULT_TARGET_ERROR
from ..primitives.reference import exp_
from ..spec.modifiers import capped
from ..spec.pattern import for_heads
from ..spec.planning import row_shards
from ..spec.request import Request, Tensors
from . import dispatch, measure
from .dense import empty_output

ROUNDING_SHARE = 0.3  # of the target. Errors add as squares, so sparsity keeps 95% of it
LARGEST_VALUE = 64.0  # in fp16, with room above for the sums of the backward pass
LARGEST_QUERY = 2.0**14  # in fp16. The largest key is within a factor of two of the largest query


class Rounded(NamedTuple):
    """A request in fp16, and the way back. Tensors are fp32 (batch, key heads, 1, dim or 1)."""

    request: Request
    balance: Tensor  # the queries are multiplied by it, and the keys divided
    value_unit: Tensor  # what 1 in fp16 stands for
    key_mean: Tensor
    value_mean: Tensor
    native: Tensor  # bool (batch, key heads): must stay in fp32


def is_rounded(request: Request) -> bool:
    """A preset's model was trained with its own precision, and `keep=1.0` asks for the original result."""
    q, settings = request.q, request.settings
    if q.dtype != torch.float32 or settings.keep == 1 or not method_of(settings).stands_for_dense:
        return False
    return gains_in_16_bits(q)


def gains_in_16_bits(q: Tensor) -> bool:
    return dispatch.fastest(q, torch.float16) != "plain"


def attend(request: Request, out: Tensor, lse: Tensor, run: Callable[[Request, Tensor, Tensor], Tensors]) -> Tensors:
    """Fills `out` and `lse` through `run`, which gets the request in fp16, and returns what that found."""
    own, heads = _rounded(request), out.shape[1]
    half = empty_output(own.request.q, own.request.v)[0]
    found = run(own.request, half, lse)
    torch.addcmul(for_heads(own.value_mean, heads), half, for_heads(own.value_unit, heads), out=out)
    out.masked_fill_(lse.isneginf()[..., None], 0)
    lse += _offsets(request, own)
    native = own.native.repeat_interleave(heads // own.native.shape[1], 1)
    dispatch.forward(dataclasses.replace(request.whole(), active=native), out, lse)
    if "stale" in found:
        found["stale"] = found["stale"] & ~native
    if "shares" in found:
        found["shares"] = found["shares"].masked_fill(native[..., None], 1)
    if "exact_pairs" in found:
        found["exact_pairs"] = found["visible_pairs"].where(native, found["exact_pairs"])
    return found


def gradients(request: Request, rows: list[Tensor], run: Callable[..., list[Tensor]]) -> list[Tensor]:
    """`rows` are the output, its gradient, the log-sum-exp and its gradient. `run` takes a request and those."""
    own, (out, d_out, lse, d_lse), (heads, key_heads) = (
        _rounded(request),
        rows,
        (x.shape[1] for x in (request.q, request.k)),
    )
    largest = _largest(d_out, key_heads) * own.value_unit
    unit = _power_of_two(largest.maximum(_largest(d_lse[..., None], key_heads) / LARGEST_VALUE).log2())
    half = ((out - for_heads(own.value_mean, heads)) / for_heads(own.value_unit, heads)).half()
    d_half = (d_out * for_heads(own.value_unit / unit, heads)).half()
    dq, dk, dv = run(own.request, half, d_half, lse - _offsets(request, own), d_lse / for_heads(unit, heads)[..., 0])

    native = own.native[..., None, None]
    for x in (dq, dk, dv):  # a sum may have outgrown fp16
        native = native | ~_largest(x, key_heads).isfinite()
    d_offsets = d_lse.masked_fill(lse.isneginf(), 0)[..., None] * request.scale
    dq = (dq * for_heads(unit * own.balance, heads)).addcmul_(d_offsets, for_heads(own.key_mean, heads))
    found = dq, dk * (unit / own.balance), dv * (unit / own.value_unit)
    problem = request.whole()
    problem.blocks = problem.blocks * for_heads(native, heads)
    exact = dispatch.backward(problem, *rows)
    return [x.where(for_heads(native, x.shape[1]), y) for x, y in zip(exact, found)]


def _rounded(request: Request) -> Rounded:
    (heads, key_heads), valid = (
        (x.shape[1] for x in (request.q, request.k)),
        request.mask.valid_keys(request.k.shape[1]),
    )
    may_centre = not request.trains_causally  # there a mean would let later tokens change a row's rounding
    k, key_mean = _centred(request.k, valid, may_centre and request.softcap is None)
    v, value_mean = _centred(request.v, valid, may_centre)
    largest_query = _largest(request.q, key_heads)
    balance = _power_of_two((_largest(k, key_heads).log2() - largest_query.log2()) / 2)
    value_unit = _power_of_two((_largest(v, key_heads) / LARGEST_VALUE).log2())
    scaled = dataclasses.replace(
        request, q=request.q * for_heads(balance, heads), k=k.div_(balance), v=v.div_(value_unit)
    )

    hints = request.hints._replace(strictness=request.hints.strictness * math.sqrt(1 - ROUNDING_SHARE**2))
    half = dataclasses.replace(request, q=scaled.q.half(), k=scaled.k.half(), v=scaled.v.half(), hints=hints)
    limit = ROUNDING_SHARE * (request.settings.target_error or DEFAULT_TARGET_ERROR) * request.hints.strictness
    fits = (_rounding(scaled, half) <= limit).unflatten(1, (key_heads, -1)).all(2)
    fits &= (largest_query * balance <= LARGEST_QUERY)[..., 0, 0]
    return Rounded(dispatch.completed(half), balance, value_unit, key_mean, value_mean, ~fits)


def _rounding(exact: Request, half: Request) -> Tensor:
    """Each head's relative error (batch, heads) on sampled rows, from the rounding alone."""
    heads, (rows, segments) = exact.q.shape[1], measure.sampled_rows(exact)
    bias = measure.bias_of(exact.mask, rows, exact.q, exact.k)

    def product(x: Tensor, y: Tensor) -> Tensor:
        return (x.reshape(*y.shape[:2], -1, x.shape[3]) @ y).view(len(x), heads, -1, y.shape[3])

    def weighted(weights: Tensor, x: Tensor) -> Tensor:
        """Sums by shards of the keys. In one product, so few rows would occupy a few SMs for milliseconds."""
        shards = row_shards(x.shape[2])
        whole = x.shape[2] // shards * shards
        parts = weights[..., :whole].reshape(*x.shape[:2], -1, shards, whole // shards).transpose(2, 3)
        total = (parts @ x[:, :, :whole].unflatten(2, (shards, -1))).sum(2).view(*weights.shape[:3], -1)
        return total + product(weights[..., whole:], x[:, :, whole:]) if whole < x.shape[2] else total

    def softmax(products: Tensor) -> tuple[Tensor, Tensor]:
        logits = capped(products * exact.scale, exact.softcap).add_(bias)
        row_max = logits.amax(3, keepdim=True).clamp(min=-1e30)
        row_sum = exp_(logits.sub_(row_max)).sum(3, keepdim=True).clamp(min=1)
        return logits.div_(row_sum), row_max + row_sum.log()

    q, q_half, k_half = exact.q.take_along_dim(rows, 2), half.q.take_along_dim(rows, 2).float(), half.k.float()
    products = product(q_half, k_half.mT)
    weights, lse_half = softmax(products)
    got = weighted(weights, half.v.float()).half().float()
    # What was rounded away is multiplied apart, so that it still counts where matmul is allowed TF32.
    weights, lse = softmax(products.add_(product(q - q_half, k_half.mT)).add_(product(q, (exact.k - k_half).mT)))
    want = weighted(weights, exact.v)
    spreads = weighted(weights, exact.v.square().sum(3, keepdim=True))[..., 0] - want.square().sum(3)
    error = measure.worst_error(got, want, spreads.clamp(min=0), segments)
    return error.hypot((lse - lse_half).square().mean((2, 3)).sqrt()) if exact.settings.reads_lse else error


def _centred(x: Tensor, valid: Tensor | None, shifts: bool) -> tuple[Tensor, Tensor]:
    """Returns a copy less its mean, with zeros for the padding, and that mean."""
    count: Tensor | int = x.shape[2]
    if valid is not None:
        x, count = x.where(valid[..., None], 0), valid.sum(2).clamp(min=1)[..., None, None]
    mean = x.sum(2, keepdim=True) / count if shifts else torch.zeros_like(x[:, :, :1])
    return x - mean if valid is None else x.sub_(mean).masked_fill_(~valid[..., None], 0), mean


def _offsets(request: Request, own: Rounded) -> Tensor:
    """What centring the keys takes off each row's logits."""
    return (request.q * for_heads(own.key_mean, request.q.shape[1])).sum(3) * request.scale


def _largest(x: Tensor, key_heads: int) -> Tensor:
    """Positive fp32 (batch, key heads, 1, 1), or NaN where `x` holds one."""
    return x.abs().amax((2, 3)).unflatten(1, (key_heads, -1)).amax(2).float().clamp(min=1e-30)[..., None, None]


def _power_of_two(exponent: Tensor) -> Tensor:
    return exponent.round().clamp(-120, 120).exp2()
