"""The kernels compile for every supported card, and fit its shared memory."""

import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def compiled(capability, backend, cases):
    """The names of the kernels, once each is known to fit."""
    command = [
        sys.executable,
        pathlib.Path(__file__).with_name("compile_for_card.py"),
        str(capability),
        backend,
        *cases,
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": ""}
    kernels = json.loads(subprocess.check_output(command, env=environment, text=True).splitlines()[-1])
    assert [(name, size) for name, size in kernels if size > KIB[capability] * 1024] == []
    return {name for name, _ in kernels}


def test_every_kernel_fits_a_geforce():
    sources = pathlib.Path(__file__).parents[1] / "kernels" / "backends"
    text = "".join(path.read_text() for folder in ("common", "portable") for path in (sources / folder).glob("*.py"))
    cases = ["default:128", "biased:128", "causal_training:128", "presets:128", "--lower-only"]
    assert compiled(86, "portable", cases) == set(re.findall(r"def (sparse_attn_\w+)", text))


# 86, 89 and 120 have one matrix instruction and the least shared memory, so each takes a head size, with the fp32 mask
# that needs the most. The other options are spread over them all.
@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (89, ["padded:64", "biased:64", "biased_training:64", "--lower-only"]),
        (120, ["cross:256", "biased:256", "biased_training:256", "--lower-only"]),
        (80, ["presets:64"]),
        (90, ["rules:256", "--lower-only"]),
        pytest.param(100, ["biased_training:128", "--lower-only"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_other_cards(capability, cases):
    assert "sparse_attn_forward" in compiled(capability, "portable", cases)


@pytest.mark.parametrize(
    "cases", [["default:128"], ["padded:64", "causal_training:128", "biased_training:64", "--lower-only"]], ids=str
)
def test_hopper(cases):
    jobs = ("forward", "backward_dq", "backward_dkv") if len(cases) > 1 else ("forward",)
    assert compiled(90, "hopper", cases) == {f"sparse_attn_hopper_{job}" for job in jobs}
