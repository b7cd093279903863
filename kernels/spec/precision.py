"""The precisions that the product of queries and keys can run in."""

from typing import NamedTuple


class Precision(NamedTuple):
    name: str | None  # as the option spells it
    score_bits: int  # of the queries and keys as a GPU multiplies them
    has_gradient: bool

    @property
    def quantizes(self) -> bool:
        return self.score_bits < NATIVE.score_bits


NATIVE = Precision(None, 16, True)
INT8 = Precision("int8", 8, False)
PRECISIONS = {precision.name: precision for precision in (NATIVE, INT8)}
