"""What the pass finds, what it leaves, and what it writes."""

import math
import re

import pytest
import torch
import torch.nn.functional as F
from expecttest import assert_expected_inline
from models import EXACT, Block, run_rewritten
from reference import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse_compile as sc
from sparse_compile.kernels.private import example_of
from sparse_compile.passes.graph import name, value

N = 200
sdpa = F.scaled_dot_product_attention


def qkv(heads=2, key_heads=2):
    return torch.randn(2, heads, N, 32), torch.randn(2, key_heads, N, 32), torch.randn(2, key_heads, N, 32)


def listing(graph):
    """One line for each operation. Node names differ between torch versions, so nodes are numbered."""
    number = {node: f"%{i}" for i, node in enumerate(graph.graph.nodes)}
    lines = [
        f"{number[node]} = {name(node)}({', '.join(map(str, torch.fx.node.map_arg(node.args, number.get)))})"
        for node in graph.graph.nodes
        if name(node)
    ]
    return re.sub(r'{"format".*}', "settings", "\n".join(lines))


def stores_a_square(graph):
    tensors = [x for x in value(list(graph.graph.nodes)) if isinstance(x, torch.Tensor)]
    return any([example_of(n) for n in x.shape[-2:]] == [N, N] for x in tensors)


def check_rewritten(function, *args, **options):
    out, sites, graphs = run_rewritten(function, *args, **EXACT, **options)
    assert sites and all(site.rewritten for site in sites), sites
    assert_close(out, function(*args))
    return graphs[0]


def check_dense(function, args, reason, **options):
    _, (site,), graphs = run_rewritten(function, *args, **{"min_tokens": 0, **options})
    assert not site.rewritten and re.search(reason, site.reason), site
    assert all("sparse_attn" not in graph.code for graph in graphs)


def test_snapshot_of_plain_attention():
    graph = check_rewritten(lambda q, k, v: sdpa(query=q, key=k, value=v, is_causal=True, scale=0.5), *qkv())
    assert_expected_inline(
        listing(graph),
        """\
%3 = attention(%0, %1, %2, None, None, None, 0.5, True, settings)
%4 = getitem(%3, 0)""",
    )


def test_snapshot_of_repeated_heads():
    def attend(q, k, v):
        k, v = (x[:, :, None].expand(2, 2, 2, N, 32).reshape(2, 4, N, 32) for x in (k, v))
        return sdpa(q, k, v)

    assert_expected_inline(
        listing(check_rewritten(attend, *qkv(heads=4))),
        """\
%3 = getitem(%0, (slice(None, None, None), slice(None, None, None), None))
%4 = getitem(%1, (slice(None, None, None), slice(None, None, None), None))
%5 = squeeze(%3, 2)
%6 = squeeze(%4, 2)
%7 = attention(%2, %5, %6, None, None, None, None, False, settings)
%8 = getitem(%7, 0)""",
    )


def test_snapshot_of_handwritten_attention():
    graph = check_rewritten(lambda q, k, v: (q @ k.transpose(2, 3) / 4).softmax(-1) @ v, *qkv())
    assert_expected_inline(
        listing(graph),
        """\
%3 = transpose(%0, 2, 3)
%4 = transpose(%3, -1, -2)
%5 = attention(%1, %4, %2, None, None, None, 0.25, False, settings)
%6 = getitem(%5, 0)""",
    )


def test_snapshot_of_attention_that_must_not_match():
    _, _, (graph,) = run_rewritten(lambda q, k, v: sdpa(q, k, v, None, 0.1), *qkv(), **EXACT)
    assert_expected_inline(listing(graph), """%3 = scaled_dot_product_attention(%0, %1, %2, None, 0.1)""")


def test_tiled_heads_are_not_taken_for_repeated_ones():
    def attend(q, k, v):
        return sdpa(q, *(x[:, None].expand(2, 2, 2, N, 32).reshape(2, 4, N, 32) for x in (k, v)))

    assert "expand" in check_rewritten(attend, *qkv(heads=4)).code


def test_repeat_interleave_is_peeled():
    graph = check_rewritten(lambda q, k, v: sdpa(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)), *qkv(4))
    assert "repeat_interleave" not in graph.code


MASKS = {
    "causal": lambda i, j, real, ids: j <= i,
    "tril": lambda i, j, real, ids: torch.ones(N, N, dtype=torch.bool).tril(3),
    "not_triu": lambda i, j, real, ids: ~torch.ones(N, N, dtype=torch.bool).triu(1)[None, None],
    "left_padded": lambda i, j, real, ids: ((i >= j) & real[:, None, None]).expand(2, 1, N, N),
    "window": lambda i, j, real, ids: (j <= i) & (j > i - 50),
    "difference": lambda i, j, real, ids: torch.logical_and(i - j < 50, j - i <= 7),
    "distance": lambda i, j, real, ids: (i - j).abs() <= 30,
    "documents": lambda i, j, real, ids: (ids[:, None, :, None] == ids[:, None, None]) & ~(j > i),
    "neither": lambda i, j, real, ids: ~((j > i) | ~real[:, None, None]),
    "padded_both_ways": lambda i, j, real, ids: real[:, None, :, None] & real[:, None, None],
}
UNFACTORED = {
    "sinks": lambda i, j, real, ids: ((i - j).abs() < 30) | (j < 4),
    "dilated": lambda i, j, real, ids: (i - j) % 3 == 0,
    "transposed": lambda i, j, real, ids: (j <= i).mT,
    "other_documents": lambda i, j, real, ids: ids[:, None, :, None] != ids[:, None, None],
    "additive": lambda i, j, real, ids: torch.zeros(N, N).masked_fill(j > i, -math.inf),
    "legacy": lambda i, j, real, ids: (1.0 - real[:, None, None].float()) * -10000.0,
    "smallest": lambda i, j, real, ids: torch.where((j <= i) & real[:, None, None], 0.0, torch.finfo(torch.float).min),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("kind", [*MASKS, *UNFACTORED])
def test_masks_that_the_graph_computes(kind, dynamic):
    def attend(q, k, v, real, ids):
        j = torch.arange(q.shape[2])
        return sdpa(q, k, v, (MASKS | UNFACTORED)[kind](j[:, None], j, real, ids))

    real, ids = torch.arange(N) >= torch.tensor([[0], [70]]), torch.randint(3, (2, N))
    graph = check_rewritten(attend, *qkv(), real, ids, dynamic=dynamic)
    assert kind in UNFACTORED or not stores_a_square(graph)


@pytest.mark.parametrize("changed", ["mask", "factor", "key"])
def test_writes_before_the_attention_are_seen(changed):
    def attend(q, k, v):
        j, k = torch.arange(N), k.clone()
        mask, repeated = j <= j[:, None], [x.repeat_interleave(2, 1) for x in (k, v)]
        if changed == "mask":
            mask[:, -1] = True
        else:
            (j if changed == "factor" else k)[1:].mul_(0)
        return sdpa(q, *repeated, mask)

    check_rewritten(attend, *qkv(heads=4))


HANDWRITTEN = {
    "scaled_query": lambda q, k, v, m: torch.matmul(F.softmax(torch.matmul(q * 0.2, k.mT), dim=-1), v),
    "filled": lambda q, k, v, m: (0.2 * (q @ k.mT)).masked_fill(~m, -math.inf).softmax(3) @ v,
    "filled_then_scaled": lambda q, k, v, m: ((q @ k.mT).masked_fill(~m, -math.inf) / 5).softmax(3) @ v,
    "finite_fill": lambda q, k, v, m: (q @ k.mT / 5).masked_fill(m.tril(-1) == 0, -1e9).softmax(3) @ v,
    "where": lambda q, k, v, m: torch.where(m, q @ k.mT / 5, -math.inf).softmax(-1) @ v,
    "added": lambda q, k, v, m: (
        F.dropout(
            F.softmax(q @ k.mT * 0.2 + torch.where(m, 0, -math.inf), -1, dtype=torch.float32).to(q.dtype), 0.5, False
        )
        @ v
    ),
    "einsum": lambda q, k, v, m: torch.einsum(
        "b h i j, b h j d -> b h i d", (torch.einsum("b h i d, b h j d -> b h i j", q, k) / 5).softmax(-1), v
    ),
    "baddbmm": lambda q, k, v, m: torch.baddbmm(q.new_empty(1), q[0], k[0].mT, beta=0, alpha=0.2).softmax(-1).bmm(v[0]),
    "heads_in_the_batch": lambda q, k, v, m: torch.bmm(
        (
            torch.bmm(q.flatten(0, 1), k.flatten(0, 1).mT).view(2, 2, N, N)
            + torch.where(m[[50, 150], None, None], 0, -1e9)
        )
        .view(4, N, N)
        .softmax(-1),
        v.flatten(0, 1),
    ),
    "heads_apart_after_the_product": lambda q, k, v, m: (
        (q.flatten(0, 1) @ k.flatten(0, 1).mT).view(2, -1, N, N).masked_fill(~m, -math.inf).softmax(-1) @ v
    ),
}


@pytest.mark.parametrize("kind", HANDWRITTEN)
def test_handwritten_attention(kind):
    graph = check_rewritten(HANDWRITTEN[kind], *qkv(), torch.ones(N, N, dtype=torch.bool).tril())
    assert "softmax" not in graph.code


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, k, v: ((w := (q @ k.mT).softmax(-1)) @ v, w), "returned"),
        (lambda q, k, v: ((s := q @ k.mT).softmax(-1) @ v) + s.amax(), "elsewhere"),
        (lambda q, k, v: (q @ k.mT).sin().softmax(-1) @ v, "more than a scale"),
        (lambda q, k, v: (q @ k.mT * v.mean()).softmax(-1) @ v, "more than a scale"),
        (lambda q, k, v: (q @ k.mT).masked_fill(k.sum(-1)[:, :, None] > 0, -5).softmax(-1) @ v, "more than a scale"),
        (lambda q, k, v: torch.baddbmm(q[0, ..., :1], q[0], k[0].mT).softmax(-1) @ v[0], "more than a scale"),
        (lambda q, k, v: (q[0] @ k[:1, 0].mT).view(1, 2, N, N).softmax(-1) @ v, "shape of its logits"),
        (lambda q, k, v: (q[0] @ k[0].mT + q[..., :1] * 0).softmax(-1) @ v, "shape of its logits"),
        (lambda q, k, v: torch.vmap(sdpa)(q, k, v), "torch.func"),
        (lambda q, k, v: torch.func.grad(lambda q: sc.attention(q, k, v, **EXACT).sum())(q), "torch.func"),
        (lambda q, k, v: torch.func.jvp(lambda q: (q @ k.mT).softmax(-1) @ v, (q,), (k,)), "torch.func"),
        (lambda q, k, v: F.dropout((q @ k.mT).softmax(-1), 0.1) @ v, "dropout"),
        (lambda q, k, v: (q @ k.mT).softmax(-1) @ q.mul_(2), "overwritten"),
        (lambda q, k, v: sdpa(q, k, v, -0.1 * (torch.arange(N)[:, None] - torch.arange(N)).abs()), "additive bias"),
        (lambda q, k, v: sdpa(q, k, v, dropout_p=0.1), "dropout"),
    ],
)
def test_stays_dense_with_the_reason(function, reason):
    check_dense(function, qkv(), reason)


def test_softmax_over_the_queries_is_no_attention():
    assert not run_rewritten(lambda q, k, v: (q @ k.mT).softmax(-2) @ v, *qkv(), **EXACT)[1]


def test_a_bias_that_is_an_input_stays_dense_and_a_float_mask_does_not():
    bias = torch.randn(N, N)
    explain = sc.explain(lambda *xs: sdpa(*xs), min_tokens=0)
    assert "bias" in explain(*qkv(), bias).sites[0].reason
    assert "learned" in explain(*qkv(), torch.zeros(N, N, requires_grad=True)).sites[0].reason
    assert explain(*qkv(), torch.where(bias > 0, 0, -math.inf)).sites[0].rewritten


def test_causal_training_needs_keep():
    model, x = Block(is_causal=True), torch.randn(1, N, 128)
    check_dense(model, [x], "causal training")
    assert sc.explain(model, min_tokens=0, keep=0.5)(x).sites[0].rewritten
    with torch.no_grad():
        assert sc.explain(model, min_tokens=0)(x).sites[0].rewritten


@pytest.mark.parametrize("breaks", [False, True])
def test_an_autograd_function_keeps_its_own_attention(breaks):
    def attend(q):
        if breaks:
            torch._dynamo.graph_break()
        return sdpa(q, q, q)

    class Own(torch.autograd.Function):
        @staticmethod
        def forward(ctx, q):
            return attend(q.detach())

        @staticmethod
        def backward(ctx, gradient):
            return gradient * 2

    check_dense(lambda q: Own.apply(q), [qkv()[0].requires_grad_()], "autograd.Function")
    check_rewritten(lambda q: Own.apply(q), qkv()[0])


@pytest.mark.parametrize("wrapper", ["checkpoint", "cond", "region"])
def test_subgraphs(wrapper):
    region = torch.compiler.nested_compile_region(lambda q, k, v: sdpa(q, k, v))

    def attend(q, k, v):
        if wrapper == "cond":
            return torch.cond(q.sum() > 0, lambda *xs: sdpa(*xs), lambda *xs: sdpa(*xs, scale=0.1), (q, k, v))
        return checkpoint(sdpa, q, k, v, use_reentrant=False) if wrapper == "checkpoint" else region(q, k, v)

    check_rewritten(attend, *qkv())


@pytest.mark.parametrize(("dims", "value_dim"), [((2, 2), 32), ((2, 2), 16), ((3,), 32), ((2, 2, 2), 32)])
def test_the_output_has_sdpas_strides(dims, value_dim):
    q, k = torch.randn(2, *dims[:-1], N, dims[-1], 32).transpose(-2, -3)
    v = torch.randn(*dims, N, value_dim)
    assert run_rewritten(lambda *xs: sdpa(*xs), q, k, v, **EXACT)[0].stride() == sdpa(q, k, v).stride()


def test_autocast():
    def attend(q, k, v):
        with torch.autocast("cpu", torch.bfloat16):
            return sdpa(q, k, v.bfloat16())

    check_rewritten(attend, *qkv())


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("mask", ["none", "padding", "causal"])
def test_torch_modules(training, mask):
    layer = nn.TransformerEncoderLayer(64, 2, 64, 0.0, "gelu", batch_first=True, norm_first=True).train(training)
    x, hidden = torch.randn(2, N, 64), torch.ones(N, N, dtype=torch.bool).triu(1)
    masks = [hidden if mask == "causal" else None, hidden[[150, 199]] if mask == "padding" else None]
    with torch.set_grad_enabled(training):
        check_rewritten(lambda x: layer(x, *masks), x)
        check_rewritten(lambda x: layer.self_attn(x, x, x, masks[1], attn_mask=masks[0])[0], x)
        check_dense(lambda x: layer.self_attn(x, x, x), [x], "weights are returned")
        check_dense(layer, [x], "short", min_tokens=1000)


@pytest.mark.parametrize(
    ("options", "rewritten"),
    [
        ({"include": "blocks.1"}, ["blocks.1.0"]),
        ({"include": ["blocks.*"], "exclude": ["*.0.0"]}, ["blocks.1.0"]),
        ({"exclude": ["blocks"]}, ["named.last"]),
        ({"include": "*.named"}, ["named.last"]),
    ],
)
def test_include_and_exclude(options, rewritten):
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.blocks = nn.ModuleList([nn.Sequential(Block()) for _ in range(2)])
            self.named = nn.ModuleDict({"last": Block()})

        def forward(self, x):
            for block in self.blocks[:2]:
                x = block(x)
            return self.named["last"](x)

    sites = sc.explain(Model(), min_tokens=0, **options)(torch.randn(1, N, 128)).sites
    assert [site.module for site in sites] == ["blocks.0.0", "blocks.1.0", "named.last"]
    assert [site.module for site in sites if site.rewritten] == rewritten


def test_the_report_is_a_table_with_symbolic_lengths():
    x = torch.randn(1, N, 128)
    torch._dynamo.mark_dynamic(x, 1)
    report = sc.explain(nn.Sequential(Block(), Block()), min_tokens=1000, exclude="1")(x)
    opening, _, _, first, second, remedy, total = str(report).splitlines()
    assert opening.startswith("Skipped ")
    assert re.fullmatch(r"0 +1 x 2 x (s\d+) x \1 x 64 +sparse when \1 >= 1000", first)
    assert re.fullmatch(r"1 +dense: the option 'exclude' names its module", second)
    assert (remedy, total) == ("Narrow 'exclude'.", "1 of 2 rewritten")


@pytest.mark.parametrize("inference", [False, True])
def test_attention_that_a_graph_break_hides_is_reported(inference):
    class Looping(nn.Module):
        def forward(self, x):
            for _ in range(2):
                torch._dynamo.graph_break()  # inside a loop, it makes Dynamo give up the whole function
                x = sdpa(x, x, x)
            return x

    model = nn.Sequential(Block(), nn.Unflatten(0, (1, 1)), Looping())
    with torch.inference_mode(inference):
        seen, hidden = sc.explain(model, min_tokens=1000)(torch.randn(1, N, 128)).sites
    assert seen.reason.startswith("short")
    assert hidden.module == "2" and re.search(r"outside every graph, at test_pass.py:\d+", hidden.reason)


def test_a_length_computed_from_data():
    def attend(q, k, v, text):
        q, k, v = (torch.cat([x, x[:, :, text.nonzero()[:, 0]]], 2) for x in (q, k, v))
        return sdpa(q, k, v).transpose(1, 2).flatten(2)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check_rewritten(attend, *qkv(), torch.rand(N) < 0.5)


def test_a_layout_that_depends_on_data_stays_dense():
    def attend(x, chosen):
        heads = chosen.nonzero()[:, 0]
        torch._check(heads.shape[0] >= 1)
        return sdpa(*[x.index_select(1, heads).transpose(0, 1)] * 3)

    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        check_dense(attend, [qkv(heads=4)[0], torch.arange(4) > 0], "computed from data")


def test_dynamos_own_explain_shows_the_op():
    model, x = Block(), torch.randn(1, N, 128)
    with sc.rewriting(min_tokens=0):
        assert torch.ops.sparse_attn.attention.default in torch._dynamo.explain(model)(x).ops_per_graph[0]
    assert sdpa in torch._dynamo.explain(model)(x).ops_per_graph[0]


def test_a_graph_without_shapes_decides_when_it_runs():
    graph, tensors = sc.rewrite(torch.fx.symbolic_trace(lambda q, k, v: sdpa(q, k, v)), **EXACT), qkv()
    with sc.record() as log:
        assert_close(graph(*tensors), sdpa(*tensors))
    assert log.calls[0].sparse
