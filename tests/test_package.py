"""The package as it installs, and as it runs from a clone."""

import email
import os
import pathlib
import shutil
import subprocess
import sys
import zipfile

import sparse_compile as sc

ROOT = pathlib.Path(__file__).parents[1]


def clone_without_links(target):
    """As git makes it on Windows: each link is a text file that holds its target."""
    shutil.copytree(ROOT, target, symlinks=True, ignore=shutil.ignore_patterns(".*", "build", "*.egg-info"))
    for link in [path for path in (target / "sparse_compile").iterdir() if path.is_symlink()]:
        text = os.readlink(link)
        link.unlink()
        link.write_text(text)


def test_a_clone_without_links_runs_in_place(tmp_path):
    clone_without_links(tmp_path / "clone")
    script = """
import sys, torch, sparse_compile as sc
x = torch.randn(1, 1, 256, 16)
assert sc.explain(lambda x: sc.attention(x, x, x, min_tokens=0))(x).sites[0].rewritten
print(sc.__version__, *(sys.modules[f"sparse_compile.{name}"].__file__ for name in ("kernels.ops", "passes.rewrite")))
"""
    version, *files = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path / "clone", text=True).split()
    assert version.count(".") == 2 and all(file.startswith(str(tmp_path)) for file in files)


def test_comfyui_loads_a_clone_by_its_path_with_no_triton(tmp_path):
    clone_without_links(clone := tmp_path / "custom_nodes" / "sparse-compile.git")
    script = f"""
import importlib.util, sys, types, torch
sys.modules["triton"] = None
io = types.SimpleNamespace(ComfyNode=object)
sys.modules["comfy_api.latest"] = types.SimpleNamespace(ComfyExtension=object, io=io, ui=None)
spec, path = importlib.util.spec_from_file_location("pack", {str(clone / "__init__.py")!r}), sys.path[:]
spec.loader.exec_module(pack := importlib.util.module_from_spec(spec))
assert type(pack.comfy_entrypoint()) is type(pack.comfy_entrypoint()) and not set(sys.path) - set(path)
x = torch.randn(1, 1, 512, 16)
assert sys.modules["sparse_compile"].attention(x, x, x, min_tokens=0).shape == x.shape
print(*(module.__file__ for name, module in sys.modules.items() if name.startswith("sparse_compile.kernels.ops")))
"""
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, text=True)
    assert printed.strip() == str(clone / "kernels" / "ops.py")


def test_the_wheel_runs_outside_the_checkout_with_no_import(tmp_path):
    source, site = tmp_path / "source", tmp_path / "site"
    clone_without_links(source)
    subprocess.check_call([sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, source])
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
    assert {path.name.split("-")[0] for path in site.iterdir()} == {"sparse_compile"}
    metadata = email.message_from_string(next(site.glob("*/METADATA")).read_text(encoding="utf-8"))
    assert metadata["Version"] == sc.__version__
    assert all("extra ==" in need for need in metadata.get_all("Requires-Dist") if "triton" in need)
    shipped = sum(len(list((source / folder).rglob("*.py"))) for folder in ("sparse_compile", "kernels", "passes"))
    assert len(list(site.rglob("*.py"))) == shipped

    script = """
import sys, torch
attend = lambda x: torch.nn.functional.scaled_dot_product_attention(x, x, x, scale=0.1)
x = torch.randn(1, 1, 4096, 16)
out = torch.compile(attend, backend="sparse_attn", options={"preset": "sla"})(x)
assert not torch.allclose(out, attend(x), atol=1e-2)
assert "sparse_compile.kernels.planning.portable" not in sys.modules
print(sys.modules["sparse_compile.kernels.ops"].__file__)
"""
    environment = os.environ | {"PYTHONPATH": str(site)}
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
    assert printed.strip().startswith(str(site))
