"""Where `auto` stops losing on the CPU: dense SDPA's time over ours, on pretrained models' own attention."""

import argparse
import itertools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
import transformers
from torch import Tensor

import sparse_compile as sc
from benchmarks.inputs import DINOV2, PHOTOGRAPHS, SMOLLM2, photograph
from benchmarks.timing import chosen_cases, print_machine

TIMED = "cpu_break_even"  # the name of our attention function in transformers


def dinov2(tokens: int, arguments: argparse.Namespace) -> None:
    """Bidirectional, on the nearest square of patches."""
    model = transformers.AutoModel.from_pretrained(DINOV2, dtype=torch.float32, attn_implementation=TIMED)
    model.encoder.layer = model.encoder.layer[: arguments.layers]
    model(photograph(arguments.photograph, round(tokens**0.5)))


def smollm2(tokens: int, arguments: argparse.Namespace) -> None:
    """Causal. It was trained on 8,192 tokens, and its positions are stretched beyond that."""
    from pydoc_data.topics import topics

    text = " ".join(" ".join(topics[name] for name in ("execmodel", "types", "specialnames", "compound")).split())
    inputs = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(text, truncation=True, max_length=tokens)
    config = transformers.AutoConfig.from_pretrained(SMOLLM2)
    config.rope_parameters |= {"rope_type": "dynamic", "factor": 2.0}
    model = transformers.AutoModel.from_pretrained(
        SMOLLM2, config=config, dtype=torch.float32, attn_implementation=TIMED
    )
    model.layers = model.layers[: arguments.layers]
    model(torch.tensor([inputs.input_ids]), use_cache=False)


def timed(call: Callable[[], Tensor]) -> tuple[Tensor, float]:
    start = time.process_time()
    return call(), time.process_time() - start


def measure(case: Callable[..., None], tokens: int, arguments: argparse.Namespace) -> None:
    """The model runs dense, and some of its layers are also run sparse."""
    layers, seconds = itertools.count(1), []

    def attend(module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **__: Any) -> tuple[Tensor, None]:
        given = {"is_causal": module.is_causal, "enable_gqa": True}
        out, dense = timed(lambda: F.scaled_dot_product_attention(q, k, v, **given))
        if next(layers) % arguments.every == 0:
            _, sparse = timed(lambda: sc.attention(q, k, v, **given, keep=arguments.keep, min_tokens=0))
            seconds.append((dense, sparse))
        return out.transpose(1, 2), None

    transformers.AttentionInterface.register(TIMED, attend)
    case(tokens, arguments)
    dense, sparse = map(sum, zip(*seconds))
    by_layer = " ".join(f"{theirs / ours:.2f}" for theirs, ours in seconds)
    print(f"{case.__name__}, {tokens:,} tokens: {dense / sparse:.2f}x, and by layer {by_layer}", flush=True)


if __name__ == "__main__":
    parser, cases = chosen_cases(__doc__, [dinov2, smollm2])
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096, 6400, 8192])
    parser.add_argument("--every", type=int, default=3, help="time one layer in this many")
    parser.add_argument("--layers", type=int, help="stop after this many")
    parser.add_argument("--keep", type=float, help="in place of the default target_error")
    parser.add_argument("--photograph", default=PHOTOGRAPHS[0], help="one of scikit-image's samples, or a file")
    parsed = parser.parse_args()
    print_machine("cpu")
    for name, count in itertools.product(parsed.cases, parsed.tokens):
        with torch.no_grad():
            measure(cases[name], count, parsed)
