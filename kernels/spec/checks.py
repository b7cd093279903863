"""How a self-test compares a kernel's results with the CPU's."""

from collections.abc import Sequence

from torch import Tensor

from .precision import Precision

TOLERANCE = 0.03  # several times INT8's rounding, and far under the error of a wrong or ignored pattern


class SelfTestError(RuntimeError):
    pass


def tolerance_in(precision: Precision) -> float:
    """On random values no rounding averages out, and FP8's comes to 0.04."""
    return TOLERANCE if precision.values is None else 2 * TOLERANCE


def assert_near(got: Sequence[Tensor], want: Sequence[Tensor], tolerance: float = TOLERANCE) -> None:
    for found, expected in zip(got, want, strict=True):
        error = float((found.cpu().float() - expected.float()).norm() / expected.float().norm())
        if not error <= tolerance:
            raise SelfTestError(f"relative error {error:.3g} on a test problem, where {tolerance} is allowed")
