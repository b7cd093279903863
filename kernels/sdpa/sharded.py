"""Attention on DTensors that are sharded by batch or by head: each rank runs the op on its own shard."""

import math
import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ..spec.reasons import Reason, Sharding
from ..spec.shapes import outermost_first, with_rank
from .arguments import Attention
from .lower import attention_and_lse


def is_sharded(x: Any) -> bool:
    module = sys.modules.get("torch.distributed.tensor")  # no DTensor exists before this is imported
    return module is not None and isinstance(x, module.DTensor)


def reason_to_stay_dense(call: Attention) -> Reason | None:
    tensors = [x for x in (call.query, call.key, call.value, call.attn_mask) if x is not None]
    if not any(map(is_sharded, tensors)):
        return None
    q, k = call.query, call.key
    if not all(map(is_sharded, tensors)) or any(x.placements != q.placements or x.dim() != 4 for x in tensors[:3]):
        return Sharding("its DTensors are not all four-dimensional and placed alike")
    if not all(place.is_replicate() or place.is_shard(0) or place.is_shard(1) for place in q.placements):
        return Sharding(
            f"its DTensors are placed as {q.placements}, and only shards of the batch or the heads go sparse"
        )
    shards = math.prod(size for size, place in zip(q.device_mesh.shape, q.placements) if place.is_shard(1))
    if q.shape[0] != k.shape[0] or (q.shape[1] != k.shape[1] and k.shape[1] % shards):
        return Sharding("its key heads do not divide among the ranks as its query heads do")
    return None


def sharded_dims(x: Any) -> list[int | None]:
    """Returns a DTensor's placements in a form that a graph can hold. None stands for a replica."""
    return [place.dim if place.is_shard() else None for place in x.placements]


def sharded_attention(query: Any, *arguments: Any, result_dims: Sequence[int | None] | None = None) -> Tensor:
    """Does `sparse_attention` for DTensors. The result is placed as the query is, or else as `result_dims` says."""
    from torch.distributed.tensor import Replicate, Shard

    whole = _joined(_local_results(query, *arguments)[0], query)
    if result_dims is not None and list(result_dims) != sharded_dims(query):
        whole = whole.redistribute(placements=[Replicate() if dim is None else Shard(dim) for dim in result_dims])
    is_tokens_first = outermost_first(query.stride()[1:3])[0] == 1
    return whole.transpose(1, 2).contiguous().transpose(1, 2) if is_tokens_first else whole


def sharded_attention_and_lse(query: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
    out, lse = _local_results(query, *arguments)
    return _joined(out, query), _joined(lse, query)


def _local_results(query: Any, key: Any, value: Any, mask: Any, *arguments: Any) -> tuple[Tensor, Tensor]:
    from torch.distributed.tensor import Replicate

    if mask is not None:
        mask = with_rank(mask, 4)
        wanted = [Replicate() if p.is_shard() and mask.shape[p.dim] == 1 else p for p in query.placements]
        mask = mask.redistribute(placements=wanted).to_local()
    return attention_and_lse(query.to_local(), key.to_local(), value.to_local(), mask, *arguments)


def _joined(local: Tensor, query: Any) -> Any:
    """Returns a DTensor that is placed as the query is. Shards may be uneven, so its shape is given."""
    from torch.distributed.tensor import DTensor

    shape = query.shape[:3] + local.shape[3:]
    stride = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
    return DTensor.from_local(local.contiguous(), query.device_mesh, query.placements, shape=shape, stride=stride)
