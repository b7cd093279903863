"""fp32 inputs through the 16-bit kernels. Without a GPU, the reference kernels take the same way, in fp16."""

import pytest
import torch
from conftest import HAS_GPU
from reference import assert_close, attention, causal, centred_errors, clustered, gradients, head_errors

import sparse_compile as sc
from sparse_compile.kernels.runtime import dispatch, fp32


@pytest.fixture(autouse=True)
def _rounds_everywhere(monkeypatch):
    monkeypatch.setattr(fp32, "gains_in_16_bits", lambda q: True)


def sparse(*tensors, **options):
    return sc.attention(*tensors, enable_gqa=True, min_tokens=0, **options)


def test_heads_far_outside_fp16_go_sparse_and_one_that_rounding_would_spoil_stays_exact(device):
    q, k, v = clustered(1, 3, 2048, 64)
    q[:, 1], k[:, 1], v[:, 1] = q[:, 0] * 2**24, (k[:, 0] + 50) * 2**-24, (v[:, 0] + 1e3) * 2**30
    k[:, 2, :, 0] += 8000 * torch.randn(2048).sign()  # two channels that cancel, and leave fp16 no bits for the rest
    k[:, 2, :, 1], q[:, 2, :, :2] = -k[:, 2, :, 0] + torch.randn(2048), 16.0
    tensors, d_out = [x.to(device.device) for x in (q, k, v)], torch.randn_like(v).to(device.device) * 1e-9
    with sc.record() as log:
        got = gradients(sparse, tensors, d_out)
    want, density = gradients(attention, [x.double() for x in tensors], d_out), log.calls[0].head_density[0]
    errors = centred_errors(got[0], want[0])[0]
    assert got[0].dtype == torch.float32 and density[:2].max() < 0.6 and density[2] == 1
    assert 1e-4 < errors[:2].min() and errors[:2].max() < 0.055 and errors[2] < 1e-2
    for found, expected in zip(got[1:], want[1:]):
        ordinary, scaled, exact = head_errors(found, expected)[0].tolist()
        assert scaled < 1.3 * ordinary + 0.02 and exact < 0.05
    assert ordinary < 0.2  # of the values' gradient


def test_with_every_block_nothing_is_rounded(device):
    tensors, d_out = torch.randn(3, 1, 2, 300, 64).to(device.device), torch.randn(1, 2, 300, 64).to(device.device)
    got = gradients(lambda *xs: sparse(*xs, keep=1.0), tensors, d_out)
    for found, expected in zip(got, gradients(attention, tensors.double(), d_out)):
        assert_close(found, expected, 5e-5)


@pytest.mark.parametrize("form", ["padded", "causal"])
def test_the_way_back_gives_the_output_the_log_sum_exp_and_their_gradients(form):
    """With so few keys no block is dropped, so all that is left is the rounding."""
    q, (k, v) = torch.randn(2, 4, 128, 16), torch.randn(2, 2, 2, 128, 16) + 2
    mask = torch.arange(128) < torch.tensor([100, 0])[:, None, None, None] if form == "padded" else causal(128, 128)

    def joined(out, lse):
        return torch.cat([out, lse.nan_to_num(0, 0, 0)[..., None]], 3)

    d_out = 1e6 * torch.randn(2, 4, 128, 17)
    got = gradients(lambda *xs: joined(*sparse(*xs, mask, keep=0.5, return_lse=True)), (q, k, v), d_out)
    want = gradients(lambda *xs: joined(*attention(*xs, mask, return_lse=True)), (q, k, v), d_out)
    for found, expected in zip(got, want):
        assert_close(found, expected, 3e-3)
        assert not torch.allclose(found, expected.float(), rtol=1e-5)


def test_a_value_that_is_not_finite_stays_in_its_own_row_and_head():
    q, k, v = clustered(1, 2, 1024, 16)
    want, q[0, 0, 5, 0] = attention(q, k, v), torch.nan
    out = sparse(q, k, v)
    assert out.isnan().any(3).nonzero().tolist() == [[0, 0, 5]]
    assert centred_errors(out[:, :, 6:], want[:, :, 6:]).max() < 0.055


@pytest.mark.skipif(HAS_GPU, reason="the kernels run on the GPU instead")
def test_the_portable_kernels_take_fp32():
    tensors, d_out = torch.randn(3, 1, 1, 150, 16), torch.randn(1, 1, 150, 16)
    with dispatch.only("portable"):
        got = gradients(lambda *xs: sparse(*xs, is_causal=True, keep=1.0), tensors, d_out)
    for found, expected in zip(got, gradients(lambda *xs: attention(*xs, causal(150, 150)), tensors.double(), d_out)):
        assert_close(found, expected)


@pytest.mark.gpu
def test_a_call_in_fp32_does_not_wait_for_the_gpu():
    tensors = [x.cuda() for x in clustered(1, 3, 2048, 64)]
    first = sparse(*tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [sparse(*tensors) for _ in range(2)]  # one is taped, and one replayed
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(centred_errors(out, attention(*tensors)).max() < 0.055 for out in (first, *later))
