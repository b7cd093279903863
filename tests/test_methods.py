"""Each published method against its mathematics, stated here with loops and whole matrices."""

import itertools
import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import rewriting_backend, run_rewritten, sparse
from reference import assert_close, attention, error, gradients, pairs_of

import sparse_compile as sc


def blocks_of(tokens, size):
    return [list(range(start, min(start + size, tokens))) for start in range(0, tokens, size)]


def tiles_of(start, grid, tile, frames_last=False):
    found = {}
    for token, position in enumerate(itertools.product(*map(range, grid)), start):
        found.setdefault(tuple(p // t for p, t in zip(position, tile)), []).append(token)
    return [found[key] for key in sorted(found, key=lambda place: place[1:] + place[:1] if frames_last else place)]


def means(x, groups):
    return torch.stack([x[..., group, :].double().mean(-2) for group in groups], -2)


def top(scores, count):
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, scores.topk(count).indices, True)


def membership(groups, tokens, device):
    """Each token's group, or one past the last."""
    member = torch.full((tokens,), len(groups))
    for number, group in enumerate(groups):
        member[group] = number
    return member.to(device)


def tile_mask(kept, tiles, tokens):
    member = membership(tiles, tokens, kept.device)
    return F.pad(kept, (0, 1, 0, 1), value=True)[..., member[:, None], member]


def sla_scores(q, k, block_size):
    k = k.double().repeat_interleave(q.shape[1] // k.shape[1], 1)
    rows, columns = blocks_of(q.shape[2], block_size[0]), blocks_of(k.shape[2], block_size[1])
    return means(q, rows) @ means(k - k.mean(2, keepdim=True), columns).mT


@pytest.mark.parametrize("feature_map", ["softmax", "elu", "relu"])
def test_sla_module(fast_path, feature_map):
    tensors = [fast_path.randn(2, 2, 700, 64) for _ in "qkv"]
    module = sc.nn.SparseLinearAttention(64, feature_map, keep=0.3).to(fast_path.device)
    mask = pairs_of(top(sla_scores(*tensors[:2], (128, 64)), 3), (128, 64), 700, 700)
    assert_close(module(*tensors), attention(*tensors, mask))

    model = torch.nn.ModuleDict({"attn_op": torch.nn.ModuleDict({"local_attn": module})})
    weight, bias = (torch.randn(shape, device=fast_path.device) for shape in ((64, 64), (64,)))
    model.load_state_dict({"attn_op.local_attn.proj_l.weight": weight, "attn_op.local_attn.proj_l.bias": bias / 10})
    f = {"softmax": lambda x: x.softmax(-1), "elu": lambda x: F.elu(x) + 1, "relu": F.relu}[feature_map]

    def exact(q, k, v, weight=weight):
        weights = f(q.double()) @ f(k.double()).mT
        linear = weights @ v.double() / (1e-5 + weights.sum(-1, keepdim=True))
        return attention(q, k, v, mask) + linear @ weight.double().T + bias / 10

    for got, want in zip(gradients(module, tensors, tensors[0]), gradients(exact, tensors, tensors[0])):
        assert_close(got, want)
    module(*tensors).backward(tensors[0])
    assert_close(module.proj_l.weight.grad, gradients(lambda w: exact(*tensors, w), [weight], tensors[0])[1], 1e-3)


def test_h3_spans_quotas_and_history(fast_path):
    options = {"keep": 0.4, "protect": [(0, 70)], "references": [(100, 640)], "ref_keep": 0.3, "sticky_from": 700}
    q, k, v = fast_path.randn(1, 4, 2048, 64), fast_path.randn(1, 2, 2048, 64), fast_path.randn(1, 2, 2048, 64)
    history, bonus, changed = None, 0, False

    def select(scores):
        kept = torch.zeros_like(scores, dtype=torch.bool)
        kept[..., :2], kept[..., 2:10] = True, top(scores[..., 2:10], math.ceil(0.3 * 8))
        chosen = top(scores.masked_fill(kept, -math.inf), math.floor(0.4 * 32))
        kept[:, :, :2] = True
        return kept | chosen, top(-scores.masked_fill(~chosen, math.inf), 8)

    for _ in range(3):
        scores = sla_scores(q, k, (64, 64))
        kept, weakest = select(scores + bonus * 0.05 * scores.abs().amax(-1, keepdim=True))
        changed |= not torch.equal(kept, select(scores)[0])
        out, history = sc.h3_attention(q, k, v, history, **options)
        assert_close(out, attention(q, k, v, pairs_of(kept, (64, 64), 2048, 2048)))
        bonus = weakest & (torch.arange(32, device=q.device)[:, None] >= 11)
        q = q + 0.2 * torch.randn_like(q)
    assert changed
    preset = sc.attention(q, k, v, enable_gqa=True, preset="h3", min_tokens=0, **options)
    assert_close(preset, sc.h3_attention(q, k, v, **options)[0])
    with pytest.raises(ValueError, match="history"):
        sc.h3_attention(q[:, :, :1000], k, v, history)


@pytest.mark.parametrize("grid", [(4, 8, 12), (5, 9, 11), (1, 3, 70)], ids=str)
def test_vsa_module(fast_path, grid):
    tokens, cubes = math.prod(grid), tiles_of(0, grid, (4, 4, 4))
    tensors = [*(fast_path.randn(2, 2, tokens, 64) for _ in "qkv"), fast_path.randn(2, tokens, 128)]
    module = sc.nn.VideoSparseAttention(128, 2, keep=0.3).to(fast_path.device, fast_path.dtype)
    torch.nn.init.normal_(module.to_gate_compress.weight, std=0.1)

    def exact(q, k, v, hidden):
        weights = (means(q, cubes) @ means(k, cubes).mT / 8).softmax(-1)
        fine = attention(q, k, v, tile_mask(top(weights, math.ceil(0.3 * len(cubes))), cubes, tokens))
        gate = (hidden.double() @ module.to_gate_compress.weight.double().T).view(2, tokens, 2, 64).transpose(1, 2)
        return fine + gate * (weights @ means(v, cubes))[:, :, membership(cubes, tokens, q.device)]

    ours = gradients(lambda *xs: module(*xs, grid), tensors, tensors[0])
    for got, want in zip(ours, gradients(exact, tensors, tensors[0])):
        assert_close(got, want)
    assert_close(module(*tensors[:3], None, grid), exact(*tensors[:3], tensors[3] * 0))


@pytest.mark.parametrize("own_scores", [False, True])
def test_veda(fast_path, own_scores):
    spans, tokens = [(30, (1, 16, 30), (1, 8, 16)), (530, (5, 8, 14), (4, 4, 8))], 1100
    tiles = [tile for span in spans for tile in tiles_of(*span, frames_last=True)]
    q, k, v = (fast_path.randn(2, 2, tokens, 64) for _ in "qkv")
    if own_scores:
        scores = torch.randn(2, 2, 12, 12, device=q.device)
    else:
        variances = means(k.double() ** 2, tiles) - means(k, tiles) ** 2
        scores = means(q, tiles) @ means(k, tiles).mT / 8 + means(q.double() ** 2, tiles) @ variances.mT / 128
        scores += torch.tensor([math.log(len(tile)) for tile in tiles], device=q.device)
    kept = torch.eye(12, dtype=torch.bool, device=q.device).repeat(2, 2, 1, 1)
    # 480 and 560 tokens would fill 4 and 5 tiles, and lie in 4 and 8.
    budgets = (slice(0, 4), 0.375 * 4**2 / 4), (slice(4, 12), 0.75 * 5**2 / 8)
    for row, (columns, budget) in itertools.product(range(12), budgets):
        count = math.floor((row + 1) * budget) - math.floor(row * budget)
        kept[:, :, row, columns] |= top(scores.masked_fill(kept, math.inf)[:, :, row, columns], count)
    want = attention(q, k, v, tile_mask(kept, tiles, tokens))

    options = {"spans": spans, "keep": 0.75, "ref_keep": 0.375}
    assert_close(sc.veda_attention(q, k, v, scores if own_scores else None, **options), want)
    if not own_scores:
        assert_close(sc.attention(q, k, v, preset="veda", min_tokens=0, **options), want)
        rounded = sc.attention(q, k, v, preset="veda", min_tokens=0, precision="int8", **options)
        assert 0.004 < error(rounded, want) < 0.02


def test_vedas_budget_is_at_least_one_tile_and_leaves_out_padding():
    def tiles_kept(mask=None, **options):
        x = torch.randn(1, 1, 1280, 8)
        with sc.record() as log:
            sc.attention(x, x, x, mask, preset="veda", min_tokens=0, **options)
        return log.calls[0].density

    spans = [(0, (1, 16, 16), (1, 8, 16)), (256, (1, 64, 16), (1, 8, 16))]
    assert tiles_kept(spans=spans, keep=0.01) == pytest.approx(2 / 10)  # one reference tile and one target tile
    assert tiles_kept(grid=(1, 80, 16), keep=0.23) == pytest.approx(0.23)  # 2.3 tiles a row, to the last tile
    half_of_each_tile = torch.arange(1280)[None] % 128 < 64
    assert tiles_kept(half_of_each_tile, grid=(1, 80, 16), keep=0.8) == pytest.approx(0.8 * 5**2 / 10 / 10)


@pytest.mark.parametrize("compiled", [False, True])
def test_a_trained_selection_holds_in_dense_steps(device, compiled):
    (q, k, v), grid = (device.randn(1, 2, 512, 64) for _ in "qkv"), (4, 8, 16)
    sla, vsa = sc.nn.SparseLinearAttention(64).to(q.device), sc.nn.VideoSparseAttention(128, 2)

    def run():
        return (
            sla(q, k, v),
            vsa(q, k, v, None, grid),
            sc.h3_attention(q, k, v)[0],
            sc.veda_attention(q, k, v, grid=grid),
        )

    wanted = run()
    with sc.Steps(4).step(0):
        found = torch.compile(run, backend=rewriting_backend([]), fullgraph=True)() if compiled else run()
    for got, want in zip(found, wanted, strict=True):
        assert torch.equal(got, want) and error(got, attention(q, k, v)) > 0.5


@pytest.mark.parametrize(("keep", "cubes"), [(0.3, 7), (0.15, 4), (0.05, 2), (0.2, 4), (0.1, 2), (1.0, 20)])
def test_vsa_keeps_as_many_of_20_cubes_as_fastvideo(keep, cubes):
    x = torch.randn(1, 1, 20 * 64, 16)
    with sc.record() as log:
        sc.attention(x, x, x, preset="vsa", grid=(4, 16, 20), keep=keep, min_tokens=0)
    assert log.calls[0].density == pytest.approx(cubes / 20)


def test_the_pass_leaves_vsas_coarse_branch_whole():
    x, hidden, layer = torch.randn(1, 1, 66 * 64, 8), torch.randn(1, 66 * 64, 8), sc.nn.VideoSparseAttention(8, 1)
    torch.nn.init.ones_(layer.to_gate_compress.bias)
    got, sites, _ = run_rewritten(layer, x, x, x, hidden, (4, 24, 44), preset="sla", min_tokens=0)
    assert len(sites) == 1 and torch.equal(got, layer(x, x, x, hidden, (4, 24, 44)))


def every_argument(x, real, whole):
    """Each function and layer, with its numbers made by `real` and `whole`."""
    keep, scale, grid, size = real(0.5), real(0.25), (whole(4), whole(8), whole(8)), (whole(64), whole(64))
    spans, no_dropout, shortest, count = [(whole(0), whole(9))], real(0), whole(0), whole(5)
    sla = sc.nn.SparseLinearAttention(whole(8), keep=keep, block_size=size)
    vsa, blocks = sc.nn.VideoSparseAttention(whole(8), whole(1), keep=keep), torch.eye(4, dtype=torch.bool)
    options = {"preset": "sla", "keep": keep, "min_tokens": shortest, "protect": spans}
    return lambda: [
        sc.attention(x, x, x, None, no_dropout, scale=scale, **options),
        sc.block_sparse_attention(x, x, x, **sc.to_pattern(blocks, size), scale=scale),
        sc.h3_attention(x, x, x, scale=scale, keep=keep, sticky_from=count)[0],
        sc.veda_attention(x, x, x, scale=scale, keep=keep, grid=grid),
        sla(x, x, x),
        vsa(x, x, x, x[0], grid),
        sc.sparsevlm.scores(x[0], x[0], scale=scale),
        sc.sparsevlm.prune(x[0, 0], x[0, 0, :3], count, recycle=False).tokens,
    ]


@pytest.mark.parametrize(
    ("real", "whole", "compiled"), [(np.float32, np.int32, False), (np.float64, np.int64, True)], ids=["eager", "graph"]
)
def test_numpy_numbers(real, whole, compiled):
    x = torch.randn(1, 1, 256, 8)
    run = every_argument(x, real, whole)
    run = torch.compile(run, backend=rewriting_backend([]), fullgraph=True) if compiled else run
    for got, want in zip(run(), every_argument(x, float, int)(), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize("real", [np.float64, np.float32])
def test_a_compiled_function_follows_a_numpy_number_that_changes(real):
    def attend(x, scale, grid):
        return sc.attention(x, x, x, scale=scale, keep=scale, grid=grid, preset="vsa", min_tokens=0)

    x, compiled = torch.randn(1, 1, 256, 8), torch.compile(attend, backend=rewriting_backend([]))
    for scale, grid in ((0.25, (4, 8, 8)), (0.5, (4, 4, 16))):
        assert_close(compiled(x, real(scale), np.array(grid)), attend(x, scale, grid))


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize(
    ("call", "sizes"),
    [
        (lambda x: listed(x, torch.ones(4, 8, dtype=torch.bool)), r"\(4, 8\).* 512 keys.*\(4, 4\)"),
        (lambda x: listed(x, torch.ones(4, 2, dtype=torch.bool)), r"\(4, 2\).* 512 keys.*\(4, 4\)"),
        (lambda x: listed(x, torch.ones(8, 4, dtype=torch.bool)), r"\(8, 4\).* 512 queries.*\(4, 4\)"),
        (lambda x: sc.attention(x, x, x, preset="vsa", grid=(2, 32, 32), min_tokens=0), "2048.* 512 queries"),
        (lambda x: sc.attention(x, x, x, preset="veda", grid=(2, 16, 16), grid_start=7, min_tokens=0), "519.* 512"),
        (lambda x: sc.veda_attention(x, x, x, spans=[(0, (1, 32, 32), (1, 8, 16))]), "1024.* 512 queries"),
        (lambda x: VSA(x, x, x, None, (2, 8, 16)), "256 tokens.* 512"),
    ],
)
def test_a_map_or_a_grid_that_does_not_fit_gives_both_sizes(call, sizes, compiled):
    with pytest.raises((ValueError, RuntimeError) if compiled else ValueError, match=sizes):  # Dynamo wraps some
        (torch.compile(call, backend=rewriting_backend([])) if compiled else call)(torch.zeros(1, 1, 512, 8))


VSA = sc.nn.VideoSparseAttention(8, 1)


def listed(x, blocks):
    return sc.block_sparse_attention(x, x, x, **sc.to_pattern(blocks))


def test_cross_attention_may_share_the_options_of_a_grid():
    video, text = torch.randn(1, 1, 256, 8), torch.randn(1, 1, 20, 8)
    out = sc.attention(video, text, text, preset="vsa", grid=(4, 8, 8), min_tokens=0)
    assert_close(out, attention(video, text, text))


@pytest.mark.parametrize("preset", ["vsa", "veda"])
def test_tiled_presets_take_padding_and_tokens_outside_the_grid(path, preset, monkeypatch):
    monkeypatch.delattr(F, "scaled_dot_product_attention")  # which would give the same result
    heads = 1 if path.name == "interpreter" else 2
    tensors, real = [path.randn(1, heads, 150, 64) for _ in "qkv"], path.put(torch.rand(1, 150) < 0.8)
    options = {"preset": preset, "grid": (3, 4, 10), "grid_start": 20, "min_tokens": 0, "keep": 1.0}
    got = gradients(lambda *xs: sc.attention(*xs, real, **options), tensors, tensors[0])
    for own, want in zip(got, gradients(lambda *xs: attention(*xs, real), tensors, tensors[0])):
        assert_close(own, want)


def test_a_preset_without_its_grid_says_so():
    x = torch.zeros(1, 1, 100, 8)
    with pytest.raises(ValueError, match="'grid'"):
        sc.attention(x, x, x, preset="vsa", min_tokens=0)
    with pytest.raises(ValueError, match="'grid'"):
        sc.veda_attention(x, x, x, grid=(5, 5, 5))


@pytest.mark.parametrize("preset", ["sla", "h3", "vsa", "veda"])
def test_presets_through_the_backend(device, preset):
    tensors = [device.randn(1, 2, 1024, 64) for _ in "qkv"]
    options = {"preset": preset, "keep": 0.25, **({"grid": (4, 16, 16)} if preset[0] == "v" else {})}
    with sc.record() as log:
        out = sparse(lambda *xs: F.scaled_dot_product_attention(*xs), **options)(*tensors)
    assert log.calls[0].density == 0.25
    assert torch.equal(out, sc.attention(*tensors, min_tokens=0, **options))


def test_the_modules_compile_whole_and_take_grouped_heads():
    q, k, hidden = torch.randn(1, 315, 4, 16).transpose(1, 2), torch.randn(1, 2, 315, 16), torch.randn(1, 315, 64)
    for module, more in (
        (sc.nn.SparseLinearAttention(16), ()),
        (sc.nn.VideoSparseAttention(64, 4), (hidden, (5, 7, 9))),
    ):
        for parameter in module.parameters():
            torch.nn.init.normal_(parameter)
        compiled = torch.compile(module, backend="aot_eager", fullgraph=True)
        assert_close(compiled(q, k, k, *more), module(q, *[k.repeat_interleave(2, 1)] * 2, *more))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: sc.h3_attention(x, x, x, preset="sla"), "'preset'"),
        (lambda x: sc.h3_attention(x, x, x, torch.zeros(1, 1, 2, 8)), "integers"),
        (lambda x: sc.h3_attention(x[:0], x[:0], x[:0]), "empty"),
        (lambda x: sc.nn.SparseLinearAttention(16)(x, x, x), "head_dim"),
        (lambda x: sc.nn.VideoSparseAttention(8, 1, grid=(1, 10, 10)), "'grid'"),
        (lambda x: sc.sparsevlm.prune(x[0, 0], x[0, 0], 0.5), "integer"),
        (lambda x: sc.sparsevlm.prune(x[0, 0], x[0, 0, :0]), "text tokens"),
        (lambda x: sc.sparsevlm.prune(x[0], x[0]), r"\(tokens, width\)"),
        (lambda x: sc.sparsevlm.scores(x[0].long(), x[0].long()), "floating"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call(torch.zeros(1, 1, 100, 8))


@pytest.mark.parametrize("width", [7, 64, 576])
def test_sparsevlm_scores(path, width):
    visual, text = path.randn(2, width, 196).mT, path.randn(2, 77, width)
    kept = path.put(torch.randint(196, (2, 80)))
    want = visual.double().take_along_dim(kept[..., None], 1) @ text.double().mT / math.sqrt(width)
    kept[0, :2], want[0, :2] = path.put(torch.tensor([-1, 196])), 0
    assert_close(sc.sparsevlm.scores(visual, text, kept), want)


def test_sparsevlm_keeps_what_the_raters_look_at_and_merges_the_next_best():
    basis = 4 * torch.eye(16)
    text = torch.stack([basis[0], basis[1], -basis[0] - basis[1], basis[15]])
    # Ten tokens match the raters best, two groups come next, and forty match little.
    groups = [(10, basis[0] + basis[1]), (9, 0.6 * basis[0] + basis[5]), (9, 0.6 * basis[1] + basis[6])]
    visual = torch.cat([row.expand(count, -1) for count, row in [*groups, (40, 0.1 * (basis[0] + basis[1]))]])
    shuffle = torch.randperm(68)
    visual = visual + 0.01 * torch.randn_like(visual)
    assert sc.sparsevlm.choose_raters(visual, text).tolist() == [True, True, False, False]

    tokens, kept = sc.sparsevlm.prune(visual[shuffle], text, 10)  # 58 pruned: 18 recycled into 2
    assert sorted(shuffle[kept].tolist()) == list(range(10)) and torch.equal(tokens[:10], visual[shuffle][kept])
    merged = tokens[10:][tokens[10:, 6].argsort()]
    assert_close(merged, torch.stack([visual[10:19].mean(0), visual[19:28].mean(0)]))
    assert len(sc.sparsevlm.prune(visual, text, recycle=False).tokens) == 2  # the rank of two raters' rows
