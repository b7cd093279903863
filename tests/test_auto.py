"""The default method: the kernels against their own pattern, then the pattern's quality."""

import pytest
import torch
from reference import (
    assert_as_accurate_as_sdpa,
    assert_close,
    attention,
    causal,
    clustered,
    error,
    head_errors,
    run_op,
    summarised_attention,
)

import sparse_compile as sc
from sparse_compile.kernels.runtime import chunks, dispatch


def recorded(*tensors, **options):
    with sc.record() as log:
        out = sc.attention(*tensors, min_tokens=0, **options)
    (call,) = log.calls
    assert call.sparse
    return out, call


@pytest.mark.parametrize(
    ("kind", "block_size", "dim"),
    [
        ("self", (128, 128), 128),
        ("self", (64, 64), 64),
        ("cross", (128, 64), 40),
        ("causal", (128, 128), 64),
        ("causal", (64, 128), 128),
        ("padded", (128, 128), 64),
    ],
    ids=str,
)
def test_kernels_compute_the_pattern_that_was_chosen(path, kind, block_size, dim):
    tokens = 700 if path.name == "interpreter" else 4700 if path.device == "cuda" else 2100
    key_heads = 2 if kind == "padded" else 1
    q, k, v = path.put(
        *clustered(1, 2 * key_heads, tokens, dim, key_heads=key_heads, shuffle=kind != "causal", sharpness=1.5)
    )
    q = q[:, :, :333] if kind == "cross" else q
    padding = path.put(torch.rand(1, 1, 1, tokens) > 0.2) if kind == "padded" else None
    visible = causal(tokens, tokens, path.device) if kind == "causal" else padding

    def ours(*xs):
        return run_op(*xs, padding, kind == "causal", keep=0.5, block_size=block_size)

    _, blocks, *orders = ours(q, k, v)
    assert (blocks == 3).any()
    if kind == "causal":
        orders = None, None
    else:
        assert all((order.sort().values.diff() == 1).all() for order in orders)
    assert_as_accurate_as_sdpa(
        lambda *xs: ours(*xs)[0],
        lambda *xs: summarised_attention(*xs, blocks, block_size, *orders, visible),
        (q, k, v),
        visible,
    )


def test_meets_the_target_sparsely_where_top_k_cannot(path):
    q, k, v = path.put(*clustered(1, 1, 2048, 64))
    out, call = recorded(q, k, v)
    want = attention(q, k, v)
    assert call.density < 0.3
    assert error(out, want) < 0.06
    assert call.estimated_error == pytest.approx(error(out, want), rel=0.3, abs=0.005)
    assert error(recorded(q, k, v, preset="sla", keep=call.density)[0], want) > 2 * error(out, want)


def test_each_head_gets_the_density_it_needs(fast_path):
    q, k, v = clustered(1, 2, 4096, 64, clusters=16)
    q[:, 1], k[:, 1], v[:, 1] = torch.randn(3, 1, 4096, 64)
    q, k, v = fast_path.put(q, k, v)
    out, call = recorded(q, k, v)
    assert call.head_density[0, 0] < 0.3 and call.head_density[0, 1] == 1
    assert head_errors(out, attention(q, k, v)).max() < 0.06
    assert call.head_estimated_error.max() <= 0.05


def test_a_tighter_target_costs_density_and_gives_less_error(fast_path):
    q, k, v = fast_path.put(*clustered(1, 2, 4096, 64, clusters=200))
    runs = {target: recorded(q, k, v, target_error=target) for target in (0.3, 0.1, 0.02)}
    densities = [call.density for _, call in runs.values()]
    assert densities[0] < densities[1] < densities[2]
    assert all(error(out, attention(q, k, v)) < 1.3 * target for target, (out, _) in runs.items())


@pytest.mark.parametrize("keep", [0.2, 0.6])
@pytest.mark.parametrize("tied", [False, True])
def test_keep_sets_the_density(fast_path, keep, tied):
    q, k, v = fast_path.put(*clustered(1, 2, 4096, 64))
    _, call = recorded(q * (not tied), k * (not tied), v, keep=keep)
    assert call.density == pytest.approx(keep, abs=0.02)


def test_one_decisive_key_is_found(path):
    tokens = 1024 if path.name == "interpreter" else 4096
    q, k, v = torch.zeros(1, 1, tokens, 64), 0.1 * torch.randn(1, 1, tokens, 64), torch.zeros(1, 1, tokens, 64)
    q[..., 0], k[..., 640:704, 0] = 8, -0.52
    k[..., 650, 0], v[..., 650, :] = 20, 1
    q, k, v = path.put(q, k, v)
    out, call = recorded(q, k, v)
    assert out.min() > 0.99 and call.density < 0.5
    assert recorded(q, k, v, preset="sla")[0].max() < 0.01


@pytest.mark.parametrize("preset", ["auto", "sla", "h3"])
def test_protected_tokens_are_exact_as_queries_and_as_keys(fast_path, preset):
    q, k, v = fast_path.put(*torch.randn(3, 1, 1, 1100, 64))
    spans, options = [(500, 540), (1090, 1100)], {"preset": preset, "keep": 0.1}
    out, call = recorded(q, k, v, protect=spans, **options)
    assert call.density < 0.75
    for start, end in spans:
        assert_close(out[:, :, start:end], attention(q, k, v)[:, :, start:end])
    # Two protected values that cancel in a mean would be invisible through a summary key.
    marked = torch.zeros_like(v)
    marked[:, :, 500], marked[:, :, 501] = 1, -1
    out = recorded(q, k, marked, protect=spans, **options)[0]
    assert (out.sign() == attention(q, k, marked).sign()).float().mean() > 0.99


def test_a_head_depends_on_nothing_outside_its_group(fast_path, monkeypatch):
    q, k, v = fast_path.put(*clustered(2, 4, 1500, 64, clusters=40, key_heads=2))
    out = recorded(q, k, v, enable_gqa=True, target_error=0.2)[0]
    assert torch.equal(out, recorded(q, k, v, enable_gqa=True, target_error=0.2)[0])
    assert torch.equal(out[1:, 2:], recorded(q[1:, 2:], k[1:, 1:], v[1:, 1:], enable_gqa=True, target_error=0.2)[0])
    monkeypatch.setattr(chunks, "_key_heads_at_once", lambda *_: 1)
    assert torch.equal(out, recorded(q, k, v, enable_gqa=True, target_error=0.2)[0])


def test_triton_planning_finds_as_much_as_its_twin(path):
    if path.kernels == "plain":
        pytest.skip("this is the twin")
    q, k, v = path.put(*clustered(1, 8 if path.device == "cuda" else 1, 1700, 64, clusters=30))
    got = error(recorded(q, k, v, keep=0.4)[0], attention(q, k, v))
    with dispatch.only("plain"):
        assert got < 2 * error(recorded(q, k, v, keep=0.4)[0], attention(q, k, v))


def test_int8_adds_little_to_the_approximation(path):
    q, k, v = path.put(*clustered(1, 1, 700, 128))
    assert 1e-4 < error(recorded(q, k, v, keep=0.5, precision="int8")[0], recorded(q, k, v, keep=0.5)[0]) < 0.02
