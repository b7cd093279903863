"""The methods by preset, and the settings that each makes of a user's options."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from ..spec.settings import Settings, checked, read_stored
from .auto import Auto
from .base import Method
from .h3 import H3
from .sla import Sla
from .veda import Veda
from .vsa import Vsa

METHODS: dict[str, Method] = {method.name: method for method in (Auto(), Sla(), H3(), Vsa(), Veda())}


def method_of(settings: Settings) -> Method:
    return METHODS[settings.preset]


def parse(options: Mapping[str, Any]) -> Settings:
    """Check a user's options. None stands for the default."""
    return _settings(tuple((key, value) for key in options if (value := checked(key, options[key])) is not None))


@functools.lru_cache(maxsize=256)
def _settings(checked_options: tuple[tuple[str, Any], ...]) -> Settings:
    given = dict(checked_options)
    if (method := METHODS.get(given.get("preset", Auto.name))) is None:
        raise ValueError(f"option 'preset' must be one of {', '.join(map(repr, METHODS))}, not {given['preset']!r}")
    for key in given:
        owners = [other.name for other in METHODS.values() if key in other.own_options]
        if owners and method.name not in owners:
            raise ValueError(f"option {key!r} needs preset {' or '.join(map(repr, owners))}, not {method.name!r}")
    return method.settings(given)


@functools.lru_cache(maxsize=256)
def decode(text: str) -> Settings:
    options, marks = read_stored(text)
    return dataclasses.replace(parse(options), **marks)
