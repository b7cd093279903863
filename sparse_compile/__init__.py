"""Sparse attention with a measured error: `torch.compile(model, backend="sparse_attn")`."""

from sparse_compile import backend, nn, sparsevlm
from sparse_compile.functional import attention, block_sparse_attention, to_pattern
from sparse_compile.inspection import explain, rewrite, rewriting
from sparse_compile.kernels.records import record
from sparse_compile.methods import h3_attention, veda_attention

backend.register_if_not_installed()

__all__ = [
    "attention",
    "block_sparse_attention",
    "explain",
    "h3_attention",
    "nn",
    "record",
    "rewrite",
    "rewriting",
    "sparsevlm",
    "to_pattern",
    "veda_attention",
]
