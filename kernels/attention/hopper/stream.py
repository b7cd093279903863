"""Streams tiles of two tensors through shared memory with TMA, along a row of the lists.

A warp group computes on 64 rows. Two groups share their tiles, and a separate warp refills each slot once both
have released it. A lone group refills its own slots, which leaves the registers for more programs on the SM.

Blocks of 64 queries would each load their own keys, faster than the L2 cache can serve them. So two neighbouring
blocks are paired: they first share the tiles that both keep, then take turns in the pipeline with their own.

Narrow blocks are gathered: each is copied to its own rows of a slot, in pieces as wide as the slot's swizzle.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .compat import (
    TensorDescriptor,
    async_load,
    barrier,
    fence_async_shared,
    gl,
    gluon,
    mbarrier,
    reinterpret,
)

SWIZZLE = 128  # bytes
_TYPES = {torch.bfloat16: gl.bfloat16, torch.float16: gl.float16, torch.int8: gl.int8}


@dataclasses.dataclass(frozen=True)
class Config:
    """A kernel's compile-time settings, called `C` in the kernels."""

    dim: int
    width: int  # `dim`, padded
    held_block: int  # the pattern's block on the side that a program holds
    block: int  # and on the side that it streams
    summaries: bool
    score_bits: int  # of the queries and keys in their product
    tile: int  # streamed tokens in one iteration
    groups: int
    stages: int
    in_registers: bool = False  # whether the held rows leave shared memory
    frozen: bool = False  # whether unmasked tiles keep the maximum that they started with: see softmax.py
    overlap: bool = False  # whether the softmax is held ahead of the wait for the last tile's product
    grouped: bool = False  # whether a loop runs through several heads
    sloped: bool = False  # whether a loop's last tile is the summaries' slope
    partial: bool = True  # whether partial tiles have a loop. If not, a ragged end is in the first full one
    selective: bool = False  # whether only some heads are active
    stride: int = 1  # 2 where the groups take turns in the pipeline
    noted: bool = False  # whether each streamed token brings one number in fp32
    fused: bool = False  # whether the kernel that holds keys sums dQ too

    @property
    def int8(self) -> bool:
        return self.score_bits == 8

    @property
    def gathered(self) -> int:
        """Blocks in a tile."""
        return max(1, self.tile // self.block)

    @property
    def paired(self) -> bool:
        return self.groups == 2 and self.held_block == 64

    @property
    def own(self) -> "Config":
        """For a group's tiles that are not shared with its pair."""
        return dataclasses.replace(self, stride=2) if self.paired else self

    @property
    def options(self) -> dict[str, int]:
        # Two groups and the producer warp start with 168 registers each and then trade them for more and fewer.
        # A lone group with 168 lets three programs share an SM, which narrow heads leave the memory for.
        return {"num_warps": 4, "maxnreg": 168} if self.groups == 2 or self.width == 64 else {"num_warps": 4}


class Pipeline(NamedTuple):
    source: Any  # descriptors
    summaries: Any
    slope: Any
    slots: Any
    pieces: Any  # the slots, cut up for `source`
    notes: Any  # a descriptor of one number for each token, and its slots
    note_slots: Any
    full: Any  # barriers
    empty: Any


class Feed(NamedTuple):
    loop: Any
    batch: Any
    head: Any
    head_tokens: Any  # where the loop runs through several heads, the tokens in each
    first_turn: Any  # tiles that go through the pipeline before this loop's first


def can_stream(x: Tensor) -> bool:
    """TMA wants contiguous rows that start on 16 bytes."""
    strides = [stride for size, stride in zip(x.shape[:3], x.stride()) if size > 1]
    return x.stride(3) == 1 and x.data_ptr() % 16 == 0 and x.stride(2) > 0 and all(size % 8 == 0 for size in strides)


def describe(x: Tensor | None, config: Config, by_block: bool = False) -> TensorDescriptor | None:
    """Reads past the end give zeros. A broadcast dimension shrinks to one entry."""
    if x is None:
        return None
    shape = [size if stride else 1 for size, stride in zip(x.shape, x.stride())]
    strides = [stride if size > 1 else 16 for size, stride in zip(shape[:3], x.stride())]
    piece = config.block, min(config.width, SWIZZLE // x.element_size())
    box = [1, 1, *(piece if by_block and config.gathered > 1 else (config.tile, config.width))]
    return TensorDescriptor(x, shape, [*strides, 1], box, _layout(config.tile, config.width, x.dtype))


def describe_notes(x: Tensor, config: Config) -> TensorDescriptor:
    """Of contiguous fp32 (batch, heads, tokens in full tiles)."""
    layout = gl.NVMMASharedLayout(swizzle_byte_width=0, element_bitwidth=32, rank=3)
    return TensorDescriptor(x, list(x.shape), [x.shape[1] * x.shape[2], x.shape[2], 1], [1, 1, config.tile], layout)


@functools.cache
def _layout(tile: int, width: int, dtype: torch.dtype) -> Any:
    return gl.NVMMASharedLayout.get_default_for([1, 1, tile, width], _TYPES[dtype])


@gluon.jit
def barriers(STAGES: gl.constexpr, COUNT: gl.constexpr):
    made = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(made.index(stage), count=COUNT)
    return made


@gluon.jit
def open_pipeline(source, summaries, C: gl.constexpr, slope=None, notes=None):
    slots = gl.allocate_shared_memory(source.dtype, [C.stages, 1, 1, C.tile, C.width], source.layout)
    full = barriers(C.stages, 1)
    # No unused barrier: its memory would be reused for tiles, which the hardware then corrupts now and then.
    empty = full if C.groups == 1 else barriers(C.stages, C.groups)
    pieces = slots
    if C.gathered > 1:
        COLUMNS: gl.constexpr = source.block_type.shape[3]
        PIECES: gl.constexpr = C.stages * C.gathered * C.width // COLUMNS
        pieces = reinterpret(slots, source.dtype, [PIECES, 1, 1, C.block, COLUMNS], source.layout)
    summaries = summaries if C.summaries else source
    slope, note_slots = summaries if slope is None else slope, slots
    if C.noted:
        note_slots = gl.allocate_shared_memory(gl.float32, [C.stages, 1, 1, C.tile], notes.layout)
    return Pipeline(source, summaries, slope, slots, pieces, notes if C.noted else source, note_slots, full, empty)


@gluon.jit
def locate(feed, i, C: gl.constexpr):
    """Where tile `i` starts, through the feed's heads, or its four blocks in one word. `i` may be past the end."""
    if C.gathered > 1:
        return gl.load(feed.loop.entries.to(gl.pointer_type(gl.int64)) + i, mask=i < feed.loop.summary, other=0)
    else:
        SPLIT: gl.constexpr = C.block // C.tile
        block = gl.load(feed.loop.entries + i // SPLIT, mask=i < feed.loop.summary, other=0)
        return block.to(gl.int32) * C.block + i % SPLIT * C.tile


@gluon.jit
def split_heads(feed, start, C: gl.constexpr):
    """The head and the token of a start that is counted through the feed's heads."""
    if C.grouped:
        return feed.head + start // feed.head_tokens, start % feed.head_tokens
    else:
        return feed.head, start


@gluon.jit
def _turn(feed, i, C: gl.constexpr):
    """Tile `i`'s stage of the pipeline, and the phase of its barriers."""
    turn = gl.to_tensor(feed.first_turn + i * C.stride).to(gl.uint32)
    return (turn % C.stages).to(gl.int32), (turn // C.stages & 1).to(gl.int32)


@gluon.jit
def _copy(source, batch, head, token, channel, full, slot, wanted):
    place = [gl.minimum(batch, source.shape[0] - 1), gl.minimum(head, source.shape[1] - 1), token, channel]
    async_load(source, place, full, slot, pred=wanted)


@gluon.jit
def _gather(pipeline, feed, stage, blocks, full, C: gl.constexpr):
    COLUMNS: gl.constexpr = pipeline.source.block_type.shape[3]
    PANELS: gl.constexpr = C.width // COLUMNS
    GATHERED: gl.constexpr = C.gathered
    for j in gl.static_range(GATHERED):
        token = ((blocks >> 16 * j).to(gl.int32) & 0xFFFF) * C.block
        for panel in gl.static_range(PANELS):
            piece = pipeline.pieces.index((stage * PANELS + panel) * GATHERED + j)
            _copy(pipeline.source, feed.batch, feed.head, token, panel * COLUMNS, full, piece, True)


@gluon.jit
def _fetch(pipeline, feed, i, start, C: gl.constexpr):
    stage = _turn(feed, i, C)[0]
    full, slot, loop = pipeline.full.index(stage), pipeline.slots.index(stage), feed.loop
    TOKEN_BYTES: gl.constexpr = C.width * pipeline.source.dtype.primitive_bitwidth // 8 + 4 * C.noted
    mbarrier.expect(full, C.tile * TOKEN_BYTES, pred=i < loop.end)
    summary = loop.first_summary + (i - loop.summary) * C.tile
    if C.gathered > 1:  # so many copies that branches cost less than predicates
        if i < loop.summary:
            _gather(pipeline, feed, stage, start, full, C)
        elif i < loop.end - C.sloped:
            _copy(pipeline.summaries, feed.batch, feed.head, summary, 0, full, slot, True)
        elif i < loop.end:  # the keys' pipeline keeps in step with a tile that nobody reads
            _copy(pipeline.slope, feed.batch, feed.head, 0, 0, full, slot, True)
    else:
        head, start = split_heads(feed, start, C)
        _copy(pipeline.source, feed.batch, head, start, 0, full, slot, i < loop.summary)
        if C.noted:
            async_load(
                pipeline.notes, [feed.batch, head, start], full, pipeline.note_slots.index(stage), pred=i < loop.end
            )
        if C.summaries:
            wanted = (i >= loop.summary) & (i < loop.end - C.sloped)
            _copy(pipeline.summaries, feed.batch, head, summary, 0, full, slot, wanted)
        if C.sloped:
            _copy(pipeline.slope, feed.batch, head, 0, 0, full, slot, i == loop.end - 1)


@gluon.jit
def next_turn(feed, C: gl.constexpr):
    """The first turn of the feed that follows. Only its stage and its phase matter."""
    return (feed.first_turn + feed.loop.end) % (2 * C.stages)


@gluon.jit
def ready_barriers():
    fence_async_shared()  # TMA must see them as initialised
    barrier()


@gluon.jit
def fill(first, second, feed, C: gl.constexpr):
    """A lone group starts the copies into every slot."""
    STAGES: gl.constexpr = C.stages
    for i in gl.static_range(STAGES):
        start = locate(feed, i, C)
        _fetch(first, feed, i, start, C)
        _fetch(second, feed, i, start, C)


@gluon.jit
def _refill(first, second, feed, i, C: gl.constexpr):
    start = locate(feed, i, C)
    stage, phase = _turn(feed, i, C)
    mbarrier.wait(first.empty.index(stage), phase ^ 1)  # a new barrier counts as past phase 1
    _fetch(first, feed, i, start, C)
    mbarrier.wait(second.empty.index(stage), phase ^ 1)
    _fetch(second, feed, i, start, C)


@gluon.jit
def produce(first, second, feed, C: gl.constexpr):
    """The producer warp's whole work tile."""
    for i in range(feed.loop.end):
        _refill(first, second, feed, i, C)


@gluon.jit
def produce_for_pair(first, second, shared, even, odd, C: gl.constexpr):
    """The pipeline's stages are even in number, so a group that ends early leaves only slots of its own unused."""
    OWN: gl.constexpr = C.own
    produce(first, second, shared, C)
    for i in range(gl.maximum(even.loop.end, odd.loop.end)):
        if i < even.loop.end:
            _refill(first, second, even, i, OWN)
        if i < odd.loop.end:
            _refill(first, second, odd, i, OWN)


@gluon.jit
def slot_of(pipeline, feed, i, C: gl.constexpr):
    """A tile that has been acquired."""
    return pipeline.slots.index(_turn(feed, i, C)[0]).reshape([C.tile, C.width])


@gluon.jit
def acquire(pipeline, feed, i, C: gl.constexpr):
    stage, phase = _turn(feed, i, C)
    mbarrier.wait(pipeline.full.index(stage), phase)
    return slot_of(pipeline, feed, i, C)


@gluon.jit
def read_notes(pipeline, feed, i, LAYOUT: gl.constexpr, C: gl.constexpr):
    """Of a tile that has been acquired."""
    slot = pipeline.note_slots.index(_turn(feed, i, C)[0])
    return reinterpret(slot, gl.float32, [C.tile], gl.SwizzledSharedLayout(1, 1, 1, [0])).load(LAYOUT)


@gluon.jit
def successor(feed, i, C: gl.constexpr):
    """What `release` needs for tile `i`. Ask early: it is a load from global memory."""
    return locate(feed, i + C.stages, C) if C.groups == 1 else feed.batch


@gluon.jit
def release(pipeline, feed, i, successor_start, C: gl.constexpr):
    if C.groups == 1:
        barrier()
        _fetch(pipeline, feed, i + C.stages, successor_start, C)
    else:
        mbarrier.arrive(pipeline.empty.index(_turn(feed, i, C)[0]), count=C.stride)  # a tile of its own counts for both
