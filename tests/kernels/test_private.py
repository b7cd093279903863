"""A torch that lacks one of the private names gives a clear error, and never another result or a failed import."""

import pkgutil
import subprocess
import sys

import pytest
import torch
from models import Block, skip_inductor

import sparse_compile as sc
from sparse_compile.kernels import private

X = torch.ones(1, 1, 8, 8)
USES = {
    "attention": lambda: sc.attention(X, X, X),
    "checkpoints": lambda: sc.Steps(2),
    "enable": lambda: sc.enable(Block()),
    "compile": lambda: sc.explain(Block()),
    "paths": lambda: torch.compile(lambda x: x + 1, backend="sparse_attn", options={"exclude": "a"})(X),
    "reports": lambda: sc.compare(Block()),
    "rewriting": lambda: sc.rewriting().__enter__(),
}


@pytest.mark.parametrize("feature", private.NEEDED)
def test_each_feature_names_what_is_missing(feature, monkeypatch):
    skip_inductor(monkeypatch)
    private.require(feature)
    for needed in private.NEEDED[feature].split():
        lost, resolve = f"torch.{needed.partition('#')[0]}", pkgutil.resolve_name
        private.require.cache_clear()
        torch.compiler.reset()
        with monkeypatch.context() as patch, pytest.raises(private.UnsupportedTorchError, match=lost):
            patch.setattr(pkgutil, "resolve_name", lambda x, lost=lost, resolve=resolve: resolve(x + "_" * (x == lost)))
            USES[feature]()


def test_the_import_needs_none_of_them():
    script = """
import pkgutil, torch
pkgutil.resolve_name = lambda name: getattr(None, name)
import sparse_compile as sc
try:
    sc.enable(torch.nn.Linear(1, 1))
except RuntimeError as error:
    print(error)
"""
    assert "torch.nn.Module._call_impl" in subprocess.check_output([sys.executable, "-c", script], text=True)
