"""Inputs that break attention libraries. With every block kept, the right result is SDPA's."""

import random

import pytest
import torch
import torch.nn.functional as F
from reference import assert_close, attention, clustered, gradients, random_index

import sparse_compile as sc

EXACT, SPARSE = {"keep": 1.0, "min_tokens": 0}, {"keep": 0.4, "min_tokens": 0}
METHODS = pytest.mark.parametrize(
    "options", [EXACT, {"min_tokens": 0}, {**SPARSE, "preset": "sla"}], ids=["exact", "auto", "sla"]
)


def full(path, fill, *shape):
    return path.put(torch.full(shape, float(fill)))


@METHODS
@pytest.mark.parametrize("tokens", [1, 63, 65, 129, 4097])
def test_padding_takes_no_weight(path, tokens, options):
    if path.name == "interpreter" and tokens > 129:
        pytest.skip("too slow to interpret")
    q, k, v = (full(path, fill, 1, 1, tokens, 64) for fill in (2, -2, 1))
    assert_close(sc.attention(q, k, v, **options), v)


@METHODS
def test_memory_past_the_end_is_not_read(path, options):
    buffer = full(path, torch.nan, 3, 1, 2, 300, 96)
    q, k, v = buffer[:, :, :, :129, :72].normal_().requires_grad_()
    out = sc.attention(q, k, v, **options)
    assert all(x.isfinite().all() for x in (out, *torch.autograd.grad(out.sum(), (q, k, v))))


@METHODS
@pytest.mark.parametrize("layout", ["mixed", "expanded", "offset", "fused"])
def test_strides(path, layout, options):
    n = 260
    if layout == "mixed":
        q, k, v = path.randn(2, 1, n, 64), path.randn(1, 1, n, 64).expand(2, -1, -1, -1), path.randn(2, 1, 64, n).mT
    elif layout == "expanded":
        q, k, v = path.randn(2, 2, n, 64), *(path.randn(1, 1, n, 64).expand(2, 2, -1, -1) for _ in "kv")
    elif layout == "offset":
        q, k, v = (path.randn(n * 64 + 1)[1:].view(1, 1, n, 64) for _ in "qkv")
    else:
        q, k, v = path.randn(1, n, 3, 2, 64).permute(2, 0, 3, 1, 4)
    copies = [x.clone(memory_format=torch.contiguous_format) for x in (q, k, v)]
    assert_close(sc.attention(q, k, v, **options), sc.attention(*copies, **options))


@pytest.mark.parametrize("seed", range(24))
def test_any_order_of_dimensions_in_memory(fast_path, seed):
    """Lengths that fill their blocks need no padded copy, so the strides reach the kernels as they are."""
    pick = random.Random(seed)

    def shuffled(*shape):
        order = pick.sample(range(4), 4)
        return fast_path.randn(*(shape[i] for i in order)).permute([order.index(i) for i in range(4)])

    n_q, n_k = pick.choices([64, 128, 256, 300], k=2)
    tensors, d_out = [shuffled(2, 2, n, 64) for n in (n_q, n_k, n_k)], shuffled(2, 2, n_q, 64)
    options = EXACT | {"preset": pick.choice(["auto", "sla", "h3"])}
    got = gradients(lambda *xs: sc.attention(*xs, **options), tensors, d_out)
    for own, want in zip(got, gradients(attention, tensors, d_out)):
        assert_close(own, want)


@pytest.mark.parametrize("options", [EXACT, {"min_tokens": 0}], ids=["exact", "auto"])
def test_offsets_past_32_bits(fast_path, options):
    storage = torch.empty(2100, 2**20, dtype=torch.bfloat16, device=fast_path.device)  # only touched pages are real
    q, k, v = storage[:, :192].normal_().view(1, 1, 2100, 3, 64).unbind(3)
    assert_close(sc.attention(q, k, v, **options)[:, :, -64:], attention(q[:, :, -64:], k, v))


@pytest.mark.parametrize("options", [{"min_tokens": 0}, {**SPARSE, "preset": "sla"}], ids=["auto", "sla"])
def test_more_heads_than_a_grid_axis_holds(fast_path, options):
    if fast_path.device == "cpu":
        pytest.skip("only a GPU has a grid")
    x = torch.randn(4096, 16, 64, 32, dtype=torch.bfloat16, device=fast_path.device)
    out = sc.attention(x, x, x, **options)
    for part in (slice(0, 3), slice(-3, None)):
        assert_close(out[part], attention(x[part], x[part], x[part]))


@pytest.mark.parametrize("shape", [(0, 2, 200, 64), (1, 2, 0, 64)])
def test_empty_input(device, shape):
    x = device.randn(*shape).requires_grad_()
    index = torch.zeros(*shape[:2], -(-shape[2] // 128), 1, dtype=torch.int32, device=x.device)
    out = sc.block_sparse_attention(x, x, x, index)
    assert out.shape == torch.autograd.grad(out.sum(), x)[0].shape == shape
    if device.device == "cpu":
        assert sc.attention(x, x, x, **EXACT).shape == shape


@METHODS
def test_each_sample_is_as_if_alone(path, options):
    q, k, v = path.put(*clustered(2, 1, 520, 64))
    mask = path.put(torch.arange(520) < torch.tensor([520, 300]).view(2, 1, 1, 1))
    v[1, :, 300:] = 1e4
    out = sc.attention(q, k, v, mask, **options)
    assert out.abs().max() < 10
    assert_close(out[1:], sc.attention(q[1:], k[1:], v[1:], mask[1:], **options))


@pytest.mark.parametrize("options", [EXACT, {"min_tokens": 0}], ids=["exact", "auto"])
def test_causal_is_aligned_top_left(path, options):
    v = path.put(torch.arange(1024.0)[:, None].repeat(1, 1, 1, 64))
    out = sc.attention(full(path, 0, 1, 1, 256, 64), path.randn(1, 1, 1024, 64), v, is_causal=True, **options)
    assert_close(out, v[:, :, :256] / 2)


@METHODS
def test_grouped_heads(path, options):
    v = path.put(torch.arange(2.0).view(1, 2, 1, 1).repeat(1, 1, 140, 64))
    out = sc.attention(path.randn(1, 8, 140, 64), path.randn(1, 2, 140, 64), v, enable_gqa=True, **options)
    assert_close(out, v.repeat_interleave(4, 1))


@pytest.mark.parametrize(("dim", "value_dim"), [*((d, d) for d in (20, 40, 72, 80, 96, 160, 256, 512)), (192, 128)])
def test_head_sizes(fast_path, dim, value_dim):
    q, k, v = (fast_path.randn(1, 1, 200, size).requires_grad_() for size in (dim, dim, value_dim))
    with sc.record() as log:
        out = sc.attention(q, k, v, min_tokens=0, target_error=1e-4)
    assert log.calls[0].sparse if dim <= 256 else "head size" in log.calls[0].reason
    want = attention(q, k, v)
    assert_close(out, want)
    for got, exact in zip(*(torch.autograd.grad(x, (q, k, v), v.detach().to(x)) for x in (out, want))):
        assert_close(got, exact)


@pytest.mark.parametrize(
    ("query", "key", "mask"),
    [((), (), ()), ((3,), (3,), (3,)), ((2, 3, 2), (2, 3, 2), (2, 1, 1)), ((2, 4), (1, 1), ()), ((1, 1), (2, 3), (3,))],
)
def test_batch_dimensions_broadcast_as_in_sdpa(device, query, key, mask):
    q, k, v = device.randn(*query, 150, 64), *(device.randn(*key, 150, 64) for _ in "kv")
    mask = device.put(torch.rand(*mask, 1, 150) < 0.8)
    with sc.record() as log:
        assert_close(sc.attention(q, k, v, mask, **EXACT), F.scaled_dot_product_attention(q, k, v, mask))
    assert log.calls[0].sparse


@pytest.mark.parametrize("precision", [None, "int8"])
@pytest.mark.parametrize(("qk", "v", "dtype"), [(0, 2000, torch.half), (30, 1, torch.half), (0, 1e5, torch.bfloat16)])
def test_range(fast_path, qk, v, dtype, precision):
    q, v = (torch.full((1, 1, 400, 64), fill, dtype=dtype, device=fast_path.device) for fill in (qk, v))
    with sc.record() as log:
        assert_close(sc.attention(q, q, v, min_tokens=0, precision=precision), v)
    assert log.calls[0].density < 1


@METHODS
def test_zeros_and_ties(path, options):
    zeros, v = full(path, 0, 1, 1, 600, 64), path.randn(1, 1, 600, 64)
    v[..., 5] = 0
    out = sc.attention(zeros, zeros, v, **options)
    assert out.isfinite().all() and torch.equal(out, sc.attention(zeros, zeros, v, **options))


@pytest.mark.parametrize("options", [{"min_tokens": 0}, {**SPARSE, "precision": "int8"}], ids=["auto", "int8"])
@pytest.mark.parametrize("where", range(3))
def test_a_nan_shows_in_its_own_head_only(path, where, options):
    tensors = path.put(*clustered(1, 2, 1500, 64))
    clean = sc.attention(*tensors, **options)
    tensors[where][0, 1, 250, 7] = torch.nan
    out = sc.attention(*tensors, **options)
    assert torch.equal(out[:, 0], clean[:, 0])
    assert torch.equal(out[:, 1].isnan(), attention(*tensors)[:, 1].isnan())


@METHODS
def test_one_tensor_as_all_three_is_left_unchanged(path, options):
    x = path.randn(1, 1, 300, 64)
    copy = x.clone()
    assert torch.equal(sc.attention(x, x, x, **options), sc.attention(copy, copy.clone(), copy.clone(), **options))
    assert torch.equal(x, copy)


@pytest.mark.parametrize("scale", [1.0, 0.0, -0.1])
def test_scale(path, scale):
    q, k, v = ((path.randn(1, 1, 200, 64) / 2).requires_grad_() for _ in "qkv")
    out = sc.attention(q, k, v, None, 0.0, True, scale, **EXACT)
    want = attention(q, k, v, torch.ones(200, 200, dtype=torch.bool, device=q.device).tril(), scale)
    assert_close(out, want)
    for got, exact in zip(*(torch.autograd.grad(x, (q, k, v), v.detach().to(x)) for x in (out, want))):
        assert_close(got, exact)


def test_autocast(device):
    q, k, v = (x.to(device.device) for x in clustered(1, 2, 600, 64))
    options = {**SPARSE, "preset": "sla"}
    with torch.autocast(device.device, torch.bfloat16):
        out = sc.attention(q, k, v.bfloat16(), **options)
    assert torch.equal(out, sc.attention(q.bfloat16(), k.bfloat16(), v.bfloat16(), **options))


@pytest.mark.parametrize("preset", ["auto", "sla", "h3"])
def test_a_tiny_budget_keeps_a_block(path, preset):
    q, k = path.randn(2, 1, 1, 500, 64)
    ones = torch.ones_like(q)
    assert_close(sc.attention(q, k, ones, preset=preset, keep=0.1, min_tokens=0), ones)


@pytest.mark.parametrize(
    ("shapes", "arguments", "reason"),
    [
        ([(32, 12, 197, 64)] * 2, {}, "short"),
        ([(1, 2, 1, 64), (1, 2, 20000, 64)], {}, "decoding"),
        ([(1, 2, 300, 64)] * 2, {"dropout_p": 0.5, "min_tokens": 0}, "dropout"),
        ([(1, 1, 2, 8), (1, 1, 2**21 + 1, 8)], {"min_tokens": 0}, "more than"),
    ],
)
def test_left_to_sdpa_with_the_reason(device, shapes, arguments, reason):
    q, k = (device.randn(*shape) for shape in shapes)
    torch.manual_seed(1)
    with sc.record() as log:
        out = sc.attention(q, k, k, **arguments)
    torch.manual_seed(1)
    assert torch.equal(out, F.scaled_dot_product_attention(q, k, k, dropout_p=arguments.get("dropout_p", 0)))
    assert not log.calls[0].sparse and reason in log.calls[0].reason


@pytest.mark.parametrize(
    ("key", "mask"),
    [
        (torch.zeros(1, 2, 200, 64), None),
        (torch.zeros(1, 4, 200, 32), None),
        (torch.zeros(1, 4, 200, 64).half(), None),
        (torch.zeros(1, 4, 200, 64), torch.zeros(200, 200, dtype=torch.int64)),
        (torch.zeros(1, 4, 200, 64), torch.zeros(200, 199)),
    ],
)
def test_what_sdpa_refuses_is_refused_with_its_error(key, mask):
    q = torch.zeros(1, 4, 200, 64)
    with pytest.raises(RuntimeError) as expected:
        F.scaled_dot_product_attention(q, key, key, mask)
    with pytest.raises(RuntimeError) as found:
        sc.attention(q, key, key, mask, **EXACT)
    assert str(found.value) == str(expected.value)


def test_bad_indices_are_ignored(path):
    q, k, v = (path.randn(1, 1, 384, 64) for _ in "qkv")
    good = random_index(1, 1, 3, 3, 2).long()
    bad = torch.cat([good, good, torch.tensor([-1, 3, 2**31, -(2**40)]).expand(1, 1, 3, -1)], 3)
    assert torch.equal(*(sc.block_sparse_attention(q, k, v, path.put(index)) for index in (good, bad)))


@pytest.mark.parametrize("default", [torch.bfloat16, torch.float64], ids=str)
@pytest.mark.parametrize("options", [{}, {"preset": "h3"}, {"preset": "veda", "grid": (5, 13, 17)}], ids=str)
def test_the_default_dtype_changes_nothing(fast_path, options, default):
    tensors = fast_path.put(*clustered(1, 1, 1105, 64))
    want = sc.attention(*tensors, min_tokens=0, **options)
    torch.set_default_dtype(default)
    try:
        with sc.record():
            got = sc.attention(*tensors, min_tokens=0, **options)
    finally:
        torch.set_default_dtype(torch.float32)
    assert torch.equal(got, want)
