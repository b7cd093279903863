"""Where a model really puts its tokens, found by experiment and with no knowledge of the rule.

Attention is made to return zeros, so that tokens do not mix. Changing one patch of the latent then changes one row of
the values, and what no picture changes is text, audio or padding.
"""

import math

import torch
import torch.nn.functional as F
from torch.overrides import TorchFunctionMode

from sparse_compile.integrations.diffusers.layouts import find_arrangement


def find_layout(model, inputs):
    """Returns what the rule says of a diffusers model's main attention."""
    arrangement = find_arrangement(model, inputs)
    return arrangement and arrangement.expected()


class _Values(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is not F.scaled_dot_product_attention:
            return func(*args, **(kwargs or {}))
        given = dict(zip(("query", "key", "value"), args)) | (kwargs or {})
        query, value = given["query"], given["value"]
        self.calls.append((query.shape[2], value[0].transpose(0, 1).flatten(1).clone()))
        return query.new_zeros(*query.shape[:3], value.shape[3])


def values(run):
    """Of each attention call: its number of queries, and the first sample's values as (keys, channels)."""
    with torch.no_grad(), _Values() as mode:
        run()
    return mode.calls


def check(run, latent, references, find):
    """Asserts that `find(keys)` is the true layout of each call on the picture, and returns their (queries, keys).

    `latent` is a view of the inputs whose first three axes are the grid, and `references` are views of other pictures.
    """
    grid, before = tuple(latent.shape[:3]), values(run)

    def changes(*views):
        saved = [x.clone() for x in views]
        for x in views:
            x += 3 * torch.randn(x.shape)
        after = values(run)
        for x, old in zip(views, saved):
            x.copy_(old)
        return [(new - old).norm(dim=1) for (_, new), (_, old) in zip(after, before)]

    spots = [(0, 1, 0), (grid[0] // 2, 2, 3), tuple(size - 1 for size in grid)]  # padding may repeat the top row
    by_spot, by_all = [changes(latent[spot]) for spot in spots], changes(latent, *references)
    checked = []
    for number, (queries, value) in enumerate(before):
        if len(value) < math.prod(grid):
            continue
        layout = find(len(value))
        assert layout and (layout.tokens, layout.grid) == (len(value), grid), (len(value), layout)
        checked.append((queries, len(value)))
        if not by_all[number].any():  # another sample's call
            continue
        rows = torch.arange(math.prod(grid)).view(grid) + layout.grid_start
        assert [int(x[number].argmax()) for x in by_spot] == [int(rows[spot]) for spot in spots], layout
        pictures = set((by_all[number] > 1e-4 * by_all[number].max()).nonzero()[:, 0].tolist())
        assert _rows(layout.protect) == set(range(len(value))) - pictures, layout
        assert _rows(layout.references) == pictures - set(rows.flatten().tolist()), layout
    assert any(x.any() for x in by_all if len(x) >= math.prod(grid))
    return checked


def _rows(spans):
    return {row for span in spans for row in range(*span)}
