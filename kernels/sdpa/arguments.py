"""SDPA's arguments as one value."""

import dataclasses
from typing import Any


@dataclasses.dataclass
class Attention:
    """Each is a node while in a graph, and a tensor or a number once the call is decided."""

    query: Any
    key: Any
    value: Any
    attn_mask: Any = None
    dropout_p: Any = 0.0
    is_causal: Any = False
    scale: Any = None
    enable_gqa: Any = False
