"""benchmarks/tune.py, on a testbed that has not been trained."""

import re

import pytest

pytest.importorskip("diffusers")

from benchmarks import tune
from benchmarks.testbed import model


@pytest.mark.filterwarnings("ignore::sparse_compile.ProfileWarning", "ignore::sparse_compile.NothingRewrittenWarning")
@pytest.mark.parametrize(("psnr", "status"), [(20, 0), (200, 1)])
def test_it_passes_only_with_a_profile_that_skips_work(psnr, status, tmp_path, monkeypatch, capsys):
    def one_layer(untrained=model.untrained):
        whole = untrained()
        whole.blocks = whole.blocks[:1]
        return whole

    monkeypatch.setattr(model, "untrained", one_layer)
    monkeypatch.setattr(tune, "LEAST_SKIPPED", 0.1)
    model.save(model.untrained(), weights := tmp_path / "weights.safetensors")
    command = f"--testbed {weights} --psnr {psnr} --size 3 64 64 --steps 2 --unseen 2 --min-tokens 512 --device cpu"
    assert tune.main(command.split()) == status
    assert re.search(r"PSNR by scene: 1: \S+, 2: \S+\n2 of 2 are within 1 dB", capsys.readouterr().out)
