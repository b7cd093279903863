"""What the pass knows about the graph that it is in."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch.fx import Node

from .effects import Effects
from .operands.grids import Grids


class Scope(NamedTuple):
    inputs: Mapping[Node, Any]  # the real values of the graph's inputs, where they are known
    effects: Effects
    grids: Grids
