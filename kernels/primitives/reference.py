"""The same in PyTorch: fixed samples of a head, and a softmax over logits of which a mask has hidden many."""

import math

import torch
from torch import Tensor

from ..spec.planning import GOLDEN, SAMPLES


def scatter(i: Tensor) -> Tensor:
    """Numbers in [0, 65536) that cover it evenly for any run of `i`, and follow no grid's period."""
    return i * GOLDEN % 65536


def spread_out(count: int, length: int | Tensor, device: torch.device, phase: int = 1) -> Tensor:
    """One place from each of `count` equal stretches, and not the same one: even spacing could follow a period."""
    i = torch.arange(count, device=device)
    return (i * 65536 + scatter(i + phase)) * length // (count * 65536)


def zero_if_not_finite(x: Tensor) -> Tensor:
    return x.nan_to_num(0, 0, 0)


def sample_rows(x: Tensor, valid: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """A fixed sample of each head's tokens in fp32, weights that add up to 1 over the real ones, and their mean."""
    tokens = scatter(torch.arange(SAMPLES, device=x.device)) * x.shape[2] // 65536
    rows = zero_if_not_finite(x[:, :, tokens].float())
    weights = torch.ones_like(rows[..., :1]) if valid is None else valid[:, :, tokens, None].float()
    weights /= weights.sum(2, keepdim=True).clamp(min=1)
    return rows, weights, (rows * weights).sum(2, keepdim=True)


def widened(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


def exp_(x: Tensor) -> Tensor:
    """In place. On the CPU, PyTorch's `exp` takes a slow path at -inf, and its `exp2` does not."""
    return x.mul_(1 / math.log(2)).exp2_()


def weighted_values(logits: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of each row, or zeros and -inf if it has no key. It overwrites the logits."""
    row_max = logits.amax(-1, keepdim=True).clamp(min=-1e30)
    weights = exp_(logits.sub_(row_max))
    row_sum = weights.sum(-1, keepdim=True)
    return (weights @ v / row_sum).where(row_sum != 0, 0), row_max + row_sum.log()
