"""The portable kernel as a GeForce runs it: with that card's launch settings, and INT8 with sums in fp16."""

import pytest
import torch
from conftest import HAS_GPU, INTERPRETER, PORTABLE, parameters
from reference import assert_close, attention, error
from test_narrow_blocks import drawn, expected, solved

import sparse_compile as sc
from sparse_compile.kernels.primitives import card
from sparse_compile.kernels.runtime import dispatch
from sparse_compile.kernels.spec.precision import INT8


@pytest.fixture(params=parameters([PORTABLE if HAS_GPU else INTERPRETER]))
def path(request, monkeypatch):
    monkeypatch.setattr(card, "current", lambda: card.GEFORCE)
    with dispatch.only("portable"):
        yield request.param


def in_int8(q, k, v, **options):
    index = torch.arange(k.shape[2] // 128, device=q.device).view(1, 1, 1, -1)
    return sc.block_sparse_attention(q, k, v, index, precision="int8", **options)


def test_16_bits_with_every_feature(path):
    problem, visible = drawn(path, 130, 530, 128, "padded")
    assert_close(solved(problem)[0], expected(problem, visible))


def test_int8_with_every_feature(path):
    problem, visible = drawn(path, 130, 530, 128, "padded", precision=INT8)
    assert 1e-3 < error(solved(problem)[0], expected(problem, visible)) < 0.02


def test_sums_of_the_largest_values_do_not_overflow(path):
    """Equal logits give every key a weight of 1, and equal values leave nothing to cancel."""
    q, k = path.put(torch.zeros(1, 1, 128, 128), torch.randn(1, 1, 256, 128))
    v = torch.full_like(k, 6e4 if path.dtype == torch.float16 else 1e30)
    assert_close(in_int8(q, k, v), v[:, :, :128].double())


def test_each_channel_keeps_its_precision_whatever_its_size(path):
    q, k, v = path.randn(1, 1, 128, 128), path.randn(1, 1, 256, 128), path.randn(1, 1, 256, 128)
    reach = 10 if path.dtype == torch.float16 else 80
    sizes = path.put(2 ** torch.linspace(-reach, reach, 128).round())
    assert error(in_int8(q, k, v * sizes) / sizes, attention(q, k, v)) < 0.02


def test_padding_does_not_set_the_values_range(path):
    q, k, v = path.randn(1, 1, 128, 128), path.randn(1, 1, 256, 128), path.randn(1, 1, 256, 128) * 1e-3
    want = attention(q, k[:, :, :200], v[:, :, :200])
    v[:, :, 200:] = torch.finfo(path.dtype).max
    assert error(in_int8(q, k, v, block_lengths=path.put(torch.tensor([128, 72]))), want) < 0.02
