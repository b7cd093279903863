"""Training through the methods: nothing leaks from the future, and a model learns as it does with dense attention."""

import copy

import pytest
import torch
import torch.nn.functional as F
from reference import causal, clustered
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse_compile as sc


@pytest.mark.parametrize(
    "options",
    [
        {"keep": 0.3},
        {"keep": 0.05, "block_size": (64, 64), "protect": [(0, 9)]},
        {"preset": "sla"},
        {"preset": "h3", "keep": 0.3, "references": [(100, 1400)]},
    ],
    ids=str,
)
@pytest.mark.parametrize("as_matrix", [False, True])
def test_no_row_depends_on_a_later_token(device, options, as_matrix):
    x, cut = device.randn(3, 1, 2, 1500, 64), 1030
    y = torch.cat([x[:, :, :, :cut], 3 * device.randn(3, 1, 2, 1500 - cut, 64) + 1], 3)
    mask = {"attn_mask": causal(1500, 1500, device.device)} if as_matrix else {"is_causal": True}
    with sc.record() as log:
        a, b = (sc.attention(*z.requires_grad_(), min_tokens=0, **mask, **options)[:, :, :cut] for z in (x, y))
    assert log.calls[0].density < 0.7
    torch.testing.assert_close(a, b, rtol=0, atol=1e-6)


def test_a_reentrant_checkpoint_differentiates_what_it_returned(device):
    outputs, (q, k, v) = [], device.put(*clustered(1, 1, 1100, 64, clusters=30))

    def attend(*tensors):
        outputs.append(sc.attention(*tensors, min_tokens=0))
        return outputs[-1]

    checkpoint(attend, q, k, v.requires_grad_(), use_reentrant=True).sum().backward()
    assert torch.equal(*outputs)


class Tiny(nn.Module):
    def __init__(self):
        super().__init__()
        self.qk, self.v, self.out = nn.Linear(16, 16), nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.out(F.scaled_dot_product_attention(self.qk(x), self.qk(x), self.v(x), scale=1.0))


def test_fine_tuning_follows_the_dense_loss():
    """The model learns to denoise each token by attending to its cluster."""
    clean = torch.randn(24, 16)[torch.randint(24, (1, 1, 1024))]
    x, model, losses = clean + 0.5 * torch.randn_like(clean), Tiny(), []
    for own in (copy.deepcopy(model), sc.enable(model, min_tokens=0)):
        optimiser = torch.optim.Adam(own.parameters(), 0.02)
        with sc.record() as log:
            for _ in range(20):
                optimiser.zero_grad()
                (loss := F.mse_loss(own(x), clean)).backward()
                optimiser.step()
                losses.append(loss.item())
    dense, sparse = torch.tensor(losses).view(2, -1)
    assert sum(call.density for call in log.calls) / 20 < 0.6 and dense[-1] < 0.25 * dense[0]
    torch.testing.assert_close(sparse, dense, rtol=0.03, atol=0)
