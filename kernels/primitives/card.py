"""What launch settings need to know of the card that Triton is compiling for."""

from typing import NamedTuple

import triton


class Card(NamedTuple):
    shared_memory: int  # bytes on one SM
    prefers_fp16_sums: bool  # whether a 16-bit product runs at half rate when it accumulates in fp32


GEFORCE = Card(100 * 1024, True)  # every other card is taken for one: it has the least memory
DATA_CENTRE = {80: Card(164 * 1024, False), **dict.fromkeys((90, 100, 103), Card(228 * 1024, False))}


def current() -> Card:
    if triton.knobs.runtime.interpret:
        return GEFORCE
    return DATA_CENTRE.get(triton.runtime.driver.active.get_current_target().arch, GEFORCE)
