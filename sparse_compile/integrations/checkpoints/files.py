"""Reads a checkpoint's tensors from one file, or from a folder of shards."""

import json
import pathlib
import re
import zipfile
from collections.abc import Mapping
from typing import Any

import torch

SAFETENSORS = (".safetensors", ".sft")
PICKLES = (".pth", ".pt", ".bin", ".ckpt")
ZIP = b"PK\x03\x04"
OLD_PICKLE = b"\x80\x02\x8a\x0a"  # torch.save before 1.6

_OTHER_FORMATS = {  # by how a file begins
    rb"GGUF": "a GGUF file",
    rb"\x08.\x12": "an ONNX file",
    rb"\x89HDF": "an HDF5 file",
    rb"\x93NUMPY|PK\x03\x04.{26}[^/\0]*\.npy": "a NumPy file",
    rb"PK\x03\x04(?!.{26}[^/]*/(data\.pkl|data/|byteorder|version|\.))": "a zip archive, to be unpacked first",
    rb"\x1f\x8b\x08|7z\xbc\xaf|Rar!|\xfd7zXZ|\x28\xb5\x2f\xfd|.{257}ustar": "an archive, to be unpacked first",
    rb"version https://git-lfs": "a Git LFS pointer, in place of the weights that `git lfs pull` brings",
    rb"(?i)\s*<(!doctype|html)": "a web page, which was saved in place of the weights",
}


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
    for file in filter(pathlib.Path.is_file, names):
        _refuse_other_formats(file)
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
    """By its first bytes, since people rename files."""
    from safetensors.torch import load_file

    head, size = _head(file), file.stat().st_size
    _refuse_other_formats(file)
    try:
        if head[8:9] == b"{":  # after the length of its header
            return load_file(file)
        can_map = head.startswith(ZIP) and _verified_and_uncompressed(file) and file.suffix not in SAFETENSORS
        with file.open("rb") as stream:  # given a path, torch goes by its suffix
            state = torch.load(file if can_map else stream, map_location="cpu", weights_only=True, mmap=can_map)
    except Exception as error:  # a damaged pickle raises nearly anything
        causes = "It may be damaged or an unfinished download, or hold objects other than tensors"
        if head.startswith(OLD_PICKLE) and "zipfile" in str(error):
            causes = "It has torch.save's old format, which this torch cannot read safely"
        raise ValueError(f"cannot read weights from {file} ({size:,} bytes). {causes}. {error}") from error
    if not isinstance(state, Mapping):
        raise ValueError(f"{file} holds a {type(state).__name__}, not a state dict")
    return state


def _head(file: pathlib.Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(512)


def _refuse_other_formats(file: pathlib.Path) -> None:
    head = _head(file)
    name = next((name for magic, name in _OTHER_FORMATS.items() if re.match(magic, head, re.DOTALL)), None)
    if name and head[8:10] != b'{"':
        advice = "load_checkpoint reads safetensors and the files of torch.save"
        raise ValueError(f"{file} ({file.stat().st_size:,} bytes) is {name}. {advice}")


def _verified_and_uncompressed(file: pathlib.Path) -> bool:
    """Raises if a record is damaged. A mapped `torch.load` trusts the offsets, and would return the damage."""
    with zipfile.ZipFile(file) as archive:
        for record in archive.infolist():
            with archive.open(record) as stream:  # checks the record's header, and its checksum at the end
                while record.CRC and stream.read(2**24):  # torch.save can be told to write no checksums
                    pass
        return all(record.compress_type == zipfile.ZIP_STORED for record in archive.infolist())
