"""Tells other libraries' attention ops by their names. None of those libraries is imported."""

import re
from typing import Any

from .. import private
from ..spec import reasons
from ..spec.reasons import Reason

# Hugging Face's builds put a hash in the namespace, and diffusers wraps FlashAttention 3 in an op of its own.
# Up to v2.8.3 FlashAttention 3 has only its C++ op, `fwd`.
_FLASH = re.compile(r"\w*flash_attn(\w*::_flash_attn(_varlen)?_forward|_?3\w*::fwd)|torch_attn::_varlen_attn")
_OTHERS = {
    r"sageattention\w*::\w*attn\w*": reasons.Sage(),
    r"xformers\w*::(flash_fwd|efficient_attention_forward)\w*": reasons.OtherLibrary("xformers' attention"),
    r"aten::_(efficient|flash|cudnn)_attention_forward": reasons.OtherLibrary(
        "a kernel's own op, as xformers calls it"
    ),
    r"torch_attn::_varlen_attn_out": reasons.IntoBuffer(),
}


def is_flash(op: Any) -> bool:
    """Says whether `flash.py` knows what this callable means."""
    return _FLASH.fullmatch(private.op_name(op)) is not None


def foreign_reason(op: Any) -> Reason | None:
    """Returns the reason for an attention op that can be named and not replaced, and None for any other callable."""
    name = private.op_name(op)
    return next((reason for pattern, reason in _OTHERS.items() if re.fullmatch(pattern, name)), None) if name else None
