"""H3's selection over a few steps: text and audio are protected, and history keeps near ties from flickering."""

import torch

import sparse_compile as sc

q, k, v = torch.randn(3, 1, 2, 4096, 64)  # [text and audio | a reference image | the video]
layout = {"protect": [(0, 256)], "references": [(256, 1280)], "ref_keep": 0.25, "sticky_from": 1280}

history = None
for step in range(3):
    q = q + 0.05 * torch.randn_like(q)
    with sc.record() as log:
        out, history = sc.h3_attention(q, k, v, history, keep=0.1, **layout)
    print(f"step {step}: density {log.calls[0].density:.3f}, history {tuple(history.shape)}")
