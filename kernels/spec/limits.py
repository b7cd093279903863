"""What the ops accept. A kernel trusts its shapes, so they are checked before anything is launched."""

import torch
from torch import Tensor

from .settings import MAX_HEAD_SIZE, MAX_TOKENS

DTYPES = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


def check_tensors(q: Tensor, k: Tensor, v: Tensor) -> None:
    if not (q.dim() == k.dim() == v.dim() == 4):
        raise ValueError(f"query, key and value must be (batch, heads, tokens, dim), not {_shapes(q, k, v)}")
    if not (q.dtype == k.dtype == v.dtype) or q.dtype not in DTYPES:
        raise ValueError(f"query, key and value must share a floating dtype, not {q.dtype}, {k.dtype} and {v.dtype}")
    if not (q.device == k.device == v.device):
        raise ValueError(f"query, key and value must share a device, not {q.device}, {k.device} and {v.device}")
    heads_divide = q.shape[1] == k.shape[1] or (k.shape[1] > 0 and q.shape[1] % k.shape[1] == 0)
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or not heads_divide:
        raise ValueError(f"the shapes of query, key and value do not fit together: {_shapes(q, k, v)}")
    if not (0 < q.shape[3] <= MAX_HEAD_SIZE and 0 < v.shape[3] <= MAX_HEAD_SIZE):
        raise ValueError(f"the head size must be from 1 to {MAX_HEAD_SIZE}: {_shapes(q, k, v)}")
    if q.shape[2] > MAX_TOKENS or k.shape[2] > MAX_TOKENS:
        raise ValueError(f"sparse attention takes at most {MAX_TOKENS:,} tokens: {_shapes(q, k, v)}")


def check_mask(q: Tensor, k: Tensor, values: Tensor | None, labels: Tensor | None, bounds: Tensor | None) -> None:
    if values is not None:
        check_broadcast("the mask", values, (*q.shape[:3], k.shape[2]), q.device)
    if labels is not None and bounds is not None:
        check_broadcast("labels", labels, (*q.shape[:2], labels.shape[2], k.shape[2]), q.device)
        check_broadcast("bounds", bounds, (*q.shape[:3], 2 * labels.shape[2]), q.device)


def check_broadcast(name: str, x: Tensor, shape: tuple[int, ...], device: torch.device) -> None:
    if x.dim() != len(shape) or any(size != wanted and size != 1 for size, wanted in zip(x.shape, shape)):
        raise ValueError(f"{name} has shape {tuple(x.shape)}, which does not broadcast to {tuple(shape)}")
    if x.device != device:
        raise ValueError(f"{name} is on {x.device}, and the query is on {device}")


def _shapes(*tensors: Tensor) -> str:
    return ", ".join(str(tuple(x.shape)) for x in tensors)
