"""Replaces the exact rows of a result, and measures the result on the probes."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ...primitives.launch import Kernel
from ...primitives.tiles import LOG2E, address, finite, place, strided, tokens_in
from ...spec import planning
from ...spec.planning import Aim, Summarised
from ...spec.problem import Problem
from .errors import counted_probes, new_probed, store_exact, variations
from .exact import attend_rows, merged, probe_slots, probes_of

MOST_ROWS = tl.constexpr(1024)  # room for the exact rows


@Kernel
@triton.jit(do_not_specialize=["heads", "group", "seqlen_q", "capacity", "shards"])
def sparse_attn_mend(
    q_order, probes, exact_rows, parts, value_means, probed, out, lse, rounding, heads, group, seqlen_q, capacity,
    shards, HEAD_DIM: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
):  # fmt: skip
    """An exact row that is not finite is left out: it may come from a hidden key, which the pattern skips."""
    entry, b, h = place(probes.count + capacity, heads)
    head, dims, record = b * heads + h, tl.arange(0, HEAD_DIM_PADDED), tl.program_id(0).to(tl.int64)
    exact_rows += head * capacity
    if entry >= probes.count:
        slot = tl.load(exact_rows + entry - probes.count)
        if slot >= 0:
            row, log_sum, _norm = merged(parts, record, shards, HEAD_DIM_PADDED)
            if (tl.min(finite(row).to(tl.int32), 0) == 1) & finite(log_sum):
                token = tokens_in(q_order, b, h // group, slot, seqlen_q)
                tl.store(address(out, b, h, token) + dims * out.dim, row, mask=dims < HEAD_DIM)
                tl.store(address(lse, b, h, token), log_sum / LOG2E)
    elif probes.count > 0:
        probe, listed = probe_slots(probes, b, h, entry, seqlen_q), tl.arange(0, MOST_ROWS)
        exact, exact_log_sum, norm = merged(parts, record, shards, HEAD_DIM_PADDED)
        mean = tl.load(value_means + head // group * HEAD_DIM + dims, mask=dims < HEAD_DIM, other=0.0)
        store_exact(probed, head * probes.count + entry, exact, mean, norm, exact_log_sum)
        is_exact = (
            tl.max((tl.load(exact_rows + listed, mask=listed < capacity, other=-1) == probe).to(tl.int32), 0) == 1
        )
        own = tokens_in(q_order, b, h // group, probe, seqlen_q)
        gap = tl.load(address(out, b, h, own) + dims * out.dim, mask=dims < HEAD_DIM, other=0.0) - exact
        error, lse_gap = tl.sum(gap * gap - rounding * rounding * exact * exact, 0), tl.load(address(lse, b, h, own))
        lse_gap -= exact_log_sum / LOG2E
        tl.store(probed.errors + head * probes.count + entry, tl.where(is_exact, 0, error))
        tl.store(probed.lse_errors + head * probes.count + entry, tl.where(is_exact, 0, lse_gap * lse_gap))


@Kernel
@triton.jit(do_not_specialize=["heads", "segments"])
def sparse_attn_judge(probed, of_probes, errors, heads, segments, PROBES: tl.constexpr, HEAD_DIM_PADDED: tl.constexpr,
                      READS_LSE: tl.constexpr):  # fmt: skip
    segment, b, h = place(segments, heads)
    records = (b * heads + h) * PROBES + tl.arange(0, PROBES)
    counted = counted_probes(probed, of_probes, b, h, records, segment)
    variation, count = variations(probed, records, counted, HEAD_DIM_PADDED)
    square = tl.sum(tl.load(probed.errors + records, counted, 0.0), 0) / (tl.sum(variation, 0) + 1e-30)
    square = tl.where(square < 0, 0, square)
    if READS_LSE:
        square += tl.sum(tl.load(probed.lse_errors + records, counted, 0.0), 0) / count
    tl.store(errors + tl.program_id(0), tl.sqrt(square))


def mend(problem: Problem, summarised: Summarised, aim: Aim | None, out: Tensor, lse: Tensor) -> Tensor | None:
    assert problem.exact_rows is not None
    (batch, heads, capacity), (_, dim, _, width) = problem.exact_rows.shape, problem.head_sizes
    probes = probes_of(aim, planning.CHECKING)
    parts, probed = (
        attend_rows(problem, summarised, probes, problem.exact_rows),
        aim and new_probed(out, probes, 1, width),
    )
    sparse_attn_mend[len(parts.outputs)](
        strided(problem.q_order), probes, problem.exact_rows, parts, summarised.clusters.value_means, probed,
        strided(out), strided(lse), planning.OWN_ROUNDING * torch.finfo(out.dtype).eps, heads, problem.group,
        problem.query_slots, capacity, parts.outputs.shape[1], dim, width, num_warps=1,
    )  # fmt: skip
    if aim is None:
        return None
    errors = out.new_empty(batch, heads, aim.segment_count, dtype=torch.float32)
    sparse_attn_judge[errors.numel()](
        probed, strided(aim.segments.of_probes) if aim.segments else None, errors, heads, aim.segment_count,
        probes.count.value, width, aim.reads_lse, num_warps=8,
    )  # fmt: skip
    return errors
