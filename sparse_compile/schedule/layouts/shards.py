"""The layouts that attention sees under context parallelism, where each rank holds a slice of the sequence."""

import itertools
from collections.abc import Iterable, Sequence

from sparse_compile.kernels.spec.layout import Layout
from sparse_compile.kernels.spec.settings import Span


def shard_layouts(whole: Layout, ring: int, ulysses: int, cuts_text_apart: bool) -> dict[int, Layout]:
    """Returns them by their length. Ulysses joins the slices of neighbouring ranks, and a ring passes those around.

    A model either cuts its whole sequence, or `cuts_text_apart` from the pictures and joins each rank's own slices.
    A call in a ring is not told which shard its keys are, so it protects the places that any shard would.
    """
    edges = sorted({0, whole.tokens, *(itertools.chain(*whole.protect) if cuts_text_apart else ())})
    if ring == 1 and len(edges) == 2:
        return {whole.tokens: whole}
    ranks = list(zip(*(_slices(start, end, ring * ulysses) for start, end in itertools.pairwise(edges))))
    shards = [list(itertools.chain(*ranks[first : first + ulysses])) for first in range(0, len(ranks), ulysses)]
    protect = _merged(span for shard in shards for span in _moved(whole.protect, shard))
    references = _merged(_moved(whole.references, shards[0])) if ring == 1 else ()
    lengths = {sum(end - start for start, end in shard) for shard in shards}
    return {tokens: Layout(tokens, 0, None, protect, references) for tokens in lengths}


def _slices(start: int, end: int, count: int) -> list[Span]:
    """The first ones are a token longer, as in `tensor_split`."""
    size, longer = divmod(end - start, count)
    return list(itertools.pairwise(start + rank * size + min(rank, longer) for rank in range(count + 1)))


def _moved(spans: Sequence[Span], slices: Sequence[Span]) -> Iterable[Span]:
    """Yields the places of the spans' tokens once the slices are put end to end."""
    place = 0
    for first, last in slices:
        for start, end in spans:
            if max(start, first) < min(end, last):
                yield place + max(start, first) - first, place + min(end, last) - first
        place += last - first


def _merged(spans: Iterable[Span]) -> tuple[Span, ...]:
    found: list[Span] = []
    for start, end in sorted(spans):
        if found and start <= found[-1][1]:
            start, end = found[-1][0], max(end, found.pop()[1])
        found.append((start, end))
    return tuple(found)
