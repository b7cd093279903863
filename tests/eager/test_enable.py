"""Sparse attention with no compile."""

import copy
import pickle
import sys
import threading
import warnings

import flash_ops
import pytest
import torch
import torch.nn.functional as F
import zoo
from models import Block, skip_inductor
from reference import assert_close
from torch import nn
from torch.utils.checkpoint import checkpoint

import sparse_compile as sc
from sparse_compile.eager.models import suspended
from sparse_compile.idle import NothingRewrittenWarning
from sparse_compile.kernels import backends
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.sdpa import decide
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.options import UnmatchedGlobWarning

SPARSE = {"min_tokens": 256, "keep": 0.4}
PATHS = [f"blocks.{number}.attn" for number in range(3)]


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn = Block(32, 1)

    def forward(self, x):
        return self.attn(x).sin()


class Net(nn.Module):
    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        self.blocks, self.run = nn.ModuleList(Layer() for _ in range(3)), run

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return x


class Calls(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.forward = function


@pytest.fixture
def net(device):
    return Net().to(device.device, device.dtype).requires_grad_(False), device.randn(1, 600, 32)


def logged(function, *args, **kwargs):
    with sc.record() as log:
        return function(*args, **kwargs), log.calls


def sparse_paths(function, *args, **kwargs):
    return [call.module for call in logged(function, *args, **kwargs)[1] if call.sparse]


def by_hand(model, x, dense=(), options=SPARSE):
    for number, block in enumerate(layer.attn for layer in model.blocks):
        q, k, v = block.qkv(x)[:, None].chunk(3, 3)
        out = F.scaled_dot_product_attention(q, k, v) if number in dense else sc.attention(q, k, v, **options)
        x = (x + block.out(out[:, 0])).sin()
    return x


def test_it_touches_only_that_model_and_can_be_undone(net):
    model, x = net
    other, dense, want = copy.deepcopy(model), model(x), by_hand(model, x)
    before = [dict(vars(part)) for part in model.modules()]
    assert sc.enable(model, **SPARSE) is model
    got, calls = logged(model, x)
    assert torch.equal(got, want) and not torch.equal(got, dense) and [call.module for call in calls] == PATHS
    assert sparse_paths(other, x) == [] and sparse_paths(model.blocks[1], x) == PATHS[1:2]
    assert model.state_dict().keys() == other.state_dict().keys()
    assert sc.disable(model) is model and sc.disable(model) is model
    assert [vars(part) for part in model.modules()] == before and torch.equal(model(x), dense)


def test_a_second_call_replaces_the_options_and_layers_go_by_path(net):
    model, x = net
    for options, kept in [({"exclude": "blocks.0"}, PATHS[1:]), ({"dense_layers": [-1, 0]}, PATHS[1:2])]:
        assert sparse_paths(sc.enable(model, **SPARSE, **options), x) == kept
    with suspended([model]):
        assert sparse_paths(model, x) == [] and sparse_paths(sc.enable(model, **SPARSE), x) == PATHS
    assert sparse_paths(model, x) == PATHS[1:2]
    assert sparse_paths(sc.enable(model, **SPARSE, include="*.2.attn"), x) == PATHS[2:]
    with pytest.warns(UnmatchedGlobWarning):
        sc.enable(model, exclude="block.0")


@pytest.mark.parametrize(
    "options",
    [{"kep": 1}, {"mode": "default"}, {"dense_steps": 1}, {"dense_layers": [3]}, {"dense_layers": 0}, {"layout": 1}],
    ids=str,
)
def test_bad_arguments_leave_the_earlier_options(options):
    model = sc.enable(Net(), **SPARSE, exclude="blocks.0")
    with pytest.raises(ValueError, match=repr(*options)):
        sc.enable(model, **options)
    assert sparse_paths(model, torch.randn(1, 300, 32)) == PATHS[1:]
    with pytest.raises(TypeError, match="not a function"):
        sc.enable(lambda x: x)


def test_layers_given_as_text_are_quoted_as_typed():
    with pytest.raises(ValueError, match=r"list of numbers .* not '0, 1-2'"):
        sc.enable(Net(), dense_layers="0, 1-2")


def test_a_copy_has_its_own_weights_and_a_pickle_is_the_plain_model():
    model, x = sc.enable(Net(checkpointed), **SPARSE).requires_grad_(False), torch.randn(1, 300, 32)
    twin = copy.deepcopy(model)
    twin.blocks[0].attn.out.weight.zero_()
    assert torch.equal(twin(x), by_hand(twin, x)) and sparse_paths(sc.disable(twin), x) == []
    assert sparse_paths(model, x) == PATHS and sparse_paths(pickle.loads(pickle.dumps(model)), x) == []


def test_an_interrupt_leaves_nothing_on(net):
    model, x = net

    def interrupt(*_):
        raise KeyboardInterrupt

    model.blocks[1].attn.register_forward_hook(interrupt)
    with pytest.raises(KeyboardInterrupt):
        sc.enable(model, **SPARSE)(x)
    assert logged(F.scaled_dot_product_attention, x, x, x)[1] == [] and not torch.overrides.has_torch_function((x,))


def test_threads_do_not_see_each_other(net):
    """One is held inside the enabled model while the other runs it, and a model that is not enabled."""
    model, x = net
    other, want = copy.deepcopy(model), by_hand(model, x)
    dense, inside, go_on, results = other(x), threading.Event(), threading.Event(), []
    thread = threading.Thread(target=lambda: results.append(model(x)))

    def hold(*_):
        if threading.current_thread() is thread:
            inside.set()
            go_on.wait(60)

    sc.enable(model, **SPARSE).blocks[1].attn.register_forward_pre_hook(hold)
    thread.start()
    assert inside.wait(60)
    results += [other(x), model(x)]
    go_on.set()
    thread.join()
    assert all(map(torch.equal, results, [dense, want, want])) and len(results) == 3


def test_it_follows_steps(net):
    model, x = net
    steps, calls = sc.Steps(2), []
    sc.enable(model, **SPARSE, dense_layers=[0])
    for index in range(2):
        with steps.step(index):
            calls += logged(model, x)[1]
    assert [(call.module, call.step) for call in calls if call.sparse] == [(PATHS[1], 1), (PATHS[2], 1)]
    assert "dense steps" in calls[1].reason and "dense_layers" in calls[3].reason


def checkpointed(block, x, reentrant=False):
    return checkpoint(block, x, use_reentrant=reentrant)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_recomputes_sparsely(device, reentrant):
    model = Net(lambda block, x: checkpointed(block, x, reentrant)).to(device.device, device.dtype)
    x = device.randn(1, 600, 32).requires_grad_()
    options = SPARSE | {"preset": "sla"} if reentrant else SPARSE  # its first pass has no gradient: `auto` would differ
    (want,) = torch.autograd.grad(by_hand(model, x, options=options).square().sum(), x)
    sc.enable(model, **options)(x).square().sum().backward()
    assert_close(x.grad, want)


def test_a_function_with_its_own_backward_stays_dense_in_training(device):
    class Attend(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: F.scaled_dot_product_attention(*[x.detach()] * 3))

    model, x = sc.enable(Calls(Attend.apply), **SPARSE), device.randn(1, 1, 600, 32).requires_grad_()
    with torch.no_grad():
        assert sparse_paths(model, x) == [""]
    assert "own backward" in logged(model, x)[1][0].reason


def test_our_own_function_keeps_its_options(device):
    model, x = Calls(lambda x: sc.attention(x, x, x, min_tokens=1000)), device.randn(1, 1, 600, 32)
    with pytest.warns(NothingRewrittenWarning):
        (call,) = logged(sc.enable(model, **SPARSE), x)[1]
    assert not call.sparse and "1000" in call.reason


@pytest.mark.dense
def test_it_says_once_why_nothing_went_sparse(net):
    model, x = net
    with pytest.warns(NothingRewrittenWarning, match="600 queries are fewer") as caught:
        sc.enable(model, min_tokens=1000)(model(x))
        model(x)
    assert len(caught) == 1
    with pytest.warns(NothingRewrittenWarning, match="by hand"):
        sc.enable(Calls(lambda x: (x @ x.mT).softmax(-1) @ x), **SPARSE)(x)
    with warnings.catch_warnings(), sc.Steps(2).step(0):
        warnings.simplefilter("error")
        sc.enable(model, **SPARSE)(x)


@pytest.mark.parametrize("name", ["mha_eval", "encoder_layer_padded", "llama_left_padded"])
@torch.no_grad()
def test_real_models_are_unchanged_with_every_block_kept(name):
    model, args, kwargs = zoo.ZOO[name]()
    want = model(*args, **kwargs)[0]
    got, calls = logged(sc.enable(model, keep=1.0, min_tokens=512), *args, **kwargs)
    assert calls and all(call.sparse for call in calls)
    assert_close(got[0], want, 1e-4)


@torch.no_grad()
def test_returned_weights_are_a_reason():
    model, args, kwargs = zoo.ZOO["mha_need_weights"]()
    with pytest.warns(NothingRewrittenWarning, match="need_weights=False"):
        assert sc.enable(model, **SPARSE)(*args, **kwargs)[1].shape == (2, zoo.SEQ, zoo.SEQ)


@torch.no_grad()
def test_flash_attn_goes_sparse_and_other_libraries_are_named(device):
    x, edges = device.randn(1, 600, 2, 32), torch.tensor([0, 600], dtype=torch.int32, device=device.device)

    def attend(x):
        flash_ops.xformers(flash_ops.sage(x))
        packed = flash_ops.packed(*[x[0]] * 3, edges, edges, 600, 600, 0.0, 32**-0.5, False)[0]
        return flash_ops.FlashAttnFunc.apply(x, x, x), packed[None]

    want = sc.attention(*[x.transpose(1, 2)] * 3, **SPARSE).transpose(1, 2)
    model = sc.enable(Calls(attend), **SPARSE)
    outs, (sage, xformers, *ours) = logged(model, x)
    assert "SageAttention" in sage.reason and "xformers" in xformers.reason
    assert [call.sparse and call.density < 1 for call in ours] == [True, True]
    assert_close(outs[0], want)
    for got, eager in zip(torch.compile(model, backend="aot_eager", fullgraph=True)(x), outs):
        assert torch.equal(got, eager)


def compile_blocks(model, **options):
    for block in model.blocks:
        block.compile(**options)
    return model


@pytest.mark.parametrize(
    ("how", "is_first", "graphs"),
    [(torch.compile, False, 1), (compile_blocks, False, 2), (compile_blocks, True, 2)],
    ids=["whole", "blocks", "blocks first"],
)
def test_torch_compile_on_top(net, how, is_first, graphs):
    model, x = net
    dense, want, seen = model(x), by_hand(model, x, dense=[1]), []

    def backend(graph, inputs):
        seen.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    compiled = how(model if is_first else sc.enable(model, **SPARSE, dense_layers=[1]), backend=backend, fullgraph=True)
    if is_first:
        assert torch.equal(compiled(x), dense)
        seen.clear()
        sc.enable(model, **SPARSE, dense_layers=[1])
    got, calls = logged(compiled, x)
    assert torch.equal(got, want) and len(seen) == graphs
    assert [(call.module, call.sparse) for call in calls] == list(zip(PATHS, (True, False, True)))
    with sc.Steps(2).step(0), torch.compiler.set_stance("fail_on_recompile"):
        assert_close(compiled(x), dense)
    sc.disable(model)
    assert torch.equal(compiled(x), dense)


@torch.no_grad()
def test_the_fused_op_that_a_ring_calls_goes_sparse():
    x, op = torch.randn(1, 1, 600, 32), torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    got = sc.enable(Calls(op), **SPARSE)(x, x, x)
    assert all(map(torch.equal, got, sc.attention(x, x, x, return_lse=True, **SPARSE)))


def test_a_graph_break_in_a_loop(net):
    def run(block, x):
        torch._dynamo.graph_break()
        return block(x)

    model, x = net
    model.run = run
    got, calls = logged(torch.compile(sc.enable(model, **SPARSE), backend="aot_eager"), x)
    assert torch.equal(got, by_hand(model, x)) and [call.module for call in calls] == PATHS


@pytest.mark.parametrize("why", ["compute capability", "Triton"])
def test_auto_is_dense_on_a_gpu_with_no_fast_kernel_and_a_preset_is_not(why, monkeypatch):
    monkeypatch.setattr(decide, "available", lambda *_: ("plain",) if why != "Triton" else ("portable", "plain"))
    monkeypatch.setattr(decide, "_why_no_triton", decide._why_no_triton.__wrapped__)
    monkeypatch.setattr(decide, "load", backends.load.__wrapped__)
    monkeypatch.setitem(sys.modules, "sparse_compile.kernels.planning.portable", None)
    with torch._subclasses.FakeTensorMode():
        call = Attention(*[torch.empty(1, 1, 600, 64, dtype=torch.bfloat16, device="cuda")] * 3)
    auto, sla = (
        decide.reason_to_stay_dense(call, torch.bfloat16, parse(SPARSE | options), False, False)
        for options in ({}, {"preset": "sla"})
    )
    assert why in auto and sla is None


@torch.no_grad()
def test_the_backend_on_top_takes_it_for_its_own(monkeypatch):
    skip_inductor(monkeypatch)
    model, args, kwargs = zoo.ZOO["mha_eval"]()
    want = model(*args, **kwargs)[0]
    compiled = torch.compile(sc.enable(model, keep=1.0, min_tokens=512), backend="sparse_attn", fullgraph=True)
    with warnings.catch_warnings():
        warnings.simplefilter("error", NothingRewrittenWarning)
        got, calls = logged(compiled, *args, **kwargs)
    assert [call.sparse for call in calls] == [True]
    assert_close(got[0], want, 1e-4)
