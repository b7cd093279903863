"""SLA's trainable layer: its linear branch learns to make up for the blocks that top-k drops."""

import torch
import torch.nn.functional as F

import sparse_compile as sc

torch.manual_seed(0)
q, k = 0.5 * torch.randn(2, 1, 2, 1024, 32)
v = torch.randn_like(k) + 2 * k
dense = F.scaled_dot_product_attention(q, k, v)

layer = sc.nn.SparseLinearAttention(head_dim=32, feature_map="elu", keep=0.5)
optimizer = torch.optim.Adam(layer.parameters(), lr=0.02)
for step in range(31):
    loss = F.mse_loss(layer(q, k, v), dense)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 10 == 0:
        print(f"step {step}: squared error to dense {loss.item():.5f}")
print("saved as", list(layer.state_dict()))
