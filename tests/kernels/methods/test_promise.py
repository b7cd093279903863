"""The error that `auto` promises holds for the rows that users read, for odd rows and for every document."""

import random

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, attention, causal, centred_errors, clustered, error

import sparse_compile as sc


def recorded(*tensors, **options):
    with sc.record(verify=True) as log:
        out = sc.attention(*tensors, min_tokens=0, **options)
    return out, log.calls[0]


def with_needles(q, k, rows, keys):
    """Each of `rows` looks for one key, which nothing else sets apart."""
    asked = F.normalize(torch.randn(len(rows), q.shape[3]), dim=-1)
    q[:, :, rows] = 40 * asked
    k[:, :, keys] += 3 * asked


@pytest.mark.parametrize("options", [{}, {"keep": 0.15}, {"block_size": (64, 64)}], ids=str)
@pytest.mark.parametrize("padding", [0, 700])
def test_the_end_of_a_prompt_is_exact(fast_path, options, padding):
    q, k, v = fast_path.put(*clustered(1, 2, 3000, 64, key_heads=1, shuffle=False, sharpness=2.5))
    real = 3000 - padding
    mask = fast_path.put(torch.arange(3000) < real)[None, None, None]
    visible = causal(3000, 3000, fast_path.device) & mask
    out, call = recorded(
        q, k, v, enable_gqa=True, **{"attn_mask": visible} if padding else {"is_causal": True}, **options
    )
    want = attention(q, k, v, visible)
    assert call.density < 0.8
    assert_close(out[:, :, real - 64 : real], want[:, :, real - 64 : real])


@pytest.mark.parametrize("padding", [0, 300])
def test_class_tokens_are_exact(fast_path, padding):
    q, k, v = fast_path.put(*torch.randn(3, 1, 2, 2500, 64))
    mask = fast_path.put(torch.arange(2500) >= padding)[None] if padding else None
    out, call = recorded(q, k, v, mask, keep=0.2)
    want, read = attention(q, k, v, mask), [padding, padding + 4, -1]
    assert call.density == pytest.approx(0.2, abs=0.03) and error(out, want) > 0.3
    assert_close(out[:, :, read], want[:, :, read])


@pytest.mark.parametrize("options", [{}, {"keep": 0.2}], ids=str)
@pytest.mark.parametrize("rows", [range(1000, 1030), range(17, 4096, 150)], ids=["a run", "scattered"])
def test_rows_unlike_the_rest_are_found(fast_path, rows, options):
    q, k, v = clustered(1, 1, 4096, 64, clusters=16)
    with_needles(q, k, rows := list(rows), torch.randperm(4096)[: len(rows)])
    q, k, v = fast_path.put(q, k, v)
    out, call = recorded(q, k, v, **options)
    assert call.density < 0.4
    assert_close(out[:, :, rows], attention(q, k, v)[:, :, rows])


@pytest.mark.parametrize("seed", [3, 7])
def test_the_oddest_rows_come_first_where_too_many_are_odd(fast_path, seed):
    """With these seeds, the order leaves a few dozen ordinary rows in another's cluster."""
    torch.manual_seed(seed)
    test_rows_unlike_the_rest_are_found(fast_path, range(17, 4096, 150), {"keep": 0.2})


def test_a_run_of_equal_rows_that_fills_its_sub_blocks_is_found(fast_path):
    q, k, v = clustered(1, 1, 4096, 64, clusters=16)
    with_needles(q, k, [2048], [77])
    q[:, :, 2048:2080] = q[:, :, 2048:2049]
    q, k, v = fast_path.put(q, k, v)
    assert error(recorded(q, k, v, keep=0.2)[0][:, :, 2048:2080], attention(q, k, v)[:, :, 2048:2080]) < 0.02


def test_padding_does_not_dilute_the_error_of_the_real_rows(fast_path):
    """It would be easy, and large, and nineteen rows of every twenty."""
    q, k, v = (F.pad(x, (0, 0, 0, 7600)) for x in clustered(1, 1, 400, 64, clusters=100))
    v[:, :, 0] += 100
    q[:, :, 400:], k[:, :, 0] = 30 * F.normalize(k[:, :, :1], dim=3), 2 * k[:, :, 0]
    q, k, v, mask = fast_path.put(q, k, v, torch.arange(8000)[None] < 400)
    out = recorded(q, k, v, mask, target_error=0.02)[0]
    assert centred_errors(out[:, :, :400], attention(q[:, :, :400], k[:, :, :400], v[:, :, :400])) < 0.025


def test_a_mask_on_keys_takes_no_query_out_of_the_measure(fast_path):
    q, k, v = clustered(1, 1, 4096, 64, clusters=16)
    q[:, :, 2048:] = 6 * torch.randn(2048, 64)
    q, k, v, mask = fast_path.put(q, k, v, torch.arange(4096)[None] < 2048)
    out, call = recorded(q, k, v, mask)
    found = centred_errors(out, attention(q, k, v, mask))
    assert found < 0.06 and call.error == pytest.approx(float(found), abs=0.004) and call.density < 0.8


def test_an_offset_in_the_values_changes_nothing(fast_path):
    q, k, _ = clustered(1, 1, 2048, 64, sharpness=2.5)
    v = torch.randn(1, 1, 2048, 64).bfloat16().float().mul(16).round() / 16  # so that the sums are exact in any dtype
    (out, call), (shifted, shifted_call) = (recorded(*fast_path.put(q, k, v + offset)) for offset in (0, 0.5))
    assert call.density < 0.8 and shifted_call.density == pytest.approx(call.density, rel=0.05)
    assert centred_errors(shifted - 0.5, attention(*fast_path.put(q, k, v))) < 0.06
    assert error(shifted - 0.5, out) < 0.03


def test_a_head_whose_output_barely_varies_stays_sparse(fast_path):
    q, k, v = torch.randn(3, 1, 1, 4096, 64)
    assert recorded(*fast_path.put(0.01 * q, k, v))[1].density < 0.1


def test_constant_values_need_no_block(fast_path):
    q, k = torch.randn(2, 1, 1, 4096, 64)
    assert recorded(*fast_path.put(q, k, torch.ones_like(k)))[1].density < 0.1


@pytest.mark.parametrize("is_causal", [False, True])
def test_each_packed_document_meets_the_target_by_itself(fast_path, is_causal):
    easy, hard = clustered(1, 1, 3000, 64, shuffle=False), torch.randn(3, 1, 1, 1100, 64)
    q, k, v = fast_path.put(*(torch.cat([x * size, y], 2) for x, y, size in zip(easy, hard, (1, 1, 30))))
    document = torch.arange(4100) >= 3000
    mask = fast_path.put((document[:, None] == document) & (causal(4100, 4100) | (not is_causal)))
    (out, call), want = recorded(q, k, v, mask), attention(q, k, v, mask)
    assert call.density < 0.6
    assert all(centred_errors(out[:, :, rows], want[:, :, rows]) < 0.06 for rows in (slice(3000), slice(3000, None)))


def test_a_log_sum_exp_that_is_returned_is_within_the_target(fast_path):
    """The values say nothing, so the output alone would ask for no block."""
    q, k = torch.randn(2, 1, 1, 2048, 64)
    q, k, v = fast_path.put(3 * q, k, torch.ones_like(k))
    assert recorded(q, k, v)[1].density < 0.2
    lse = sc.attention(q, k, v, min_tokens=0, return_lse=True)[1]
    assert (lse - attention(q, k, v, return_lse=True)[1]).square().mean().sqrt() < 0.06


@pytest.mark.parametrize("seed", range(3))
def test_ordinary_rows_that_want_one_outlying_key_are_found(fast_path, seed):
    """Nothing sets these few rows apart but their logit with that key, and sampling would miss them."""
    torch.manual_seed(seed)
    q, k, v = clustered(1, 1, 4096, 64, clusters=16)
    rows, keys, asked = torch.randperm(4096)[:6], torch.randperm(4096)[:6], F.normalize(torch.randn(6, 64), dim=1)
    q -= q @ asked.pinverse() @ asked
    q[:, :, rows] += 2.8 * asked
    k[:, :, keys] = 45 * asked
    q, k, v = fast_path.put(q, k, v)
    out, call = recorded(q, k, v)
    assert call.density < 0.4 and error(out[:, :, rows], attention(q, k, v)[:, :, rows]) < 0.03


def test_rounding_to_8_bits_counts_against_the_target(fast_path):
    """The second head has a channel that takes all of INT8's range."""
    q, k, v = clustered(1, 2, 1024, 64)
    q[:, 1], k[:, 1], v[:, 1] = torch.randn(3, 1, 1024, 64)
    q[:, 1, :, 0] += 60
    k[:, 1, :, 0] *= 0.05
    q, k, v = fast_path.put(q, k, v)
    assert recorded(q, k, v, precision="int8", keep=1.0)[1].head_error[0, 1] > 0.05
    (out, call), native = recorded(q, k, v, precision="int8"), recorded(q, k, v)[0]
    assert call.head_error.max() < 0.055 and error(out[:, 0], native[:, 0]) > 1e-4


@pytest.mark.parametrize("seed", range(12))
def test_the_target_holds_for_any_offset_scale_mask_packing_and_lengths(device, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    kind, target = ["plain", "padded", "causal", "packed"][seed % 4], pick.choice([0.03, 0.05, 0.1, 0.2])
    n_k, sharpness = pick.randint(1100, 2300), pick.uniform(1.5, 3.5)
    q, k, v = clustered(1, 2, n_k, 64, pick.choice([4, 16, 60]), seed % 4 < 2, sharpness=sharpness)
    v = (v + pick.choice([0, 2]) * torch.randn_like(v) + pick.choice([0, 1])) * pick.choice([1e-3, 1, 50])
    q = q[:, :, : pick.choice([n_k, 700])] if seed % 4 < 2 else q
    document = torch.arange(n_k) >= (cut := pick.randint(500, n_k - 500) if kind == "packed" else 0)
    v[:, :, :cut] *= pick.choice([0.02, 50])
    mask = {"padded": torch.rand(1, n_k) < 0.7, "causal": causal(n_k, n_k), "packed": document[:, None] == document}
    q, k, v, mask = *device.put(q, k, v), device.put(mask[kind]) if kind in mask else None
    given = {"is_causal": True} if kind == "causal" else {"attn_mask": mask}
    out, want = sc.attention(q, k, v, min_tokens=0, target_error=target, **given), attention(q, k, v, mask)
    for rows in [slice(cut), slice(cut, None)][not cut :]:
        assert centred_errors(out[:, :, rows], want[:, :, rows]).max() < 1.5 * target


def test_a_head_keeps_the_given_order_where_that_is_better(fast_path):
    field = F.interpolate(torch.randn(1, 128, 2, 4, 4), size=(4, 32, 32), mode="trilinear")
    cubes = field.view(128, 1, 4, 8, 4, 8, 4).permute(1, 3, 5, 2, 4, 6, 0).reshape(1, 1, -1, 128)
    q, k, v = cubes + 0.8 * torch.randn_like(cubes), cubes + 0.8 * torch.randn_like(cubes), torch.randn_like(cubes)
    shuffle = torch.randperm(4096)
    tensors = fast_path.put(*(torch.cat([x, x[:, :, shuffle]], 1) for x in (q, k, v)))
    given, shuffled = recorded(*tensors, keep=0.2)[1].head_error[0]
    assert given < 0.7 * shuffled and shuffled < 0.3


def test_the_slope_lowers_the_error(fast_path):
    """Where values are linear in keys and attention is broad, the slope is nearly all that summaries miss."""
    q, k = 0.6 * torch.randn(2, 1, 1, 4096, 64)
    q, k, v = fast_path.put(q, k, k + 0.1 * torch.randn_like(k))
    assert recorded(q, k, v, keep=0.125)[1].error < 0.4 * recorded(q, k, v, keep=0.125, block_size=(128, 64))[1].error
