"""VSA on a grid that its 4x4x4 cubes do not divide, with the gated coarse branch, forward and backward."""

import torch

import sparse_compile as sc

grid, heads, dim = (6, 14, 18), 2, 128
hidden_states = torch.randn(1, 6 * 14 * 18, dim)
projection = torch.nn.Linear(dim, 3 * dim)
layer = sc.nn.VideoSparseAttention(dim, heads, keep=0.25)

q, k, v = projection(hidden_states).unflatten(2, (3, heads, -1)).permute(2, 0, 3, 1, 4)
with sc.record() as log:
    out = layer(q, k, v, hidden_states, grid)
out.square().sum().backward()
print(f"density {log.calls[0].density:.3f}, gradient of the gate {layer.to_gate_compress.weight.grad.norm():.3f}")
