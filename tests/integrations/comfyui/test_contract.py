"""The adapter against the contract of ComfyUI's hooks, with no ComfyUI."""

import contextlib
import gc
import importlib.util
import json
import logging
import math
import sys
import weakref
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from host import HEADS, OVERRIDE, TOKENS, Patcher, WanModel, attention, dense, sample
from reference import assert_close, clustered, error
from test_package import ROOT

import sparse_compile as sc
from sparse_compile.integrations.comfyui import patch as adapter
from sparse_compile.integrations.comfyui import report, sampling
from sparse_compile.integrations.comfyui.layers import count_layers, parse_layers, running_layer
from sparse_compile.integrations.comfyui.layouts import Inputs, find_layout
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime import context, forward
from sparse_compile.kernels.runtime.calls import Call
from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.reasons import Short
from sparse_compile.schedule.steps import Schedule, for_generation

SLA = {"preset": "sla", "keep": 0.25, "min_tokens": 256}
SIGMAS = [1.0, 0.9, 0.7, 0.4, 0.0]


@pytest.fixture(autouse=True)
def _forget():
    sampling._stories.clear()


def patched(model=None, options=SLA, dense_layers="", **schedule):
    return adapter.apply_patch(model or Patcher(), parse(options), Schedule(**schedule), dense_layers)


def long_calls(latent):
    return [call for call in sampling.story_of(latent).calls if not call.is_short]


def pattern(latent, layer="layer 0"):
    """Each run's step, as a letter where it was dense."""
    calls = [call for call in long_calls(latent) if call.module == layer]
    return "".join(str(call.step) if call.sparse else "abcdefgh"[call.step] for call in calls)


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("mask_shape", [None, (1, TOKENS), (2, 1, TOKENS), (2, TOKENS, TOKENS), (2, 1, 1, TOKENS)])
def test_every_form_of_call_means_what_it_does_to_comfyui(device, split, mask_shape):
    tensors = device.put(*clustered(2, 2, TOKENS, 64, key_heads=1 if mask_shape is None else 2))
    tensors = tensors if split else [x.transpose(1, 2).flatten(2) for x in tensors]
    mask = mask_shape and device.put(torch.rand(mask_shape) > 0.3)
    arguments = dict(mask=mask, skip_reshape=split, skip_output_reshape=split, scale=0.2, enable_gqa=mask is None)
    options = patched(options={"keep": 1.0, "min_tokens": 0}).model_options["transformer_options"]
    with sc.record() as log:
        got = attention(*tensors, 2, transformer_options=options, _inside_attn_wrapper=True, **arguments)
    assert_close(got, dense(*tensors, 2, **arguments))
    assert [call.sparse for call in log.calls] == [True]


def test_the_hook_alone_follows_the_sigmas_and_may_be_refused_int8():
    tensors, options = clustered(1, HEADS, TOKENS, 64), patched(options=SLA | {"precision": "int8"}).model_options

    def call(sigma, **kwargs):
        known = {"sigmas": torch.tensor([sigma]), "sample_sigmas": torch.tensor(SIGMAS)}
        own = options["transformer_options"] | known
        return attention(
            *tensors, HEADS, skip_reshape=True, skip_output_reshape=True, transformer_options=own, **kwargs
        )

    assert torch.equal(call(1.0), dense(*tensors, HEADS, skip_reshape=True, skip_output_reshape=True))
    assert torch.equal(call(0.9), sc.attention(*tensors, precision="int8", **SLA))
    assert torch.equal(call(0.9, low_precision_attention=False), sc.attention(*tensors, **SLA))


def test_the_clone_is_sparse_and_the_model_is_untouched(caplog):
    model = Patcher()
    want = sample(model, SIGMAS)
    with caplog.at_level(logging.INFO, "sparse_compile"):
        got = sample(patched(model, dense_layers="-1", dense_last_steps=1), SIGMAS, branches=(0, 1))
    assert (pattern(got), pattern(got, "layer 1")) == ("a12d", "abcd") and error(got, want) > 1e-3
    assert ["2 of 8 long attention calls" in message for message in caplog.messages] == [True]
    assert torch.equal(sample(model, SIGMAS), want) and not model.wrappers and sampling.story_of(want) is None


@pytest.mark.parametrize(
    ("sigmas", "visits", "wanted"),
    [
        (SIGMAS, [1.0, 0.9, 0.9, 0.7, 0.7, 0.4, 0.4], "a112233"),  # Heun
        (SIGMAS, [0.9999, 0.95, 0.90001, 0.8, 0.7, 0.5, 0.4], "aa11223"),  # midpoints, and rounding
        (SIGMAS, [1.0, 0.8, 0.95, 0.6, 0.001], "a1a23"),  # an adaptive sampler takes a step back
        ([0.001, 0.4, 0.7, 0.9], None, "a12"),  # an inversion
    ],
)
def test_a_run_belongs_to_the_step_that_brackets_its_sigma(sigmas, visits, wanted):
    assert pattern(sample(patched(), sigmas, visits=visits)) == wanted


@pytest.mark.parametrize(("dense_steps", "wanted"), [(1, "a12d"), (3, "abcd")])
def test_two_samplers_with_two_models_are_one_schedule(dense_steps, wanted):
    high, low = (patched(dense_steps=dense_steps, dense_last_steps=1) for _ in range(2))
    assert pattern(sample(low, SIGMAS[2:], sample(high, SIGMAS[:3]).half().float())) == wanted


def test_a_sampler_has_dense_steps_unless_it_goes_on_from_another():
    assert pattern(sample(patched(), SIGMAS[2:], sample(Patcher(), SIGMAS[:3]))) == "01"
    assert pattern(sample(patched(), SIGMAS[2:])) == "a1"  # video to video
    assert pattern(sample(patched(), SIGMAS, sample(patched(), SIGMAS))) == "a123"


def test_a_window_has_its_own_order_which_its_branches_share(monkeypatch):
    stores, run = [], forward.forward
    monkeypatch.setattr(forward, "forward", lambda *args: stores.append(args[-1].store) or run(*args))
    model = patched(options={"keep": 0.5, "min_tokens": 256}, dense_layers="1")
    sample(model, SIGMAS[1:], windows=([0, 1], [1, 2]), branches=(0, 1))
    assert [next(i for i, first in enumerate(stores) if first is store) for store in stores] == [0, 1, 0, 1]


def test_an_interrupted_run_leaves_nothing(monkeypatch):
    model, passes, make = patched(options={"keep": 0.5, "min_tokens": 256}), [], adapter.Sampling
    monkeypatch.setattr(adapter, "Sampling", lambda *args: passes.append(weakref.ref(own := make(*args))) or own)
    want = sample(model, SIGMAS[:4])
    with pytest.raises(KeyboardInterrupt):
        sample(model, SIGMAS[:4], before_run=mock.Mock(side_effect=[None, None, KeyboardInterrupt]))
    gc.collect()
    assert [own() for own in passes] == [None, None] and context.current().step is None
    assert torch.equal(sample(model, SIGMAS[:4]), want) and pattern(want) == "a12"


@pytest.mark.parametrize("place", ["before", "after", "chained", "between"])
def test_dense_calls_reach_the_users_kernel_once(place):
    lengths = []

    def make(previous):
        def kernel(func, q, k, *args, **kwargs):
            lengths.append(k.shape[1])
            chains = place in ("chained", "between")
            return previous(func, q, k, *args, **kwargs) if chains else func(q, k, *args, **kwargs)

        return kernel

    model = patched(Patcher().with_override(make)) if place == "before" else patched().with_override(make)
    got = sample(patched(model) if place == "between" else model, SIGMAS)
    assert pattern(got) == "a123" and torch.equal(got, sample(patched(), SIGMAS))
    assert (lengths.count(TOKENS), lengths.count(8)) == (8 if place == "chained" else 2, 8)


def test_a_second_node_takes_the_place_of_the_first():
    model = patched(patched(dense_steps=3), dense_steps=0)
    assert (
        pattern(sample(model, SIGMAS)) == "0123"
        and model.model_options["transformer_options"][OVERRIDE].previous is None
    )


def test_a_model_without_numbers_runs_and_says_that_dense_layers_did_nothing(caplog):
    got = sample(patched(Patcher(WanModel(numbered=False)), dense_layers="0"), SIGMAS)
    assert pattern(got, "call 2") == "a123" and len(caplog.messages) == 1
    assert "dense_layers has no effect" in report.as_text(sampling.story_of(got))


def test_what_outlives_a_run_is_made_outside_comfyuis_recorded_allocations(monkeypatch):
    events, run = [], forward.forward

    @contextlib.contextmanager
    def pause():
        events.append("pause")
        yield
        events.append("resume")

    monkeypatch.setitem(sys.modules, "comfy.model_prefetch", SimpleNamespace(pause_malloc_graph=pause))
    monkeypatch.setattr(forward, "forward", lambda *args: events.append("sparse") or run(*args))
    sample(patched(dense_steps=0), SIGMAS[3:])
    assert events[:3] == ["pause", "sparse", "resume"]


def family(name, **attributes):
    return type("Variant", (type(name, (), {}),), attributes)()


SEGMENTS = [(0, 7, "text"), (7, 19, "cond"), (19, 23, "ref_audio"), (23, 29, "audio"), (29, 65, "video")]
H3 = {"minimax_h3_layout": SimpleNamespace(signature=(7, 3, 6, 8, 3), segments=SEGMENTS)}
VIDEO, GRID, PATCH = (1, 16, 3, 5, 8), (3, 3, 4), (1, 2, 2)


@pytest.mark.parametrize(
    ("options", "inputs", "wanted"),
    [
        ({"grid_sizes": torch.Size(GRID)}, Inputs(), Layout(36, 0, GRID)),
        ({"grid_sizes": GRID}, Inputs(family("WanModel", ref_conv=1)), Layout(48, 12, GRID, (), ((0, 12),))),
        ({}, Inputs(family("WanModel", patch_size=PATCH), VIDEO), Layout(48, 0, GRID, (), ((36, 48),))),
        ({}, Inputs(family("HunyuanVideo", patch_size=PATCH), VIDEO, 5), Layout(45, 9, GRID, ((0, 9),))),
        (
            {},
            Inputs(family("HunyuanVideo", patch_size=PATCH), VIDEO, 5, (1, 16, 1, 6, 8)),
            Layout(53, 17, GRID, ((0, 5),), ((5, 17),)),
        ),
        ({}, Inputs(family("Flux", patch_size=2), (1, 16, 5, 8), 5), Layout(27, 5, (1, 3, 4), ((0, 5),), ((17, 27),))),
        ({"img_slice": [5, 40]}, Inputs(), Layout(40, 5, None, ((0, 5),))),
        (H3, Inputs(), Layout(65, 29, GRID, ((0, 7), (19, 23), (23, 29)), ((7, 19),))),
    ],
)
def test_layouts(options, inputs, wanted):
    assert find_layout(options, inputs, wanted.tokens) == wanted
    assert find_layout(options, inputs, 5) is None  # a refiner of the text
    assert find_layout({}, Inputs(family("Other"), VIDEO, 5), wanted.tokens) is None


def test_the_layout_reaches_the_method():
    tensors, options = clustered(1, HEADS, TOKENS, 16), {"preset": "vsa", "keep": 0.25, "min_tokens": 0}
    packed = SimpleNamespace(signature=(64, 7, 16, 16, 0), segments=[(0, 64, "text"), (64, TOKENS, "video")])
    own = patched(options=options).model_options["transformer_options"] | {"minimax_h3_layout": packed}
    got = attention(*tensors, HEADS, skip_reshape=True, skip_output_reshape=True, transformer_options=own)
    assert torch.equal(got, sc.attention(*tensors, grid=(7, 8, 8), grid_start=64, protect=[(0, 64)], **options))


def test_single_blocks_are_numbered_after_double_ones():
    flux = SimpleNamespace(double_blocks=[0] * 19, single_blocks=[0] * 38)
    assert [running_layer({"block_index": 2, "block_type": kind}, flux) for kind in ("double", "single")] == [2, 21]
    assert count_layers(flux) == 57 and running_layer({"block_index": 0, "block": ("input", 4)}, None) is None


@pytest.mark.parametrize(
    "text",
    [
        "0, 47-49", "0,47,48,49,", " 0 47 - 49 ", "[0, 47, 48, 49]", "0; 47\u201349",
        "0\r\n47..49\r\n", "0 and 47 to 49", '"0,\u00a047-49"', "0, -3, -2, \u22121", "00, 47--1, 48",
        "0, -3--1", "\ufeff0\uff0c\uff14\uff17\uff5e49",
    ],
)  # fmt: skip
def test_layers_as_people_type_them(text):
    assert parse_layers(text, 50) == {0, 47, 48, 49}
    assert parse_layers(" ", 50) == parse_layers("None", 50) == set()


@pytest.mark.parametrize(
    ("slip", "count"),
    [*((x, 50) for x in ("4o", "1.5", "47-", "49-47", "50", "-51", "1-2-3", "3 -1", "0-999999999999")), ("-1", None)],
)
def test_a_slip_is_named(slip, count):
    with pytest.raises(ValueError, match=f'dense_layers: "{slip}" '):
        parse_layers(f"0, {slip}, 2", count)


def test_the_report_maps_layers_down_and_steps_across():
    calls = [Call(f"layer {n}", False, reason="step 0 is dense", step=0) for n in range(2)]
    calls += [Call("layer 0", True, density, 0.04, step=1) for density in (0.9, 1.0, 0.8)]
    calls += [Call("layer 1", True, math.nan, math.nan, step=1, measured=False)]
    calls += [Call("refiner", False, reason=Short("8 keys are fewer than min_tokens (9)"), step=1)]
    story = sampling.Story(SIGMAS, True, calls)
    text, picture = report.as_text(story), (report.as_picture(story)[0] * 255).round()
    assert "2 dense: step 0 is dense" in text and report.SAMPLED in text and "refiner" not in text

    def colours(xs):
        return [tuple(picture[y, x].tolist()) for y in (150, 350) for x in xs]

    blue = tuple(round(pale + (full - pale) * 0.9) for pale, full in zip(report.PALE, report.BLUE))
    assert colours((150, 400)) == [report.DENSE, blue, report.DENSE, report.PAPER]
    assert colours((620, 870)) == [report.DENSE, report.RED, report.DENSE, report.PAPER]


@pytest.fixture
def nodes(monkeypatch):
    """nodes.py, on an API that only notes what it is given."""

    class Api:
        ComfyNode, Schema = type("ComfyNode", (), {"hidden": None}), SimpleNamespace
        Hidden = SimpleNamespace(unique_id="UNIQUE_ID")
        NodeOutput = staticmethod(lambda *results, ui=None: results)

        def __getattr__(self, kind):
            return SimpleNamespace(Input=lambda name, **details: SimpleNamespace(name=name, **details), Output=dict)

    monkeypatch.setitem(
        sys.modules, "comfy_api.latest", SimpleNamespace(ComfyExtension=object, io=Api(), ui=mock.MagicMock())
    )
    monkeypatch.setitem(sys.modules, "folder_paths", SimpleNamespace(get_filename_list=lambda folder: []))
    spec = importlib.util.find_spec("sparse_compile.integrations.comfyui.nodes")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


@pytest.mark.parametrize(
    ("changes", "options"),
    [
        ({}, {}),
        ({"target_error": 0.1, "int8": True}, {"target_error": 0.1, "precision": "int8"}),
        ({"keep": 0.2}, {"keep": 0.2}),
        *(({"min_tokens": given}, {"min_tokens": given}) for given in (0, 16384)),
        ({"preset": "vsa"}, {"preset": "vsa"}),
    ],
)
def test_the_widgets_become_options(nodes, changes, options):
    defaults = {widget.name: widget.default for widget in nodes.SparseCompileAttention.define_schema().inputs[1:]}
    (model,) = nodes.SparseCompileAttention.execute(Patcher(), **defaults | changes)
    own = model.get_attachment(adapter.KEY)
    assert (own.settings, own.schedule) == (parse(for_generation(options)), Schedule())


def saved_nodes(file):
    return json.loads(file.read_text(encoding="utf-8"))["nodes"]


@pytest.mark.parametrize("file", sorted(ROOT.glob("example_workflows/*.json")), ids=lambda file: file.stem)
def test_a_template_has_the_defaults_a_picture_and_its_models(nodes, file):
    defaults = [widget.default for widget in nodes.SparseCompileAttention.define_schema().inputs[1:]]
    ours = [node["widgets_values"] for node in saved_nodes(file) if node["type"] == "SparseCompileAttention"]
    assert ours and all(values == defaults for values in ours) and file.with_suffix(".jpg").exists()
    for node in filter(lambda node: node["type"].endswith("Loader"), saved_nodes(file)):
        (model,) = node["properties"]["models"]
        assert model["name"] == node["widgets_values"][0] and model["url"].endswith(
            f"{model['directory']}/{model['name']}"
        )


def test_a_workflow_of_a_release_keeps_its_values(nodes):
    """A workflow holds them by position, and also lists the names that they had."""
    saved = {node["type"]: node for node in saved_nodes(ROOT / "tests/released/6fb5b7d/wan_text_to_video.json")}
    node, widgets = saved["SparseCompileAttention"], nodes.SparseCompileAttention.define_schema().inputs[1:]
    values = dict(zip((widget.name for widget in widgets), node["widgets_values"]))
    assert list(values) == [entry["name"] for entry in node["inputs"] if "widget" in entry]
    own = nodes.SparseCompileAttention.execute(Patcher(), **values)[0].get_attachment(adapter.KEY)
    assert (own.settings, own.schedule) == (parse({"target_error": 0.05}), Schedule(dense_steps=1))
    assert [widget.name for widget in widgets if not getattr(widget, "advanced", False)] == ["target_error"]


@pytest.mark.parametrize("reported", [False, True])
def test_only_a_workflow_with_a_report_measures_every_call(nodes, monkeypatch, reported):
    job = (0, "id", {"1": {"class_type": "SparseCompileReport" if reported else "KSampler"}})
    queue = SimpleNamespace(get_current_queue_volatile=lambda: ([job], []))
    server = SimpleNamespace(PromptServer=SimpleNamespace(instance=SimpleNamespace(prompt_queue=queue)))
    monkeypatch.setitem(sys.modules, "server", server)
    (model,) = nodes.SparseCompileAttention.execute(Patcher(), **SLA)
    latent = sample(model, SIGMAS)
    assert all(call.measured for call in long_calls(latent)) == reported

    def text(*inputs):
        return nodes.SparseCompileReport.execute(*inputs)[1]

    assert text({"samples": latent}) == text({"samples": latent + 1}, model).replace(f"{report.CHANGED}\n", "")
    assert "6 of 8" in text({"samples": latent}) and text({"samples": latent + 1}, Patcher()) == report.UNKNOWN
