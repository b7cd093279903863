"""The tile scheduler. A work tile is one row of the lists, for one warp group or two.

A new program would leave the tensor cores idle for microseconds, until its first tiles had arrived. So a program with
two groups is persistent: its producer warp takes the next work tile from a counter, posts it to the groups, and streams
on while they finish the one before. Lone groups need none of this, because several share an SM.
"""

import functools
from typing import Any, NamedTuple

import torch

from ..lists import TILE_COUNTER, start_shared_loop
from .compat import barrier, gl, gluon, mbarrier
from .rows import ROWS
from .stream import Config, Feed, barriers, fill, next_turn, produce, produce_for_pair, ready_barriers


class Sizes(NamedTuple):
    scale: Any
    work_tiles: Any
    heads: Any
    group: Any
    seqlen_q: Any
    seqlen_k: Any


class Work(NamedTuple):
    """Where a group works, and what it needs to mask its tiles."""

    b: Any
    h: Any
    key_head: Any
    seqlen_q: Any
    seqlen_k: Any
    scale: Any
    first: Any  # of the slots that it holds
    row: Any  # of the lists


class Mailbox(NamedTuple):
    slot: Any
    full: Any
    empty: Any


def programs(work_tiles: int, config: Config, device: torch.device) -> int:
    return min(work_tiles, _sm_count(device)) if config.groups == 2 and not config.paired else work_tiles


@functools.cache
def _sm_count(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1


@gluon.jit
def _produce(ENTER: gl.constexpr, call, sizes, mailbox, first, second, C: gl.constexpr):
    """A program's own number is its first work tile."""
    work_tile, done, turn = gl.program_id(0), 0, 0
    while work_tile < sizes.work_tiles:
        feed = ENTER(call, sizes, work_tile, 0, turn, C)[1]
        produce(first, second, feed, C)
        work_tile = gl.atomic_add(call.lists.ends + TILE_COUNTER, 1, sem="relaxed") + gl.num_programs(0)
        mbarrier.wait(mailbox.empty, (done & 1) ^ 1)
        mailbox.slot.store(gl.full([1], work_tile, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
        barrier()
        mbarrier.arrive(mailbox.full, count=1)
        done, turn = done + 1, next_turn(feed, C)


@gluon.jit
def _consume(ENTER: gl.constexpr, LOAD: gl.constexpr, COMPUTE: gl.constexpr, STORE: gl.constexpr, call, sizes, offset,
          mailbox, first, second, buffers, C: gl.constexpr):  # fmt: skip
    """The next work tile's rows are on their way while this one's results are stored."""
    work_tile, done = gl.program_id(0), 0
    work, feed = ENTER(call, sizes, work_tile, offset, work_tile * 0, C)
    held = LOAD(call, work, C)
    while work_tile < sizes.work_tiles:
        results = COMPUTE(call, work, held, feed, feed, first, second, buffers, C)
        mbarrier.wait(mailbox.full, done & 1)
        work_tile = gl.sum(mailbox.slot.load(gl.BlockedLayout([1], [32], [4], [0])), 0)
        barrier()
        mbarrier.arrive(mailbox.empty, count=1)
        finished, done = work, done + 1
        work, feed = ENTER(call, sizes, gl.minimum(work_tile, sizes.work_tiles - 1), offset, next_turn(feed, C), C)
        held = LOAD(call, work, C)
        STORE(call, finished, results, buffers, C)
        barrier()


@gluon.jit
def _run_once(LOAD: gl.constexpr, COMPUTE: gl.constexpr, STORE: gl.constexpr, call, work, shared, feed, first, second,
              buffers, C: gl.constexpr):  # fmt: skip
    STORE(call, work, COMPUTE(call, work, LOAD(call, work, C), shared, feed, first, second, buffers, C), buffers, C)


@gluon.jit
def run_work_tiles(
    ENTER: gl.constexpr, LOAD: gl.constexpr, COMPUTE: gl.constexpr, STORE: gl.constexpr, call, sizes, first, second,
    buffers, other_buffers, C: gl.constexpr,
):  # fmt: skip
    """A kernel, from its four parts. ENTER gives a work tile's work and feed, and LOAD the rows that a group holds."""
    if C.groups == 1:
        work, feed = ENTER(call, sizes, gl.program_id(0), 0, 0, C)
        ready_barriers()
        fill(first, second, feed, C)
        _run_once(LOAD, COMPUTE, STORE, call, work, feed, feed, first, second, buffers, C)
    elif C.paired:  # a pair leaves the pipeline out of phase, so its program takes no second work tile
        work, even = ENTER(call, sizes, gl.program_id(0), 0, 0, C)
        other_work, odd = ENTER(call, sizes, gl.program_id(0), ROWS, 0, C)
        loop = start_shared_loop(call.lists, work.row, even.loop, C.block, C.tile)
        shared = Feed(loop, even.batch, even.head, even.head_tokens, 0)
        even = Feed(even.loop, even.batch, even.head, even.head_tokens, loop.end)
        odd = Feed(odd.loop, even.batch, even.head, even.head_tokens, loop.end + 1)
        ready_barriers()
        gl.warp_specialize(
            [
                (_run_once, (LOAD, COMPUTE, STORE, call, work, shared, even, first, second, buffers, C)),
                (_run_once, (LOAD, COMPUTE, STORE, call, other_work, shared, odd, first, second, other_buffers, C)),
                (produce_for_pair, (first, second, shared, even, odd, C)),
            ],
            [4, 1],
            [232, 40],
        )
    else:
        slot = gl.allocate_shared_memory(gl.int32, [1], gl.SwizzledSharedLayout(1, 1, 1, [0]))
        mailbox = Mailbox(slot, barriers(1, 1).index(0), barriers(1, 2).index(0))
        ready_barriers()
        gl.warp_specialize(
            [
                (_consume, (ENTER, LOAD, COMPUTE, STORE, call, sizes, 0, mailbox, first, second, buffers, C)),
                (_consume, (ENTER, LOAD, COMPUTE, STORE, call, sizes, ROWS, mailbox, first, second, other_buffers, C)),
                (_produce, (ENTER, call, sizes, mailbox, first, second, C)),
            ],
            [4, 1],
            [240, 24],
        )
