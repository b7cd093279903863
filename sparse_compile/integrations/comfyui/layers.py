"""The numbers of a ComfyUI model's layers, and lists of them as people type them."""

import re
import unicodedata
from collections.abc import Mapping
from typing import Any

_BLOCK_LISTS = ("blocks", "transformer_blocks", "visual_transformer_blocks", "layers")
_EXAMPLE = 'Write numbers and ranges, such as "0, 47-49". -1 is the last layer.'
_MOST_LAYERS = 1000


def count_layers(model: Any) -> int | None:
    """Double blocks come first, and single blocks go on from their numbers."""
    if hasattr(model, "double_blocks"):
        return len(model.double_blocks) + len(getattr(model, "single_blocks", ()))
    return next((len(getattr(model, name)) for name in _BLOCK_LISTS if hasattr(model, name)), None)


def running_layer(options: Mapping[str, Any], model: Any) -> int | None:
    """Returns None where the model does not say. A UNet's index starts again in each "block"."""
    if (index := options.get("block_index")) is None or "block" in options:
        return None
    return index + len(getattr(model, "double_blocks", ())) if options.get("block_type") == "single" else index


def parse_layers(text: str, count: int | None) -> frozenset[int]:
    """`count` is the model's number of layers, where that is known."""
    plain = unicodedata.normalize("NFKC", text).lower()
    plain = "".join("-" if unicodedata.category(x) == "Pd" or x == "\u2212" else x for x in plain)
    plain = re.sub(r"[\[\](){}\"'\u2018-\u201d\u200b\ufeff]", " ", plain)
    layers: set[int] = set()
    for part in re.split(r"[,;\n\u3001&]|\band\b", plain):
        if re.search(r"\d\s+-\d", part):
            raise _slip(part, "could be a range or a layer from the end: add a comma, or take out the space")
        joined = re.sub(r"(?<=\d)\s*(?:-|~|\.{2,3}|to)\s*(?=-?\d)", "-", part)
        for item in joined.split():
            layers.update(() if item == "none" else _numbers(item, count))
    return frozenset(layers)


def _numbers(item: str, count: int | None) -> range:
    if not (found := re.fullmatch(r"(-?\d+)(?:-(-?\d+))?", item)):
        raise _slip(item, "is neither a layer nor a range")
    ends = int(found[1]), int(found[2] or found[1])
    if count is None and min(ends) < 0:
        raise _slip(item, "counts from the end, and this model does not say how many layers it has")
    size = _MOST_LAYERS if count is None else count
    if not all(-size <= end < size for end in ends):
        raise _slip(item, "is not in this model" + (f", whose layers are 0 to {count - 1}" if count else ""))
    first, last = (end % size for end in ends)
    if first > last:
        raise _slip(item, "runs backwards")
    return range(first, last + 1)


def _slip(item: str, problem: str) -> ValueError:
    return ValueError(f'dense_layers: "{item.strip()}" {problem}. {_EXAMPLE}')
