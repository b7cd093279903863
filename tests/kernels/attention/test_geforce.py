"""The portable kernels as a GeForce runs them: with that card's launch settings, and both products in 8 bits."""

import dataclasses
import random

import pytest
import torch
from conftest import HAS_GPU, INTERPRETER, PORTABLE, parameters
from reference import assert_close, attention, error
from test_narrow_blocks import drawn, expected, solved

import sparse_compile as sc
from sparse_compile.kernels import backends
from sparse_compile.kernels.planning.portable import exact
from sparse_compile.kernels.planning.reference import exact as reference
from sparse_compile.kernels.primitives import card
from sparse_compile.kernels.runtime import dispatch, self_test
from sparse_compile.kernels.spec.pattern import FULL, SUMMARY
from sparse_compile.kernels.spec.planning import CHOOSING, Aim
from sparse_compile.kernels.spec.precision import INT8, INT8_FP8, INT8_INT8, NATIVE

# On random inputs, where no rounding averages out.
TOLERANCES = {INT8_INT8: 0.025, INT8_FP8: 0.05}


@pytest.fixture(params=parameters([PORTABLE if HAS_GPU else INTERPRETER]))
def path(request):
    with dispatch.only("portable"):
        yield request.param


@pytest.fixture
def tolerance(geforce):
    return TOLERANCES[geforce.eight_bits]


def in_int8(q, k, v, block_size=(128, 128), **options):
    index = torch.arange(-(-k.shape[2] // block_size[1]), device=q.device).expand(
        1, 1, -(-q.shape[2] // block_size[0]), -1
    )
    return sc.block_sparse_attention(q, k, v, index, precision="int8", block_size=block_size, **options)


def test_16_bits_with_every_feature(path, monkeypatch):
    monkeypatch.setattr(card, "current", lambda: card.GEFORCE)
    problem, visible = drawn(path, 130, 530, 128, "padded")
    assert_close(solved(problem)[0], expected(problem, visible))


@pytest.mark.parametrize(("kind", "dim"), [("padded", 128), ("holes", 64)])
def test_8_bits_with_every_feature(path, geforce, tolerance, kind, dim):
    problem, visible = drawn(path, 130, 530 if path is INTERPRETER else 4300, dim, kind, precision=INT8)
    assert 1e-3 < error(solved(problem)[0], expected(problem, visible)) < tolerance
    assert_close(problem.shares, expected(problem, visible, 1), 0.01)
    assert problem.precision is geforce.eight_bits


@pytest.mark.parametrize("seed", range(4))
def test_any_length_head_size_and_block_size(path, tolerance, seed):
    pick, dim = random.Random(seed), [24, 72, 200, 128][seed]
    q, k, v = (path.randn(2, *shape, dim) for shape in [(2, pick.randint(1, 140)), *[(1, pick.randint(1, 300))] * 2])
    k, v = k + 3, v[..., : 48 if seed == 1 else dim]
    out, lse = in_int8(q, k, v, [(64, 64), (128, 64), (64, 128), (128, 128)][seed], return_lse=True)
    want, want_lse = attention(q, k, v, return_lse=True)
    assert error(out, want) < tolerance and (lse - want_lse).abs().max() < 0.08


def test_the_kernel_rounds_as_the_reference_does(path, geforce, tolerance):
    problem = drawn(path, 128, 256, 128, heads=(1, 1), precision=geforce.eight_bits)[0]
    problem.blocks.fill_(FULL)
    got = solved(problem)[0]
    backends.load("plain").forward(problem, want := torch.empty_like(got), torch.empty_like(problem.shares))
    assert error(got, want) < tolerance / 3
    self_test.check_forward(backends.load("portable"), problem)


def test_rotation_spreads_an_outlying_channel(path, geforce):
    q, k, v = path.randn(1, 1, 128, 128), path.randn(1, 1, 256, 128), path.randn(1, 1, 256, 128)
    q[..., 5] *= 100
    k[..., 5] /= 100
    rotated = error(in_int8(q, k, v), attention(q, k, v))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(card, "current", lambda: card.NO_CARD)
        assert rotated < 0.6 * error(in_int8(q, k, v), attention(q, k, v))


def test_sums_of_the_largest_values_do_not_overflow(path, geforce):
    """Equal logits give every key the largest weight, and a whole tile has the largest value."""
    q, k = path.put(torch.zeros(1, 1, 128, 128), torch.randn(1, 1, 256, 128))
    v = torch.full_like(k, 6e4 if path.dtype == torch.float16 else 1e30)
    v[:, :, 64:] *= -1
    assert_close(in_int8(q, k, v), attention(q, k, v), 0.03)


@pytest.mark.parametrize("size", [10, 100])
def test_large_logits_do_not_overflow_the_weights(path, tolerance, size):
    k, v = path.randn(1, 1, 256, 128) * size, path.randn(1, 1, 256, 128)
    assert error(in_int8(k[:, :, 100:228], k, v), v[:, :, 100:228]) < tolerance


def test_faint_tiles_count_beside_one_strong_key(path, tolerance):
    """Against the row's largest, each of their weights would round to zero. Together they are a third of it."""
    q, k, v = torch.zeros(1, 1, 128, 128), torch.zeros(1, 1, 2048, 128), torch.randn(1, 1, 2048, 128)
    q[..., 0], k[:, :, 0, 0], v[:, :, 0] = 128**0.5, 7.6, 0
    k[:, :, 1:64, 0] = k[:, :, 1024:, 0] = -20
    v[:, :, 64:1024] += 10
    q, k, v = path.put(q, k, v)
    assert error(in_int8(q, k, v), attention(q, k, v)) < tolerance


def test_each_channel_keeps_its_precision_whatever_its_size_and_offset(path, tolerance):
    q, k, v = path.randn(1, 1, 128, 128), path.randn(1, 1, 256, 128), path.randn(1, 1, 256, 128)
    reach = 10 if path.dtype == torch.float16 else 80
    sizes = path.put(2 ** torch.linspace(-reach, reach, 128).round())
    assert error(in_int8(q, k, v * sizes) / sizes, attention(q, k, v)) < tolerance
    v = (v.half() + 20).to(path.dtype)
    assert (in_int8(q, k, v) - attention(q, k, v)).abs().max() < 16 * torch.finfo(path.dtype).eps + 0.02


def test_padding_does_not_set_the_values_range(path, tolerance):
    q, k, v = path.randn(1, 1, 128, 128), path.randn(1, 1, 256, 128), path.randn(1, 1, 256, 128) * 1e-3
    want = attention(q, k[:, :, :200], v[:, :, :200])
    v[:, :, 200:], k[:, :, 250] = torch.finfo(path.dtype).max, torch.nan
    assert error(in_int8(q, k, v, block_lengths=path.put(torch.tensor([128, 72]))), want) < tolerance


@pytest.mark.parametrize("where", range(3))
def test_a_nan_shows_where_it_does_in_16_bits(path, geforce, where):
    tensors = [path.randn(1, 2, 128, 128) for _ in "qkv"]
    tensors[where][0, 1, 100, 7] = torch.nan
    assert torch.equal(in_int8(*tensors).isnan(), attention(*tensors).isnan())


def test_a_row_with_no_key_gives_zeros(path, geforce):
    q, v = path.randn(1, 1, 128, 128), path.randn(1, 1, 128, 128) + 5
    out, lse = sc.block_sparse_attention(
        q, q, v, path.put(torch.full((1, 1, 1, 1), -1)), precision="int8", return_lse=True
    )
    assert not out.any() and lse.isneginf().all()


def test_summaries_lose_nothing_beside_their_own_error(path, geforce):
    problem = drawn(path, 128, 1024, 64, heads=(1, 1), precision=INT8)[0]
    problem.blocks.fill_(SUMMARY)
    problem.summaries = problem.summaries._replace(slope=None)
    dense, native = attention(problem.q, problem.k, problem.v), dataclasses.replace(problem, precision=NATIVE)
    assert error(solved(problem)[0], dense) < 1.01 * error(solved(native)[0], dense)


def test_the_probes_round_as_the_reference_does(path, geforce):
    problem = drawn(path, 200, 330, 64, "padded", heads=(1, 1), precision=geforce.eight_bits)[0]
    aim = Aim(problem.q.new_ones(1), None, False)
    parts = exact.attend_rows(problem, None, exact.probes_of(aim, CHOOSING), rounded=True)
    factors = (parts.softmaxes[..., 1] - parts.softmaxes[..., 1].amax(1, keepdim=True)).exp2()
    got = (parts.outputs * factors[..., None]).sum(1) / (parts.softmaxes[..., 0] * factors).sum(1, keepdim=True)
    slots = reference.probe_slots(problem, aim, 0, 0, CHOOSING)
    want, unrounded = (reference.attend_rows(problem, 0, 0, slots, rounded).out for rounded in (True, False))
    assert (got - want).norm() < 0.4 * (want - unrounded).norm()
