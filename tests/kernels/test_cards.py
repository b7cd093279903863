"""The kernels compile for every supported card, and fit its shared memory."""

import json
import os
import pathlib
import re
import subprocess
import sys

import pytest
from torch.torch_version import TorchVersion

triton = pytest.importorskip("triton")

ROOT = pathlib.Path(__file__).parents[2]
AMD = ("gfx1100", "gfx1201", "gfx942")
KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99} | dict.fromkeys(AMD, 64)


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
    cases = ["training:128", "gridded:128", "biased:128", "causal_training:128", "presets:128", "--lower-only"]
    unused = {"sparse_attn_quantize"}  # where both products are in 8 bits
    assert names(compiled(86, "portable", cases)) == set(re.findall(r"def (sparse_attn_\w+)", text)) - unused


# 86, 89 and 120 have one matrix instruction and the least shared memory, so each takes a head size, with the fp32 mask
# that needs the most. The other options are spread over them all.
@pytest.mark.parametrize(
    ("capability", "cases"),
    [
        (89, ["padded:64", "biased:64", "biased_training:64", "--lower-only"]),
        (120, ["cross:256", "biased:256", "biased_training:256", "--lower-only"]),
        (89, ["modified:128", "fp32:128", "fp32:256", "--lower-only", "--only=forward|backward|summari"]),
        (80, ["presets:64", "--lower-only"]),
        (90, ["rules:256", "int8:128", "--lower-only"]),
        pytest.param(100, ["biased_training:128", "--lower-only"], marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_other_cards(capability, cases):
    assert any("forward" in name for name in names(compiled(capability, "portable", cases)))


def spills(loop):
    return loop.get("LDL", 0) + loop.get("STL", 0)


@pytest.mark.parametrize("capability", [80, 86, 89, 120])
def test_8_bits_get_the_fastest_products_and_stay_in_registers(capability, request):
    if capability == 120 and TorchVersion(triton.__version__) >= "3.9":
        request.applymarker(pytest.mark.xfail(reason="the loop over kept blocks spills a register", strict=True))
    (kernel,) = compiled(capability, "portable", ["8_bits:128", "--only=forward_8bit"])
    second = "m16n8k32 e4m3 to f16" if capability >= 89 else "m16n8k32 s8 to s32"
    assert kernel["products"].keys() == {
        "m16n8k32 s8 to s32",
        second,
        "m16n8k16 bf16 to f32",
    }  # the last is the slope's
    assert 2 * (kernel["shared"] + 1024) <= 100 * 1024, "two programs must fit a GeForce's SM"
    masked, full, summaries = kernel["loops"][:3]
    assert spills(full) == 0 and spills(masked) + spills(summaries) <= 8
    # The weights pass neither through shared memory nor between threads. The shuffles are for the maxima and the sums.
    assert "STS" not in full and full["SHFL"] == 16
    assert full["IMMA"] + full.get("QMMA", 0) == 128 and sum(full.values()) < 1100


@pytest.mark.parametrize("capability", [89, 100])
def test_16_bits_stay_in_registers(capability):
    kernel, _redo = compiled(capability, "portable", ["native:128", "--only=forward"])
    assert len(kernel["loops"]) >= 3 and not any(map(spills, kernel["loops"]))


@pytest.mark.parametrize(
    ("card", "cases"),
    [
        ("gfx1100", ["default:128", "--lower-only"]),
        ("gfx1201", ["training:64", "--lower-only"]),
        ("gfx942", ["default:64", "--lower-only"]),
        *(pytest.param(card, ["gridded:128", "training:128", "presets:128"], marks=pytest.mark.slow) for card in AMD),
    ],
    ids=str,
)
def test_amd(card, cases):
    assert {"sparse_attn_directions", "sparse_attn_probe", "sparse_attn_forward"} <= names(
        compiled(card, "portable", cases)
    )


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
