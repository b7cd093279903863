"""With every block kept, a rewritten program means what eager's does."""

import os
import random

import pytest
import torch
from models import EXACT
from programs import generate

import sparse_compile as sc
from sparse_compile.passes.reasons import PassFault

SEEDS = range(int(os.environ.get("PROGRAM_SEEDS", 3)))  # raise it after a change to the pass
PROGRAMS = 16  # for each seed


def valid_programs(rng):
    """Eager refuses some, such as those that overwrite what their backward needs."""
    while True:
        program = generate(rng)
        try:
            yield program, program.run(program.function())
        except RuntimeError:
            continue


@pytest.mark.parametrize("seed", SEEDS)
def test_outputs_inputs_and_gradients_are_eagers(seed):
    rewritten = 0
    for _, (program, wanted) in zip(range(PROGRAMS), valid_programs(random.Random(seed))):
        sites = []

        def backend(graph, _, sites=sites):
            sites += sc.rewrite(graph, **EXACT).meta["sparse_attn"].sites
            return graph.forward

        with sc.record() as log:
            got = program.run(torch.compile(program.function(), backend=backend))
        context = f"{program.source}{sites}"
        tolerance = 3e-2 if "bfloat16" in program.source else 1e-4
        for x, want in zip(got, wanted, strict=True):
            assert (x.dtype, x.shape, x.requires_grad) == (want.dtype, want.shape, want.requires_grad), context
            assert (x.double() - want.double()).nan_to_num(0).norm() <= tolerance * want.double().nan_to_num(
                0, 0, 0
            ).norm() + 1e-5, context
            assert torch.equal(x.isnan(), want.isnan()), context
        assert not any(isinstance(site.reason, PassFault) for site in sites), context
        assert sum(call.sparse for call in log.calls) == sum(site.rewritten for site in sites), context
        assert not program.is_safe or [site.rewritten for site in sites] == [True], context
        rewritten += len(log.calls)
    assert rewritten >= PROGRAMS // 2
