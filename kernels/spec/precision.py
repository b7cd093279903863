"""The precisions that attention's two products can run in."""

from typing import NamedTuple

import torch


class Values(NamedTuple):
    """The 8-bit type of the second product, and what the largest of each operand becomes in it."""

    dtype: torch.dtype
    largest_weight: float  # of a row in one tile
    largest_value: float  # of a channel


class Precision(NamedTuple):
    name: str  # as a record spells it
    score_bits: int  # of the queries and keys as a GPU multiplies them
    values: Values | None = None  # None leaves the weights and the values in the inputs' type

    @property
    def quantizes(self) -> bool:
        return self.score_bits < NATIVE.score_bits

    @property
    def has_gradient(self) -> bool:
        return not self.quantizes


ROUNDED_TILE = 64  # keys whose weights share a scale

NATIVE = Precision("native", 16)
INT8 = Precision("int8", 8)
INT8_INT8 = Precision("int8+int8", 8, Values(torch.int8, 127, 127))
# A tile is summed in fp16, which holds 64 * 32 * 28.
INT8_FP8 = Precision("int8+fp8", 8, Values(torch.float8_e4m3fn, 32, 28))

# The option takes the first three. `runtime/dispatch.py` settles the default, and turns INT8 into the card's recipe.
PRECISIONS = {None: NATIVE} | {precision.name: precision for precision in (NATIVE, INT8, INT8_INT8, INT8_FP8)}
SPELLINGS = (None, NATIVE.name, INT8.name)

# Of every 32 channels, those that change sign before the rotation. Otherwise equal numbers would all end in one.
FLIPS = 0x2545F491
