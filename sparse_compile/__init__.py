"""Sparse attention with a measured error: `torch.compile(model, backend="sparse_attn")`."""

import pathlib

__version__ = "0.2.0"

# In a checkout, `kernels` and `passes` stand beside this package. The links to them in here are for editors and type
# checkers: git on Windows writes each as a text file.
if not (pathlib.Path(__path__[0]) / "kernels" / "ops.py").exists():
    __path__.append(str(pathlib.Path(__path__[0]).parent))

from sparse_compile import backend, nn, sparsevlm
from sparse_compile.functional import attention
from sparse_compile.idle import NothingRewrittenWarning
from sparse_compile.integrations import flash3 as _flash3
from sparse_compile.integrations import transformers as _transformers
from sparse_compile.integrations.checkpoints import load_checkpoint
from sparse_compile.kernels.runtime.records import record
from sparse_compile.methods import h3_attention, veda_attention
from sparse_compile.patterns import block_sparse_attention, to_pattern
from sparse_compile.profiles import Profile, ProfileWarning
from sparse_compile.reports.comparison import compare
from sparse_compile.reports.inspection import explain, rewrite, rewriting
from sparse_compile.reports.tuning import tune
from sparse_compile.schedule.steps import Steps
from sparse_compile.switch import compile_pipeline, disable, enable, restore_pipeline

backend.register_if_not_installed()
_flash3.register()
_transformers.register()

__all__ = [
    "NothingRewrittenWarning",
    "Profile",
    "ProfileWarning",
    "Steps",
    "attention",
    "block_sparse_attention",
    "compare",
    "compile_pipeline",
    "disable",
    "enable",
    "explain",
    "h3_attention",
    "load_checkpoint",
    "nn",
    "record",
    "restore_pipeline",
    "rewrite",
    "rewriting",
    "sparsevlm",
    "to_pattern",
    "tune",
    "veda_attention",
]
