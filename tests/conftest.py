import dataclasses
import os
import warnings

import interpreter
import pytest
import torch

HAS_GPU = torch.cuda.is_available()
if not HAS_GPU:
    interpreter.install()
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

from sparse_compile.kernels.primitives import card
from sparse_compile.kernels.runtime import context, dispatch, replay
from sparse_compile.kernels.runtime.observers import Log, Observer
from sparse_compile.kernels.spec import reasons


@dataclasses.dataclass(frozen=True)
class Path:
    name: str
    kernels: str
    device: str
    dtype: torch.dtype

    def put(self, *tensors):
        moved = [x.to(self.device, self.dtype if x.is_floating_point() else x.dtype) for x in tensors]
        return moved if len(moved) > 1 else moved[0]

    def randn(self, *shape):
        return self.put(torch.randn(shape))


CPU = Path("cpu", "plain", "cpu", torch.float32)
INTERPRETER = Path("interpreter", "portable", "cpu", torch.float16)  # it cannot multiply bf16
PORTABLE = Path("portable", "portable", "cuda", torch.bfloat16)
HOPPER = Path("hopper", "hopper", "cuda", torch.bfloat16)
GPU_PATHS = [PORTABLE, HOPPER] if HAS_GPU and torch.cuda.get_device_capability()[0] == 9 else [PORTABLE]


def parameters(candidates):
    return [pytest.param(p, id=p.name, marks=[pytest.mark.gpu] if p.device == "cuda" else []) for p in candidates]


def _plans_by_content(request):
    options = request.node.callspec.params.get("options")
    return options and "preset" not in options and options.get("keep") != 1


@pytest.fixture(params=parameters([CPU, *GPU_PATHS] if HAS_GPU else [CPU, INTERPRETER]))
def path(request):
    """Each way of running the kernels that this machine has."""
    if request.param is INTERPRETER and _plans_by_content(request):
        pytest.skip("too slow to interpret; test_auto.py interprets the planning kernels")
    with dispatch.only(request.param.kernels):
        yield request.param


@pytest.fixture(params=parameters([CPU, *GPU_PATHS] if HAS_GPU else [CPU]))
def fast_path(request):
    """The same without the interpreter, for large inputs."""
    with dispatch.only(request.param.kernels):
        yield request.param


@pytest.fixture(params=parameters([CPU, GPU_PATHS[-1]] if HAS_GPU else [CPU]))
def device(request):
    """Each device, with the path left to the library."""
    return request.param


@pytest.fixture(params=[86, 89], ids=["int8+int8", "int8+fp8"])
def geforce(request, monkeypatch):
    """Has the portable kernels take this machine for each kind of GeForce, down to its matrix instruction."""
    monkeypatch.setenv("DISABLE_MMA_V3", "1")
    monkeypatch.setattr(card, "current", lambda: card.CARDS[request.param])
    return card.current()


class Unseen(Observer):
    """Collects the calls that stayed dense by accident: the test neither asked for that nor recorded it."""

    ASKED = (reasons.DenseStep, reasons.DenseLayer, reasons.Excluded, reasons.NotIncluded, reasons.Disabled)

    def __init__(self):
        self.dense, self.has_sparse = [], False

    def add(self, call, figures=None):
        self.has_sparse |= call.sparse
        is_recorded = any(isinstance(observer, Log) for observer in context.current().observers)
        if not (call.sparse or is_recorded or isinstance(call.reason, (*self.ASKED, reasons.Baseline, reasons.Empty))):
            self.dense.append(call)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Dense attention passes any comparison with dense attention, so a test of the kernels must not get it unawares.

    A test may have short calls beside sparse ones, as models do. One that is about dense calls is marked `dense`.
    """
    if not {"path", "fast_path", "device"} & set(item.fixturenames) or item.get_closest_marker("dense"):
        return (yield)
    with context.observed_by(unseen := Unseen()):
        result = yield
    if found := {call.reason for call in unseen.dense if not (call.is_short and unseen.has_sparse)}:
        pytest.fail(f"attention stayed dense: {'; '.join(found)}")
    return result


@pytest.fixture(autouse=True)
def _fresh_state(request):
    if request.node.get_closest_marker("gpu") and not HAS_GPU:
        pytest.skip("needs a GPU")
    torch.manual_seed(0)
    torch.compiler.reset()
    replay.known.clear()
    with warnings.catch_warnings():
        warnings.simplefilter("error", dispatch.FallbackWarning)
        yield
