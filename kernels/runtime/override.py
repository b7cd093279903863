"""Lets `compare` decide how every call of the ops runs, wherever in a model it was written and whoever compiled it."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar

from ..spec.settings import Settings

REASON = "it is part of a comparison's dense run"

# From the settings of a call that would go sparse to those that it runs with, or to None for a dense call. It must
# leave the shape of the pattern as it is.
Rule = Callable[[Settings], Settings | None]

_rule: ContextVar[Rule | None] = ContextVar("sparse_attn_override", default=None)


@contextlib.contextmanager
def applying(rule: Rule) -> Iterator[None]:
    token = _rule.set(rule)
    try:
        yield
    finally:
        _rule.reset(token)


def dense() -> contextlib.AbstractContextManager[None]:
    """Every call is dense, also a trained layer's and one that lists its own blocks."""
    return applying(_all_dense)


def apply(settings: Settings) -> Settings | None:
    return rule(settings) if (rule := _rule.get()) else settings


def is_dense() -> bool:
    return _rule.get() is _all_dense


def _all_dense(settings: Settings) -> None:
    return None
