"""The error that each 8-bit recipe leaves in real heads, by the PyTorch reference. It needs no GPU.

python -m benchmarks.rounding dinov2 smollm2 testbed --weights weights.safetensors
"""

import argparse
import dataclasses
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor

from benchmarks.inputs import DINOV2, SMOLLM2, photograph
from benchmarks.timing import chosen_cases
from sparse_compile.kernels.planning.reference.exact import attend_rows
from sparse_compile.kernels.primitives.reference import spread_out
from sparse_compile.kernels.spec.masks import Mask
from sparse_compile.kernels.spec.planning import PROBES
from sparse_compile.kernels.spec.precision import INT8, INT8_FP8, INT8_INT8, Precision, Values
from sparse_compile.kernels.spec.problem import Problem
from sparse_compile.kernels.spec.tables import format_table

ROTATED = Precision("int8, rotated", 8, Values(torch.float32, 1, 1))  # its second product rounds nothing
RECIPES = (INT8, ROTATED, INT8_INT8, INT8_FP8)


def dinov2(arguments: argparse.Namespace) -> None:
    from transformers import AutoModel

    AutoModel.from_pretrained(DINOV2)(photograph("astronaut", 45))


def smollm2(arguments: argparse.Namespace) -> None:
    from transformers import AutoModel, AutoTokenizer

    tokens = AutoTokenizer.from_pretrained(SMOLLM2)(topics["types"], return_tensors="pt").input_ids
    AutoModel.from_pretrained(SMOLLM2, dtype=torch.float32)(tokens[:, :1024])


def testbed(arguments: argparse.Namespace) -> None:
    from benchmarks.testbed import model

    model.generate(model.pipeline(arguments.weights, "cpu"), 4, 0, steps=3, guidance=1.0, size=(4, 128, 128))


def head_errors(problem: Problem) -> Tensor:
    """Returns each recipe's error on the probes, relative to how much their output varies."""
    slots = spread_out(PROBES, problem.query_slots, problem.q.device)
    want = attend_rows(problem, 0, 0, slots).out
    outs = [attend_rows(dataclasses.replace(problem, precision=x), 0, 0, slots, rounded=True).out for x in RECIPES]
    return torch.stack([(out - want).norm() for out in outs]) / (want - want.mean(0)).norm()


def measure(run: Callable[[], None]) -> Tensor:
    """Returns (heads, recipes), over the model's self-attention."""
    sdpa, errors = F.scaled_dot_product_attention, []

    def spy(query: Tensor, key: Tensor, value: Tensor, *rest: Any, **named: Any) -> Tensor:
        mask, group = Mask(causal=bool(named.get("is_causal"))), query.shape[1] // key.shape[1]
        for h in range(query.shape[1] if query.shape[2] == key.shape[2] else 0):
            q, k, v = query[:, [h]], key[:, [h // group]], value[:, [h // group]]
            errors.append(head_errors(Problem(q, k, v, q.shape[3] ** -0.5, mask, torch.empty(0), (128, 32))))
        return sdpa(query, key, value, *rest, **named)

    with mock.patch.object(F, "scaled_dot_product_attention", spy), torch.no_grad():
        run()
    return torch.stack(errors)


if __name__ == "__main__":
    parser, cases = chosen_cases(__doc__, [dinov2, smollm2, testbed])
    parser.add_argument("--weights", help="for the testbed, from benchmarks.testbed.train")
    parsed, rows = parser.parse_args(), []
    for case in parsed.cases:
        found = measure(lambda case=case: cases[case](parsed))  # type: ignore[misc]
        rows.append([case, str(len(found)), *(f"{x.median():.4f}, {x.quantile(0.9):.4f}" for x in found.T)])
    print("The median head's error, and the 90th percentile's")
    print(format_table(["model", "heads", *(recipe.name for recipe in RECIPES)], rows))
