"""The rules that docs/architecture.md gives for the code's shape."""

import ast
import graphlib
import importlib.util
import pathlib
import re

import pytest
import torch
from reference import assert_close, attention

import sparse_compile as sc
from sparse_compile.kernels.methods import METHODS
from sparse_compile.kernels.methods.base import Method
from sparse_compile.kernels.spec.pattern import SKIP
from sparse_compile.kernels.spec.reasons import Reason
from sparse_compile.kernels.spec.request import Plan

ROOT = pathlib.Path(__file__).parents[1]
# From the bottom up.
LAYERS = ["kernels.private", "kernels.spec", "kernels.primitives", "kernels.attention", "kernels.planning"]
LAYERS += ["kernels.backends", "kernels.methods", "kernels.runtime", "kernels.ops", "kernels.sdpa", "passes", ""]
FOLDERS = ["eager", "schedule", "integrations", "reports"]  # of sparse_compile/, likewise


def module_name(file):
    parts = file.relative_to(ROOT).with_suffix("").parts
    return ".".join(("sparse_compile", *parts[parts[0] == "sparse_compile" :]))


FILES = {
    module_name(file): file
    for folder in ("sparse_compile", "passes", "kernels")
    for file in (ROOT / folder).rglob("*.py")
    if file.resolve() == file
}
TREES = {name: ast.parse(file.read_text(encoding="utf-8")) for name, file in FILES.items()}


def imports_of(name):
    """Our modules that this one imports, inside functions too."""
    found = []
    for node in ast.walk(TREES[name]):
        if isinstance(node, ast.ImportFrom):
            source = importlib.util.resolve_name("." * node.level + (node.module or ""), name.rpartition(".")[0])
            found += [(f"{source}.{alias.name}", source) for alias in node.names]
        elif isinstance(node, ast.Import):
            found += [(alias.name,) for alias in node.names]
    spellings = ([x for base in bases for x in (base, f"{base}.__init__") if x in FILES] for bases in found)
    return {known[0] for known in spellings if known}


def layer(name):
    return next(i for i, prefix in enumerate(LAYERS) if name.startswith(f"sparse_compile.{prefix}"))


def test_imports_run_downward_and_make_no_circle():
    for folder in ("kernels", "passes"):
        assert not (ROOT / folder / "__init__.py").exists(), "it would hide Hugging Face's `kernels` in a checkout"
    graph = {name: imports_of(name) for name in FILES}
    assert "sparse_compile.kernels.ops" in graph["sparse_compile.kernels.sdpa.lower"]
    assert [(name, other) for name in graph for other in graph[name] if layer(other) > layer(name)] == []
    graphlib.TopologicalSorter(graph).prepare()


def test_the_users_folders_import_downward_too():
    ranks = {name: FOLDERS.index(name.split(".")[1]) for name in FILES if name.split(".")[1] in FOLDERS}
    assert set(ranks.values()) == set(range(len(FOLDERS)))
    assert [(name, other) for name in ranks for other in imports_of(name) if ranks.get(other, 0) > ranks[name]] == []


def test_the_manual_has_every_remedy():
    def plain(text):
        return re.sub(r"\]\([^)]*\)|[][`'\"]", "", text).lower()

    manual = plain((ROOT / "docs" / "dense.md").read_text(encoding="utf-8"))
    remedies = {kind.remedy for kind in Reason.types.values()} - {""}
    assert len(remedies) > 20 and [remedy for remedy in remedies if plain(remedy) not in manual] == []


def test_every_public_function_shows_an_example():
    functions = [x for name in sc.__all__ if callable(x := getattr(sc, name)) and "Warning" not in name]
    assert [x.__name__ for x in functions if ">>> " not in x.__doc__] == []


def test_only_the_methods_compare_a_presets_name():
    def names_a_preset(node):
        return any(isinstance(x, ast.Constant) and x.value in tuple(METHODS) for x in ast.walk(node))

    outside = {name: tree for name, tree in TREES.items() if ".kernels.methods." not in name}
    comparisons = [(name, x) for name, tree in outside.items() for x in ast.walk(tree) if isinstance(x, ast.Compare)]
    assert [(name, x.lineno) for name, x in comparisons if names_a_preset(x)] == []


@pytest.mark.parametrize(
    "pattern",
    [r"import_module|__import__", r"\btorch(\.\w+)*\._(?!_)|_call_impl|\._orig_mod"],
    ids=["strings", "private"],
)
def test_no_module_is_named_by_a_string_and_private_names_are_in_one_file(pattern):
    def code(tree):
        return [ast.unparse(x) for x in ast.walk(tree) if isinstance(x, (ast.Attribute, ast.Import, ast.ImportFrom))]

    users = {name for name, tree in TREES.items() if any(re.search(pattern, text) for text in code(tree))}
    assert users - {"sparse_compile.kernels.private"} == set()


def test_a_new_preset_is_one_class_and_one_entry(monkeypatch):
    class FirstBlock(Method):
        name, defaults = "first", {"block_size": (64, 64), "keep": 1.0}

        def plan(self, request, planner):
            states = request.states(request.mask)
            return Plan(request.problem(states.where(torch.arange(states.shape[3]) == 0, SKIP)))

    monkeypatch.setitem(METHODS, "first", FirstBlock())
    q = torch.randn(1, 2, 200, 16, requires_grad=True)
    attend = torch.compile(lambda q: sc.attention(q, q, q, preset="first", min_tokens=0), backend="aot_eager")
    got, want = attend(q), attention(q, q[:, :, :64], q[:, :, :64])
    assert_close(got, want)
    assert_close(*(torch.autograd.grad(x.square().sum(), q)[0] for x in (got, want)))
