"""One attention call: split it into chunks, plan each with its method, and run the kernel."""

from collections.abc import Callable, Mapping, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sparse_compile.kernels import first_call, paths, records, replay
from sparse_compile.kernels.chunks import chunks
from sparse_compile.kernels.methods.request import Plan, Request
from sparse_compile.kernels.methods.tiling import block_count
from sparse_compile.kernels.pattern import cdiv
from sparse_compile.kernels.records import Recorder
from sparse_compile.kernels.replay import Tensors
from sparse_compile.kernels.settings import Settings, TiledSpan
from sparse_compile.kernels.steps import Memories

LARGEST_REPLAYED = 2**27  # elements of q or k. A larger call hides the host's time, and its workspace matters more


def empty_output(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output, laid out like q because models view it that way, and the log-sum-exp."""
    outermost_first = [0, 1, 2]
    for i, j in ((0, 1), (1, 2), (0, 1)):  # a sort that symbolic strides can go through
        if q.stride(outermost_first[i]) != 0 and q.stride(outermost_first[i]) < q.stride(outermost_first[j]):
            outermost_first[i], outermost_first[j] = outermost_first[j], outermost_first[i]
    out = torch.empty_permuted((*q.shape[:3], v.shape[3]), (*outermost_first, 3), dtype=q.dtype, device=q.device)
    return out, q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32))


def pattern_shape(q: Tensor, k: Tensor, settings: Settings, spans: Sequence[TiledSpan]) -> tuple[int, ...]:
    if spans:
        return (*q.shape[:2], *[block_count(spans, q.shape[2])] * 2)
    return (*q.shape[:2], cdiv(q.shape[2], settings.block_size[0]), cdiv(k.shape[2], settings.block_size[1]))


def order_shape(q: Tensor, k: Tensor, settings: Settings) -> tuple[int, ...]:
    """The query order, then the key order. The backward pass needs them where content decided them."""
    return (*k.shape[:2], q.shape[2] + k.shape[2] if settings.preset == "auto" else 0)


def is_short(request: Request) -> bool:
    """The pass leaves short attention alone where it knows the lengths. Symbolic ones are decided here."""
    shorter = min(request.q.shape[2], request.k.shape[2])
    return shorter < request.settings.shortest(request.q.device.type) or not shorter or not request.q.numel()


def dense(request: Request) -> Tensor:
    q, k = request.q, request.k
    mask, causal = request.mask.for_sdpa(q, k)
    grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(q, k, request.v, mask, 0.0, causal, scale=request.scale, enable_gqa=grouped)


def stay_dense(request: Request, out: Tensor, lse: Tensor, module: str, reason: str) -> tuple[Tensor, Tensor]:
    """Fills `out` through SDPA, which gives no log-sum-exp: +inf stands for that."""
    q, k, settings = request.q, request.k, request.settings
    out.copy_(dense(request))
    lse.fill_(torch.inf)
    records.add_dense(module, reason)
    blocks = q.new_zeros(pattern_shape(q, k, settings, settings.spans), dtype=torch.uint8)
    return blocks, q.new_zeros(order_shape(q, k, settings), dtype=torch.int32)


def forward(
    request: Request, out: Tensor, lse: Tensor, module: str, memories: Memories | None
) -> tuple[Tensor, Tensor]:
    """Fills `out` and `lse`, and returns the pattern and the orders."""
    q, k, v, settings = request.q, request.k, request.v, request.settings
    if is_short(request):
        return stay_dense(request, out, lse, module, f"{min(q.shape[2], k.shape[2])} tokens are fewer than min_tokens")
    parts, recorder = list(chunks(request)), records.start(module)

    def run(part: Request, key: tuple[int, int], out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor]:
        memory = part.memory = None if memories is None else memories.setdefault(key, {})

        def attend() -> Tensors:
            first_call.prepare(part, out, lse)
            plan = paths.plan(part)
            path = paths.forward(plan.problem, out, lse)
            if recorder:
                recorder.add(part, plan, path, out)
            return {"blocks": plan.problem.blocks, "orders": _orders(part, plan), **(memory or {})}

        found = _run(attend, part, {"out": out, "lse": lse, **(memory or {})}, recorder)
        blocks, orders = found.pop("blocks"), found.pop("orders")
        if memory is not None:
            memory.update(found)
        return blocks, orders

    if len(parts) == 1:
        blocks, orders = run(request, (0, 0), out, lse)
    else:
        blocks = q.new_empty(pattern_shape(q, k, settings, settings.spans), dtype=torch.uint8)
        orders, group = q.new_empty(order_shape(q, k, settings), dtype=torch.int32), q.shape[1] // k.shape[1]
        for batch, key_heads in parts:
            of_keys, of_queries = (batch, key_heads), (batch, slice(key_heads.start * group, key_heads.stop * group))
            part = Request(
                q[of_queries], k[of_keys], v[of_keys], request.scale, request.mask.part(*of_queries), settings
            )
            key = (batch.start, key_heads.start)
            blocks[of_queries], orders[of_keys] = run(part, key, out[of_queries], lse[of_queries])
    if recorder:
        recorder.finish(blocks, (lambda: dense(request)), out)
    return blocks, orders


def forward_listed(request: Request, index: Tensor, counts: Tensor | None, out: Tensor, lse: Tensor) -> Tensor:
    """The same for a caller's lists of blocks. Returns the pattern."""
    if not request.q.numel() or not request.k.numel():
        out.zero_()
        lse.fill_(-torch.inf)
        return index.new_zeros(pattern_shape(request.q, request.k, request.settings, ()), dtype=torch.uint8)
    recorder = records.start("")

    def attend() -> Tensors:
        problem = request.problem(paths.mark_index(request.q, index, counts, request.states(request.mask)))
        path = paths.forward(problem, out, lse)
        if recorder:
            recorder.add(request, Plan(problem), path, out)
        return {"blocks": problem.blocks}

    blocks = _run(attend, request, {"out": out, "lse": lse, "index": index, "counts": counts}, recorder)["blocks"]
    if recorder:
        recorder.finish(blocks, (lambda: dense(request)), out)
    return blocks


def _orders(request: Request, plan: Plan) -> Tensor:
    if request.settings.preset == "auto" and plan.problem.q_order is not None and plan.k_order is not None:
        return torch.cat([plan.problem.q_order, plan.k_order], 2)
    return request.q.new_zeros(order_shape(request.q, request.k, request.settings), dtype=torch.int32)


def _run(
    attend: Callable[[], Tensors], request: Request, others: Mapping[str, Tensor | None], recorder: Recorder | None
) -> Tensors:
    """`attend()`, which reads the request and the other tensors, or a replay of it."""
    path = paths.sound_kernels(request.q)
    if recorder or not path or max(request.q.numel(), request.k.numel()) > LARGEST_REPLAYED:
        return attend()
    given = {"q": request.q, "k": request.k, "v": request.v, **vars(request.mask), **others}
    options = (path, request.q.device, request.settings, request.scale, request.mask.causal, request.memory is None)
    return replay.run(attend, options, {name: x for name, x in given.items() if isinstance(x, Tensor)})
