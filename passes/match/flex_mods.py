"""Reads the two functions of a FlexAttention call, which are graphs on single numbers by the time that it runs."""

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter, Node
from torch.nn.attention.flex_attention import create_mask

from sparse_compile.kernels.sdpa.block_masks import unexpanded
from sparse_compile.kernels.spec.shapes import concrete

from ..graph import name, value

MOST_CLAUSES = 8  # the kernels test each, for every pair of a partial block
BEYOND = 2**62  # any position or id

ROW, KEY = "row", "key"
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt", "eq": "ne", "ne": "eq"}
_CASTS = ("to", "to_copy", "bool", "clone", "alias")

Term = tuple[int, Any]  # a sign, and a number or a node that depends on the query alone or on the key alone


class Clause(NamedTuple):
    """It holds for a pair if any of its `escapes` has its sign, or if its terms add up to at most 0."""

    escapes: tuple[Term, ...] = ()
    terms: tuple[Term, ...] = ()


def factor_and_cap(score_mod: GraphModule, buffers: Sequence[Any]) -> tuple[float, float | None] | None:
    """Reads `cap * tanh(factor * score / cap)`, or `factor * score`, in any spelling. Returns None for all else."""
    node, *others = score_mod.graph.find_nodes(op="placeholder")
    given, factors = dict(zip(others[4:], buffers)), [1.0]  # before any tanh, and after it
    for item in score_mod.graph.nodes:  # a float that has changed between calls comes in a tensor, whose fake knows it
        x = given.get(item.args[0]) if name(item) == "item" else None
        if isinstance(x, Tensor) and x.dtype == torch.float64 and x.is_cpu:
            given[item] = x.item()
    while len(node.users) == 1:
        source, (node,) = node, node.users
        operation, numbers = name(node), [given.get(x, x) for x in node.args if x is not source]
        if node.op == "output" and node.all_input_nodes == [source]:
            cap = abs(factors[1]) if factors[1:] else None
            return (factor, cap) if (factor := factors[0] * (factors[1:] or [1])[0]) > 0 else None
        is_plain = not node.kwargs and len(numbers) == 1 and isinstance(numbers[0], (int, float, torch.SymFloat))
        if operation == "tanh" and len(factors) == 1:
            factors.append(1.0)
        elif is_plain and operation == "mul":
            factors[-1] *= concrete(numbers[0])
        elif is_plain and operation in ("div", "truediv") and node.args[0] is source and numbers[0]:
            factors[-1] /= concrete(numbers[0])
        else:
            break
    return None


class MaskMod:
    """With `clauses`, the `mask_mod` is their conjunction, and is never asked about a pair."""

    def __init__(self, module: GraphModule, wants_rules: bool) -> None:
        self.module, placeholders = module, module.graph.find_nodes(op="placeholder")
        self.sides: dict[Any, set[str]] = {placeholders[2]: {ROW}, placeholders[3]: {KEY}}
        for node in module.graph.nodes:
            self.sides.setdefault(node, set().union(*(self.sides[x] for x in node.all_input_nodes)))
        (self.result,) = module.graph.output_node().all_input_nodes
        # One that looks at no position leaves all to the BlockMask's lists.
        self.clauses = self._clauses(self.result, 1) if wants_rules and self.sides[self.result] else None

    def visible(self, q: Tensor, k: Tensor, *buffers: Any) -> list[Tensor]:
        """Returns the argument of that name for `sparse_flex`."""

        def ask(answer: Any, queries: Any, keys: Any) -> Tensor:
            def mod(b: Tensor, h: Tensor, i: Tensor, j: Tensor) -> Tensor:
                (run := Interpreter(self.module, garbage_collect_values=False)).run(b, h, i, j, *buffers)
                return answer(lambda x: run.env[x] if isinstance(x, Node) else x, {ROW: i, KEY: j})

            return unexpanded(create_mask(mod, q.shape[0], q.shape[1], queries, keys, q.device))

        def total(clause: Clause, side: str) -> Tensor:
            """Adds up what the key gives to the clause, or all the rest. An escape makes that as low as can be."""

            def answer(read: Any, position: dict[str, Tensor]) -> Tensor:
                found = position[side].long() * 0 + int(side == KEY and not clause.terms)
                for sign, x in self._of_side(clause.terms, side):
                    found = found + sign * (read(x).long() if isinstance(read(x), Tensor) else read(x))
                for sign, x in self._of_side(clause.escapes, side):
                    found = torch.where(read(x) if sign > 0 else ~read(x), -BEYOND, found)
                return found

            return ask(answer, *((q.shape[2], 1) if side == ROW else (1, k.shape[2])))

        if not self.clauses:
            return [ask(lambda read, _: read(self.result), q.shape[2], k.shape[2])]
        padding = [x for x in self.clauses if not x.terms and not self._of_side(x.escapes, ROW)]
        rules = [x for x in self.clauses if x not in padding] or [Clause(terms=((1, 0),))]
        labels = torch.cat(torch.broadcast_tensors(*(total(x, KEY) for x in rules)), 2)
        greatest = torch.cat(torch.broadcast_tensors(*(-total(x, ROW) for x in rules)), 3)
        bounds = torch.stack([torch.full_like(greatest, -BEYOND), greatest], 4).flatten(3)
        keys = torch.broadcast_tensors(*(total(x, KEY) <= 0 for x in padding))
        return [labels, bounds, *([torch.stack(keys).all(0)] if keys else [])]

    def _of_side(self, terms: Sequence[Term], side: str) -> list[Term]:
        return [(sign, x) for sign, x in terms if (KEY in self.sides.get(x, ())) == (side == KEY)]

    def _clauses(self, node: Any, sign: int) -> list[Clause] | None:
        """A sign of -1 asks for the negation. Returns None where the answer needs both positions at once."""
        if getattr(value(node), "dtype", None) != torch.bool:
            return None
        if len(self.sides[node]) < 2:
            return [Clause(escapes=((sign, node),))]
        operation = name(node).removeprefix("logical_").removeprefix("bitwise_")
        if operation in (*_CASTS, "not", "invert"):
            return self._clauses(node.args[0], sign if operation in _CASTS else -sign)
        if len(node.args) != 2 or node.kwargs:
            return None
        if operation in _NEGATED:
            return self._comparison(operation if sign > 0 else _NEGATED[operation], *node.args)
        if operation not in ("and", "or") or not all(parts := [self._clauses(x, sign) for x in node.args]):
            return None
        first, second = (part or [] for part in parts)
        found = first + second
        if (operation == "or") == (sign > 0):
            if any(x.terms for x in first) and any(x.terms for x in second):
                return None
            found = [Clause(a.escapes + b.escapes, a.terms + b.terms) for a, b in itertools.product(first, second)]
        return found if len(found) <= MOST_CLAUSES else None

    def _comparison(self, relation: str, left: Any, right: Any) -> list[Clause] | None:
        if relation in ("gt", "ge"):
            relation, left, right = "l" + relation[1], right, left
        signs = [(1, -1), (-1, 1)] if relation == "eq" else [(1, -1)]
        if name(left) == "abs" and relation != "eq":
            left, signs = left.args[0], [(1, -1), (-1, -1)]
        sums = [[*self._terms(left, a), *self._terms(right, b), (1, int(relation == "lt"))] for a, b in signs]
        if relation == "ne" or any(len(self.sides.get(x, ())) > 1 or not _is_integer(x) for _, x in sums[0]):
            return None
        return [Clause(terms=tuple(terms)) for terms in sums]

    def _terms(self, x: Any, sign: int) -> list[Term]:
        """Takes apart a sum of both positions. A narrower type than theirs could wrap around."""
        is_open = len(self.sides.get(x, ())) > 1 and not x.kwargs and value(x).dtype in (torch.int32, torch.int64)
        if is_open and name(x) in ("add", "sub") and len(x.args) == 2:
            return self._terms(x.args[0], sign) + self._terms(x.args[1], sign if name(x) == "add" else -sign)
        return [(sign, x)]


def _is_integer(x: Any) -> bool:
    if isinstance(x := value(x), Tensor):
        return not (x.is_floating_point() or x.is_complex())
    return isinstance(x, torch.SymInt) or (isinstance(x, int) and abs(x) < BEYOND // 4)
