"""One attention call: split it into chunks, plan each with its method, and run the kernel."""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor

from ..methods import method_of
from ..spec.lengths import why_short_alone
from ..spec.reasons import DenseFallback, OutOfMemory
from ..spec.request import Heads, Plan, Request, Tensors
from . import dispatch, first_call, fp32, records, replay, reuse
from .carried import Slot
from .chunks import in_chunks
from .dense import attend_to_all, blank_results, dense, empty_output, results, size_of
from .records import Figures


def forward(request: Request, module: str, slot: Slot | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the output, the log-sum-exp, the pattern and what the method saves beside it."""
    method, given = method_of(request.settings), request.settings
    if slot is None and (reason := why_short_alone(size_of(request), given)):
        raise DenseFallback(reason)
    if slot is not None:
        request.carries, strictness = True, request.hints.strictness * reuse.HEADROOM
        request.hints = request.hints._replace(strictness=strictness)
    request, recorder = dispatch.completed(request), records.start(module)

    def attend(request: Request, out: Tensor, lse: Tensor) -> Tensors:
        def run(part: Request, heads: Heads) -> Tensors:
            return _attend(part, heads.of(out), heads.of(lse), recorder)

        return in_chunks(request, run)

    found = None
    for carries in (True, False) if slot else (False,):
        try:
            out, lse = empty_output(request.q, request.v)
            found = reuse.attend(request, out, lse, slot, attend) if slot and carries else attend(request, out, lse)
            break
        except torch.OutOfMemoryError:
            if given.trained and not carries:  # dense attention would be another model
                raise
            out = lse = request.q  # frees them
            request.carries = False
            if slot:
                slot.store.give_up()
    if found is None:
        raise DenseFallback(OutOfMemory())
    if recorder:
        recorder.finish(request, Figures(*(found.get(name) for name in Figures._fields)), out, dense)
    else:
        records.add_unmeasured(module)
    if not method.saves(given):
        return out, lse, *blank_results(request)
    missing = method.pattern_shape(request.q, request.k, given)[3] - found["pattern"].shape[3]  # with wider blocks
    return out, lse, F.pad(found["pattern"], (0, missing)) if missing else found["pattern"], found["saved"]


def forward_listed(request: Request, index: Tensor, counts: Tensor | None, out: Tensor, lse: Tensor) -> Tensor:
    """The same for a caller's lists of blocks. Returns the pattern."""
    if not request.q.numel() or not request.k.numel():
        return attend_to_all(request, out, lse)[0]
    recorder = records.start("")

    def attend() -> Tensors:
        problem = request.problem(dispatch.mark_index(request.q, index, counts, request.states(request.mask)))
        path = dispatch.forward(problem, out, lse)
        return {"pattern": problem.blocks, **(recorder.figures(Plan(problem), path) if recorder else {})}

    first_call.prepare("listed", request, attend)
    if not recorder:
        records.add_unmeasured("")
        return replay.call(attend, request, {"out": out, "lse": lse, "index": index, "counts": counts})["pattern"]
    found = attend()
    recorder.finish(request, Figures(*(found.get(name) for name in Figures._fields)), out, dense)
    return found["pattern"]


def _attend(request: Request, out: Tensor, lse: Tensor, recorder: records.Recorder | None) -> Tensors:
    """Runs one chunk. It returns by name, as a replay needs, what the op, a later step and the recorder want."""
    if fp32.is_rounded(request):
        return fp32.attend(request, out, lse, functools.partial(_attend, recorder=recorder))

    def attend(request: Request = request, recorder: records.Recorder | None = None) -> Tensors:
        plan, path = dispatch.solve(request, out, lse)
        found = reuse.conclude(request, plan, out, lse) if request.carries else {}
        if recorder:
            found |= recorder.figures(reuse.as_computed(request, plan, found), path)
        if method_of(request.settings).saves(request.settings):
            found["pattern"], found["saved"] = results(request, plan)
        return found

    first_call.prepare("forward", request, lambda: reuse.rehearse(request, attend))
    return attend(request, recorder) if recorder else replay.call(attend, request, {"out": out, "lse": lse})
