"""Sparse attention with a measured error: `torch.compile(model, backend="sparse_attn")`."""

from sparse_compile import backend, nn, sparsevlm
from sparse_compile.comparison import compare
from sparse_compile.functional import attention, block_sparse_attention, to_pattern
from sparse_compile.inspection import explain, rewrite, rewriting
from sparse_compile.kernels.records import record
from sparse_compile.methods import h3_attention, veda_attention
from sparse_compile.pipelines import compile_pipeline, restore_pipeline
from sparse_compile.steps import Steps

backend.register_if_not_installed()

__all__ = [
    "Steps",
    "attention",
    "block_sparse_attention",
    "compare",
    "compile_pipeline",
    "explain",
    "h3_attention",
    "nn",
    "record",
    "restore_pipeline",
    "rewrite",
    "rewriting",
    "sparsevlm",
    "to_pattern",
    "veda_attention",
]
