"""The error that `auto` promises holds for the rows that users read, for rows unlike the rest, and on every call."""

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, attention, causal, clustered, error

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


def test_a_run_of_equal_rows_that_fills_its_sub_blocks_is_found(fast_path):
    q, k, v = clustered(1, 1, 4096, 64, clusters=16)
    with_needles(q, k, [2048], [77])
    q[:, :, 2048:2080] = q[:, :, 2048:2049]
    q, k, v = fast_path.put(q, k, v)
    assert error(recorded(q, k, v, keep=0.2)[0][:, :, 2048:2080], attention(q, k, v)[:, :, 2048:2080]) < 0.02


def test_padded_queries_are_not_sampled(fast_path):
    """They would be easy, and large, and nineteen of every twenty."""
    q, k, v = (F.pad(x, (0, 0, 0, 7600)) for x in clustered(1, 1, 400, 64, clusters=100))
    v[:, :, 0] += 100
    q[:, :, 400:], k[:, :, 0] = 30 * F.normalize(k[:, :, :1], dim=3), 2 * k[:, :, 0]
    q, k, v, mask = fast_path.put(q, k, v, torch.arange(8000)[None] < 400)
    for options, limit in (({"target_error": 0.02}, 0.025), ({"keep": 0.01}, 1)):
        out, call = recorded(q, k, v, mask, **options)
        found = error(out[:, :, :400], attention(q[:, :, :400], k[:, :, :400], v[:, :, :400]))
        assert found < limit
        assert call.estimated_error == pytest.approx(found, rel=0.5, abs=0.004)


def test_the_estimate_includes_the_rounding_of_int8(fast_path):
    q, k, v = torch.randn(3, 1, 1, 1024, 64)
    q[..., 0] += 60
    k[..., 0] *= 0.05
    _, call = recorded(*fast_path.put(q, k, v), precision="int8")
    assert call.error > 0.05 and call.estimated_error == pytest.approx(call.error, rel=0.2)


def test_a_step_that_reuses_an_order_still_meets_its_target(fast_path):
    first = clustered(1, 1, 2048, 64)
    changed = [x.clone() for x in first]
    changed[0][:, :, 100:], changed[1][:, :, 100:], _ = clustered(
        1, 1, 1948, 64
    )  # the values say that it is one window
    steps, calls = sc.Steps(2, dense_steps=0), []
    for index, tensors in enumerate((first, changed)):
        with steps.step(index):
            calls.append(recorded(*fast_path.put(*tensors))[1])
    assert calls[0].density < 0.3 < calls[1].density
    assert max(call.error for call in calls) < 0.06


def test_a_head_keeps_the_given_order_where_that_is_better(fast_path):
    field = F.interpolate(torch.randn(1, 128, 2, 4, 4), size=(4, 32, 32), mode="trilinear")
    cubes = field.view(128, 1, 4, 8, 4, 8, 4).permute(1, 3, 5, 2, 4, 6, 0).reshape(1, 1, -1, 128)
    q, k, v = cubes + 0.8 * torch.randn_like(cubes), cubes + 0.8 * torch.randn_like(cubes), torch.randn_like(cubes)
    shuffle = torch.randperm(4096)
    tensors = fast_path.put(*(torch.cat([x, x[:, :, shuffle]], 1) for x in (q, k, v)))
    given, shuffled = recorded(*tensors, keep=0.2)[1].head_error[0]
    assert given < 0.7 * shuffled and shuffled < 0.3


def test_the_slope_and_narrow_blocks_lower_the_error(fast_path):
    """Where values are linear in keys and attention is broad, the slope is nearly all that summaries miss."""
    q, k = 0.6 * torch.randn(2, 1, 1, 4096, 64)
    q, k, v = fast_path.put(q, k, k + 0.1 * torch.randn_like(k))
    assert recorded(q, k, v, keep=0.125)[1].error < 0.4 * recorded(q, k, v, keep=0.125, block_size=(128, 128))[1].error
