"""Has the card at hand run another card's kernels. That shows their results and structure, and not their speed."""

import argparse
import os

import torch

from sparse_compile.kernels import backends
from sparse_compile.kernels.primitives import card


def add_option(parser: argparse.ArgumentParser) -> None:
    help = "run the portable kernels as a card of this compute capability does: 86 has INT8 values, and 89 FP8"
    parser.add_argument("--as-card", type=int, choices=[80, 86, 89], help=help)


def run_as(capability: int | None) -> None:
    """Call it before any kernel compiles."""
    if capability is None:
        return
    if not torch.cuda.is_available():
        raise SystemExit("--as-card needs a GPU")
    os.environ["DISABLE_MMA_V3"] = "1"  # Triton then uses the matrix instruction that those cards have
    available = backends.available
    backends.available = lambda *inputs: tuple(name for name in available(*inputs) if name != "hopper")  # type: ignore[assignment]
    card.current = lambda: card.CARDS[capability]
