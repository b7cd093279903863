"""A softcap, sinks, a bias for each key and fp32 inputs, from the op down, against fp64 on whole matrices."""

import dataclasses
import math

import pytest
import torch
from conftest import HAS_GPU, INTERPRETER
from reference import assert_close, centred_errors, clustered, error, for_query_heads, gradients

import sparse_compile as sc
from sparse_compile.kernels.methods import method_of, parse
from sparse_compile.kernels.planning.reference import PLANNER
from sparse_compile.kernels.runtime import dense, dispatch, summary_backward
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.sdpa.eager import try_sparse
from sparse_compile.kernels.spec.masks import Mask
from sparse_compile.kernels.spec.modifiers import Modifiers
from sparse_compile.kernels.spec.pattern import SUMMARY
from sparse_compile.kernels.spec.request import Request

needs_interpreter = pytest.mark.skipif(HAS_GPU, reason="the kernels run on the GPU instead")


def exact(q, k, v, sinks=None, softcap=None, mask=None):
    logits = q.double() @ for_query_heads(k, q).double().mT * q.shape[3] ** -0.5
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    if mask is not None:
        logits = logits.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else logits + mask
    if sinks is not None:
        logits = torch.cat([logits, sinks.double().expand(*q.shape[:3], 1)], 3)
    return logits.softmax(3)[..., : k.shape[2]] @ for_query_heads(v, q).double()


def ours(q, k, v, sinks=None, softcap=None, mask=None, **options):
    call = Attention(q, k, v, mask, enable_gqa=True)
    return try_sparse(call, parse({"min_tokens": 0, **options}), modifiers=Modifiers(softcap, sinks))


def key_bias(heads, keys):
    return torch.randn(1, heads, 1, keys).masked_fill(torch.arange(keys) >= keys - 40, -math.inf)


def assert_same_gradients(got, want, tensors, tolerance):
    d_out = torch.randn(tensors[0].shape).to(tensors[0])
    wanted = gradients(want, [x.double() for x in tensors], d_out)
    for found, expected in zip(gradients(got, tensors, d_out), wanted, strict=True):
        assert_close(found, expected, tolerance)


def test_a_softcap_and_sinks_are_exact_with_every_block(device):
    tensors = [2 * device.randn(1, 2, 300, 64), *device.randn(2, 1, 1, 300, 64), 3 + device.randn(2, 1, 1)]
    tolerance = 4e-2 if tensors[0].is_cuda else 1e-5
    assert_same_gradients(lambda *xs: ours(*xs, 2.0, keep=1.0), lambda *xs: exact(*xs, 2.0), tensors, tolerance)
    assert error(exact(*tensors[:3]), exact(*tensors, 2.0)) > 0.5


@pytest.mark.parametrize("fill", [-math.inf, torch.finfo(torch.float32).min])
def test_a_sink_takes_all_the_weight_of_a_hidden_row(fill):
    mask = torch.zeros(200, 200).masked_fill(torch.ones(200, 200, dtype=torch.bool).triu(-20), fill)
    tensors = [*torch.randn(3, 1, 2, 200, 16), torch.randn(2, 1, 1)]
    assert_same_gradients(lambda *xs: ours(*xs, mask=mask, keep=1.0), lambda *xs: exact(*xs, mask=mask), tensors, 1e-5)


@pytest.mark.parametrize("form", ["softcap", "key_bias"])
def test_modified_attention_goes_sparse_within_the_target_and_trains(device, form):
    tensors = device.put(*clustered(1, 2, 2048, 64))
    given = {"softcap": 5.0} if form == "softcap" else {"mask": device.put(3 * key_bias(1, 2048))}
    with sc.record(verify=True) as log:
        out = ours(*tensors, **given)
    (call,), errors = log.calls, centred_errors(out, want := exact(*tensors, **given))
    assert call.density < 0.6 and 1e-4 < errors.max() < 0.06 and error(exact(*tensors), want) > 0.1
    assert max(call.head_error.max(), call.estimated_error) < 0.07
    d_out = torch.randn_like(out)
    _, dq, dk, dv = gradients(lambda *xs: ours(*xs, **given), tensors, d_out)
    assert dq.isfinite().all() and dk.isfinite().all()  # the tests of the summaries hold these to their definition
    assert_close(dv, gradients(lambda *xs: exact(*xs, **given), tensors, d_out)[3], 0.15)


def test_the_error_stays_within_the_target_under_sinks():
    tensors, sinks = clustered(1, 2, 2048, 64), torch.tensor([12.0, 15.0])[:, None, None]
    with sc.record() as log:
        out = ours(*tensors, sinks)
    want = exact(*tensors, sinks)
    assert log.calls[0].density < 0.6 and centred_errors(out, want).max() < 0.05 < error(exact(*tensors), want)


@pytest.mark.parametrize("softcap", [0.0, -1.0, math.inf, math.nan])
def test_a_softcap_must_be_positive_and_finite(softcap):
    with pytest.raises(ValueError, match="softcap must be"):
        ours(*torch.randn(3, 1, 1, 200, 16), softcap=softcap)


def planned(tensors, softcap, mask, **options):
    """Returns a problem in the tokens' own order, with summaries, and what they were made from."""
    q, k, v = tensors
    request = Request(q, k, v, 0.25, Mask.of(mask, None, None, False, k.shape[2]), parse(options), softcap=softcap)
    problem = request.problem(request.states(request.mask))
    problem.blocks[..., 1:-2:2] = SUMMARY
    return problem


def test_the_summaries_and_their_gradients_follow_the_definition():
    tensors, mask = list(torch.randn(3, 1, 2, 384, 16, dtype=torch.float64)), key_bias(2, 384).double()
    tensors[0] += 1
    problem, (out, lse), d_out = (
        planned(tensors, 1.5, mask),
        dense.empty_output(*tensors[::2]),
        torch.randn_like(tensors[0]),
    )
    summarised = PLANNER.summarise(problem, None, None, None)
    problem.summaries = summarised.summaries
    dispatch.forward(problem, out, lse)
    found = summary_backward.backward(problem, summarised, None, [out, d_out, lse, torch.zeros_like(lse)])

    def cap(products):
        return 1.5 * torch.tanh(products * 0.25 / 1.5)

    def defined(q, k, v):
        """Dimensions are batch, head, cluster, block, key and channel. A cluster is 128 queries."""
        centres, variances = (x[:, :, :3, None, None].double() for x in summarised.clusters[:2])
        keys, values, bias = (x.unflatten(2, (-1, 32))[:, :, None] for x in (k, v, mask.mT.clamp(min=-1e4)))
        logits = cap((centres * keys).sum(5, keepdim=True)) + bias
        key, value = ((logits.softmax(4) * x).sum(4, keepdim=True) for x in (keys, values))
        at_centre = cap((centres * key).sum((4, 5)))
        raised = (logits.softmax(4) * variances * (keys - key).square()).sum((4, 5)) * 0.25**2 / 2
        log_weights = logits.logsumexp((4, 5)) - at_centre + raised.clamp(max=2) * (1 - (at_centre / 1.5) ** 2) ** 2
        is_dropped = (problem.blocks == SUMMARY)[:, :, :, None]
        far = cap(q.unflatten(2, (3, -1)) @ key[..., 0, :].mT) + log_weights[:, :, :, None]
        near = (cap(q @ k.mT) + mask).unflatten(2, (3, -1)).masked_fill(is_dropped.repeat_interleave(32, 4), -math.inf)
        weights = torch.cat([near, far.masked_fill(~is_dropped, -math.inf)], 4).softmax(4)
        return (weights[..., :384] @ v[:, :, None] + weights[..., 384:] @ value[..., 0, :]).flatten(2, 3)

    for got, want in zip([out, *found], gradients(defined, tensors, d_out)):
        assert_close(got, want, 2e-3)


@needs_interpreter
def test_the_kernels_of_the_summaries_match_their_references():
    tensors = [INTERPRETER.randn(1, 2, 256, 16) + 1, *INTERPRETER.randn(2, 1, 1, 256, 16)]
    mask, d_out, found = key_bias(2, 256), INTERPRETER.randn(1, 2, 256, 16), []
    clusters = PLANNER.summarise(planned(tensors, 1.5, mask), None, None, None).clusters
    for backend in ("plain", "portable"):
        with dispatch.only(backend):
            problem, (out, lse) = planned(tensors, 1.5, mask), dense.empty_output(*tensors[::2])
            summarised = dispatch.backends.load(backend).planner.summarise(problem, None, None, None, clusters)
            problem.summaries = summarised.summaries
            dispatch.forward(problem, out, lse)
            rows = [out, d_out, lse, torch.zeros_like(lse)]
            found.append([out, lse, *summary_backward.backward(problem, summarised, None, rows)])
    for want, got in zip(*found):
        assert_close(got, want, 3e-3)


@needs_interpreter
def test_the_planning_kernels_match_their_references():
    q, k, v = INTERPRETER.put(*clustered(1, 1, 512, 16, clusters=4, shuffle=False))
    settings, plans = parse({"target_error": 0.1}), []
    request = dispatch.completed(Request(q, k, v, 0.25, Mask.of(key_bias(1, 512), None, None, False, 512), settings))
    request.softcap, request.carried = 4.0, method_of(settings).carried_type()
    for backend in ("plain", "portable"):
        with dispatch.only(backend):
            out, lse = dense.empty_output(q, v)
            plans.append(dispatch.solve(dataclasses.replace(request), out, lse)[0])
        assert centred_errors(out, exact(q, k, v, None, 4.0, request.mask.values)).max() < 0.1
    want, got = (plan.problem for plan in plans)
    assert (want.blocks == SUMMARY).any() and (got.blocks != want.blocks).float().mean() < 0.05
    assert len({*got.exact_rows.flatten().tolist()} ^ {*want.exact_rows.flatten().tolist()}) <= 2
