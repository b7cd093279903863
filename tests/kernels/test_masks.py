"""Masks as the kernels see them: exact at keep=1, and leaking nothing when sparse."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from reference import EPSILON, assert_close, attention, causal, clustered, gradients, solved

import sparse_compile as sc
from sparse_compile.kernels import ops
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.spec.pattern import SKIP

TOKENS = 400


def masks(tokens):
    i, j = torch.arange(tokens)[:, None], torch.arange(tokens)
    real = j >= torch.tensor([0, tokens // 2]).view(2, 1, 1, 1)
    return {
        "padding": real,
        "holes": real & (j % 7 != 3),
        "left_padded_causal": real & (j <= i),
        "window": ((i - j).abs() < tokens // 3)[None, None],
        "documents": ((i * 3 // tokens == j * 3 // tokens) & (j <= i))[None, None],
        "by_head": torch.stack([j <= i, j >= i])[None],
        "noise": torch.rand(2, 1, tokens, tokens) < 0.5,
        "rows_only": (i % 5 != 0)[None, None],
    }


def as_bias(mask, fill, dtype):
    return torch.zeros(mask.shape, dtype=dtype, device=mask.device).masked_fill(~mask, fill)


@pytest.mark.parametrize(
    ("name", "form"),
    [(name, "bool") for name in masks(8)] + [(name, "-inf") for name in ("holes", "left_padded_causal")],
)
def test_exact_with_every_block_kept(path, name, form):
    tensors = [path.randn(2, 2, 200 if path.name == "interpreter" else TOKENS, 64) for _ in "qkv"]
    visible = path.put(masks(tensors[0].shape[2])[name])
    mask = visible if form == "bool" else as_bias(visible, -math.inf, path.dtype)
    got = gradients(lambda *xs: sc.attention(*xs, mask, keep=1.0, min_tokens=0), tensors, tensors[0])
    for own, want in zip(got, gradients(lambda *xs: attention(*xs, visible), tensors, tensors[0])):
        assert_close(own, want)


def test_rows_of_only_the_most_negative_number_weigh_every_key(path):
    tensors = [path.randn(1, 1, TOKENS, 64) for _ in "qkv"]
    visible = path.put(masks(TOKENS)["left_padded_causal"][1:])
    mask = as_bias(visible, torch.finfo(torch.float32).min, torch.float32)
    got = gradients(lambda *xs: sc.attention(*xs, mask, keep=1.0, min_tokens=0), tensors, tensors[0])
    for own, want in zip(got, gradients(lambda *xs: attention(*xs, mask), tensors, tensors[0])):
        assert_close(own, want)
    assert_close(got[0][:, :, 0], tensors[2].double().mean(2))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_such_rows_are_not_recorded_as_error(dtype):
    q, k, v = torch.randn(3, 1, 1, TOKENS, 64, dtype=dtype)
    mask = as_bias(masks(TOKENS)["left_padded_causal"][1:], torch.finfo(dtype).min, dtype)
    with sc.record(verify=True) as log:
        sc.attention(q, k, v, mask, keep=1.0, min_tokens=0)
        sc.attention(q, k, v, mask, min_tokens=0)
    exact, default = (max(call.estimated_error, call.error) for call in log.calls)
    assert exact < 1e-5 and default < 0.05


@pytest.mark.parametrize(("rows", "keep"), [(1, 1.0), (260, 0.1)])
def test_a_bias_is_exact_in_kept_blocks_and_one_for_each_pair_keeps_them_all(fast_path, rows, keep):
    q, k, v = (fast_path.randn(1, heads, 260, 64) for heads in (4, 2, 2))
    bias = fast_path.randn(1, 1 if rows == 1 else 4, rows, 260)
    assert_close(sc.attention(q, k, v, bias, enable_gqa=True, keep=keep, min_tokens=0), attention(q, k, v, bias))


@pytest.mark.parametrize("preset", ["auto", "sla"])
@pytest.mark.parametrize("name", ["holes", "left_padded_causal", "window", "documents"])
def test_a_hidden_value_never_reaches_a_row(fast_path, name, preset):
    tokens = 3000
    q, k, _ = fast_path.put(*clustered(2, 2, tokens, 64, shuffle=False))
    mask = fast_path.put(masks(tokens)[name])
    marked = torch.randint(tokens, (64,), device=q.device)  # channel c is 1 at one key, and 0 at all others
    v = (torch.arange(tokens, device=q.device)[:, None] == marked).to(q.dtype).expand_as(k)
    with sc.record() as log:
        out = sc.attention(q, k, v, mask, preset=preset, keep=0.3, min_tokens=0)
    assert 0.2 < log.calls[0].density < 0.75
    assert out.any() and not out[~mask[..., marked].expand_as(out)].any()


@pytest.mark.parametrize("future", [1e4, math.nan])
def test_future_values_never_reach_earlier_rows(fast_path, future):
    tokens, change = 4096, 3000 if future == 1e4 else 3072  # a NaN spreads through its own block, as in SDPA
    q, k, v = fast_path.put(*clustered(1, 1, tokens, 64, shuffle=False))
    before = sc.attention(q, k, v, is_causal=True, keep=0.5, min_tokens=0)
    v[:, :, change:] = future
    after = sc.attention(q, k, v, is_causal=True, keep=0.5, min_tokens=0)
    assert after[:, :, :change].abs().max() < 10
    if future == 1e4:
        assert torch.equal(before[:, :, :change], after[:, :, :change])


def test_hidden_blocks_are_skipped_and_density_counts_visible_pairs():
    q, k, v = torch.randn(3, 1, 1, 1024, 32)
    assert (solved(q, k, v, causal(1024, 1024)[None, None], keep=1.0)[1].problem.blocks == SKIP).sum() == 28
    with sc.record() as log:
        sc.attention(q, k, v, is_causal=True, preset="sla", block_size=(128, 128), keep=0.01, min_tokens=0)
    diagonal, others = 8 * 128 * 129 // 2, 7 * 128 * 128
    assert log.calls[0].density == pytest.approx((diagonal + others) / (1024 * 1025 // 2))


@pytest.mark.parametrize("seed", range(4))
def test_random_rules_equal_the_mask_that_they_stand_for(path, seed):
    pick = random.Random(seed)
    n_q, n_k, rules = pick.randint(1, 300), pick.randint(1, 400), pick.randint(1, 3)
    tensors = [path.randn(2, 1, tokens, 64) for tokens in (n_q, n_k, n_k)]
    labels = path.put(torch.randint(3, (2, 1, rules, n_k)).cumsum(3))
    least = path.put(torch.randint(2, (1, 1, n_q, rules)).cumsum(2) - 60)
    bounds = torch.stack([least, least + pick.randint(100, 400)], -1).flatten(3)
    real = path.put(torch.rand(2, 1, 1, n_k) < 0.99)
    inside = (labels[:, :, None] >= least[..., None]) & (labels[:, :, None] <= bounds[..., 1::2, None])
    settings = parse({"keep": 1.0, "min_tokens": pick.choice([0, 0, 0, 10**6])}).encode()

    def ours(*xs):
        return ops.attention(*xs, real, labels, bounds, None, False, settings)[0]

    want = gradients(lambda *xs: attention(*xs, inside.all(3) & real), tensors, tensors[0])
    for own, exact in zip(gradients(ours, tensors, tensors[0]), want):
        assert_close(own, exact)


@pytest.mark.parametrize("form", ["bool", "-inf", "min"])
def test_empty_rows_give_eagers_values(device, form):
    q, k, v = (device.randn(2, 2, TOKENS, 64) for _ in "qkv")
    mask = device.put(masks(TOKENS)["left_padded_causal"])
    if form != "bool":
        mask = as_bias(mask, -math.inf if form == "-inf" else torch.finfo(q.dtype).min, q.dtype)
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        want = F.scaled_dot_product_attention(q, k, v, mask)
    assert_close(sc.attention(q, k, v, mask, keep=1.0, min_tokens=0), want)
    assert_close(sc.attention(q, k, v, mask, keep=0.2, min_tokens=0)[1, :, :200], want[1, :, :200], EPSILON[q.dtype])
