"""FastWan's and FastH3's gates and TurboDiffusion's projections, against their formulas on whole matrices in fp64."""

import importlib
import itertools
import math
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from reference import error
from safetensors.torch import save_file
from test_comfyui_layouts import CHECKOUT, CONFIGS, comfy  # noqa: F401
from torch import nn

from sparse_compile.integrations.comfyui.trained import gates_of, read_trained
from sparse_compile.kernels.methods import parse
from sparse_compile.kernels.sdpa.arguments import Attention
from sparse_compile.kernels.spec.layout import Layout

FASTWAN, FASTH3 = "blocks.{}.to_gate_compress.", "transformer_blocks.{}.attn.to_gate_compress."
TURBO = "net.blocks.{}.self_attn.attn_op.local_attn.proj_l."


def means(x, tiles):
    members = F.one_hot(tiles).double().T
    return members / members.sum(1, keepdim=True) @ x


def kept(scores, count):
    return scores >= scores.topk(count).values[..., -1:]


def masked(q, k, v, mask):
    return (q @ k.mT / q.shape[-1] ** 0.5).masked_fill(~mask, -math.inf).softmax(-1) @ v


def vsa(q, k, v, gate, segments, grid, keep):
    """`segments` are the lengths before the video. Those are dense, and in tiles of their own."""
    names = [(number, at // 64) for number, length in enumerate(segments) for at in range(length)]
    names += [tuple(at // 4 for at in place) for place in itertools.product(*map(range, grid))]
    numbers = {name: number for number, name in enumerate(dict.fromkeys(names))}
    tiles = torch.tensor([numbers[name] for name in names])
    scores, first = means(q, tiles) @ means(k, tiles).mT / q.shape[-1] ** 0.5, tiles[sum(segments)]
    mask = torch.ones_like(scores, dtype=torch.bool)
    mask[..., first:, first:] = kept(scores[..., first:, first:], math.ceil(keep * (len(numbers) - first)))
    coarse = (scores.softmax(-1) @ means(v, tiles))[:, :, tiles]
    gate = gate.view(len(q), -1, q.shape[1], q.shape[3]).transpose(1, 2)
    return masked(q, k, v, mask[:, :, tiles][..., tiles]) + gate * coarse


def sla(q, k, v, weights, keep):
    rows, columns = (torch.arange(q.shape[2]) // size for size in (128, 64))
    mask = kept(means(q, rows) @ means(k, columns).mT, int(keep * (columns[-1] + 1)))
    similarity = q.softmax(-1) @ k.softmax(-1).mT
    linear = similarity @ v / (1e-5 + similarity.sum(-1, keepdim=True))
    return masked(q, k, v, mask[:, :, rows][..., columns]) + F.linear(linear, *weights)


def layers(prefix, shape, count=2, bias=True):
    parts = {"weight": shape, "bias": shape[:1]} if bias else {"weight": shape}
    return {prefix.format(n) + name: torch.randn(size) / 2 for n in range(count) for name, size in parts.items()}


def of_block(state, number):
    return [x.double() for key, x in state.items() if f"blocks.{number}." in key]


def network(dim=128, head_dim=64):
    return SimpleNamespace(
        blocks=[SimpleNamespace(self_attn=SimpleNamespace(head_dim=head_dim, o=nn.Linear(128, dim)))] * 2
    )


@pytest.fixture
def saved(tmp_path):
    torch.manual_seed(0)

    def save(state, name="model.safetensors"):
        (save_file if name.endswith("safetensors") else torch.save)(state, tmp_path / name)
        return tmp_path / name

    return save


@pytest.mark.parametrize("kind", ["FastWan", "FastH3", "TurboDiffusion"])
def test_a_layer_computes_what_it_was_trained_for(device, saved, kind):
    grid, segments = (5, 8, 14), (70, 9, 30) if kind == "FastH3" else ()
    start, prefix = sum(segments), {"FastWan": FASTWAN, "FastH3": FASTH3}.get(kind, TURBO)
    layout = Layout(start + 560, start, grid, *([((0, 70), (79, 109)), ((70, 79),)] if segments else []))
    state = layers(prefix, (64, 64) if prefix == TURBO else (128, 48), bias=kind != "FastH3")
    trained = read_trained(saved(state), network(48))
    *tensors, hidden = device.put(*torch.randn(3, 1, 2, layout.tokens, 64), torch.randn(1, layout.tokens, 48))
    got = trained.attend(1, hidden, Attention(*tensors), parse({"preset": trained.preset, "keep": 0.25}), layout, "")
    *tensors, hidden = (x.cpu().double() for x in (*tensors, hidden))
    if prefix == TURBO:
        want = sla(*tensors, of_block(state, 1), 0.25)
    else:
        want = vsa(*tensors, F.linear(hidden, *of_block(state, 1)), segments, grid, 0.25)
    assert error(got.cpu(), want) < (1e-5 if got.dtype == torch.float32 else 0.03)


def test_gates_are_read_however_they_were_stored(saved):
    state, x = layers(FASTWAN, (128, 48), bias=False), torch.randn(5, 48)
    scaled = {key: (4 * weight).to(torch.float8_e4m3fn) for key, weight in state.items()}
    scaled |= {key.replace("weight", "scale_weight"): torch.tensor(0.25) for key in state}
    lora = {key.replace("blocks", "transformer_blocks").replace("weight", "set_weight"): x for key, x in state.items()}
    refiner = layers("token_refiner." + FASTWAN, (3, 3))
    forms = [(scaled,), (lora | refiner,), ({"optimizer": layers(FASTWAN, (3, 3)), "state_dict": state}, "a.pth")]
    for form in forms:
        trained = read_trained(saved(*form), network(48))
        assert error(trained.layers[1](x), F.linear(x.double(), *of_block(state, 1))) < 0.05
    assert (trained.preset, trained.keep) == ("vsa", 0.2)
    assert read_trained(saved(layers(FASTWAN, (128, 5120))), network(5120)).keep == 0.1
    assert read_trained(saved({"blocks.0.norm.weight": x}), network()) is None


def test_gates_that_the_model_holds_are_used():
    model = network()
    assert gates_of(model) is None
    model.blocks[0].self_attn.to_gate_compress = gate = nn.Linear(128, 128)
    assert gates_of(model).layers == [gate, gate]


@pytest.mark.parametrize(
    ("state", "model", "words"),
    [
        (layers(FASTWAN, (128, 128), 3), network(), "for 3 blocks, up to number 2, and this model has 2"),
        (layers(FASTWAN, (128, 64)), network(), r"block 0 .* shape \(128, 64\), and this model needs \(128, 128\)"),
        (layers(TURBO, (64, 64), bias=False), network(), "has no bias"),
        ({key: x.char() for key, x in layers(FASTWAN, (128, 128)).items()}, network(), "how it was quantised"),
        (layers(TURBO, (64, 64)) | layers("ema." + TURBO, (64, 64)), network(), "several models"),
        (layers(TURBO, (64, 64)), nn.Identity(), "for Wan or MiniMax H3, and this is a Identity"),
    ],
)
def test_another_models_layers_are_refused(saved, state, model, words):
    with pytest.raises(ValueError, match=words):
        read_trained(saved(state), model)


@pytest.mark.skipif(not CHECKOUT, reason="needs COMFYUI_PATH")
@pytest.mark.parametrize("kind", ["FastWan", "TurboDiffusion", "FastH3", "FastH3 in INT8"])
def test_the_node_runs_a_real_model_as_it_was_trained(comfy, saved, tmp_path, kind):  # noqa: F811
    importlib.import_module("comfy.sd")
    import folder_paths

    from sparse_compile.integrations.comfyui.nodes import SparseCompileAttention

    is_h3, cpu = "H3" in kind, torch.device("cpu")
    if not hasattr(comfy.supported_models, family := "MiniMaxH3" if is_h3 else "WAN21_T2V"):
        pytest.skip("this ComfyUI is older than the model")
    config = CONFIGS[family] | {"num_layers": 2} | ({} if is_h3 else {"dim": 256, "text_dim": 4096})
    (described := getattr(comfy.supported_models, family)(config)).set_inference_dtype(torch.float32, None)
    model = comfy.model_patcher.ModelPatcher(described.get_model({}), cpu, cpu)
    for name, x in (own := model.model.diffusion_model.state_dict()).items():
        x.fill_(1.7) if "norm" in name and name.endswith("weight") else x.normal_(std=0.05)
    if is_h3:  # a file of gates alone, which stands for its preset
        stored = state = layers(FASTH3, (256, 64), bias=False)
        if "INT8" in kind:
            config = torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)
            stored = {key: (32 * x).round().char() for key, x in state.items()}
            state = {key: x / 32 for key, x in stored.items()}
            stored |= {key + "_scale": torch.tensor(1 / 32) for key in state}
            stored |= {key.replace("weight", "comfy_quant"): config.clone() for key in state}
        folder_paths.add_model_folder_path("loras", str(tmp_path), is_default=True)
        inputs = {"trained_layers": f"loras/{saved(stored).name}"}
        latent = comfy.nested_tensor.NestedTensor([torch.zeros(1, 24, 5, 16, 28), torch.zeros(1, 32, 2, 15)])
    else:  # one file, of which ComfyUI's loader drops the trained layers
        state = layers(FASTWAN, (256, 256)) if kind == "FastWan" else layers(TURBO.removeprefix("net."), (128, 128))
        model = comfy.sd.load_diffusion_model(str(saved(own | state)), {"dtype": torch.float32})
        inputs, latent = {"preset": "vsa" if kind == "FastWan" else "sla"}, torch.zeros(1, 16, 5, 16, 28)
    prompt, entered = [[torch.randn(1, 70, 32 if is_h3 else 4096), {}]], []

    def sample(patcher):
        noise = comfy.sample.prepare_noise(latent, 0)
        with torch.inference_mode():
            out = comfy.sample.sample(patcher, noise, 1, 1.0, "euler", "simple", prompt, prompt, latent, seed=0)
        return torch.cat([x.flatten() for x in out.unbind()])

    def formula(kernel, q, k, v, heads, *args, **kwargs):
        if not entered:
            return kernel(q, k, v, heads, *args, **kwargs)
        (number, x), tensors = entered.pop(), [x.double() for x in (q, k, v)]
        tensors = tensors if is_h3 else [x.unflatten(2, (heads, -1)).transpose(1, 2) for x in tensors]
        if kind == "TurboDiffusion":
            return sla(*tensors, of_block(state, number), 0.25).transpose(1, 2).flatten(2).float()
        gate = F.linear(x.double(), *of_block(state, number))
        return vsa(*tensors, gate, (70, 30) if is_h3 else (), (5, 8, 14), 0.25).transpose(1, 2).flatten(2).float()

    got = sample(SparseCompileAttention.execute(model, 0.05, keep=0.25, dense_steps=1, **inputs)[0])
    plain = sample(SparseCompileAttention.execute(model, 0.05, 0, "vsa", 0.25, dense_steps=0, trained_layers="none")[0])
    for number, block in enumerate(model.model.diffusion_model.blocks):
        layer = block.attn if is_h3 else block.self_attn
        assert not layer._forward_pre_hooks
        layer.register_forward_pre_hook(lambda _, args, number=number: entered.append((number, args[0])))
    model.model_options["transformer_options"]["optimized_attention_override"] = formula
    want = sample(model)
    assert error(got, want) < (2e-3 if "INT8" in kind else 1e-4) and error(plain, want) > 2e-2
