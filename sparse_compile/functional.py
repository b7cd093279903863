"""Sparse attention as a function, for eager or compiled code."""

from typing import Any

from torch import Tensor

from sparse_compile.kernels.sdpa.eager import decided_attention
from sparse_compile.kernels.sdpa.lse import attention_with_lse
from sparse_compile.scalars import python_numbers


def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    return_lse: bool = False,
    **options: Any,
) -> Any:
    """Computes `scaled_dot_product_attention`, sparsely where it can, eager or compiled. It can replace that function.

    The positional arguments are SDPA's. `record` gives the reason when a call stays dense.

    Args:
        return_lse: Also return each query's log-sum-exp, in natural log, by which shards of the keys merge. A query
            with no key gets -inf.
        target_error: The relative error that each head aims for, 0.05 by default. Raise it for speed.
        keep: A fixed share of the blocks, in place of `target_error`. 1.0 equals dense.
        min_tokens: Shorter attention stays dense. By default, what would not gain stays dense.
        preset: "auto", or a published method: "sla", "h3", "vsa" or "veda".
        protect: Token spans [(start, end), ...] that stay exact.
        precision: "int8" asks for 8 bits, and "native" for 16. A target takes 8 by itself where they are faster.
        **options: The rest are in docs/api.md.

    Example:
        >>> out = sc.attention(query, key, value, is_causal=True, target_error=0.02)
    """
    scalars = python_numbers((dropout_p, is_causal, scale, enable_gqa))
    run: Any = attention_with_lse if return_lse else decided_attention
    return run(query, key, value, attn_mask, *scalars, **python_numbers(options))
