"""Splits a user's options among the kernels, the pass and Inductor."""

import difflib
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from sparse_compile.kernels import private
from sparse_compile.kernels.methods import parse
from sparse_compile.passes.rewrite import Rewriter
from sparse_compile.passes.site import matches
from sparse_compile.profiles import Profile, with_profile


class UnmatchedGlobWarning(UserWarning):
    """A glob of `include` or `exclude` names no module."""


class Options(NamedTuple):
    rewriter: Rewriter
    inductor: dict[str, Any]  # patches to Inductor's configuration
    profile: Profile | None


def parse_options(options: Mapping[str, Any]) -> Options:
    rest, profile = with_profile(plain(options), has_steps=False)
    include, exclude = (_globs(key, rest.pop(key, None)) for key in ("include", "exclude"))
    inductor = _inductor(rest.pop("mode", None), rest.pop("inductor", None))
    return Options(Rewriter(parse(rest), include, exclude or ()), inductor, profile)


def plain(given: Any) -> Any:
    """Returns a copy with Python's numbers and lists for NumPy's and torch's."""
    if isinstance(given, Mapping):
        return {key: plain(item) for key, item in given.items()}
    if type(given) in (list, tuple, set):
        return type(given)(map(plain, given))
    return given.tolist() if hasattr(given, "tolist") else given


def with_preset(preset: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Adds the preset, for the functions and layers that serve one preset."""
    if options.get("preset") not in (None, preset):
        raise ValueError(f"option 'preset' is always {preset!r} here, not {options['preset']!r}")
    return {**options, "preset": preset}


def warn_of_unmatched_globs(rewriter: Rewriter, paths: Iterable[str], owner: str = "") -> None:
    """`paths` are those of the `named_modules()` of the model, whose class is `owner`."""
    known = list(dict.fromkeys(paths))
    for key, globs in (("include", rewriter.include or ()), ("exclude", rewriter.exclude)):
        for glob in globs:
            if not any(matches(path, [glob]) for path in known):
                near = ", ".join(map(repr, _near_globs(glob, known)))
                advice = f"Did you mean {near}?" if near else "Paths are those of named_modules()."
                where = f" of the compiled {owner}" if owner else ""
                message = f"sparse_attn: the glob {glob!r} of the option {key!r} names no module{where}. {advice}"
                warnings.warn(message, UnmatchedGlobWarning, stacklevel=3)


def _near_globs(glob: str, paths: list[str]) -> list[str]:
    """Searches the paths themselves, and the globs that name one of them in every layer."""
    nested = [path.split(".") for path in paths if "." in path]
    by_name = [f"*.{parts[-1]}" for parts in nested if not parts[-1].isdigit()]
    by_layer = [".".join("*" if part.isdigit() else part for part in parts) for parts in nested]
    return difflib.get_close_matches(glob, list(dict.fromkeys([*filter(None, paths), *by_name, *by_layer])), cutoff=0.5)


def _globs(key: str, given: Any) -> tuple[str, ...] | None:
    if given is None or isinstance(given, str):
        return None if given is None else (given,)
    if not isinstance(given, (list, tuple, set, frozenset)) or not all(isinstance(glob, str) for glob in given):
        raise ValueError(f"option {key!r} must be a module-path glob or a list of them, not {given!r}")
    return tuple(given)


def _inductor(mode: Any, given: Any) -> dict[str, Any]:
    modes = private.inductor_modes()
    if mode is not None and mode not in tuple(modes):
        raise ValueError(f"option 'mode' must be one of {', '.join(map(repr, modes))}, not {mode!r}")
    if given is not None and not isinstance(given, Mapping):
        raise ValueError(f"option 'inductor' must be a dict of Inductor's options, not {given!r}")
    patches = {str(key).replace("-", "_"): setting for key, setting in (given or {}).items()}
    if patches and (unknown := patches.keys() - set(private.inductor_options())):
        raise ValueError(f"option 'inductor' has keys that Inductor does not know: {', '.join(sorted(unknown))}")
    return {**modes[mode or "default"], **patches}
