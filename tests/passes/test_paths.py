"""Module paths are those of `named_modules()` whatever hooks there are, and the backend's warnings are true."""

import functools
import warnings

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import EXACT, skip_inductor
from reference import assert_close, error
from torch import nn

import sparse_compile as sc
from sparse_compile import idle

OPTIONS = {"preset": "sla", "keep": 0.3, "min_tokens": 0, "block_size": (64, 64)}
PATHS = [f"blocks.{layer}.{part}" for layer in range(3) for part in ("first", "second")]


@pytest.fixture(autouse=True)
def _without_inductor(monkeypatch):
    skip_inductor(monkeypatch)


class Attend(nn.Module):
    def forward(self, x):
        return F.scaled_dot_product_attention(x, x.flip(2), x)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = Attend(), Attend()

    def forward(self, x):
        return x + self.first(x) + self.second(x + 1)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(Layer() for _ in range(3))

    def forward(self, x):
        x = x * 2
        for block in self.blocks:
            x = block(x)
        return x / 2


def hooked(kinds=(), breaks=True):
    """As offloading does it: `forward` is replaced by a function that holds the old one."""

    def run(saved, x):
        if breaks:
            torch._dynamo.graph_break()
        return saved["forward"](x)

    model = Model()
    for module in model.modules():
        if isinstance(module, kinds):
            module.forward = functools.partial(run, {"forward": module.forward})
    return model


def sparse_paths(function, *args):
    with sc.record() as log:
        function(*args or [torch.randn(1, 1, 256, 8)])
    return [call.module for call in log.calls if call.sparse]


def warnings_of(function, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = torch.compile(function, backend="sparse_attn", options=options)
        for _ in range(2):
            compiled(torch.randn(1, 1, 256, 8))
    return [str(warning.message) for warning in caught if "sparse_attn" in str(warning.message)]


@pytest.mark.parametrize("way", ["module", "in place", "function", "forward"])
@pytest.mark.parametrize("hooks", [(Layer, False), (Layer, True), (Attend, True)], ids=["traced", "blocks", "leaves"])
def test_globs_and_records_under_hooks(hooks, way):
    model, options = hooked(*hooks), OPTIONS | {"include": ["*.first", "blocks.2"], "exclude": "blocks.0"}
    if way == "in place":
        model.compile(backend="sparse_attn", options=options)
    else:
        target = {"module": model, "function": lambda x, model=model: model(x), "forward": model.forward}[way]
        model = torch.compile(target, backend="sparse_attn", options=options)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sparse_attn")
        for _ in range(2):
            assert sparse_paths(model) == ["blocks.1.first", "blocks.2.first", "blocks.2.second"]


def test_an_excluded_block_trains_densely_in_a_shared_graph():
    model, x = hooked(Layer), torch.randn(1, 1, 256, 8, requires_grad=True)
    dense, mixed = (
        torch.compile(model, backend="sparse_attn", options=OPTIONS | {"exclude": glob})
        for glob in ("blocks.[012]", "blocks.[01]")
    )
    with pytest.warns(UserWarning, match="rewrote nothing.*'exclude'"):
        want, got, sparse = (torch.autograd.grad(run(x).square().sum(), x)[0] for run in (model, dense, mixed))
    assert_close(got, want, 1e-4)
    assert error(sparse, want) > 1e-2


def test_cuda_graphs_cannot_tell_blocks_apart_and_say_so():
    options = OPTIONS | {"mode": "reduce-overhead"}
    (message,) = warnings_of(hooked(Layer), **options, exclude="blocks.1")
    assert "one graph serves" in message and "sparse_compile.enable" in message
    assert (
        len(sparse_paths(torch.compile(hooked(Layer), backend="sparse_attn", options=options | {"exclude": "*.first"})))
        == 3
    )


def test_a_step_hears_the_true_paths():
    compiled = torch.compile(hooked(Layer), backend="sparse_attn", options=OPTIONS)
    steps = sc.Steps(2)
    for index, wanted in enumerate(([], PATHS)):
        with steps.step(index):
            assert sparse_paths(compiled) == wanted


@torch.no_grad()
def test_diffusers_fp8_storage():
    hooks, model = pytest.importorskip("diffusers.hooks"), Model()
    for block in model.blocks:
        block.first = nn.Sequential(nn.Linear(8, 8), Attend())
    hooks.apply_layerwise_casting(model, torch.float8_e4m3fn, torch.float32)
    compiled = torch.compile(model, backend="sparse_attn", options=OPTIONS | {"exclude": ["*.second", "blocks.1"]})
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "sparse_attn")
        assert sparse_paths(compiled) == ["blocks.0.first.1", "blocks.2.first.1"]


@pytest.mark.parametrize("kinds", [(), Layer], ids=["whole", "broken"])
def test_a_glob_that_names_nothing_warns_once_with_near_names(kinds):
    (message,) = warnings_of(hooked(kinds), **OPTIONS, exclude=["*.frist", "blocks.2.second"])
    assert "'*.frist'" in message and "Did you mean '*.first'" in message and "Model" in message


def test_a_function_has_the_paths_of_its_modules():
    model = Model()
    (message,) = warnings_of(lambda x: model(x), **OPTIONS, include=["blocks.1.first", "block"])
    assert "'block'" in message and "Did you mean 'blocks'" in message


def test_nothing_is_said_before_the_last_graph_is_seen():
    class Late(nn.Module):
        def forward(self, x):
            for step in (nn.functional.normalize, lambda x: x + 1, Attend().forward):
                torch._dynamo.graph_break()
                x = step(x)
            return x

    assert not warnings_of(Late(), **EXACT)
    assert not warnings_of(Late(), **EXACT)  # from Dynamo's cache
    (message,) = warnings_of(Late())
    assert "short" in message and "'min_tokens'" in message


def test_attention_that_no_graph_holds_is_not_denied():
    model = hooked(Layer)
    for block in model.blocks:
        block.first.forward = block.second.forward = torch.compiler.disable(Attend().forward)
    (message,) = warnings_of(model, **EXACT)
    assert "graph breaks" in message and "sparse_compile.enable" in message and "no attention" not in message


def test_numpy_in_the_options():
    plain = OPTIONS | {"protect": [(0, 9)], "replay": False, "exclude": ["blocks.0"]}
    theirs = {key: np.array(x) if isinstance(x, (list, tuple)) else np.array(x)[()] for key, x in plain.items()}
    model, x = Model(), torch.randn(1, 1, 256, 8)
    got, want = (torch.compile(model, backend="sparse_attn", options=options)(x) for options in (theirs, plain))
    assert torch.equal(got, want) and error(got, model(x)) > 1e-2


def test_a_backend_that_never_ran_says_so_at_exit(monkeypatch):
    at_exit = {idle.warn_if_never_run}
    monkeypatch.setattr("atexit.unregister", at_exit.discard)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        idle.warn_if_never_run()  # nothing was compiled

    model = Model()
    model.generate = lambda x: model(x)
    compiled = torch.compile(model, backend="sparse_attn", options=OPTIONS)
    assert not sparse_paths(compiled.generate) and at_exit
    with pytest.warns(UserWarning, match=r"generate\(\).*model.compile\("):
        idle.warn_if_never_run()
    assert sparse_paths(compiled) == PATHS and not at_exit
