"""The kernels compile for every supported card, and fit its shared memory."""

import json
import os
import pathlib
import re
import subprocess
import sys

import pytest

ROOT = pathlib.Path(__file__).parents[2]
KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def compiled(capability, backend, cases):
    """The kernels, once each is known to fit, and to fuse its floating point though Triton's default is off."""
    command = [
        sys.executable,
        ROOT / "tests" / "compile_for_card.py",
        str(capability),
        backend,
        *cases,
    ]
    environment = os.environ | {"TRITON_INTERPRET": "0", "CUDA_VISIBLE_DEVICES": "", "TRITON_DEFAULT_FP_FUSION": "0"}
    kernels = [json.loads(line) for line in subprocess.check_output(command, env=environment, text=True).splitlines()]
    assert [kernel for kernel in kernels if kernel["shared"] > KIB[capability] * 1024] == []
    assert [kernel for kernel in kernels if not kernel["fuses"]] == []
    return kernels


def names(kernels):
    return {kernel["name"] for kernel in kernels}


def test_every_kernel_fits_a_geforce():
    sources = ROOT / "kernels"
    text = "".join(path.read_text() for path in sources.rglob("*.py") if "hopper" not in path.parts)
    cases = ["default:128", "gridded:128", "biased:128", "causal_training:128", "presets:128", "--lower-only"]
    assert names(compiled(86, "portable", cases)) == set(re.findall(r"def (sparse_attn_\w+)", text))


# 86, 89 and 120 have one matrix instruction and the least shared memory, so each takes a head size, with the fp32 mask
# that needs the most. The other options are spread over them all.
@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (89, ["padded:64", "biased:64", "biased_training:64", "--lower-only"]),
        (120, ["cross:256", "biased:256", "biased_training:256", "--lower-only"]),
        (89, ["modified:128", "fp32:128", "fp32:256", "--lower-only", "--only=forward|backward|summari"]),
        (80, ["presets:64"]),
        (90, ["rules:256", "--lower-only"]),
        pytest.param(100, ["biased_training:128", "--lower-only"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_other_cards(capability, cases):
    assert "sparse_attn_forward" in names(compiled(capability, "portable", cases))


@pytest.mark.parametrize(("capability", "other"), [(86, "bf16:128"), (89, "default:128"), (120, "bf16:64")])
def test_a_geforce_gets_the_fast_products_and_spills_little(capability, other):
    int8, *others = compiled(capability, "portable", ["int8:128", other, "--only=forward"])
    products = int8["products"]
    assert products.keys() == {"m16n8k32 s8 to s32", "m16n8k16 f16 to f16"}
    assert products["m16n8k16 f16 to f16"] == 2 * products["m16n8k32 s8 to s32"]
    assert int8["spilled"] <= 128
    assert max(kernel["spilled"] for kernel in others) <= 400  # outside the loops over keys


def test_ordering_keeps_its_sums_in_a_few_threads():
    """With a bad layout this kernel is still right, but takes 3 to 20 times as long."""
    (kernel,) = compiled(90, "portable", ["default:64", "--only=split_windows"])
    assert kernel["spilled"] <= 512
    assert kernel["shuffles"] <= 400


@pytest.mark.parametrize(
    "cases",
    [["default:128"], ["padded:64", "causal_training:128", "biased_training:64", "wide_training:128", "--lower-only"]],
    ids=str,
)
def test_hopper(cases):
    jobs = ("forward", "backward_dq", "backward_dkv", "finish_dq") if len(cases) > 1 else ("forward",)
    assert names(compiled(90, "hopper", [*cases, "--only=hopper"])) == {f"sparse_attn_hopper_{job}" for job in jobs}
