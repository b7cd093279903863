"""What the portable kernels, and the choice of their precision, need to know of the current card."""

import functools
from typing import NamedTuple

import torch

from ..spec.precision import INT8, INT8_FP8, INT8_INT8, Precision


class Card(NamedTuple):
    shared_memory: int  # bytes on one SM
    eight_bits: Precision = INT8  # what `precision="int8"` runs
    speed_up: float = 1.0  # of that over 16 bits, as a cautious prediction. Over 1, it is the default under a target
    warp_rows: int = 32  # the most queries that a warp has registers for


GEFORCE = Card(100 * 1024, INT8_INT8, 2.0)  # every other NVIDIA card is taken for one: it has the least memory
CARDS = {
    80: Card(164 * 1024, INT8_INT8),  # its 16 bits are fast enough that the softmax leaves little to gain
    86: GEFORCE,
    **dict.fromkeys((89, 120, 121), GEFORCE._replace(eight_bits=INT8_FP8)),
    **dict.fromkeys((90, 100, 103), Card(228 * 1024)),
}
AMD = Card(64 * 1024, warp_rows=16)
NO_CARD = Card(GEFORCE.shared_memory)  # for Triton's interpreter


def current() -> Card:
    return _of(torch.cuda.current_device()) if torch.cuda.is_initialized() else NO_CARD


def fewer_registers(width: int) -> dict[str, int]:
    """Launch options for a kernel that waits on memory: at 168 registers, three programs fit where two did.

    Only Hopper and later data-centre cards take them. With the older matrix instruction, so few would spill.
    """
    return {"maxnreg": 168} if width <= 128 and current() == CARDS[90] else {}


@functools.cache
def _of(device: int) -> Card:
    major, minor = torch.cuda.get_device_capability(device)
    return AMD if torch.version.hip else CARDS.get(10 * major + minor, GEFORCE)
