"""A softcap, sinks, a bias for each key and fp32 inputs, from the op down, against fp64 on whole matrices."""

import dataclasses
import math

import pytest
import torch
from conftest import HAS_GPU, INTERPRETER
from reference import (
    assert_close,
    attention,
    causal,
    centred_errors,
    clustered,
    error,
    for_query_heads,
    gradients,
    head_errors,
)

import sparse_compile as sc
from sparse_compile.kernels.methods import method_of, parse
from sparse_compile.kernels.planning.reference import PLANNER
from sparse_compile.kernels.runtime import dense, dispatch, fp32, summary_backward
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
        centres, deviations = (x[:, :, :3, None, None].double() for x in summarised.clusters[:2])
        keys, values, bias = (x.unflatten(2, (-1, 32))[:, :, None] for x in (k, v, mask.mT.clamp(min=-1e4)))
        logits = cap((centres * keys).sum(5, keepdim=True)) + bias
        key, value = ((logits.softmax(4) * x).sum(4, keepdim=True) for x in (keys, values))
        at_centre = cap((centres * key).sum((4, 5)))
        raised = (logits.softmax(4) * (deviations * (keys - key)).square()).sum((4, 5)) * 0.25**2 / 2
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


@pytest.mark.parametrize("dim", [16, 64, 256])
@pytest.mark.parametrize("options", [{}, {"keep": 0.5}], ids=str)
def test_the_self_test_passes_a_working_planner_under_each_modifier(dim, options):
    q = torch.zeros(1, 1, 8, dim, dtype=torch.bfloat16)
    for mask, softcap in ((None, 50.0), (q[..., :1, :8], None)):
        like = Request(q, q, q, 1.0, Mask.of(mask, None, None, False, 8), parse(options), carries=True, softcap=softcap)
        method_of(like.settings).self_test(PLANNER, dispatch.completed(like))


@pytest.fixture
def rounds(monkeypatch):
    """Without a GPU, fp32 takes the same way, to the reference kernels in fp16."""
    monkeypatch.setattr(fp32, "gains_in_16_bits", lambda q: True)


def sparse(*tensors, **options):
    return sc.attention(*tensors, enable_gqa=True, min_tokens=0, **options)


def test_heads_far_outside_fp16_go_sparse_and_one_that_rounding_would_spoil_stays_exact(device, rounds):
    q, k, v = clustered(1, 3, 2048, 64)
    q[:, 1], k[:, 1], v[:, 1] = q[:, 0] * 2**24, (k[:, 0] + 50) * 2**-24, (v[:, 0] + 1e3) * 2**30
    k[:, 2, :, 0] += 8000 * torch.randn(2048).sign()  # two channels that cancel, and leave fp16 no bits for the rest
    k[:, 2, :, 1], q[:, 2, :, :2] = -k[:, 2, :, 0] + torch.randn(2048), 16.0
    tensors, d_out = [x.to(device.device) for x in (q, k, v)], torch.randn_like(v).to(device.device) * 1e-9
    with sc.record() as log:
        got = gradients(sparse, tensors, d_out)
    want, density = gradients(attention, [x.double() for x in tensors], d_out), log.calls[0].head_density[0]
    errors = centred_errors(got[0], want[0])[0]
    assert got[0].dtype == torch.float32 and density[:2].max() < 0.6 and density[2] == 1
    assert 1e-4 < errors[:2].min() and errors[:2].max() < 0.055 and errors[2] < 1e-2
    for found, expected in zip(got[1:], want[1:]):
        ordinary, scaled, exact = head_errors(found, expected)[0].tolist()
        assert scaled < 1.3 * ordinary + 0.02 and exact < 0.05
    assert ordinary < 0.2  # of the values' gradient


def test_with_every_block_nothing_is_rounded(device, rounds):
    tensors, d_out = torch.randn(3, 1, 2, 300, 64).to(device.device), torch.randn(1, 2, 300, 64).to(device.device)
    got = gradients(lambda *xs: sparse(*xs, keep=1.0), tensors, d_out)
    for found, expected in zip(got, gradients(attention, tensors.double(), d_out)):
        assert_close(found, expected, 5e-5)


@pytest.mark.parametrize("form", ["padded", "causal"])
def test_the_way_back_gives_the_output_the_log_sum_exp_and_their_gradients(form, rounds):
    """With so few keys no block is dropped, so all that is left is the rounding."""
    q, (k, v) = torch.randn(2, 4, 128, 16), torch.randn(2, 2, 2, 128, 16) + 2
    mask = torch.arange(128) < torch.tensor([100, 0])[:, None, None, None] if form == "padded" else causal(128, 128)

    def joined(out, lse):
        return torch.cat([out, lse.nan_to_num(0, 0, 0)[..., None]], 3)

    d_out = 1e6 * torch.randn(2, 4, 128, 17)
    got = gradients(lambda *xs: joined(*sparse(*xs, mask, keep=0.5, return_lse=True)), (q, k, v), d_out)
    want = gradients(lambda *xs: joined(*attention(*xs, mask, return_lse=True)), (q, k, v), d_out)
    for found, expected in zip(got, want):
        assert_close(found, expected, 3e-3)
        assert not torch.allclose(found, expected.float(), rtol=1e-5)


def test_a_value_that_is_not_finite_stays_in_its_own_row_and_head(rounds):
    q, k, v = clustered(1, 2, 1024, 16)
    want, q[0, 0, 5, 0] = attention(q, k, v), torch.nan
    out = sparse(q, k, v)
    assert out.isnan().any(3).nonzero().tolist() == [[0, 0, 5]]
    assert centred_errors(out[:, :, 6:], want[:, :, 6:]).max() < 0.055


@needs_interpreter
def test_the_portable_kernels_take_fp32():
    tensors, d_out = torch.randn(3, 1, 1, 150, 16), torch.randn(1, 1, 150, 16)
    with dispatch.only("portable"):
        got = gradients(lambda *xs: sparse(*xs, is_causal=True, keep=1.0), tensors, d_out)
    for found, expected in zip(got, gradients(lambda *xs: attention(*xs, causal(150, 150)), tensors.double(), d_out)):
        assert_close(found, expected)


@pytest.mark.gpu
def test_a_call_in_fp32_does_not_wait_for_the_gpu():
    tensors = [x.cuda() for x in clustered(1, 3, 2048, 64)]
    first = sparse(*tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        later = [sparse(*tensors) for _ in range(2)]  # one is taped, and one replayed
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(centred_errors(out, attention(*tensors)).max() < 0.055 for out in (first, *later))


@pytest.mark.parametrize("rows", [None, 1, 512])
def test_rounding_reads_no_tensor_on_the_host(rows):
    q = torch.empty(2, 2, 512, 16, device="meta")
    mask = Mask.of(rows and q.new_empty(1, 1, rows, 512), None, None, False, 512)
    assert fp32._rounded(Request(q, q, q, 0.25, mask, parse({}))).native.shape == (2, 2)


@pytest.mark.parametrize("form", ["fp32", "softcap", "key_bias"])
@torch.no_grad()
def test_a_generation_reuses_its_plan_within_the_target(form, request):
    if form == "fp32":
        request.getfixturevalue("rounds")
    given = {"softcap": {"softcap": 5.0}, "key_bias": {"mask": 3 * key_bias(1, 1024)}}.get(form, {})
    tensors, steps = clustered(1, 2, 1024, 32), sc.Steps(3, dense_steps=0)
    for step in range(3):
        tensors = [x + 0.02 * torch.randn_like(x) for x in tensors]
        with steps.step(step), sc.record() as log:
            out = ours(*tensors, **given)
        assert log.calls[0].density < 0.7 and centred_errors(out, exact(*tensors, **given)).max() < 0.065
