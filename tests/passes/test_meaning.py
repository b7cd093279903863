"""The pass changes no result, write or gradient, cannot fail a compile, and does work in proportion to the graph."""

import math
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from models import EXACT, rewriting_backend, run_rewritten
from reference import assert_close, error
from torch import nn

import sparse_compile as sc
from sparse_compile.passes import graph as graphs

N = 40
sdpa = F.scaled_dot_product_attention


@torch.library.custom_op("meaning::softmax", mutates_args=())
def not_a_softmax(x: torch.Tensor, dim: int) -> torch.Tensor:
    return x.sigmoid()


not_a_softmax.register_fake(lambda x, dim: torch.empty_like(x))


class Module(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, q, k, v):
        return self.function(q, k, v)


def qkv(requires_grad=False):
    return [torch.randn(1, 2, N, 16, requires_grad=requires_grad) for _ in range(3)]


def outcomes(sites):
    return [site.rewritten or site.reason for site in sites]


def diagonal(q, k, v):
    i = torch.arange(N)
    mask = i < i[:, None]
    mask.diagonal().fill_(True)
    return sdpa(q, k, v, mask)


def positions_change(q, k, v):
    i = torch.arange(N)
    mask = i <= i[:, None]
    i.type_as(i).remainder_(7)
    return sdpa(q, k, v, mask)


def endless_window(q, k, v):
    i = torch.arange(N)
    return sdpa(q, k, v, (i[:, None] - i).abs() <= sys.maxsize)


def buffered(q, k, v):
    out = torch.zeros_like(v)
    torch.bmm((q[0] @ k[0].mT).softmax(-1), v[0], out=out[0])
    return out


def doubled_mask(q, k, v):
    mask = torch.ones(N, N, dtype=torch.bool).tril()
    for _ in range(40):
        mask = mask & mask
    return sdpa(q, k, v, mask)


@pytest.mark.parametrize("function", [diagonal, positions_change, endless_window, buffered, doubled_mask])
def test_compiled_and_exported(function, tmp_path):
    tensors = qkv()
    out, sites, _ = run_rewritten(function, *tensors, **EXACT)
    assert outcomes(sites) == [True]
    assert_close(out, function(*tensors))
    program = torch.export.export(Module(function), tuple(tensors))
    if function is positions_change:  # a loaded program's fakes share no memory
        torch.export.save(program, tmp_path / "program.pt2")
        program = torch.export.load(tmp_path / "program.pt2")
    assert outcomes(sc.rewrite(program, **EXACT).graph_module.meta["sparse_attn"].sites) == [True]
    assert_close(program.module()(*tensors), function(*tensors))


def test_a_write_through_another_input():
    def attend(q, k, v, i, alias):
        mask = i <= i[:, None]
        alias.zero_()
        return sdpa(q, k, v, mask)

    tensors, i = qkv(), torch.arange(N)
    assert_close(run_rewritten(attend, *tensors, i, i[5:], **EXACT)[0], sdpa(*tensors, is_causal=True))


def frozen_weights(q, k, v):
    with torch.no_grad():
        weights = (q @ k.mT / 4).softmax(-1)
    return weights @ v


def hidden_rows(q, k, v):
    return (q @ k.mT / 4).masked_fill(torch.arange(N)[:, None] >= 20, -1e9).softmax(-1) @ v


def frozen_repeats(q, k, v):
    with torch.no_grad():
        k, v = k[:, :1].repeat_interleave(2, 1), v[:, :1].repeat_interleave(2, 1)
    return sdpa(q, k, v)


def residual_in_place(q, k, v):
    out = (q @ k.mT / 4).softmax(-1) @ v
    out += q
    return out


@pytest.mark.parametrize("function", [frozen_weights, hidden_rows, frozen_repeats, residual_in_place])
def test_gradients_go_where_eagers_do(function):
    tensors = qkv(requires_grad=True)
    out, sites, _ = run_rewritten(function, *tensors, **EXACT)
    assert outcomes(sites) == [True]
    got, want = (
        torch.autograd.grad(x.square().sum(), tensors, materialize_grads=True) for x in (out, function(*tensors))
    )
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_an_exported_program_trains_though_its_mask_is_overwritten():
    def attend(q, k, v):
        mask = torch.arange(N * N).view(N, N) % 3 == 0
        out = sdpa(q, k, v, mask)
        mask.fill_(True)
        return out

    program, tensors = sc.rewrite(torch.export.export(Module(attend), tuple(qkv())), **EXACT), qkv(requires_grad=True)
    assert outcomes(program.graph_module.meta["sparse_attn"].sites) == [True]
    got, want = (torch.autograd.grad(run(*tensors).square().sum(), tensors) for run in (program.module(), attend))
    torch.testing.assert_close(got, want, atol=1e-4, rtol=1e-4)


def test_scores_in_fp32_are_not_rounded(device):
    def attend(q, k, v):
        return (q.float() @ k.float().mT / 4).softmax(-1).to(v.dtype) @ v

    q, k, v = (x.to(device.device) for x in qkv())
    tensors = q + 20, k + 20, v.bfloat16()
    out, (site,), _ = run_rewritten(attend, *tensors, **EXACT)
    assert "float32" in site.reason if q.is_cuda else site.rewritten
    assert error(out, attend(*tensors)) < 0.01

    tensors = [x.bfloat16() for x in tensors]  # widened for the product alone, which the op does anyway
    out, _, (graph,) = run_rewritten(attend, *tensors, **EXACT)
    (op,) = graph.graph.find_nodes(op="call_function", target=torch.ops.sparse_attn.attention.default)
    assert graphs.value(op.args[0]).dtype == torch.bfloat16 and error(out, attend(*tensors)) < 0.01


@pytest.mark.parametrize(
    ("function", "wanted"),
    [
        (lambda q, k, v: torch.einsum("nchw->nhwc", q.softmax(1)), []),
        (lambda q, k, v: torch.einsum("nchw->nhwc", (q @ k.mT).softmax(-1)), []),
        (lambda q, k, v: not_a_softmax(q @ k.mT, -1) @ v, []),
        (lambda q, k, v: sdpa(q[:, :1], k.repeat_interleave(2, 1), v.repeat_interleave(2, 1)), [True]),
        (lambda q, k, v: torch.matmul(input=(q @ k.mT / torch.full((), fill_value=4.0)).softmax(-1), other=v), [True]),
        (lambda q, k, v: (q @ k.mT / np.sqrt(16)).softmax(-1) @ v, [True]),
        (lambda q, k, v: sdpa(q, k, v, scale=1 / np.sqrt(9)), [True]),
        (lambda q, k, v: torch.einsum("bhid,bhjd->bhij", q[..., :1], k).softmax(-1) @ v, [False]),
        (lambda q, k, v: (q @ k.mT * math.inf).softmax(-1).nan_to_num(0) @ v, [False]),
        (lambda q, k, v: sdpa(q, k, v).transpose_(1, 2), [False]),
    ],
)
def test_unusual_spellings(function, wanted):
    tensors = qkv()
    out, sites, _ = run_rewritten(function, *tensors, **EXACT)
    assert [site.rewritten for site in sites] == wanted and "fault" not in str(sites), sites
    assert_close(out, function(*tensors))


@pytest.mark.parametrize(
    "function", [lambda q, k, v, x: sdpa(q, k, v, scale=x), lambda q, k, v, x: (q @ k.mT / 2 / x).softmax(-1) @ v]
)
def test_a_numpy_scale_may_differ_in_every_call(function):
    tensors, compiled = qkv(), torch.compile(function, backend=rewriting_backend([], **EXACT))
    for scale in np.array([0.25, -3.0]):
        with sc.record() as log:
            assert_close(compiled(*tensors, scale), function(*tensors, scale))
        assert [call.sparse for call in log.calls] == [True]


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda q, k, v: torch.cat([q @ k.mT, q[..., :2]], -1).softmax(-1)[..., :-2] @ v, "more than a scale"),
        (lambda q, k, v: v.mT @ (q @ k.mT).softmax(-1).mT, "more than a scale"),
        (lambda q, k, v: ((w := (q @ k.mT).exp()) / w.sum(-1, keepdim=True)) @ v, "exp"),
    ],
    ids=["two sinks", "transposed", "exp"],
)
def test_other_kinds_of_attention_are_listed(function, reason):
    (site,) = run_rewritten(function, *qkv(), **EXACT)[1]
    assert reason in site.reason


def test_our_own_functions_are_listed():
    def attend(q, k, v):
        pattern = sc.to_pattern(torch.ones(1, 1, dtype=torch.bool))
        return sc.block_sparse_attention(q, k, v, **pattern) + sc.h3_attention(q, k, v, None)[0] + sdpa(q, k, v)

    _, sites, (graph,) = run_rewritten(attend, *qkv(), **EXACT)
    assert outcomes(sites) == outcomes(sc.rewrite(graph).meta["sparse_attn"].sites) == [True] * 3


def test_a_fault_leaves_one_attention_as_it_was(monkeypatch):
    def attend(q, k, v):
        return sdpa(hidden_rows(q, k, v), k, v)

    def fails_once(node, *_):
        monkeypatch.undo()
        raise IndexError("a slip")

    monkeypatch.setattr(graphs, "laid_out_like", fails_once)  # the last thing before the graph is changed
    tensors = qkv()
    out, (first, second), (graph,) = run_rewritten(attend, *tensors, **EXACT)
    assert "IndexError: a slip" in first.reason and second.rewritten
    assert graph.code.count("sparse_attn.attention") == 1 and "logical_not" not in graph.code
    assert_close(out, attend(*tensors))


def test_the_work_is_linear_in_the_graph():
    """Every further layer costs the same number of calls of the pass's own functions."""

    def model(image, layers):
        x = F.conv2d(image, torch.ones(8, 1, 1, 1)).flatten(2).mT[None].clone()
        real, weight = torch.arange(64) < 60, torch.eye(8)
        for _ in range(layers):
            x += x.tanh() @ weight
            x += x.softmax(-1) @ weight
            x += sdpa(x, x, x, real.expand(64, 64))
        return x

    def calls(layers):
        count = 0

        def profile(frame, event, _):
            nonlocal count
            count += event == "call" and frame.f_globals.get("__name__", "").startswith("sparse_compile.passes")

        def backend(graph, _):
            sys.setprofile(profile)
            try:
                sites = sc.rewrite(graph, preset="vsa", min_tokens=32).meta["sparse_attn"].sites
            finally:
                sys.setprofile(None)
            assert sum(site.rewritten for site in sites) == layers, sites
            return lambda *_: (None,)

        torch.compile(model, backend=backend, dynamic=False)(torch.randn(1, 1, 8, 8), layers)
        return count

    small, middle, large = map(calls, (6, 8, 20))
    assert (large - middle) / 12 <= 1.02 * (middle - small) / 2
