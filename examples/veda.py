"""Veda in INT8: 64 text tokens, a reference image and the target video, with and without a predictor's scores."""

import torch

import sparse_compile as sc

spans = [(64, (1, 16, 32), (1, 8, 16)), (576, (8, 16, 16), (4, 4, 8))]  # 4 reference tiles, 16 target tiles
q, k, v = torch.randn(3, 1, 2, 576 + 2048, 64)
predicted = torch.randn(1, 2, 20, 20)  # a trained predictor's output goes here

for name, scores in (("training-free", None), ("predicted", predicted)):
    with sc.record() as log:
        sc.veda_attention(q, k, v, scores, spans=spans, keep=0.2, ref_keep=0.5, precision="int8")
    print(f"{name} scores: density {log.calls[0].density:.3f}")
