"""A program written against the manual of 0da1fa9: every function, class, argument and option. Change none of it."""

import pytest
import torch
import torch.nn.functional as F
import zoo
from reference import assert_close, attention, clustered, error

import sparse_compile as sc

GRID, SPANS = (4, 8, 16), [(0, (1, 8, 16), (1, 8, 16)), (128, (4, 8, 16), (4, 4, 8))]
OPTIONS = [
    {"preset": "auto", "target_error": 0.3, "block_size": (64, 64), "protect": [(0, 9)]},
    {"keep": 0.6, "precision": "int8", "block_size": (64, 128)},
    {"preset": "sla", "keep": 0.3},
    {"preset": "h3", "keep": 0.3, "references": [(0, 200)], "ref_keep": 0.5, "sticky_from": 200},
    {"preset": "vsa", "grid": GRID, "grid_start": 128},
    {"preset": "veda", "spans": SPANS, "keep": 0.5, "ref_keep": 1.0},
]


@pytest.fixture(autouse=True)
def _without_inductor(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", lambda graph, *_, **__: graph.forward)


@pytest.fixture
def qkv():
    return clustered(1, 2, 640, 16)


class Attend(torch.nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Attend(), Attend()

    def forward(self, q, k, v):
        return self.first(q, k, v) + self.second(q, k, v)


@pytest.mark.parametrize("options", OPTIONS, ids=range(len(OPTIONS)))
def test_the_backend_and_the_function_take_every_option(qkv, options):
    options = options | {"min_tokens": 0}
    of_the_backend = {"include": ["*"], "exclude": "second", "mode": "default", "inductor": {"epilogue_fusion": False}}
    with sc.record(verify=True) as log:
        out = torch.compile(Model(), backend="sparse_attn", options=options | of_the_backend)(*qkv)
    named = dict(zip(("query", "key", "value"), qkv), attn_mask=None, dropout_p=0.0, is_causal=False, scale=None)
    alone = sc.attention(**named, enable_gqa=False, **options)
    assert torch.equal(alone, sc.attention(*qkv, None, 0.0, False, None, False, **options))
    assert_close(out, alone + attention(*qkv))
    (call,) = log.calls
    assert (call.module, call.sparse, call.reason, call.path) == ("first", True, None, "plain")
    assert call.density == pytest.approx(float(call.head_density.mean())) and call.density < 1
    assert call.estimated_error == pytest.approx(float(call.head_estimated_error.mean()))
    assert call.error == pytest.approx(error(alone, attention(*qkv)), rel=0.3)
    assert call.head_error.shape == (1, 2) and call.kept_map.dim() == 2


def test_listed_blocks(qkv):
    pattern = sc.to_pattern(blocks=torch.ones(1, 1, 10, 5, dtype=torch.bool), block_size=(64, 128))
    assert set(pattern) == {"index", "counts", "block_size"}
    out, lse = sc.block_sparse_attention(
        **dict(zip(("query", "key", "value"), qkv)), **pattern, block_lengths=torch.full((5,), 100), scale=0.1,
        is_causal=False, precision=None, return_lse=True,
    )  # fmt: skip
    for got, want in zip((out, lse), attention(*qkv, torch.arange(640) % 128 < 100, 0.1, return_lse=True)):
        assert_close(got, want)


def test_looking_inside(qkv, tmp_path):
    options = {"min_tokens": 0, "exclude": ["second"]}
    report = sc.explain(model=Model(), **options)(*qkv)
    first, second = report.sites
    assert (first.module, first.rewritten, first.reason, first.condition) == ("first", True, None, None)
    assert "640" in first.shape and "exclude" in second.reason and second.reason in str(report)

    program = sc.rewrite(graph_module=torch.export.export(Model(), qkv), **options)
    assert [site.rewritten for site in program.graph_module.meta["sparse_attn"].sites] == [True, False]
    with sc.rewriting(**options):
        assert torch.ops.sparse_attn.attention.default in torch._dynamo.explain(Model())(*qkv).ops_per_graph[0]

    comparison = sc.compare(model=Model(), preset="sla", keep=[0.2, 1.0], **options)(*qkv)
    sparse, whole = comparison.runs
    assert sparse.error > 0.01 > whole.error and sparse.calls[0].density < whole.calls[0].density
    assert min(sparse.seconds, sparse.speedup, sparse.peak_memory, comparison.dense.seconds) > 0
    assert len(comparison.sites) == 2 and "speed-up" in str(comparison)
    comparison.save_html(path=tmp_path / "page.html")
    assert "<table>" in (tmp_path / "page.html").read_text()


def test_the_published_methods(qkv):
    named, options = dict(zip(("query", "key", "value"), qkv)), {"scale": 0.2, "keep": 1.0}
    want = attention(*qkv, scale=0.2)
    _, history = sc.h3_attention(*qkv, None, **options)
    assert_close(sc.h3_attention(**named, history=history, **options)[0], want)
    assert_close(sc.veda_attention(**named, scores=torch.randn(1, 2, 5, 5), spans=SPANS, **options), want)

    sla = sc.nn.SparseLinearAttention(head_dim=16, feature_map="relu", keep=1.0)
    vsa = sc.nn.VideoSparseAttention(dim=32, heads=2, head_dim=16, keep=1.0)
    assert (sla.proj_l.weight.shape, vsa.to_gate_compress.weight.shape) == ((16, 16), (32, 32))
    assert_close(sla(**named), attention(*qkv))
    assert_close(vsa(**named, hidden_states=torch.randn(1, 640, 32), grid=(5, 8, 16)), attention(*qkv))


def test_sparsevlm():
    visual, text, kept = torch.randn(50, 16), torch.randn(6, 16), torch.tensor([[3, 7]])
    got = sc.sparsevlm.scores(visual=visual[None], text=text[None], kept=kept, scale=0.5)
    assert_close(got, visual[kept] @ text.T / 2)
    assert sc.sparsevlm.choose_raters(visual=visual, text=text).shape == (6,)
    pruned = sc.sparsevlm.prune(
        visual=visual, text=text, count=2, attention=torch.arange(50.0).expand(6, 50), recycle=False
    )
    assert pruned.kept.tolist() == [48, 49] and torch.equal(pruned.tokens, visual[48:])


def test_a_sampling_loop(qkv):
    steps = sc.Steps(total=5, dense_steps=0.2, dense_last_steps=1, refresh_steps=2)
    with sc.record() as log:
        for index in range(5):
            with steps.step(index=index, branch="conditional"):
                sc.attention(*qkv, min_tokens=0)
    assert [call.sparse for call in log.calls] == [False, True, True, True, False]


def test_a_pipeline():
    from diffusers import FlowMatchEulerDiscreteScheduler, WanPipeline

    pipe = WanPipeline(None, None, None, scheduler=FlowMatchEulerDiscreteScheduler(), transformer=zoo.wan()[0])

    def sparse_calls():
        with sc.record() as log:
            pipe(
                prompt_embeds=torch.randn(1, zoo.TEXT, zoo.TEXT_DIM), latents=torch.randn(1, 4, 4, 24, 24),
                guidance_scale=1.0, num_inference_steps=3, output_type="latent",
            )  # fmt: skip
        return [call.module for call in log.calls if call.sparse]

    schedule = {"dense_steps": 1, "dense_last_steps": 1, "dense_layers": [-1], "refresh_steps": 2}
    assert sc.compile_pipeline(pipe=pipe, **schedule, min_tokens=512, keep=0.5) is pipe
    assert sparse_calls() == ["blocks.0.attn1"]
    assert sc.restore_pipeline(pipe=pipe) is pipe and not sparse_calls()
