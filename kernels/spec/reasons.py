"""Why attention stays dense. Each reason is a type that owns its words and its remedy.

Code asks for a reason's type and never reads its words. docs/dense.md lists every remedy, which a test checks.
"""

from typing import Any, ClassVar


class Reason(str):
    """A reason reads as its words, with `facts` in their gaps, so a user can treat it as text."""

    words: ClassVar[str] = "{}"
    remedy: ClassVar[str] = ""
    types: ClassVar[dict[str, type["Reason"]]] = {}

    def __new__(cls, *facts: Any) -> "Reason":
        return super().__new__(cls, cls.words.format(*facts))

    def __init_subclass__(cls) -> None:
        Reason.types[cls.__name__] = cls

    def __reduce__(self) -> tuple[Any, ...]:
        return restored, (self.stored(),)

    def with_remedy(self) -> str:
        return f"{self}. {self.remedy}" if self.remedy else str(self)

    def noting(self, note: str) -> "Reason":
        return str.__new__(type(self), f"{self} ({note})")

    def stored(self) -> str:
        """Returns plain text that names the type too, for a graph to hold."""
        return f"{type(self).__name__}:{self}"


def restored(text: str) -> Reason:
    """Undoes `Reason.stored`. A type that no longer exists keeps its words."""
    name, _, words = text.partition(":")
    return str.__new__(Reason.types.get(name, Reason), words)


class DenseFallback(RuntimeError):
    """Raised inside the op to give up on sparsity. The op runs the call densely, and records the reason."""

    def __init__(self, reason: Reason) -> None:
        super().__init__(reason)
        self.reason = reason


# Size


class Short(Reason):
    words = "short: {}"
    remedy = "Dense is faster there. The option 'min_tokens' sets a limit of your own"


class Decoding(Short):
    words = "decoding: there is one query"
    remedy = ""


class Conditioning(Short):
    words = "it is the attention of the prompt, the sound or another condition, which stays exact"
    remedy = ""


class Empty(Reason):
    words = "the input is empty"


class PastLimit(Reason):
    """The head size or the length is more than the kernels take."""


# The user's choices


class DenseStep(Reason):
    words = "step {} is one of the dense steps"
    remedy = "Lower 'dense_steps' or 'dense_last_steps'"


class DenseLayer(Reason):
    words = "its {} is one of dense_layers"
    remedy = "Shorten 'dense_layers'"


class NotIncluded(Reason):
    words = "no glob of the option 'include' names its module"
    remedy = "Widen 'include'"


class Excluded(Reason):
    words = "the option 'exclude' names its module"
    remedy = "Narrow 'exclude'"


class Disabled(Reason):
    words = "sparse_compile.disable was called on its module"


class Baseline(Reason):
    words = "it is part of a comparison's dense run"


# The arguments


class Dropout(Reason):
    words = "it has dropout ({})"
    remedy = "Call model.eval(), or train without attention dropout"


class CausalTraining(Reason):
    words = "causal training: measuring the error would let later tokens choose a row's blocks"
    remedy = "Give the option 'keep', which chooses by earlier tokens alone, or use torch.no_grad() for inference"


class Bias(Reason):
    words = "its mask is {}"


class TwoMasks(Reason):
    remedy = "Pass one boolean mask"


class ReturnsWeights(Reason):
    words = "its weights are returned"
    remedy = "Pass need_weights=False, or stop asking for attentions"


class Nested(Reason):
    words = "the inputs are nested or jagged tensors"
    remedy = "Pad them, and pass a mask"


class UnknownFeature(Reason):
    words = "it has {}"


class ScoreMod(Reason):
    words = "it is FlexAttention with a score_mod"


class LargeBlockMask(Reason):
    words = "it is FlexAttention, whose BlockMask would take over 1 GiB as a mask of every pair"


class UnusualArguments(Reason):
    """The call has a form that only its own function takes."""


class Sharding(Reason):
    remedy = "Shard by batch or by head"


class NoGrid(Reason):
    """The grid is missing or past the last token: a mistake, for which `sc.attention` raises."""

    words = "preset {!r} needs the option 'grid', (frames, height, width) in tokens{}"


class OffGrid(Reason):
    """The call is not the self-attention that a preset's grid describes."""


# The device


class NoKernel(Reason):
    """No kernel runs on this device, or in this type."""


class WideType(Reason):
    words = "the GPU kernels take bfloat16 and float16, not {}"
    remedy = "Use autocast, or cast the model"


class NoTriton(Reason):
    words = "the GPU kernels need Triton, which did not load ({})"
    remedy = "Install triton, or on Windows triton-windows"


class KernelsFailed(Reason):
    words = "the kernels failed on this card: {}"
    remedy = "Please report it, with the output of `python -m sparse_compile`"


class OutOfMemory(Reason):
    words = "sparse attention ran out of memory"
    remedy = "Free some memory, for example by offloading"


class NoGain(Reason):
    words = "sparsity gained nothing in this layer"
    remedy = "Raise 'target_error'"


# The code around the call


class Transformed(Reason):
    words = "it is under a torch.func transform or forward-mode differentiation, which the ops do not support"


class OwnBackward(Reason):
    words = "it is inside an autograd.Function, whose own backward would not match a sparse forward"
    remedy = "Under torch.no_grad() it goes sparse"


class OtherLibrary(Reason):
    words = "it is {}"
    remedy = "Have the model call PyTorch's scaled_dot_product_attention or flash-attn instead"


class Sage(OtherLibrary):
    words = "it is SageAttention, which has quantised q and k by then"
    remedy = f"{OtherLibrary.remedy}, and give precision='int8'"


class IntoBuffer(Reason):
    words = "it is varlen_attn_out, which writes into a buffer"
    remedy = "Call varlen_attn"


class OtherOverride(Reason):
    words = "another node, {}, took the call"
