"""How a host tells the ops about the denoising step that is running. It is read at run time, so it never recompiles."""

from contextvars import ContextVar
from typing import NamedTuple, Protocol

from torch import Tensor

from ..spec.request import Hints
from ..spec.settings import Settings
from .carried import Slot


class Advice(NamedTuple):
    """How one attention call is to run."""

    module: str  # its whole path
    settings: Settings  # which may differ from the graph's, but not in the shape of the pattern
    reason: str | None = None  # why it stays dense
    hints: Hints = Hints()
    slot: Slot | None = None  # None reuses nothing


class Run(Protocol):
    """One run of a model."""

    def advise(self, module: str, settings: Settings, query: Tensor, key: Tensor, value: Tensor) -> Advice:
        """Asked once for each call of the op. `module` is as much of the path as the graph knew."""

    def verdict(self, module: str) -> tuple[str, str | None]:
        """The whole path, and why its attention stays dense. An eager caller asks first, and so can skip the op."""


current: ContextVar[Run | None] = ContextVar("sparse_attn_run", default=None)
