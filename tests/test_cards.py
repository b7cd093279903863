"""The kernels compile for every supported card, and fit its shared memory."""

import json
import os
import pathlib
import subprocess
import sys

import pytest

KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


@pytest.mark.parametrize(("capability", "kernels"), [*((card, "portable") for card in KIB), (90, "hopper")])
def test_compiles_within_shared_memory(capability, kernels):
    script = pathlib.Path(__file__).with_name("compile_for_card.py")
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    printed = subprocess.check_output([sys.executable, script, str(capability), kernels], env=environment, text=True)
    compiled = json.loads(printed.splitlines()[-1])
    prefix = "sparse_attn_hopper_" if kernels == "hopper" else "sparse_attn_"
    assert {prefix + job for job in ("forward", "backward_dq", "backward_dkv")} <= {name for name, _ in compiled}
    assert [(name, size) for name, size in compiled if size > KIB[capability] * 1024] == []
