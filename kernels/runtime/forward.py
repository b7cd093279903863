"""One attention call: split it into chunks, plan each with its method, and run the kernel."""

import dataclasses
from typing import Any

from torch import Tensor

from ..methods import method_of
from ..spec.request import Plan, Request
from . import dispatch, first_call, records, replay
from .carried import Slot
from .chunks import chunks
from .dense import attend_to_all, blank_results, dense, results
from .records import Recorder
from .replay import Tensors

RESULTS = ("blocks", "saved")  # which a call that is marked `inference` leaves empty


def forward(request: Request, out: Tensor, lse: Tensor, module: str, slot: Slot | None) -> tuple[Tensor, Tensor]:
    """Fills `out` and `lse`, and returns the pattern and what the method saves beside it."""
    q, method = request.q, method_of(request.settings)
    request.settings = method.for_inputs(request)
    slot = slot if method.carried_type else None
    branches = len(slot.branches) if slot else 1
    parts, recorder = list(chunks(request, branches)), records.start(module)

    def run(part: Request, batch: slice, key_heads: slice, out: Tensor, lse: Tensor) -> Tensors:
        if slot is None:
            return _attend(part, out, lse, recorder)
        branch, first = divmod(batch.start, len(q) // branches)
        place = (method, branch, (first, key_heads.start, request.settings, part.q.shape, part.k.shape, q.device))
        found = _attend(dataclasses.replace(part, carries=True, carried=slot.read(*place)), out, lse, recorder)
        if state := {name: found[name] for name in method.carried_type._fields if name in found}:
            slot.write(*place, method.carried_type(**state))
        return found

    if len(parts) == 1:
        found = run(request, *parts[0], out, lse)
        blocks, saved = blank_results(request) if request.settings.inference else (found[name] for name in RESULTS)
    else:
        blocks, saved = blank_results(request)
        for batch, key_heads in parts:
            of_queries = (batch, request.query_heads(key_heads))
            found = run(request.part(batch, key_heads), batch, key_heads, out[of_queries], lse[of_queries])
            if not request.settings.inference:
                blocks[of_queries], saved[batch, key_heads] = found["blocks"], found["saved"]
            del found  # before the next chunk's workspace is made
    if recorder:
        recorder.finish(lambda: dense(request), out)
    return blocks, saved


def forward_listed(request: Request, index: Tensor, counts: Tensor | None, out: Tensor, lse: Tensor) -> Tensor:
    """The same for a caller's lists of blocks. Returns the pattern."""
    if not request.q.numel() or not request.k.numel():
        return attend_to_all(request, out, lse)[0]
    recorder = records.start("")

    def attend(recorder: Recorder | None = None) -> Tensors:
        problem = request.problem(dispatch.mark_index(request.q, index, counts, request.states(request.mask)))
        backend = dispatch.forward(problem, out, lse)
        if recorder:
            recorder.add(request, Plan(problem), backend, out)
        return {"blocks": problem.blocks}

    first_call.prepare("listed", request, attend)
    if not recorder:
        return replay.call(attend, request, {"out": out, "lse": lse, "index": index, "counts": counts})["blocks"]
    blocks = attend(recorder)["blocks"]
    recorder.finish(lambda: dense(request), out)
    return blocks


def _attend(request: Request, out: Tensor, lse: Tensor, recorder: Recorder | None) -> Tensors:
    """One chunk. Returns "blocks", "saved" and the fields of the state to carry by name, as a replay needs."""

    def attend(recorder: Recorder | None = None) -> Tensors:
        plan = dispatch.plan(request)
        backend = dispatch.forward(plan.problem, out, lse, dispatch.needs_kernels(request))
        if recorder:
            recorder.add(request, plan, backend, out)
        carried: dict[str, Any] = plan.carried._asdict() if request.carries and plan.carried else {}
        return carried if request.settings.inference else dict(zip(RESULTS, results(request, plan)), **carried)

    first_call.prepare("forward", request, attend)
    return attend(recorder) if recorder else replay.call(attend, request, {"out": out, "lse": lse})
