"""Reads a checkpoint's tensors from one file, or from a folder of shards."""

import json
import pathlib
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

SAFETENSORS = (".safetensors", ".sft")
PICKLES = (".pth", ".pt", ".bin", ".ckpt")


def read_checkpoint(path: pathlib.Path) -> dict[Any, Any]:
    """`path` is a file of weights, an index of shards, their folder, or the folder of a whole pipeline."""
    state: dict[Any, Any] = {}
    origins: dict[Any, pathlib.Path] = {}
    for file in _files(path):
        for key, tensor in _read(file).items():
            if origins.setdefault(key, file) != file:
                raise ValueError(f"the key {key!r} is in both {origins[key]} and {file}: give the path of one model")
            state[key] = tensor
    return state


def _files(path: pathlib.Path) -> list[pathlib.Path]:
    if not path.is_dir():
        return _shards(path) if path.suffix.lower() == ".json" else [path]
    if models := sorted(part for part in path.glob("transformer*") if part.is_dir()):
        return _files(_only(models))
    names = [file for file in sorted(path.iterdir()) if not file.name.startswith(".")]  # macOS leaves "._" twins
    for suffixes in (SAFETENSORS, PICKLES):  # repositories often hold the same weights in both forms
        if indexes := [file for file in names if file.match("*.index*.json") and set(file.suffixes) & set(suffixes)]:
            return _shards(_only(indexes))
        if files := [file for file in names if file.suffix.lower() in suffixes]:
            return files
    raise FileNotFoundError(f"{path} holds no file that ends in {', '.join(SAFETENSORS + PICKLES)}")


def _only(choices: list[pathlib.Path]) -> pathlib.Path:
    if len(choices) > 1:
        raise ValueError(f"there is more than one model here: give one of {', '.join(map(str, choices))}")
    return choices[0]


def _shards(index: pathlib.Path) -> list[pathlib.Path]:
    try:
        return [index.parent / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise ValueError(f"{index} is not an index of shards, with a 'weight_map': {error!r}") from error


def _read(file: pathlib.Path) -> Mapping[Any, Any]:
    from safetensors.torch import load_file

    size = file.stat().st_size
    try:
        if file.suffix.lower() in SAFETENSORS:
            return load_file(file)
        state = torch.load(file, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(file))
    except Exception as error:  # a damaged pickle raises nearly anything
        causes = "It may be an unfinished download or a Git LFS pointer, or hold objects other than tensors"
        raise ValueError(f"cannot read weights from {file} ({size:,} bytes). {causes}. {error}") from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{file} holds a {type(state).__name__}, not a state dict")
    return state
