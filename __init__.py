"""ComfyUI's way in, for a clone in custom_nodes. Python's own is the package `sparse_compile`."""

import importlib.util
import pathlib
import sys
from typing import Any

WEB_DIRECTORY = "sparse_compile/integrations/comfyui/web"


def comfy_entrypoint() -> Any:
    import torch

    if torch.__version__ < "2.11.0.dev0":
        raise RuntimeError(f"sparse-compile needs torch 2.11 or later, and this ComfyUI has {torch.__version__}")
    if "sparse_compile" not in sys.modules:  # on sys.path, the clone's `kernels` and `tests` would be everybody's
        file = pathlib.Path(__file__).parent / "sparse_compile" / "__init__.py"
        spec: Any = importlib.util.spec_from_file_location("sparse_compile", file)
        sys.modules["sparse_compile"] = package = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(package)
    from sparse_compile.integrations.comfyui.nodes import Extension

    return Extension()
