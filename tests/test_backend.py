"""`torch.compile(backend="sparse_attn")` through Inductor, with the compiler's features."""

import copy
import io
import os
import subprocess
import sys
import uuid
import warnings

import pytest
import torch
import torch.nn.functional as F
from models import EXACT, Block, skip_inductor, sparse, through_aot_autograd
from reference import assert_close, clustered, error
from torch import nn
from torch._dynamo.utils import counters
from torch._inductor.cudagraph_trees import get_manager
from torch._inductor.utils import get_first_incompatible_cudagraph_node
from torch.utils.checkpoint import checkpoint

import sparse_compile as sc


def block_and_input(device, tokens=600, **arguments):
    return Block(**arguments).to(device.device, device.dtype), device.randn(2, tokens, 128)


@pytest.fixture
def inductor_only_on_a_gpu(device, monkeypatch):
    if device.device == "cpu":
        skip_inductor(monkeypatch, through_aot_autograd)


def attend(q, k, v):
    return F.scaled_dot_product_attention(q, k, v)


@torch.no_grad()
def test_recording_needs_no_recompile(device):
    tensors = device.put(*clustered(1, 2, 2048, 64))
    compiled = sparse(attend)
    out = compiled(*tensors)
    with torch.compiler.set_stance("fail_on_recompile"), sc.record() as log:
        assert torch.equal(compiled(*tensors), out)
    compiled(*tensors)
    (call,) = log.calls
    assert call.density < 0.5 and call.estimated_error <= 0.05 and call.head_density.shape == (1, 2)
    assert 1e-4 < error(out, attend(*tensors)) < 0.06


@torch.no_grad()
@pytest.mark.parametrize("options", [{"preset": "sla", "keep": 0.3}, EXACT], ids=["sla", "exact"])
def test_twenty_lengths_share_a_graph(device, options):
    model, _ = block_and_input(device, is_causal=True)
    counters.clear()
    compiled = torch.compile(model, backend="sparse_attn", options=options | {"min_tokens": 300}, dynamic=True)
    for tokens in range(200, 940, 37):
        x = device.randn(2, tokens, 128)
        with sc.record() as log:
            out = compiled(x)
        assert log.calls[0].sparse == (tokens >= 300)
        if options is EXACT or tokens < 300:
            assert_close(out, model(x))
    assert counters["stats"]["unique_graphs"] <= 2


@pytest.mark.parametrize("tokens", [pytest.param(100, marks=pytest.mark.dense), 600])
def test_training_with_dynamic_shapes(device, tokens):
    model, x = block_and_input(device, tokens)
    compiled = torch.compile(model, backend="sparse_attn", options={"keep": 1.0, "min_tokens": 300}, dynamic=True)
    got, want = (torch.autograd.grad(run(x).square().sum(), model.qkv.weight)[0] for run in (compiled, model))
    assert_close(got, want, 2e-2 if x.is_cuda else 1e-4)


def test_checkpointing_gives_the_same_gradients(device, inductor_only_on_a_gpu):
    model, x = block_and_input(device)
    runs = (sparse(model, keep=0.5), sparse(lambda x: checkpoint(model, x, use_reentrant=False), keep=0.5), model)
    plain, recomputed, dense = (torch.autograd.grad(run(x).square().sum(), model.qkv.weight)[0] for run in runs)
    assert_close(recomputed, plain)
    assert error(plain, dense) > 2 * error(recomputed, plain) + 1e-5


def test_a_model_fine_tunes_as_it_does_densely(device, inductor_only_on_a_gpu):
    def losses(compile_model):
        torch.manual_seed(0)
        model = nn.Sequential(Block(), Block()).to(device.device)
        x, _, target = (t[0].to(device.device) for t in clustered(1, 1, 1024, 128))
        x = x + 2 * torch.randn_like(x)
        run, optimizer, found = compile_model(model), torch.optim.Adam(model.parameters(), 3e-3), []
        for _ in range(20):
            with torch.autocast(device.device, torch.bfloat16, enabled=x.is_cuda):
                loss = F.mse_loss(run(x) - x, target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            found.append(loss.item())
        return found

    with sc.record() as log:
        got = losses(lambda model: sparse(model, keep=0.5))
    assert sum(call.density for call in log.calls) < 0.8 * len(log.calls)
    assert got[-1] < 0.5 * got[0]
    assert got == pytest.approx(losses(lambda model: model), rel=0.1)


@torch.no_grad()
def test_two_models_of_one_class_keep_their_own_options():
    first, x, options = Block(), torch.randn(1, 1024, 128), {"preset": "sla", "min_tokens": 0}
    compiled = []
    for model, keep in ((first, 0.25), (copy.deepcopy(first), 0.75)):
        options["keep"] = keep  # one dict, changed and used again
        compiled.append(torch.compile(model, backend="sparse_attn", options=options))
        compiled[-1](x)
    with sc.record() as log:
        for run in compiled * 2:
            run(x)
    assert [call.density for call in log.calls] == [0.25, 0.75] * 2


@torch.no_grad()
@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_modes_redo_the_selection_for_every_input(device, mode):
    compiled = sparse(attend, mode=mode)
    counters.clear()
    for _ in range(5):
        tensors = device.put(*clustered(1, 2, 2048, 64))
        assert_close(compiled(*tensors), sc.attention(*tensors, min_tokens=0))
    if device.device == "cuda":
        assert not counters["inductor"]["cudagraph_skips"]
        assert any(get_manager(torch.cuda.current_device(), create_if_none_exists=False).get_roots())


def test_nothing_bars_the_ops_from_cuda_graphs():
    """What Inductor looks at on any device before it captures a graph."""
    graph = torch.fx.experimental.proxy_tensor.make_fx(
        lambda *xs: sc.attention(*xs, is_causal=True, min_tokens=0), tracing_mode="fake"
    )(*torch.randn(3, 1, 2, 256, 16))
    (op,) = graph.graph.find_nodes(op="call_function", target=torch.ops.sparse_attn.attention.default)
    assert get_first_incompatible_cudagraph_node(graph) is None and torch.Tag.cudagraph_unsafe not in op.target.tags


def test_mode_and_options_reach_inductor(monkeypatch):
    seen = []

    def compile_fx(graph, inputs, config_patches, **_):
        seen.append(config_patches)
        return graph.forward

    monkeypatch.setattr("torch._inductor.compile_fx.compile_fx", compile_fx)
    x = torch.randn(1, 1, 8192, 8)
    torch.compile(attend, backend="sparse_attn", mode="reduce-overhead")(x, x, x)
    sparse(attend, mode="max-autotune", inductor={"triton.cudagraphs": False, "epilogue-fusion": False})(x, x, x)
    assert seen[0] == {"triton.cudagraphs": True}
    assert seen[1]["max_autotune"] and not seen[1]["triton.cudagraphs"] and not seen[1]["epilogue_fusion"]


def test_a_bad_option_is_a_plain_value_error_even_where_dynamo_hides_errors():
    x, compiled = torch.zeros(1, 8), torch.compile(lambda x: x.add_(1), backend="sparse_attn", options={"kep": 0.1})
    for _ in range(2):
        with torch._dynamo.config.patch(suppress_errors=True), pytest.raises(ValueError, match="'kep'"):
            compiled(x)
    assert not x.any()


def warnings_of(function, **options):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        compiled = torch.compile(function, backend="sparse_attn", options=options)
        for tokens in (200, 200, 300):
            compiled(torch.randn(1, 1, tokens, 8))
    return [str(warning.message) for warning in caught if "sparse_attn" in str(warning.message)]


def test_a_compile_that_rewrites_nothing_warns_once():
    def broken(x):
        x = x.view(x.shape)
        torch._dynamo.graph_break()
        x = F.scaled_dot_product_attention(x, x, x)
        torch._dynamo.graph_break()
        return x.view(-1)

    (message,) = warnings_of(broken, exclude="*")
    assert "exclude" in message
    assert not warnings_of(broken, min_tokens=0)
    (message,) = warnings_of(lambda x: x.view(-1))
    assert "no attention" in message


@pytest.mark.parametrize("backend", ["sparse_attn", "aot_eager"])
def test_the_function_compiles_with_its_own_options(backend):
    def function(q, k, v):
        return sc.attention(q, k, v, preset="sla", keep=0.25, min_tokens=0, protect=[(0, 1)])

    tensors = clustered(1, 1, 1024, 32)
    assert torch.equal(torch.compile(function, backend=backend, fullgraph=True)(*tensors), function(*tensors))


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_is_rewritten_saved_and_loaded(strict):
    class Model(nn.Module):
        def forward(self, q, k, real):
            j = torch.arange(q.shape[2])
            k = k.repeat_interleave(2, 1)
            return F.scaled_dot_product_attention(q, k, k, ((j <= j[:, None]) & real).to(q.device))

    def inputs(tokens):
        return torch.randn(1, 4, tokens, 32), torch.randn(1, 2, tokens, 32), torch.rand(tokens) < 0.9

    tokens = torch.export.Dim.DYNAMIC
    shapes = ({2: tokens}, {2: tokens}, {0: tokens})
    program = sc.rewrite(torch.export.export(Model(), inputs(300), dynamic_shapes=shapes, strict=strict), **EXACT)
    torch.export.save(program, stored := io.BytesIO())
    loaded, tensors = torch.export.load(stored).module(), inputs(500)
    with sc.record() as log:
        assert_close(loaded(*tensors), Model()(*tensors))
    assert log.calls[0].sparse


def test_a_new_version_of_our_code_compiles_the_backward_again(monkeypatch):
    x, misses = torch.randn(1, 1, 256, 16, requires_grad=True), []
    first, second = uuid.uuid4().hex, uuid.uuid4().hex
    for version in (first, first, second):
        monkeypatch.setattr("sparse_compile.backend.code_version", lambda version=version: version)
        torch.compiler.reset()
        counters.clear()
        sparse(attend, keep=0.5)(x, x, x).sum().backward()
        misses.append(counters["inductor"]["fxgraph_cache_miss"])
    assert misses == [2, 0, 2]


@pytest.mark.slow
def test_processes_that_share_a_cache_get_their_own_graphs(tmp_path):
    script = """
import sys, torch
torch.manual_seed(0)
x = torch.randn(1, 1, 1024, 16)
options = {"preset": "sla", "min_tokens": 0, "keep": float(sys.argv[1])}
backend = {"backend": "sparse_attn", "options": options} if options["keep"] else {}
attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, scale=0.1)
out = torch.compile(attend, **backend)(x)
print(float((out - attend(x)).norm() / out.norm()))
"""
    environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    errors = [
        float(subprocess.check_output([sys.executable, "-c", script, keep], env=environment, cwd=tmp_path))
        for keep in ("0", "0.1", "1.0")
    ]
    assert errors[0] < 1e-5 and errors[2] < 1e-5 and errors[1] > 0.1
