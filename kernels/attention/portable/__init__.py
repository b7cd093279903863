"""Triton attention kernels for every card."""

from . import backward, forward

__all__ = ["backward", "forward"]
