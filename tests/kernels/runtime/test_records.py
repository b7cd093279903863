"""How a record prints, whose calls it holds, and the lighter log that a generation keeps."""

import math
import threading
from unittest import mock

import pytest
import torch
from reference import centred_errors, clustered
from torch.utils._python_dispatch import TorchDispatchMode

import sparse_compile as sc
from sparse_compile.kernels.runtime import context, records
from sparse_compile.kernels.runtime.calls import Call, mean_density, tally
from sparse_compile.kernels.runtime.observers import Detail, Log
from sparse_compile.kernels.spec.reasons import Reason

SPARSE = {"preset": "sla", "keep": 0.25, "block_size": (64, 64), "min_tokens": 256}


def test_a_record_prints_as_a_table_by_layer():
    dense = [Call("blocks.0", False, reason=Reason(f"step {step} is dense")) for step in (0, 1, 1, 2)]
    sparse = [Call("blocks.0", True, 0.2, 0.01), Call("", True, 0.6, 0.05), Call("blocks.0", True, 0.4, 0.03)]
    assert str(Log(calls=dense + sparse)).splitlines() == [
        "Skipped 26% of attention's work. 3 of 7 long attention calls were sparse, with density 0.400 and estimated "
        "error 0.0300. The commonest reason to stay dense: step 1 is dense",
        "layer        calls  sparse  density  estimated error  dense because",
        "-----------  -----  ------  -------  ---------------  --------------------------------------------",
        "blocks.0     6      2       0.300    0.0200           step 1 is dense; step 0 is dense; and 1 more",
        "(top level)  1      1       0.600    0.0500",
    ]
    assert str(Log()) == "no attention call was recorded"


def test_a_call_knows_its_step():
    tensors, steps = clustered(1, 1, 512, 16), sc.Steps(3, dense_steps=1)
    with sc.record(verify=True) as log:
        for index in range(3):
            with steps.step(index):
                sc.attention(*tensors, min_tokens=0, keep=0.5)
        sc.attention(*tensors, **SPARSE)
    assert [(call.step, call.sparse) for call in log.calls] == [(0, False), (1, True), (2, True), (None, True)]
    assert "true error" in str(log)


def test_the_true_error_is_over_every_row_and_relative_to_what_varies():
    q, k, v = clustered(2, 2, 512, 16)
    mask = (torch.arange(512) < torch.tensor([300, 450])[:, None])[:, None, None]
    with sc.record(verify=True) as log:
        got = sc.attention(q, k, v + 5, mask, **SPARSE)
    want = centred_errors(got, torch.nn.functional.scaled_dot_product_attention(q, k, v + 5, mask))
    torch.testing.assert_close(log.calls[0].head_error, want.float(), rtol=1e-3, atol=0)


def test_a_log_may_measure_a_sample(device):
    tensors, light = device.put(*clustered(1, 1, 512, 64)), Log(every=3)
    with sc.record() as log:
        sc.attention(*tensors, **SPARSE)
    with context.observed_by(light):
        for _ in range(7):
            sc.attention(*tensors, **SPARSE)
        sc.attention(*tensors, min_tokens=513)
        other = threading.Thread(target=sc.attention, args=tensors, kwargs=SPARSE)
        other.start()
        other.join()
    sc.attention(*tensors, **SPARSE)

    *sparse, dense = light.calls
    assert [call.measured for call in sparse] == [True, False, False, True, False, False, True]
    assert math.isnan(sparse[1].density) and "short" in dense.reason
    assert (sparse[3].density, sparse[3].estimated_error) == pytest.approx((0.25, log.calls[0].estimated_error))
    assert light.summary().startswith("Skipped 75% ") and "7 of 7 long attention calls" in light.summary()
    assert "(means over a sample of 3)" in light.summary()


def test_logs_nest_and_one_may_measure_the_density_alone(monkeypatch):
    tensors, outer, inner = clustered(1, 1, 512, 16), Log(Detail.DENSITY), Log(every=2)
    sampled = mock.Mock(wraps=records.measure.sampled_error)
    monkeypatch.setattr(records.measure, "sampled_error", sampled)
    with context.observed_by(outer, inner), context.observed_by(outer):
        sc.attention(*tensors, **SPARSE)
        sc.attention(*tensors, **SPARSE)
        sc.attention(*tensors, dropout_p=0.5, **SPARSE)
        sc.attention(*tensors, min_tokens=513)
        sc.attention(tensors[0][:, :, :1], *tensors[1:])
    assert [call.measured for call in inner.calls[:2]] == [True, False] and sampled.call_count == 1
    assert tally(outer.calls) == "2 of 3 long attention calls were sparse, with density 0.250"
    assert mean_density(outer.calls) == (0.25 + 0.25 + 1) / 3


def test_layers_take_turns_to_be_measured():
    light = Log(every=3)
    assert [[layer for layer in "abcd" if light.wants(layer)] for _ in range(3)] == [["a", "d"], ["c"], ["b"]]


@pytest.mark.parametrize("causal", [False, True])
def test_a_sampling_log_reads_no_tensor_until_it_is_read(causal, monkeypatch):
    class NoReads(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert not {torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output} & set(func.tags) or (
                func is torch.ops.aten.index.Tensor and all(i is None or i.dtype != torch.bool for i in args[1])
            )
            return func(*args, **(kwargs or {}))

    def watched(method):
        def run(*args):
            with NoReads(), mock.patch.multiple(torch.Tensor, cpu=None, tolist=None):
                return method(*args)

        return run

    for name in ("figures", "finish"):
        monkeypatch.setattr(records.Recorder, name, watched(getattr(records.Recorder, name)))
    with context.observed_by(light := Log.sampling()):
        sc.attention(*clustered(1, 2, 512, 16), is_causal=causal, **SPARSE | {"keep": 1.0})
    assert [(call.density, round(call.estimated_error, 4)) for call in light.calls] == [(1.0, 0.0)]
