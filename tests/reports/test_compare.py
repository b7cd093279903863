"""`sc.compare` and its pages, what `sc.explain` sees outside graphs, and `python -m sparse_compile`."""

import dataclasses
import functools
import html
import math
import re
import runpy
import sys
import types
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy
import pytest
import torch
import torch.nn.functional as F
from flash_ops import sage
from models import skip_inductor
from passes.test_paths import PATHS, Layer, hooked
from PIL import Image
from reference import clustered, error
from torch import nn

import sparse_compile as sc
from sparse_compile.kernels.runtime import forward
from sparse_compile.kernels.spec.reasons import Short
from sparse_compile.reports import state
from sparse_compile.reports.frames import Frames
from sparse_compile.reports.trial import Trial

HOSTILE = "<script>alert(1)</script>"
SLA = {"preset": "sla", "block_size": (64, 64), "min_tokens": 0}


@pytest.fixture(autouse=True)
def _quickly(monkeypatch, request):
    monkeypatch.setattr("sparse_compile.reports.trial.MOST_RUNS", 3)
    if "inductor" not in request.node.name:
        skip_inductor(monkeypatch)


class Attend(nn.Module):
    def forward(self, q, k, v):
        return F.scaled_dot_product_attention(q, k, v)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleDict({HOSTILE: Attend(), "short": Attend()})

    def forward(self, q, k, v, seen):
        seen.append(None)
        return {"long": self.parts[HOSTILE](q, k, v), "short": self.parts["short"](q[:, :, :8], k, v)}


def test_a_sweep_through_inductor_and_its_page(device, tmp_path, capsys):
    tensors, seen = device.put(*clustered(1, 2, 2048, 64, clusters=100)), []
    comparison = sc.compare(Model(), target_error=[0.03, 0.3], min_tokens=1024)(*tensors, seen=seen)
    assert "2/2" in capsys.readouterr().err and not seen

    tight, loose = comparison.runs
    sparse, dense = sc.attention(*tensors, target_error=0.3, min_tokens=0), Attend()(*tensors)
    assert loose.error == pytest.approx(error(sparse, dense), rel=0.02)
    assert loose.calls[0].error == pytest.approx(loose.error, rel=0.1)
    assert tight.error < loose.error and tight.calls[0].density > loose.calls[0].density
    assert loose.peak_memory > comparison.dense.peak_memory >= dense.nbytes
    assert all(text in str(comparison) for text in ("target_error 0.3", "true error", "short: 8 queries"))

    comparison.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and "&lt;script&gt;" in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 5


def test_the_speed_up_is_of_the_median_times(monkeypatch):
    seconds = iter([9, 6, 5, 2, 100, 1, 12, 12, 12])
    monkeypatch.setattr(Trial, "timed", lambda *_: (next(seconds), None))
    comparison = sc.compare(Attend(), keep=numpy.array([0.25, 0.5]), **SLA)(*clustered(1, 1, 256, 16))
    assert [row[:3] for row in comparison.overview().rows] == [
        ["dense", "6000.00", "1.00x"],
        ["sla, keep 0.25", "2000.00", "3.00x"],
        ["sla, keep 0.5", "12000.00", "0.50x"],
    ]
    faster, slower = str(comparison).splitlines()[:2]
    assert faster == "sla, keep 0.25: Skipped 75% of attention's work, and saved 4.0 s of the dense run's 6.0 s."
    assert "Skipped 50% of attention's work, but added 6.0 s" in slower


class Outer(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, q, k, v):
        return self.inner(q, k, v)


class Broken(Attend):
    def forward(self, q, k, v):
        torch._dynamo.graph_break()
        return F.scaled_dot_product_attention(q, k, v)


OTHER = SLA | {"keep": 0.75}
BACKEND = {"backend": "sparse_attn", "options": OTHER}


def in_place(module):
    module.compile(**BACKEND)
    return module


ALREADY_SPARSE = {
    "compiled in place": lambda: in_place(Outer(Attend())),
    "wrapped": lambda: torch.compile(Outer(Attend()), **BACKEND),
    "a part in place": lambda: Outer(in_place(Broken())),
    "a part wrapped": lambda: Outer(torch.compile(Broken(), **BACKEND)),
    "a function": lambda: Outer(torch.compile(Broken().forward, **BACKEND)),
    "enabled": lambda: sc.enable(Outer(Attend()), preset="h3", min_tokens=0),
    "enabled and compiled": lambda: in_place(sc.enable(Outer(Attend()), **OTHER)),
    "sc.attention": lambda: lambda *x: sc.attention(*x, **OTHER),
    "outside every graph": lambda: Outer(torch.compiler.disable(lambda *x: sc.attention(*x, **OTHER))),
    "with its log-sum-exp": lambda: lambda *x: sc.attention(*x, return_lse=True, **OTHER)[0],
    "a trained layer": lambda: sc.nn.SparseLinearAttention(16, keep=0.75, block_size=(64, 64)),
}


@pytest.mark.filterwarnings("error:sparse_attn rewrote nothing")
@pytest.mark.parametrize("make", ALREADY_SPARSE.values(), ids=ALREADY_SPARSE)
def test_the_baseline_is_dense_and_the_target_holds_whatever_made_the_model_sparse(make):
    model, tensors = make(), clustered(1, 1, 256, 16)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        before, dense = model(*tensors), Attend()(*tensors)
    comparison = sc.compare(model, keep=0.25, **SLA)(*tensors)
    ((run,), (site,)) = comparison.runs, comparison.sites
    assert run.error == pytest.approx(error(sc.attention(*tensors, keep=0.25, **SLA), dense), rel=1e-3)
    assert run.label == "sla, keep 0.25" and [call.density for call in run.calls] == [0.25] and site.rewritten
    assert torch.equal(model(*tensors), before) and error(before, dense) > 0.01


def listed(q, k, v):
    return sc.block_sparse_attention(q, k, v, torch.zeros(1, 1, 2, 1, dtype=torch.int32))


@pytest.mark.parametrize(
    ("model", "options", "label"),
    [
        (lambda *x: sc.attention(*x, **OTHER), {}, "sla, keep 0.75"),
        (lambda *x: sc.attention(*x, **OTHER), {"target_error": 0.01}, "sla, keep 0.75"),
        (lambda *x: sc.h3_attention(*x, keep=0.5)[0], {}, "h3, keep 0.5"),
        (sc.enable(Outer(Attend()), **OTHER), {}, "sla, keep 0.75"),
        (listed, {"keep": 0.25}, "the model's own blocks"),
    ],
)
def test_a_run_is_named_for_what_really_ran(model, options, label):
    tensors = clustered(1, 1, 256, 16)
    (run,) = sc.compare(model, **options)(*tensors).runs
    assert run.label == label and run.error == pytest.approx(error(model(*tensors), Attend()(*tensors)), rel=1e-3)


def test_attention_that_the_dense_run_cannot_reach_is_refused():
    with ThreadPoolExecutor(1) as pool, pytest.raises(ValueError, match="on another thread"):
        model = torch.compiler.disable(lambda *x: pool.submit(sc.attention, *x, **OTHER).result())
        sc.compare(Outer(model))(*clustered(1, 1, 256, 16))


def by_hand(q, k, v):
    logits = F.pad(q @ k.mT, (0, 1))  # a sink
    return logits.softmax(-1)[..., :-1] @ v


def jagged(q, k, v):
    x = torch.nested.as_nested_tensor(list(q[0].transpose(0, 1).split([100, 156])), layout=torch.jagged).transpose(1, 2)
    return F.scaled_dot_product_attention(x, x, x)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (by_hand, "outside every graph, at test_compare.py"),
        (lambda *x: F.scaled_dot_product_attention(*x, dropout_p=0.1), "outside every graph, at test_compare.py"),
        (jagged, "jagged"),
        (sc.attention, "fewer than min_tokens"),
    ],
)
def test_explain_lists_attention_outside_every_graph(function, reason):
    model = Outer(Outer(torch.compiler.disable(function)))
    (site,) = sc.explain(model, min_tokens=0)(*clustered(1, 2, 256, 16)).sites
    assert (site.module, site.rewritten) == ("inner", False) and reason in site.reason


def test_explain_lists_jagged_attention_and_no_other_softmax():
    def routed(q, k, v):
        return torch.compiler.disable(lambda: (q.softmax(-1) * v).sum(-1) @ k[0, 0])(), jagged(q, k, v)

    (site,) = sc.explain(routed, min_tokens=0)(*clustered(1, 2, 256, 16)).sites
    assert not site.rewritten and "jagged" in site.reason


@pytest.mark.parametrize("hidden", [False, True])
def test_explain_gives_an_enabled_models_own_reasons(hidden):
    class Both(nn.ModuleDict):
        def forward(self, *x):
            return self.kept(*x) + self.left(*x)

    parts = {name: Attend() for name in ("kept", "left")}
    for part in parts.values() if hidden else ():
        part.forward = torch.compiler.disable(part.forward)
    kept, left = sc.explain(sc.enable(Outer(Both(parts)), exclude="*.left", **OTHER))(*clustered(1, 1, 256, 16)).sites
    assert (kept.module, kept.rewritten, left.module, left.rewritten) == ("inner.kept", True, "inner.left", False)
    assert "'exclude'" in left.reason


def test_the_reports_list_every_block_that_shares_a_graph():
    comparison = sc.compare(hooked(Layer), keep=0.25, exclude="blocks.1", **SLA)(torch.randn(1, 1, 256, 8))
    wanted = [(path, "blocks.1" not in path) for path in PATHS]
    assert [(site.module, site.rewritten) for site in comparison.sites] == wanted
    assert [(call.module, call.sparse) for call in comparison.runs[0].calls] == wanted


def test_explain_finds_a_compiled_part_and_warns_of_a_glob_that_names_nothing():
    with pytest.warns(UserWarning, match="'iner'.*'inner'"):
        (site,) = sc.explain(Outer(in_place(Broken())), exclude="iner", **OTHER)(*clustered(1, 1, 256, 16)).sites
    assert site.module == "inner"


def test_explain_names_another_librarys_op_outside_every_graph():
    (site,) = sc.explain(Outer(torch.compiler.disable(lambda q, k, v: sage(v))))(*clustered(1, 1, 256, 16)).sites
    assert "SageAttention" in site.reason


def pipeline():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.WanTransformer3DModel(
        num_attention_heads=1, attention_head_dim=32, in_channels=4, out_channels=4, text_dim=8, ffn_dim=8, num_layers=2
    )
    vae = diffusers.AutoencoderKLWan(
        base_dim=2, z_dim=4, dim_mult=[1, 1], num_res_blocks=0, temperal_downsample=[True], scale_factor_spatial=2,
        scale_factor_temporal=2, latents_mean=[0] * 4, latents_std=[1] * 4,
    )  # fmt: skip
    pipe = diffusers.WanPipeline(None, None, vae, diffusers.FlowMatchEulerDiscreteScheduler(), model.eval())
    pipe.set_progress_bar_config(disable=True)
    texts = torch.randn(1, 4, 8)
    pipe.encode_prompt = lambda **_: (texts, None)
    return pipe, dict(height=32, width=64, num_frames=3, num_inference_steps=8, guidance_scale=1.0)


def test_whole_generations_from_one_seed(tmp_path, capsys):
    (pipe, inputs), prompt, seen = pipeline(), f'a "cat" & {HOSTILE}', []
    options, generator = SLA | {"min_tokens": 64, "dense_steps": 2}, torch.Generator().manual_seed(1)

    def generate():
        return pipe(prompt, generator=torch.Generator().manual_seed(1), **inputs).frames

    dense = generate()
    sc.enable(pipe, keep=0.25, **options)
    sparse = generate()
    sc.enable(pipe, keep=0.5, **options)
    before = generate()
    comparison = sc.compare(pipe, keep=[0.25, 1.0], **options)(
        prompt, generator=generator, callback_on_step_end=lambda *x: seen.append(x[1]) or {}, **inputs
    )
    assert "5/5" in capsys.readouterr().err and len(seen) == 6 + 4 * 8 and (generate() == before).all()

    quarter, whole = comparison.runs
    assert (comparison.dense.output.frames == dense).all() and (quarter.output.frames == sparse).all()
    assert (
        quarter.psnr == pytest.approx(-10 * math.log10(((sparse - dense) ** 2).mean()))
        and whole.psnr > quarter.psnr + 20
    )
    assert (quarter.density, whole.density) == ((2 + 6 * 0.25) / 8, 1.0)
    assert comparison.floor == whole.psnr and "Two dense kernels agree" in str(comparison)
    assert "agree to 24.5 dB" in str(dataclasses.replace(comparison, floor=24.5))
    assert all(text in str(comparison) for text in ("PSNR (dB)", "sla, keep 0.25", "step 1 is one of the dense steps"))

    comparison.save_html(tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "<script" not in page and html.escape(prompt) in page
    assert re.findall(r'(?:src|href)="(.{5})', page) == ["data:"] * 3 * len(dense[0])


def test_a_compiled_pipeline_is_compared_with_a_dense_one_and_a_bad_option_fails_at_once():
    pipe, inputs = pipeline()
    inputs |= {"num_inference_steps": 2, "output_type": "latent", "latents": torch.randn(1, 4, 2, 16, 32)}
    dense = pipe("", **inputs).frames
    sc.compile_pipeline(pipe, dense_steps=0, **OTHER)
    comparison = sc.compare(pipe, keep=0.25, **SLA)("", **inputs)
    lost = (comparison.runs[0].output.frames - dense).square().mean()
    assert torch.equal(comparison.dense.output.frames, dense) and "PSNR of latents" in str(comparison)
    assert comparison.runs[0].psnr == pytest.approx(10 * math.log10((dense.max() - dense.min()) ** 2 / lost))
    with pytest.raises(ValueError, match="'keep'"):
        sc.compare(pipe, keep=[0.5, 2])


@pytest.mark.parametrize("form", ["pil", "np", "pt", "tuple", "images"])
def test_every_output_type_gives_the_same_frames(form):
    def returned(pixels):
        pictures = [Image.fromarray(frame.numpy()) for frame in pixels]
        forms = {"pil": [pictures], "np": pixels[None].numpy() / 255, "pt": pixels[None].movedim(-1, 2) / 255}
        output = {"tuple": (forms["np"],), "images": SimpleNamespace(images=pictures)}.get(form)
        return Frames(output or SimpleNamespace(frames=forms[form]), form)

    pixels = torch.randint(200, (7, 6, 8, 3), dtype=torch.uint8)
    dense, brighter = returned(pixels), returned(pixels + 51)
    assert brighter.psnr(dense) == pytest.approx(13.979, abs=1e-3) and dense.psnr(dense) == math.inf
    shown = brighter.shown(dense)
    assert list(shown) == [0, 2, 4, 6] and torch.equal(shown[4], pixels[4] + 51)


def test_masked_logits_are_no_error():
    def logits(q, k, v):
        return F.pad(Attend()(q, k, v), (0, 1), value=-torch.inf)

    tensors, options = clustered(1, 1, 1024, 32), {"keep": 0.3, "min_tokens": 0}
    (run,) = sc.compare(logits, **options)(*tensors).runs
    assert run.error == pytest.approx(error(sc.attention(*tensors, **options), Attend()(*tensors)), rel=1e-3)


def test_the_bug_report(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["sparse_compile"])
    monkeypatch.setattr("sparse_compile.kernels.runtime.dispatch.verdicts", {})
    monkeypatch.delitem(sys.modules, "sparse_compile.__main__", raising=False)
    with pytest.raises(SystemExit, match=r"^0$"):
        runpy.run_module("sparse_compile", run_name="__main__")
    printed = capsys.readouterr().out
    assert f"torch: {torch.__version__.split('+')[0]}" in printed
    assert re.search("kernel path: (hopper|portable|plain)\nself-test: passed", printed)


@pytest.mark.parametrize("look", [sc.compare, sc.explain])
@pytest.mark.parametrize("as_function", [False, True])
def test_looking_leaves_the_model_as_it_was(look, as_function, monkeypatch):
    class Stateful(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.norm, self.seen, self.calls = torch.nn.BatchNorm2d(1), [], 0
            self.codebook = torch.nn.Parameter(torch.ones(8), requires_grad=False)
            self.cache = types.SimpleNamespace(steps={"last": [torch.zeros(1)]}, turns=0)
            self.register_buffer("last", torch.zeros(()))

        def forward(self, x):
            self.seen.append("x")
            self.cache.steps["last"][0] += 1
            self.cache.turns += 1
            self.codebook.mul_(2)
            self.last, self.calls = self.last + 1, self.calls + 1
            return torch.nn.functional.scaled_dot_product_attention(self.norm(x), x, x) * self.last * self.codebook

    skip_inductor(monkeypatch)
    model = Stateful()
    before = {key: x.clone() for key, x in model.state_dict().items()}
    result = look((lambda x: model(x)) if as_function else model, min_tokens=0, keep=1.0)(torch.randn(1, 1, 64, 8) + 3)
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert (model.seen, model.calls, model.training) == ([], 0, True)
    assert (model.cache.turns, float(model.cache.steps["last"][0])) == (0, 0)
    assert result.sites[0].rewritten and (look is sc.explain or result.runs[0].error < 1e-5)


@pytest.mark.filterwarnings("ignore::sparse_compile.ProfileWarning")
@pytest.mark.parametrize("look", [sc.explain, sc.compare, functools.partial(sc.tune, error=0.5)])
def test_of_the_large_parameters_only_those_that_are_written_are_copied(look, monkeypatch):
    class Writes(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.read, self.scaled, self.row, self.assigned = (
                torch.nn.Parameter(torch.rand(n, 8)) for n in range(5, 9)
            )

        def forward(self, x):
            self.scaled.data.mul_(2)
            self.row.data[1] += 1
            self.assigned.data = self.assigned + 1
            out = torch.nn.functional.scaled_dot_product_attention(x, x, x)
            return out * self.read[0] * self.scaled[0] * self.row[1] * self.assigned[0]

    skip_inductor(monkeypatch)
    model, copied, copy = Writes(), set(), state._copied
    monkeypatch.setattr(state, "LARGEST_COPIED", 8)
    monkeypatch.setattr(state, "_copied", lambda x: copied.add(len(x)) or copy(x))
    before = {key: x.clone() for key, x in model.state_dict().items()}
    result = look(model, min_tokens=0)(torch.randn(1, 1, 64, 8))
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert {6, 7} <= copied and 5 not in copied and (look is not sc.compare or result.runs[0].error < 1e-5)


def test_explain_gives_the_reason_of_an_op_that_found_its_call_short(monkeypatch):
    monkeypatch.setattr(forward, "why_short_alone", lambda *_: Short("alone"))  # as only a GPU's may
    (site,) = sc.explain(Attend(), min_tokens=0)(*clustered(1, 1, 256, 16)).sites
    assert (site.rewritten, site.reason) == (False, "short: alone")
