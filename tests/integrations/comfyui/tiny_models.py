"""Nodes for a real ComfyUI under test: tiny random models, their inputs, and a look at what happened."""

import sys
import time

import comfy.model_patcher
import comfy.nested_tensor
import comfy.supported_models
import torch

TEXT, TEXT_DIM = 24, 32
STREAMS = dict(
    hidden_size=64, num_heads=2, mlp_ratio=1.0, depth=1, depth_single_blocks=2, axes_dim=[8, 12, 12], theta=256,
    qkv_bias=True, guidance_embed=False, context_in_dim=TEXT_DIM, vec_in_dim=8, in_channels=16, out_channels=16,
)  # fmt: skip
FAMILIES = {
    "wan": ("WAN21_T2V", dict(dim=64, ffn_dim=64, num_heads=2, num_layers=3, text_dim=TEXT_DIM)),
    "flux": ("Flux", STREAMS | dict(patch_size=2, txt_ids_dims=[])),
    "hunyuan": ("HunyuanVideo", STREAMS | dict(
        patch_size=[1, 2, 2], byt5=False, meanflow=False, use_cond_type_embedding=False, vision_in_dim=None,
        meanflow_sum=False,
    )),
    "h3": ("MiniMaxH3", dict(
        hidden_size=64, num_layers=3, token_refiner_num_layers=1, num_attention_heads=2, ffn_hidden_size=64,
        text_dim=TEXT_DIM, time_embed_hidden_size=32, time_embed_dim=32,
    )),
}  # fmt: skip
dense_calls, layouts = [], []


def node(inputs, outputs=()):
    def register(function):
        NODE_CLASS_MAPPINGS[function.__name__] = type(function.__name__, (), {
            "INPUT_TYPES": staticmethod(lambda: {"required": {name: (kind, {}) for name, kind in inputs.items()}}),
            "RETURN_TYPES": outputs, "OUTPUT_NODE": not outputs, "FUNCTION": "run", "run": staticmethod(function),
            "CATEGORY": "testing",
        })  # fmt: skip

    return register


NODE_CLASS_MAPPINGS = {}


@node({"family": "STRING", "layers": "INT"}, ("MODEL", "CONDITIONING", "CONDITIONING", "LATENT"))
def TinyModel(family, layers):
    torch.manual_seed(0)
    name, config = FAMILIES[family]
    described = getattr(comfy.supported_models, name)(config | ({"num_layers": layers} if family == "wan" else {}))
    described.set_inference_dtype(torch.float32, None)
    model, cpu = described.get_model({}), torch.device("cpu")
    for name, weight in model.diffusion_model.state_dict().items():
        is_gain = "norm" in name and name.endswith(("weight", "scale"))
        weight.data.fill_(1.7) if is_gain else weight.data.normal_(std=0.1)
    texts = [[[torch.randn(1, length, TEXT_DIM), {"pooled_output": torch.randn(1, 8)}]] for length in (TEXT, TEXT)]
    if family == "hunyuan":  # padded, and with a reference frame
        for text in texts:
            text[0][1] |= {"attention_mask": (torch.arange(TEXT) < 20).long()[None]}
            text[0][1] |= {"ref_latent": torch.randn(1, 16, 1, 24, 32)}
    latent = torch.zeros(1, 16, 47, 64) if family == "flux" else torch.zeros(1, 16, 5, 24, 32)
    if family == "h3":
        latent = comfy.nested_tensor.NestedTensor([torch.zeros(1, 24, 5, 24, 32), torch.zeros(1, 32, 2, 15)])
    return comfy.model_patcher.ModelPatcher(model, cpu, cpu), *texts, {"samples": latent}


@node({"model": "MODEL", "delay": "FLOAT"}, ("MODEL",))
def OwnKernel(model, delay):
    """Takes the slot without a thought for what was there, as the nodes for SageAttention do."""

    def kernel(func, q, k, *args, **kwargs):
        dense_calls.append(k.shape[-2])
        time.sleep(delay)
        return func(q, k, *args, **kwargs)

    clone = model.clone()
    clone.model_options["transformer_options"]["optimized_attention_override"] = kernel
    return (clone,)


@node({"model": "MODEL"}, ("MODEL",))
def WatchLayouts(model):
    def watch(executor, *args, **kwargs):
        out = executor(*args, **kwargs)
        options = next(x for x in args if isinstance(x, dict) and "sigmas" in x)
        layouts.extend(filter(None, options["sparse_compile_forward"].layouts.values()))
        return out

    clone = model.clone()
    clone.add_wrapper_with_key("diffusion_model", "watch", watch)
    return (clone,)


@node({"latent": "LATENT"})
def Look(latent):
    from sparse_compile.integrations.comfyui.sampling import story_of

    story = story_of(latent["samples"])
    found = {
        "values": latent["samples"].unbind()[0].flatten()[::7].tolist(),
        "calls": [vars(call) | {"work": None} for call in story.calls if not call.is_short] if story else None,
        "dense_calls": dense_calls[:],
        "layouts": list(dict.fromkeys(layouts)),
        "package": sys.modules["sparse_compile.kernels.ops"].__file__,
    }
    dense_calls.clear()
    layouts.clear()
    return {"ui": {"found": [found]}}
