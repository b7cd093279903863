"""Finds the models that a pipeline runs in its denoising loop."""

import inspect
from typing import Any, NamedTuple

from torch import nn

from sparse_compile.kernels import private

TIMESTEPS = ("timestep", "timesteps", "t", "timestep_ratio")  # the names that `forward` has for one


class Denoiser(NamedTuple):
    name: str  # among the pipeline's components
    model: nn.Module
    is_main: bool = True  # and not a branch, as a ControlNet is


def denoisers_of(pipe: Any) -> list[Denoiser]:
    """Lists the transformers and UNets, and then any other component that takes a timestep."""
    components = getattr(pipe, "components", {})
    modules = {name: x for name, x in components.items() if isinstance(x, nn.Module)}
    main = [Denoiser(name, x) for name, x in modules.items() if "transformer" in name or name.startswith("unet")]
    found = list(main)
    for name, module in modules.items():
        has_own_loop = bool(main) and f"{name}_scheduler" in components
        if takes_a_timestep(module) and not has_own_loop:
            nets = getattr(module, "nets", None)  # several ControlNets in one component
            parts = {name: module} if nets is None else {f"{name}.nets.{i}": x for i, x in enumerate(nets)}
            found += [Denoiser(path, part, is_main=not main) for path, part in parts.items()]
    first: dict[nn.Module, Denoiser] = {}
    return [x for x in found if first.setdefault(x.model, x) is x]


def takes_a_timestep(model: nn.Module) -> bool:
    return not inspect.signature(type(private.unwrapped(model)).forward).parameters.keys().isdisjoint(TIMESTEPS)


def repeated_blocks(model: nn.Module) -> list[nn.Module]:
    """Lists the outermost modules of the classes that the model says it repeats."""
    kinds = set(getattr(model, "_repeated_blocks", None) or ())
    found: dict[str, nn.Module] = {}
    for path, module in model.named_modules():
        is_repeated = any(kind.__name__ in kinds for kind in type(module).__mro__)
        if is_repeated and not any(path.startswith(f"{outer}.") for outer in found):
            found[path] = module
    return list(found.values())
