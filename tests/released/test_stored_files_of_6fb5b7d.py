"""What users saved with 6fb5b7d still opens, and gives the numbers that it gave."""

import pathlib

import pytest
import store
import torch
from reference import assert_close, attention, error

import sparse_compile as sc

FOLDER = pathlib.Path(__file__).with_name("6fb5b7d")
RESULTS = torch.load(FOLDER / "results.pt")


def run(name, tokens):
    tensors = [x.contiguous() for x in store.inputs(RESULTS["inputs"], tokens)]
    with sc.record() as log:
        return torch.export.load(FOLDER / f"{name}.pt2").module()(*tensors), attention(*tensors), log.calls


@pytest.mark.parametrize("kind", store.LENGTHS)
@pytest.mark.parametrize("name", store.PROGRAMS)
def test_exported_programs(name, kind):
    out, dense, (call,) = run(f"{name}_{kind}", store.LENGTHS[kind])
    assert call.density < 1
    if name.startswith("auto"):  # it may choose other blocks, so only its error is held
        assert error(out, dense) < 0.1
    else:
        assert_close(out, RESULTS[f"{name}_{kind}"], 1e-4)


def test_a_program_keeps_its_marks():
    with sc.Steps(2).step(0):
        out, _, (short, trained) = run("marks", 512)
    assert short.is_short and trained.density < 1
    assert_close(out, torch.load(FOLDER / "marks_result.pt"), 1e-4)


@pytest.mark.parametrize("name", ["sla", "vsa"])
def test_state_dicts_and_pickled_layers(name):
    fresh = store.layers()[name]
    fresh.load_state_dict(torch.load(FOLDER / f"{name}_state.pt"))
    for layer in (fresh, torch.load(FOLDER / f"{name}_layer.pt", weights_only=False)):
        assert_close(store.run_layer(name, layer, RESULTS["inputs"]), RESULTS[f"{name}_layer"], 1e-4)


def test_a_pickled_graph_module():
    tensors = torch.randn(3, 1, 1, 512, 8)
    graph = torch.load(FOLDER / "graph_module.pt", weights_only=False)
    assert torch.equal(graph(*tensors), sc.attention(*tensors, preset="sla", keep=0.5, min_tokens=0))
