"""benchmarks/quality.py, without its pretrained models."""

import torch.nn.functional as F
from reference import clustered

from benchmarks import quality


def test_it_measures_attention_that_is_dense_by_default():
    q, k, v = clustered(1, 1, 2048, 16)
    _, row = quality.measure(lambda: F.scaled_dot_product_attention(q, k, v, is_causal=True), {"keep": 0.25})
    assert row["density"] < 0.5 and row["head_error"] > 0
