"""The layout, and the package as it installs."""

import ast
import os
import pathlib
import shutil
import subprocess
import sys
import zipfile

import pytest

ROOT = pathlib.Path(__file__).parents[1]


@pytest.mark.parametrize(("folder", "allowed"), [("kernels", {"kernels"}), ("passes", {"kernels", "passes"})])
def test_imports_run_downward_only(folder, allowed):
    assert not (ROOT / folder / "__init__.py").exists(), "it would hide Hugging Face's `kernels` in a checkout"
    imported = set()
    for file in (ROOT / folder).rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom):
                imported |= {f"{node.module}.{alias.name}" for alias in node.names}
            elif isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
    assert {(name + ".").split(".")[1] for name in imported if name.startswith("sparse_compile")} == allowed


def test_the_wheel_runs_outside_the_checkout_with_no_import(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    shutil.copytree(ROOT, source, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    subprocess.check_call([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source])
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"sparse_compile"}
    for folder in ("kernels", "passes"):
        assert len(list((site / "sparse_compile" / folder).rglob("*.py"))) == len(list((ROOT / folder).rglob("*.py")))

    script = """
import sys, torch
attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, scale=0.1)
x = torch.randn(1, 1, 4096, 16)
out = torch.compile(attend, backend="sparse_attn", options={"preset": "sla"})(x)
assert not torch.allclose(out, attend(x), atol=1e-2)
assert "sparse_compile.kernels.portable" not in sys.modules
print(sys.modules["sparse_compile.kernels.ops"].__file__)
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert printed.strip().startswith(str(site))
