"""Tells other libraries' attention ops by their names. None of those libraries is imported."""

import re
from typing import Any

from .. import private

# Hugging Face's builds put a hash in the namespace, and diffusers wraps FlashAttention 3 in an op of its own.
_FLASH = re.compile(r"\w*flash_attn\w*::_flash_attn(_varlen)?_forward|torch_attn::_varlen_attn")
_USE_SDPA = "Have the model call PyTorch's scaled_dot_product_attention or flash-attn instead"
SAGE = f"it is SageAttention, which has quantised q and k by then. {_USE_SDPA}, and give precision='int8'"
_OTHERS = {
    r"sageattention\w*::\w*attn\w*": SAGE,
    r"xformers\w*::(flash_fwd|efficient_attention_forward)\w*": f"it is xformers' attention. {_USE_SDPA}",
    r"aten::_(efficient|flash|cudnn)_attention_forward": f"it is a kernel's own op, as xformers calls it. {_USE_SDPA}",
    r"torch_attn::_varlen_attn_out": "it is varlen_attn_out, which writes into a buffer: call varlen_attn",
}


def is_flash(op: Any) -> bool:
    """Whether `flash.py` knows what this callable means."""
    return _FLASH.fullmatch(private.op_name(op)) is not None


def foreign_reason(op: Any) -> str | None:
    """For an attention op that can be named and not replaced: why, and what to do. None for any other callable."""
    name = private.op_name(op)
    return next((reason for pattern, reason in _OTHERS.items() if re.fullmatch(pattern, name)), None) if name else None
