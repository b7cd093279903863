"""The adapter beside a faster kernel, a rival, a compiled model and earlier workflows, with no ComfyUI."""

import functools
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch
from host import HEADS, OVERRIDE, TOKENS, Patcher, WanModel, attention, dense, sample
from test_contract import SIGMAS, SLA, _forget, long_calls, nodes, patched, pattern  # noqa: F401

import sparse_compile as sc
from sparse_compile.integrations.comfyui import forward, report, sampling, speed
from sparse_compile.integrations.comfyui.hook import HookCall
from sparse_compile.integrations.comfyui.layouts import Inputs, is_on_picture
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.runtime import timing
from sparse_compile.kernels.runtime.calls import Gain
from sparse_compile.kernels.spec import lengths, reasons


def status(latent):
    return report.as_status(sampling.story_of(latent))


def counting(lengths_seen):
    return lambda _: lambda func, q, k, *args, **kwargs: lengths_seen.append(k.shape[1]) or func(q, k, *args, **kwargs)


class Container:
    def __init__(self, tensor):
        self.tensor = tensor

    def peek(self):
        return self.tensor

    def take(self):
        return vars(self).pop("tensor")


@pytest.mark.parametrize("place", ["default", "before", "after"])
def test_a_dense_kernel_can_free_its_inputs(monkeypatch, place):
    alive = []

    def owning(*args, **kwargs):
        references = [weakref.ref(container.take()) for container in args[:3]]
        alive.append([reference() is not None for reference in references])
        return torch.zeros(1, TOKENS, 32)

    def kernel(*args, **kwargs):
        raise AssertionError("it was lent the tensors")

    class Packing(WanModel):
        def __call__(self, x, sigma, concat, context, control, options):
            for _ in range(2):
                containers = [Container(tensor.clone()) for tensor in self.tensors]
                options[OVERRIDE].container_function(*containers, HEADS, transformer_options=options)
                assert not any(map(vars, containers))
            return x

    kernel.container_function, owning.__wrapped__ = owning, kernel
    monkeypatch.setitem(sys.modules, "comfy.ldm.modules.attention", SimpleNamespace(optimized_attention=owning))
    model = Patcher(Packing())
    model = patched(model.with_override(lambda _: kernel) if place == "before" else model, dense_steps=1)
    got = sample(model.with_override(lambda _: kernel) if place == "after" else model, SIGMAS)
    assert alive == [[False] * 3] * 2 and pattern(got, "call 1") == "a123"


def test_graphs_with_and_without_the_patch_are_kept_apart():
    """TorchCompileModel's guards, in both orders."""
    torch.compiler.reset()

    @torch.compile(backend="eager", options={"guard_filter_fn": lambda xs: ["options" not in x.name for x in xs]})
    def block(q, k, v, options):
        override = options.get(OVERRIDE)
        return override(dense, q, k, v, HEADS, transformer_options=options) if override else dense(q, k, v, HEADS)

    class Compiled(WanModel):
        def __call__(self, x, sigma, concat, context, control, options):
            return block(*self.tensors, options)[..., :4].reshape(x.shape)

    model = Patcher(Compiled())
    before, sparse, after = (sample(x, SIGMAS) for x in (model, patched(model, dense_steps=0), model))
    assert pattern(sparse, "call 0") == "0123" and torch.equal(before, after) and not torch.equal(before, sparse)
    assert torch.is_autocast_cache_enabled()


def test_a_rival_that_takes_later_calls_is_named(monkeypatch):
    def make(ours):
        def rival(func, q, k, *args, **kwargs):
            takes = q.shape == k.shape and kwargs["transformer_options"]["sigmas"] < 0.8
            return func(q, k, *args, **kwargs) if takes else ours(func, q, k, *args, **kwargs)

        return rival

    known = SimpleNamespace(NODE_CLASS_MAPPINGS={"Id": Container}, NODE_DISPLAY_NAME_MAPPINGS={"Id": "Other Sparse"})
    monkeypatch.setitem(sys.modules, "nodes", known)
    got = sample(patched(dense_steps=0).with_override(make), SIGMAS)
    assert pattern(got) == "01cd" and 'Another node, "Other Sparse", takes attention' in status(got)
    assert status(got).startswith("Skipped 38%")  # three quarters of half the long calls


def test_a_node_that_goes_around_the_hook_is_named():
    model = patched(Patcher(type("Idle", (WanModel,), {"__call__": lambda self, x, *_: x})()))
    model.object_patches = {"diffusion_model.blocks.0.self_attn.forward": functools.partial(dense)}
    assert "Another node, dense in host, takes attention" in status(sample(model, SIGMAS))


def test_blocks_that_have_no_index_are_numbered_and_keep_their_replacements():
    class MiniMaxH3Model(WanModel):
        blocks = [None] * 3

        def __call__(self, x, sigma, concat, context, control, options):
            def block(arguments):
                return attention(*self.tensors, heads=HEADS, transformer_options=options)

            for index in range(3):
                options["patches_replace"]["dit"]["double_block", index]({}, {"original_block": block})
            return x

    model = patched(Patcher(MiniMaxH3Model()), dense_layers="0", dense_steps=0)
    model.model_options["transformer_options"]["patches_replace"] = {"dit": {("double_block", 1): skipping}}
    got = sample(model, SIGMAS)
    assert [pattern(got, f"layer {n}") for n in range(3)] == ["abcd", "abcd", "0123"]
    assert "skipping in test_other_nodes, ran or skipped" in status(got)


def skipping(arguments, extra):
    return None


@pytest.mark.parametrize(
    ("queries", "keys", "wanted"),
    [
        (1024, 1024, True), (1100, 1100, True),  # with a reference
        (256, 768, True),  # a frame attends to those before it
        (1024, 512, False), (1024, 257, False), (1024, 2048, False),  # the prompt, an image, and a long prompt
        (120, 1024, False), (120, 120, False),  # sound
    ],
)  # fmt: skip
def test_only_the_pictures_attention_may_go_sparse(queries, keys, wanted):
    assert is_on_picture({"grid_sizes": (4, 16, 16)}, Inputs(text=2048), queries, keys) == wanted


def test_a_model_with_no_grid_is_not_told_to_give_one():
    options = patched(options={"preset": "vsa", "min_tokens": 0}).model_options["transformer_options"]
    with sc.record() as log:
        attention(*WanModel().tensors, HEADS, transformer_options=options)
    assert "choose the preset auto" in log.calls[0].reason


def test_a_faster_kernel_needs_longer_calls(monkeypatch):
    monkeypatch.setattr(lengths, "card_speed", lambda _: 0.25)

    def why(heads, tokens, dense_speed, **options):
        size = lengths.Size(torch.device("cuda"), heads, tokens, tokens, 128, dense_speed=dense_speed)
        return lengths.why_short.__wrapped__(size, parse(options), True)

    assert not why(12, 16384, 1) and "20480" in why(12, 16384, 2.5) and not why(12, 20480, 2.5)
    assert not why(2, 20480, 1) and "too little work" in why(2, 20480, 2.5) and not why(12, 9000, 2.5, min_tokens=0)


def test_a_layer_that_cannot_beat_the_users_kernel_goes_to_it(monkeypatch):
    monkeypatch.setattr(forward, "TIMED_DEVICES", {"cpu"})
    monkeypatch.setattr(timing, "_probe", lambda work: work.pairs / (HEADS * TOKENS**2))
    found = {}
    for own in (1, 1000):
        monkeypatch.setattr(forward, "dense_speed", lambda *_, own=own: own)
        model = patched(Patcher().with_override(counting(seen := [])), {"target_error": 0.3, "min_tokens": 256})
        calls = long_calls(got := sample(model, SIGMAS))
        found[own] = sum(isinstance(call.reason, reasons.NoGain) for call in calls)
        assert len(calls) == 8 and seen.count(TOKENS) == found[own]
        assert Gain.of(calls).dense_seconds == pytest.approx(8 / own)
    assert found[1] == 0 < found[1000]
    assert "your dense kernel's" in status(got) and "about 1000x as fast" in status(got)


@pytest.mark.parametrize(("seconds", "wanted"), [([9.0, 0.42], 2.5), ([0.9, 0.9], 1), ([3.0, 3.0], 1)])
def test_a_kernel_is_timed_once_and_after_it_has_compiled(monkeypatch, seconds, wanted):
    now, seconds = [0.0], list(seconds)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: now[0]))
    monkeypatch.setattr(timing, "_probe", lambda work: work.pairs / (HEADS * TOKENS**2))

    def kernel(func, *args, **kwargs):
        now[0] += seconds.pop(0)

    call = HookCall(dense, (*WanModel().tensors, HEADS), {})
    assert [speed.dense_speed(call, kernel) for _ in range(2)] == [wanted] * 2


@pytest.mark.gpu
def test_a_gpu_kernel_is_timed_against_sdpa():
    def quarter(func, q, k, v, *args, **kwargs):
        return func(q, k[:, :, :4096], v[:, :, :4096], *args, **kwargs)

    tensors = torch.randn(3, 1, 8, 16384, 128, device="cuda", dtype=torch.bfloat16)
    call = HookCall(dense, (*tensors, 8), {"skip_reshape": True, "skip_output_reshape": True})
    assert speed.dense_speed(call, quarter) > speed.dense_speed(call, None) >= 1


@pytest.fixture
def server(monkeypatch):
    """Its `run(graph, node)` says what is executing."""
    state, texts = SimpleNamespace(), []
    queue = SimpleNamespace(get_current_queue_volatile=lambda: ([(0, state.prompt_id, state.graph)], []))
    instance = SimpleNamespace(prompt_queue=queue, client_id="c", send_progress_text=lambda *sent: texts.append(sent))
    monkeypatch.setitem(sys.modules, "server", SimpleNamespace(PromptServer=SimpleNamespace(instance=instance)))
    monkeypatch.setitem(sys.modules, "comfy_execution.utils", SimpleNamespace(get_executing_context=lambda: state))

    def run(graph, node):
        graph = {name: {"class_type": name.rstrip("2"), "inputs": inputs} for name, inputs in graph.items()}
        vars(state).update(graph=graph, node_id=node, prompt_id=str(graph))

    return SimpleNamespace(run=run, texts=texts)


def test_a_report_shows_only_a_sampler_that_is_upstream(server, nodes):  # noqa: F811
    def text(graph, latent, model=None):
        server.run(graph, "report")
        return nodes.SparseCompileReport.execute({"samples": latent}, model)[1]

    first = {"ours": {"keep": 0.25}, "sampler": {"model": ["ours", 0], "seed": 1}}
    server.run(first, "sampler")
    latent, link = sample(model := patched(), SIGMAS), {"report": {"latent": ["sampler", 0]}}
    renamed = {"ours2": first["ours"], "sampler": {"model": ["ours2", 0], "seed": 1}}
    assert "6 of 8" in text(first | link, latent) == text(renamed | link, latent)  # from ComfyUI's cache
    assert report.CHANGED in text(first | link, latent + 1, model)
    without = {"ours": first["ours"], "sampler": {"seed": 1}, "report": link["report"] | {"model": ["ours", 0]}}
    assert text(without, latent) == text(without, latent + 1, model) == report.UNKNOWN


def test_the_node_says_what_its_sampler_is_doing(server, nodes, monkeypatch):  # noqa: F811
    monkeypatch.setattr(nodes.SparseCompileAttention, "hidden", SimpleNamespace(unique_id="7"))
    server.run({"sampler": {}}, "sampler")
    (model,) = nodes.SparseCompileAttention.execute(Patcher(), **SLA)
    got = sample(model, SIGMAS)
    with pytest.raises(ZeroDivisionError):
        sample(model, SIGMAS, before_run=lambda: 1 / 0)
    texts, targets = [text for text, *_ in server.texts], {sent[1:] for sent in server.texts}
    assert texts == ["Sampling...", status(got), "Sampling...", "The sampler did not finish."]
    assert targets == {("7", "c")} and texts[1].startswith("Skipped 56%") and "No trained layers were found" in texts[1]
