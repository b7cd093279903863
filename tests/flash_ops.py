"""Stand-ins for other libraries' attention: their ops' real schemas, computed in fp64 one sequence at a time."""

import math

import torch
import torch.nn.attention.varlen

FA2 = "float dropout_p, float softmax_scale, bool causal"
FA3_TENSORS = "k_new v_new qv out_ cu_seqlens_q cu_seqlens_k cu_seqlens_k_new seqused_q seqused_k"
FA3_CACHE = "page_table kv_batch_idx leftpad_k rotary_cos rotary_sin seqlens_rotary q_descale k_descale v_descale"


def optional(names):
    return ", ".join(f"Tensor? {name}=None" for name in names.split())


SCHEMAS = {
    "flash_attn::_flash_attn_forward": f"{FA2}, SymInt window_size_left, SymInt window_size_right, float softcap, "
    "Tensor? alibi_slopes, bool return_softmax",
    "flash_attn::_flash_attn_varlen_forward": "Tensor cu_seqlens_q, Tensor cu_seqlens_k, SymInt max_seqlen_q, "
    f"SymInt max_seqlen_k, {FA2}, SymInt window_size_left=-1, SymInt window_size_right=-1, float softcap=0., "
    f"Tensor? alibi_slopes=None, bool return_softmax=False, {optional('block_table leftpad_k seqused_k')}, "
    "bool zero_tensors=False, SymInt num_splits=0",
    "flash_attn_3::_flash_attn_forward": f"{optional(FA3_TENSORS)}, SymInt? max_seqlen_q=None, "
    f"SymInt? max_seqlen_k=None, {optional(FA3_CACHE)}, float? softmax_scale=None, bool causal=False, "
    "SymInt window_size_left=-1, SymInt window_size_right=-1, SymInt attention_chunk=0, float softcap=0., "
    "bool rotary_interleaved=True, Tensor? scheduler_metadata=None, SymInt num_splits=1, bool? pack_gqa=None, "
    "SymInt sm_margin=0",
}


def one_sequence(q, k, v, scale, causal, left, right):
    """(tokens, heads, dim) in, and the output with its log-sum-exp (heads, tokens) out."""
    k, v = (x.double().repeat_interleave(q.shape[1] // k.shape[1], 1) for x in (k, v))
    logits = torch.einsum("ihd,jhd->hij", q.double(), k) * (q.shape[2] ** -0.5 if scale is None else scale)
    ahead = (torch.arange(len(k)) - torch.arange(len(q))[:, None] - (len(k) - len(q))).to(q.device)
    hidden = (causal & (ahead > 0)) | ((left >= 0) & (-ahead > left)) | ((right >= 0) & (ahead > right))
    logits = logits.masked_fill(hidden, -math.inf)
    return torch.einsum("hij,jhd->ihd", logits.softmax(2).nan_to_num(0), v), logits.logsumexp(2)


def reference(q, k, v, cu_q=None, cu_k=None, scale=None, causal=False, window=(-1, -1), empty=math.inf):
    if cu_q is None:
        out, lse = map(torch.stack, zip(*(one_sequence(*x, scale, causal, *window) for x in zip(q, k, v))))
    else:
        pieces = zip(*(x.tensor_split(edges[1:].tolist())[:-1] for x, edges in ((q, cu_q), (k, cu_k), (v, cu_k))))
        outs, lses = zip(*(one_sequence(*x, scale, causal, *window) for x in pieces))
        out, lse = torch.cat(outs), torch.cat(lses, 1)
    return out.to(q.dtype).contiguous(), lse.float().masked_fill(lse == -math.inf, empty)


def shapes(q, k, v, *_, **__):
    lse = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)
    return q.new_empty(*q.shape[:-1], v.shape[-1]), lse, q.new_empty(0), q.new_empty(2, dtype=torch.int64)


def define(name, arguments):
    def run(*args, **kwargs):
        x = {p.name: p.default_value for p in op._schema.arguments}
        x |= dict(zip(x, args)) | kwargs
        window, empty = (x["window_size_left"], x["window_size_right"]), -math.inf if "_3" in name else math.inf
        edges = x.get("cu_seqlens_q"), x.get("cu_seqlens_k")
        return *reference(*args[:3], *edges, x["softmax_scale"], x["causal"], window, empty), *shapes(*args[:3])[2:]

    schema = f"(Tensor q, Tensor k, Tensor v, {arguments}) -> (Tensor, Tensor, Tensor, Tensor)"
    definition = torch.library.custom_op(name, run, mutates_args=(), schema=schema)
    definition.register_fake(shapes)
    op = definition._opoverload
    return op.overloadpacket


batched, packed, third = (define(*item) for item in SCHEMAS.items())


_RELEASED = {"causal": "is_causal", "rotary_interleaved": "is_rotary_interleaved", "qv": "q_v"}
_arguments = SCHEMAS["flash_attn_3::_flash_attn_forward"].replace("Tensor? out_", "Tensor(out!)? out")
for _new, _old in _RELEASED.items():
    _arguments = _arguments.replace(f" {_new}=", f" {_old}=")
torch.library.define(  # FlashAttention 3 in v2.8.3: a bare op with no rule for shapes
    "flash_attn_3::fwd", f"(Tensor q, Tensor k, Tensor v, {_arguments}) -> (Tensor(out!), Tensor, Tensor, Tensor)"
)
torch.library.impl("flash_attn_3::fwd", ("cpu", "cuda"), torch.compiler.disable(lambda *args: third(*args)))
released_third = torch.ops.flash_attn_3.fwd


@torch.nn.attention.varlen._varlen_attn.register_kernel("cpu")
def _(q, k, v, cu_q, cu_k, max_q, max_k, is_causal=False, scale=None, window=None, *_):
    return *reference(q, k, v, cu_q, cu_k, scale, is_causal, window or (-1, -1)), torch.zeros(2, dtype=torch.uint64)


class FlashAttnFunc(torch.autograd.Function):
    """flash-attn calls its ops from a Function with a backward of its own."""

    @staticmethod
    def forward(ctx, q, k, v):
        return batched(q, k, v, 0.0, q.shape[-1] ** -0.5, False, -1, -1, 0.0, None, False)[0]

    @staticmethod
    def backward(ctx, gradient):
        return gradient, gradient, gradient


@torch.library.custom_op("sageattention::qk_int8_sv_f16_accum_f16_attn", mutates_args=())
def sage(q: torch.Tensor) -> torch.Tensor:
    return q.clone()


@torch.library.custom_op("xformers_flash::flash_fwd", mutates_args=())
def xformers(q: torch.Tensor) -> torch.Tensor:
    return q.clone()


for named_only in (sage, xformers):
    named_only.register_fake(torch.empty_like)
