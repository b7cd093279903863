"""Sparse attention with a measured error: `torch.compile(model, backend="sparse_attn")`."""

from sparse_compile import backend
from sparse_compile.functional import attention, block_sparse_attention, to_pattern
from sparse_compile.inspection import explain, rewrite, rewriting
from sparse_compile.kernels.records import record

backend.register_if_not_installed()

__all__ = ["attention", "block_sparse_attention", "explain", "record", "rewrite", "rewriting", "to_pattern"]
