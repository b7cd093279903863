"""The default method: the kernels against their own pattern, then the pattern's quality."""

import pytest
import torch
from reference import (
    EPSILON,
    assert_close,
    attention,
    causal,
    clustered,
    error,
    gradients,
    head_errors,
    planned_attention,
    solved,
)

import sparse_compile as sc
from sparse_compile.kernels import ops
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime import chunks, dispatch
from sparse_compile.kernels.sdpa.decide import settings_text
from sparse_compile.kernels.spec.request import Hints


def recorded(*tensors, **options):
    with sc.record() as log:
        out = sc.attention(*tensors, min_tokens=0, **options)
    (call,) = log.calls
    assert call.sparse
    return out, call


@pytest.mark.parametrize(
    ("kind", "block_size", "dim"),
    [
        ("self", (128, 32), 128),
        ("padded", (128, 32), 64),
        ("causal", (128, 32), 64),
        ("cross", (128, 32), 40),
        ("self", (128, 128), 128),
        ("self", (64, 64), 64),
        ("cross", (128, 64), 128),
        ("causal", (64, 128), 128),
    ],
    ids=str,
)
def test_kernels_compute_the_plan_that_was_made_and_its_gradients(path, kind, block_size, dim):
    if path.name == "interpreter" and (kind, dim) not in (("padded", 64),):
        pytest.skip("too slow to interpret them all")
    tokens = 600 if path.name == "interpreter" else 2700 if path.device == "cuda" else 900
    key_heads = 2 if kind == "padded" and path.name != "interpreter" else 1
    q, k, v = path.put(
        *clustered(1, 2 * key_heads, tokens, dim, key_heads=key_heads, shuffle=kind != "causal", sharpness=1.5)
    )
    q, k = q + 0.7 * torch.randn_like(q), k + 0.7 * torch.randn_like(k)
    v = v + 2 * torch.randn_like(v)
    q = q[:, :, :333] if kind == "cross" else q
    padding = path.put(torch.rand(1, 1, 1, tokens) > 0.2) if kind == "padded" else None
    visible = causal(tokens, tokens, path.device) if kind == "causal" else padding
    options = {"is_causal": kind == "causal", "keep": 0.3, "block_size": block_size}
    plan, d_out = solved(q, k, v, padding, trains=True, **options)[1], torch.randn_like(q)
    assert (plan.problem.blocks == 3).any()
    assert plan.k_order is None or (plan.k_order.sort().values.diff() == 1).all()

    got = gradients(lambda *xs: sc.attention(*xs, padding, enable_gqa=True, min_tokens=0, **options), (q, k, v), d_out)
    want = gradients(lambda *xs: planned_attention(*xs, plan, visible), [x.double() for x in (q, k, v)], d_out)
    for ours, exact in zip(got, want):  # a summary's weight is stored in fp16
        assert_close(ours, exact, max(2e-3, EPSILON[q.dtype]))
    assert error(want[0], attention(q, k, v, visible)) > 0.015, "the summaries must matter here"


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


def test_one_decisive_key_is_found(fast_path):
    tokens = 4096
    q, k, v = torch.zeros(1, 1, tokens, 64), 0.1 * torch.randn(1, 1, tokens, 64), torch.zeros(1, 1, tokens, 64)
    q[..., 0], k[..., 640:704, 0] = 8, -0.52
    k[..., 650, 0], v[..., 650, :] = 20, 1
    q, k, v = fast_path.put(q, k, v)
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
    monkeypatch.setattr(chunks, "key_heads_at_once", lambda *_: 1)
    assert torch.equal(out, recorded(q, k, v, enable_gqa=True, target_error=0.2)[0])


def test_triton_planning_finds_as_much_as_its_twin(fast_path):
    if fast_path.kernels == "plain":
        pytest.skip("this is the twin")
    q, k, v = fast_path.put(*clustered(1, 8, 1700, 64, clusters=30))
    got = error(recorded(q, k, v, keep=0.4)[0], attention(q, k, v))
    with dispatch.only("plain"):
        assert got < 2 * error(recorded(q, k, v, keep=0.4)[0], attention(q, k, v))


def test_int8_adds_little_to_the_approximation(fast_path):
    q, k, v = fast_path.put(*clustered(1, 1, 700, 128))
    assert 1e-4 < error(recorded(q, k, v, keep=0.5, precision="int8")[0], recorded(q, k, v, keep=0.5)[0]) < 0.02


@pytest.mark.parametrize("queries", [1500, 700])
def test_a_target_s_plan_is_computed_and_carries_an_order_and_a_bit_for_each_block(fast_path, queries):
    q, k, v = fast_path.put(*clustered(1, 4, 1500, 64, key_heads=2, sharpness=2))
    q, padding = q[:, :, :queries], fast_path.put(torch.rand(1, 1, 1, 1500) > 0.2)
    out, plan = solved(q, k, v, padding, target_error=0.1)
    assert (plan.problem.blocks == 3).float().mean() > 0.2
    assert_close(out, planned_attention(q, k, v, plan, padding), max(2e-3, EPSILON[q.dtype]))
    orders, bits = 4 * 2 * (1500 if queries == 1500 else 1500 + queries), 4 * -(-queries // 128) * 6
    assert sum(x.untyped_storage().nbytes() for x in plan.carried if x is not None) == orders + bits + 2 * 128 * 4


def test_a_known_grid_brings_neighbours_together_in_a_head_that_looks_at_them(fast_path):
    """The first head attends by position, in more directions than an order looks at. The second attends by content."""
    places = torch.cartesian_prod(*map(torch.arange, (8, 16, 16))).float()
    q, k, v = clustered(1, 2, 50 + 2048, 64)
    q[0, 0, 50:] = k[0, 0, 50:] = 1.6 * (places @ torch.randn(3, 64) * 0.6 + 7 * torch.rand(64)).cos()
    spreads = []
    for hints in (Hints(), Hints((8, 16, 16), 50)):
        order = solved(*fast_path.put(q, k, v), hints=hints, keep=0.5, protect=[(0, 50)])[1].k_order[0].long().cpu()
        assert (order[:, :48] < 50).all()
        spreads.append(places[(order[:, 64:2080] - 50).clamp(min=0)].view(2, -1, 32, 3).var(2).sum(2).mean(1))
    assert spreads[1][0] < 0.75 * spreads[0][0] and spreads[1][1] > 4 * spreads[1][0]


@pytest.mark.parametrize("options", [{"keep": 0.4}, {"target_error": 0.2}], ids=str)
def test_there_is_one_forward_pass_with_and_without_gradients(fast_path, options):
    tensors = fast_path.put(*clustered(1, 1, 1100, 64, clusters=100, sharpness=2))
    settings, d_out = parse({"min_tokens": 0, **options}), fast_path.randn(1, 1, 1100, 64)

    def through(trains):
        text = settings_text(settings, trains)
        return gradients(lambda *xs: ops.attention(*xs, None, None, None, None, False, text)[0], tensors, d_out)

    got, want = through(False), through(True)
    assert error(got[0], attention(*tensors)) > 0.01
    assert all(map(torch.equal, got, want))


def test_only_auto_takes_narrow_blocks():
    with pytest.raises(ValueError, match=r"'block_size'.*'sla'"):
        parse({"preset": "sla", "block_size": (128, 32)})
    with pytest.raises(ValueError, match="'block_size'"):
        parse({"block_size": (64, 32)})
