"""Gluon attention kernels for Hopper cards (H100, H200). Planning uses the portable kernels."""

from ..base import Backend
from . import backward, forward

BACKEND = Backend("hopper", forward.forward, backward.backward, None, forward.supports, backward.supports)
