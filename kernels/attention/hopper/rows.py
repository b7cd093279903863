"""The 64 rows that a warp group holds. Plain loads and stores move them, so they take any order and strides."""

from ...primitives.tiles import load_rows, store_rows, tokens_in
from .compat import barrier, fence_async_shared, gl, gluon, reinterpret

ROWS = gl.constexpr(64)


@gluon.constexpr_function
def mma_layout(columns, depth=16):
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, depth])


@gluon.constexpr_function
def memory_layout(width):
    """16 bytes to a thread."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [4, 1], [1, 0])


@gluon.jit
def allocate_rows(HEAD_DIM_PADDED: gl.constexpr, TYPE: gl.constexpr):
    layout: gl.constexpr = gl.NVMMASharedLayout.get_default_for([ROWS, HEAD_DIM_PADDED], TYPE)
    return gl.allocate_shared_memory(TYPE, [ROWS, HEAD_DIM_PADDED], layout)


@gluon.jit
def allocate_two(HEAD_DIM_PADDED: gl.constexpr, TYPE: gl.constexpr):
    return allocate_rows(HEAD_DIM_PADDED, TYPE), allocate_rows(HEAD_DIM_PADDED, TYPE)


@gluon.jit
def afresh(buffer, i):
    """The same buffer, at an address that seems to change with `i`. Otherwise its descriptors all stay in registers."""
    return reinterpret(buffer, buffer.dtype, [1, buffer.shape[0], buffer.shape[1]], buffer.layout).index(i >> 30)


@gluon.jit
def row_indices(order, b, h, first, length, HEAD_DIM_PADDED: gl.constexpr):
    """The tokens of slots `first` onwards, and the channels, in the layout of memory."""
    layout: gl.constexpr = memory_layout(HEAD_DIM_PADDED)
    slots = first + gl.arange(0, ROWS, gl.SliceLayout(1, layout))
    return tokens_in(order, b, h, slots, length), gl.arange(0, HEAD_DIM_PADDED, gl.SliceLayout(0, layout))


@gluon.jit
def publish(buffer, rows):
    """Put rows where the tensor cores can read them."""
    buffer.store(rows)
    fence_async_shared()
    barrier()


@gluon.jit
def read_rows(x, order, b, h, order_head, first, length, C: gl.constexpr):
    tokens, dims = row_indices(order, b, order_head, first, length, C.width)
    return load_rows(x, b, h, tokens, tokens >= 0, dims, C.dim)


@gluon.jit
def write_rows(x, b, h, tokens, dims, HEAD_DIM: gl.constexpr, acc, buffer):
    """Store an accumulator, by way of a buffer that is no longer needed, so that the stores are wide."""
    barrier()
    buffer.store(acc.to(buffer.dtype))
    barrier()
    store_rows(x, b, h, tokens, tokens >= 0, dims, HEAD_DIM, buffer.load(memory_layout(buffer.shape[1])))


@gluon.jit
def as_operand(x, TYPE: gl.constexpr, OUTPUT: gl.constexpr):
    """One product's result as the left side of the next. It stays in the same registers."""
    return gl.convert_layout(x.to(TYPE), gl.DotOperandLayout(0, OUTPUT, 2))


@gluon.jit
def per_row(x, LAYOUT: gl.constexpr):
    return gl.convert_layout(x, gl.SliceLayout(1, LAYOUT))


@gluon.jit
def zero_rows(COLUMNS: gl.constexpr, LAYOUT: gl.constexpr, TYPE: gl.constexpr = gl.float32):
    return gl.zeros([ROWS, COLUMNS], TYPE, LAYOUT)
