"""Changes a model wholly or not at all, without a second copy of its weights, for which a 14B model has no room.

`prepare` does all that can fail, and rehearses each write. `commit` then makes the changes, and cannot be interrupted.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from sparse_compile.integrations.checkpoints.names import GATE, OUR_HOLDER, Checkpoint
from sparse_compile.integrations.checkpoints.processors import send_the_grid

Change = Callable[[], Any]  # safe to make twice


def prepare(model: Any, processors: Sequence[Any], checkpoint: Checkpoint) -> list[Change]:
    """Fills the processors, which have no weights yet, and leaves the model as it is."""
    own = {name: x for name, x in model.named_parameters() if ".processor." not in name}
    prefixes = [f"blocks.{number}.{OUR_HOLDER}"[:-1] for number in range(len(processors))]
    added = {name: x for prefix, new in zip(prefixes, processors) for name, x in new.named_parameters(prefix)}
    checkpoint.check({name: x.shape for name, x in (own | added).items()})

    changes: list[Change] = []
    for name, parameter in own.items():
        with _writing(parameter):
            weight = checkpoint.weight(name, parameter.shape).to(_home(parameter), parameter.dtype, copy=True)
            if parameter.is_meta:
                owner, _, leaf = name.rpartition(".")
                filled = nn.Parameter(weight, parameter.requires_grad)
                changes.append(functools.partial(setattr, model.get_submodule(owner), leaf, filled))
            else:
                parameter.copy_(weight.copy_(parameter))  # its own values, to learn that it can be written
                changes.append(functools.partial(_write, parameter, checkpoint, name))
    for block, prefix, processor in zip(model.blocks, prefixes, processors):
        like = block.attn1.norm_q.weight  # which keeps the type of the arithmetic when Linears are stored in fp8
        with _writing(like):
            dtype = like.dtype if checkpoint.layer == GATE else torch.float32
            for name, parameter in list(processor.named_parameters()):
                weight = checkpoint.weight(f"{prefix}.{name}", parameter.shape).to(_home(like), dtype, copy=True)
                owner, _, leaf = name.rpartition(".")
                setattr(processor.get_submodule(owner), leaf, nn.Parameter(weight, like.requires_grad))
        processor._parallel_config = getattr(block.attn1.processor, "_parallel_config", None)
        changes.append(functools.partial(block.attn1.set_processor, processor.train(model.training)))
    return changes + ([functools.partial(send_the_grid, model)] if checkpoint.layer == GATE else [])


def commit(changes: Sequence[Change]) -> None:
    """Ctrl-C takes effect after the last change."""
    done, interrupt = 0, None
    while done < len(changes):
        try:
            while done < len(changes):
                changes[done]()
                done += 1
        except KeyboardInterrupt as error:
            interrupt = error
    if interrupt:
        raise interrupt


def _write(parameter: Tensor, checkpoint: Checkpoint, name: str) -> None:
    with _writing(parameter):
        parameter.copy_(checkpoint.weight(name, parameter.shape))


def _home(parameter: Tensor) -> torch.device:
    return torch.device("cpu") if parameter.is_meta else parameter.device


@contextlib.contextmanager
def _writing(parameter: Tensor) -> Iterator[None]:
    """A weight that was made in inference mode can be written only there, and others must not become such weights."""
    with torch.inference_mode(parameter.is_inference()), torch.no_grad():
        yield
