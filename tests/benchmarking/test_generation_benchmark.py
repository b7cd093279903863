"""benchmarks/generation.py, on a testbed that has not been trained."""

import json

import pytest

pytest.importorskip("diffusers")
pytest.importorskip("matplotlib")

from benchmarks import generation
from benchmarks.testbed import model


def test_a_sweep_of_the_testbed(tmp_path, monkeypatch):
    def two_layers(untrained=model.untrained):
        whole = untrained()
        whole.blocks = whole.blocks[:2]
        return whole

    monkeypatch.setattr(model, "untrained", two_layers)
    model.save(model.untrained(), weights := tmp_path / "weights.safetensors")
    command = f"--testbed {weights} --results {tmp_path}/rows.json --scenes 3 --target-error 0.001 0.9 --dense-steps 1"
    more = ["--options", '{"min_tokens": 512}', "--arguments", '{"steps": 2, "guidance": 1, "size": [2, 64, 64]}']
    generation.main([*command.split(), *more, "--enable", "--device", "cpu"])
    dense, strict, loose = json.loads((tmp_path / "rows.json").read_text())
    assert strict["psnr"] > loose["psnr"] > 10
    assert 1 == dense["density"] >= strict["density"] > loose["density"] > 0.5  # one step of the two is dense
    assert loose["attention_time"] * (dense["seconds"] - dense["rest_seconds"]) == pytest.approx(
        loose["seconds"] - dense["rest_seconds"]
    )
    assert (tmp_path / "rows.png").read_bytes().startswith(b"\x89PNG")


def test_costs_between_two_runs():
    curve = [dict.fromkeys(generation.COSTS, cost) | {"psnr": psnr} for cost, psnr in ((0.1, 28), (0.3, 32))]
    assert generation.costs_at(31, curve) == pytest.approx(dict.fromkeys(generation.COSTS, 0.25))
    assert generation.costs_at(33, curve) is None
