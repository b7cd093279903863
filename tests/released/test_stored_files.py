"""What users saved with a released version still opens, and gives the numbers that it gave."""

import pathlib

import pytest
import store
import torch
from reference import assert_close, attention, error

import sparse_compile as sc

FOLDER = pathlib.Path(__file__).with_name("0da1fa9")
RESULTS = torch.load(FOLDER / "results.pt")


@pytest.mark.parametrize("kind", store.LENGTHS)
@pytest.mark.parametrize("name", store.PROGRAMS)
def test_exported_programs(name, kind):
    tensors = [x.contiguous() for x in store.inputs(RESULTS["inputs"], store.LENGTHS[kind])]
    with sc.record() as log:
        out = torch.export.load(FOLDER / f"{name}_{kind}.pt2").module()(*tensors)
    assert log.calls[0].density < 1
    if name.startswith("auto"):  # it may choose other blocks, so only its error is held
        assert error(out, attention(*tensors)) < 0.1
    else:
        assert_close(out, RESULTS[f"{name}_{kind}"], 1e-4)


def test_an_exported_program_has_gradients():
    tensors = [x.contiguous().requires_grad_() for x in store.inputs(RESULTS["inputs"], 512)]
    program = torch.export.load(FOLDER / "auto_static.pt2").module()
    (want,) = torch.autograd.grad(attention(*tensors).square().sum(), tensors[2])
    with sc.Steps(2).step(0):
        in_a_dense_step = program(*tensors)
    for out, tolerance in ((program(*tensors), 0.1), (in_a_dense_step, 1e-4)):
        assert_close(torch.autograd.grad(out.square().sum(), tensors[2])[0], want, tolerance)


@pytest.mark.parametrize("name", ["sla", "vsa"])
def test_state_dicts_and_pickled_layers(name):
    fresh = store.layers()[name]
    fresh.load_state_dict(torch.load(FOLDER / f"{name}_state.pt"))
    for layer in (fresh, torch.load(FOLDER / f"{name}_layer.pt", weights_only=False)):
        assert_close(store.run_layer(name, layer, RESULTS["inputs"]), RESULTS[f"{name}_layer"], 1e-4)
