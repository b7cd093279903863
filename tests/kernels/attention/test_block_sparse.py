"""Kernel error alone: a given pattern against fp64."""

import random

import pytest
import torch
from reference import (
    assert_as_accurate_as_sdpa,
    assert_close,
    attention,
    causal,
    error,
    gradients,
    listed_blocks,
    pairs_of,
    random_index,
)
from torch.nn.attention.flex_attention import create_block_mask

import sparse_compile as sc
from sparse_compile.kernels.runtime import dispatch


def problem(path, block_size, n_q=300, n_k=450, dim=64, heads=2, key_heads=1, batch=1, kept=2):
    q, k, v = path.randn(batch, heads, n_q, dim), *(path.randn(batch, key_heads, n_k, dim) for _ in "kv")
    rows, columns = -(-n_q // block_size[0]), -(-n_k // block_size[1])
    index = path.put(random_index(batch, heads, rows, columns, kept))
    return (q, k, v), index, pairs_of(listed_blocks(index, None, columns), block_size, n_q, n_k)


@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("block_size", [(64, 64), (64, 128), (128, 64), (128, 128)], ids=str)
def test_output_and_gradients(path, block_size, dim):
    n_q = 1000 if path.device == "cuda" else 300
    sizes = {} if path.name == "interpreter" else {"n_q": n_q, "n_k": 1500, "kept": 9, "batch": 2}
    tensors, index, mask = problem(path, block_size, dim=dim, **sizes)
    assert error(attention(*tensors, mask), attention(*tensors)) > 0.2
    assert_as_accurate_as_sdpa(
        lambda *xs: sc.block_sparse_attention(*xs, index, block_size=block_size),
        lambda *xs: attention(*xs, mask),
        tensors,
        mask,
    )


@pytest.mark.parametrize("seed", range(8))
def test_random_shapes_strides_and_patterns(path, seed):
    pick = random.Random(seed)
    torch.manual_seed(seed)
    block_size = pick.choice([64, 128]), pick.choice([64, 128])
    batch, key_heads, group = pick.randint(1, 2), pick.randint(1, 2), pick.randint(1, 2)
    n_q, n_k, dim = pick.randint(1, 280), pick.randint(1, 400), pick.choice([24, 64, 80])
    dtype = pick.choice([torch.float16, path.dtype]) if path.device == "cuda" else path.dtype

    def tensor(heads, tokens):
        layout = [*pick.sample(range(3), 3), 3]
        return torch.empty_permuted((batch, heads, tokens, dim), layout, dtype=dtype, device=path.device).normal_()

    tensors = tensor(key_heads * group, n_q), tensor(key_heads, n_k), tensor(key_heads, n_k)
    rows, columns = -(-n_q // block_size[0]), -(-n_k // block_size[1])
    index = path.put(torch.randint(-1, columns, (batch, key_heads * group, rows, 5)))
    counts = path.put(torch.randint(-1, 8, index.shape[:3]))
    lengths = path.put(torch.randint(0, 2 * block_size[1], (batch, columns)).clamp(max=block_size[1]))
    is_causal = pick.random() < 0.5
    key = torch.arange(n_k, device=path.device)
    mask = pairs_of(listed_blocks(index, counts, columns), block_size, n_q, n_k)
    mask &= (key % block_size[1] < lengths[:, key // block_size[1]])[:, None, None]
    mask &= causal(n_q, n_k, path.device) | (not is_causal)

    def ours(*xs, **more):
        return sc.block_sparse_attention(
            *xs, index, block_size=block_size, counts=counts, block_lengths=lengths, is_causal=is_causal, **more
        )

    d_out = torch.randn_like(tensors[0])
    for got, want in zip(gradients(ours, tensors, d_out), gradients(lambda *xs: attention(*xs, mask), tensors, d_out)):
        assert_close(got, want)
    want = attention(*tensors, mask, return_lse=True)[1]
    torch.testing.assert_close(ours(*tensors, return_lse=True)[1].double(), want, atol=1e-3, rtol=1e-4)


def test_log_sum_exp_merges_shards_with_gradients(path):
    q, k, v = (path.randn(1, 2, tokens, 64) for tokens in (100, 256, 256))
    q[..., 0], k[..., :128, 0], k[..., 128:, 0] = 8, 0, 5  # the second shard's logits are 5 higher
    index = path.put(torch.zeros(1, 2, 1, 1, dtype=torch.int32))

    def merged(q, k, v):
        parts = [sc.block_sparse_attention(q, *kv, index, return_lse=True) for kv in zip(k.chunk(2, 2), v.chunk(2, 2))]
        outs, lses = (torch.stack(xs) for xs in zip(*parts))
        return (lses.softmax(0)[..., None] * outs).sum(0).to(q.dtype)

    d_out = torch.randn_like(q)
    for got, want in zip(gradients(merged, (q, k, v), d_out), gradients(attention, (q, k, v), d_out)):
        assert_close(got, want)


@pytest.mark.parametrize(("block_size", "dim"), [((128, 128), 128), ((128, 64), 64), ((64, 64), 80)], ids=str)
def test_int8(path, block_size, dim):
    (q, k, v), index, mask = problem(path, block_size, dim=dim, kept=3)
    errors = []
    for offset in (0, 200):
        k[..., 3] += offset
        out, lse = sc.block_sparse_attention(q, k, v, index, block_size=block_size, precision="int8", return_lse=True)
        want, want_lse = attention(q, k, v, mask, return_lse=True)
        errors.append(error(out, want))
        assert (lse - want_lse).abs().max() < 0.05
    assert 0.005 < errors[0] < 0.02
    assert errors[1] < 1.1 * errors[0]


def test_int8_has_no_gradient():
    q = torch.randn(1, 1, 128, 64, requires_grad=True)
    out = sc.block_sparse_attention(q, q, q, torch.zeros(1, 1, 1, 1, dtype=torch.int32), precision="int8")
    with pytest.raises(RuntimeError, match="no gradient"):
        out.sum().backward()


def test_gradient_of_a_sum(path):
    tensors, index, mask = problem(path, (128, 128))
    ones = path.put(torch.ones(())).expand_as(tensors[0])
    got = gradients(lambda *xs: sc.block_sparse_attention(*xs, index), tensors, ones)
    for own, want in zip(got, gradients(lambda *xs: attention(*xs, mask), tensors, ones)):
        assert_close(own, want)


def test_dropped_blocks_are_never_read(path):
    (q, k, v), _, _ = problem(path, (128, 128))
    want = attention(q, k[:, :, 128:256], v[:, :, 128:256])
    for x in (k, v):
        x[:, :, :128] = x[:, :, 256:] = torch.nan
    assert_close(sc.block_sparse_attention(q, k, v, path.put(torch.ones(1, 1, 3, 1, dtype=torch.int64))), want)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"index": torch.zeros(1, 2, 2, 1, dtype=torch.int32)}, "index has shape"),
        ({"index": torch.zeros(1, 2, 1, 1, dtype=torch.int32)}, "needs 3"),
        ({"index": torch.zeros(1, 2, 3, 1)}, "index must hold integers"),
        ({"counts": torch.zeros(3, dtype=torch.int32)}, "counts has shape"),
        ({"block_lengths": torch.zeros(2, dtype=torch.int32)}, "block_lengths has shape"),
        ({"block_size": (32, 32)}, "block_size"),
        ({"precision": "fp8"}, "precision"),
        ({"key": torch.zeros(1, 2, 300, 32)}, "do not fit"),
        ({"value": torch.zeros(1, 2, 300, 64).half()}, "dtype"),
        ({"value": torch.zeros(1, 2, 300, 512)}, "head size"),
        (dict.fromkeys(("key", "value"), torch.zeros(64).expand(1, 2, 2**21 + 1, 64)), "at most"),
    ],
)
def test_bad_arguments(change, message):
    x = torch.zeros(1, 2, 300, 64)
    arguments = {"query": x, "key": x, "value": x, "index": torch.zeros(1, 2, 3, 1, dtype=torch.int32)}
    with pytest.raises(ValueError, match=message):
        sc.block_sparse_attention(**arguments | change)


def test_patterns_from_a_block_map_and_a_block_mask():
    q, k, v = torch.randn(3, 1, 2, 512, 32)
    blocks = torch.rand(1, 2, 8, 4) < 0.5
    got = sc.block_sparse_attention(q, k, v, **sc.to_pattern(blocks, (64, 128)))
    assert_close(got, attention(q, k, v, pairs_of(blocks, (64, 128), 512, 512)))

    def documents(b, h, i, j):
        return (i // 256 == j // 256) & (j <= i)

    pattern = sc.to_pattern(create_block_mask(documents, 1, 1, 512, 512, "cpu"))
    got = sc.block_sparse_attention(q, k, v, **pattern, is_causal=True)
    assert_close(got, attention(q, k, v, documents(0, 0, torch.arange(512)[:, None], torch.arange(512))))


def test_a_block_mask_with_larger_blocks_is_cut_to_ours():
    def documents(b, h, i, j):
        return i // 256 == j // 768

    q, k, v = torch.randn(1, 1, 512, 32), *torch.randn(2, 1, 1, 1536, 32)
    pattern = sc.to_pattern(create_block_mask(documents, 1, 1, 512, 1536, "cpu", BLOCK_SIZE=(256, 192)))
    assert pattern["block_size"] == (128, 64)
    want = attention(q, k, v, documents(0, 0, torch.arange(512)[:, None], torch.arange(1536)))
    assert_close(sc.block_sparse_attention(q, k, v, **pattern), want)


def test_compiles_whole():
    (q, k, v), index = torch.randn(3, 1, 2, 256, 32), random_index(1, 2, 2, 2, 1)

    def function(*xs):
        return sc.block_sparse_attention(*xs, index, block_lengths=torch.tensor([100, 128]))

    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    for got, want in zip(gradients(compiled, (q, k, v), q), gradients(function, (q, k, v), q)):
        assert_close(got, want)


@pytest.mark.parametrize("block_size", [(64, 64), (128, 64), (128, 128)], ids=str)
def test_logits_far_above_the_first_blocks(path, block_size):
    q, k, v = (path.randn(1, 2, 384, 128) for _ in "qkv")
    if path.name == "interpreter":  # fp16 never freezes its maximum, and fp32 does as bf16 does
        q, k, v = q.float(), k.float(), v.float()
    q[..., 0], k[..., 0] = 0, 0
    q[0, 1, 100:200, 0], k[0, 1, 300, 0] = torch.linspace(0, 60, 100), 60  # up to 318 over the rest
    index = path.put(torch.arange(384 // block_size[1]).expand(1, 1, 384 // block_size[0], -1))
    out, lse = sc.block_sparse_attention(q, k, v, index, block_size=block_size, return_lse=True)
    want, want_lse = attention(q, k, v, return_lse=True)
    assert_close(out, want)
    assert_close(lse, want_lse)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", [64, 128])
@pytest.mark.parametrize("block_size", [(64, 64), (64, 128), (128, 64), (128, 128)], ids=str)
def test_a_full_card_gives_the_same_result_every_time(block_size, dim):
    """A race needs many waves of programs to show. Some rows and columns are empty, which a loader runs ahead on."""
    *tensors, d_out = torch.randn(4, 1, 16, 16384, dim, dtype=torch.bfloat16, device="cuda")
    index = random_index(1, 16, 16384 // block_size[0], 12288 // block_size[1], 20).cuda()
    options = {"block_size": block_size, "counts": torch.randint(-5, 21, index.shape[:3], device="cuda")}

    def run(**more):
        return gradients(lambda *xs: sc.block_sparse_attention(*xs, index, **options, **more), tensors, d_out)

    first = run(deterministic=True)
    assert all(torch.equal(a, b) for _ in range(5) for a, b in zip(first, run(deterministic=True)))
    for out, dq, dk, dv in (run() for _ in range(5)):
        assert all(map(torch.equal, (out, dk, dv), (first[0], *first[2:])))
        assert (dq - first[1]).abs().max() <= 2**-7 * dq.abs().max()  # atomic sums may round the other way
    with dispatch.only("portable"):
        assert all((a - b).abs().max() < 0.03 * b.abs().max() for a, b in zip(first, run()))


@pytest.mark.gpu
def test_torchs_switch_makes_the_gradients_repeat(request):
    *tensors, d_out = torch.randn(4, 1, 16, 16384, 128, dtype=torch.bfloat16, device="cuda")
    index = random_index(1, 16, 128, 128, 20).cuda()
    want = gradients(lambda *xs: sc.block_sparse_attention(*xs, index, deterministic=True), tensors, d_out)
    request.addfinalizer(lambda: torch.use_deterministic_algorithms(False))
    torch.use_deterministic_algorithms(True)
    assert all(map(torch.equal, gradients(lambda *xs: sc.block_sparse_attention(*xs, index), tensors, d_out), want))
