"""The patch of diffusers' native attention acts only for models that run under us."""

import pytest
import torch
from models import Block
from reference import assert_close, attention

import sparse_compile as sc

dispatch = pytest.importorskip("diffusers.models.attention_dispatch")


def test_only_an_enabled_model_gets_a_log_sum_exp():
    class Shard(Block):
        def forward(self, x):
            return dispatch._native_attention_forward_op(None, x, x, x, return_lse=True, _save_ctx=False)

    x, plain = torch.randn(1, 300, 2, 16), Shard()
    _, lse = sc.enable(Shard(), keep=1.0, min_tokens=0)(x)
    assert_close(lse.transpose(1, 2), attention(*[x.transpose(1, 2)] * 3, return_lse=True)[1])
    with pytest.raises(ValueError, match="return_lse"):
        plain(x)
