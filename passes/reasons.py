"""The reasons to stay dense that only a graph has. The others are in `kernels/spec/reasons.py`."""

from sparse_compile.kernels.spec.reasons import Reason


class Unprovable(Reason):
    """Hand-written attention does something that the pass cannot show to be SDPA."""

    remedy = "Call scaled_dot_product_attention instead, where that means the same"


class Reshaped(Reason):
    words = "one of its tensors is reshaped in place later"
    remedy = "Use `transpose` for `transpose_`, and so on"


class WideScores(Reason):
    words = "it keeps its scores in float32, where the GPU kernels would round q and k"
    remedy = "Cast q and k as v is cast"


class TensorFlag(Reason):
    words = "its dropout or one of its flags is NumPy's, or a tensor"
    remedy = "Pass Python's numbers"


class DataDependent(Reason):
    words = "it depends on a size or a number that is computed from data"
    remedy = "Pad to a fixed length, and pass a mask"


class NoShapes(Reason):
    words = "the graph has no shapes"


class Decomposed(Reason):
    remedy = "Rewrite an exported program before run_decompositions"


class SharedGraph(Reason):
    words = (
        "after a graph break one graph serves modules that 'include' or 'exclude' tell apart, which CUDA graphs, "
        "checkpoints and other backends cannot follow"
    )
    remedy = "Use sparse_compile.enable(model), which needs no graph"


class GraphBreaks(Reason):
    words = "graph breaks may leave attention outside every graph"
    remedy = SharedGraph.remedy


class OutsideGraphs(Reason):
    words = "it ran outside every graph, at {}: a graph break hides it from the pass"
    remedy = SharedGraph.remedy


class HandwrittenOutsideGraphs(OutsideGraphs):
    remedy = "Remove the graph break, or call scaled_dot_product_attention under sparse_compile.enable(model)"


class PassFault(Reason):
    words = "the pass failed on it, which is a fault to report: {}: {}"
