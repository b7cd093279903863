"""Tiny checkpoints with FastWan's and TurboDiffusion's names, against Wan and each method written out in fp64."""

import copy
import datetime
import functools
import json
import math
import pickle
import re
import warnings
import zipfile

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import torch.utils.serialization
from models import skip_inductor
from reference import assert_close, attention, error, pairs_of
from safetensors.torch import save_file
from test_methods import means, membership, sla_scores, tile_mask, tiles_of, top

import sparse_compile as sc
from sparse_compile.integrations import checkpoints

diffusers = pytest.importorskip("diffusers")
pytestmark = pytest.mark.filterwarnings("ignore:load_checkpoint guessed")

HEADS, HEAD, DIM, LAYERS, GRID = 2, 32, 64, 2, (5, 10, 14)
GATE, PROJECTION = "to_gate_compress", "self_attn.attn_op.local_attn.proj_l"
PUBLISHERS = ["FastWan", "TurboDiffusion"]


def wan(**config):
    sizes = dict(in_channels=4, out_channels=4, text_dim=8, freq_dim=8, ffn_dim=160, rope_max_seq_len=32)
    return diffusers.WanTransformer3DModel((1, 2, 2), HEADS, HEAD, num_layers=LAYERS, **sizes, **config).eval()


@functools.cache
@torch.random.fork_rng([])
def wans_own(trained):
    """Random weights under the names of Wan's own repository, with the layer `trained` in each block."""
    torch.default_generator.manual_seed(0)
    shapes = {"patch_embedding": (DIM, 16), "head.head": (16, DIM), "time_projection.1": (6 * DIM, DIM)}
    for kind in ("text", "time"):
        shapes |= {f"{kind}_embedding.0": (DIM, 8), f"{kind}_embedding.2": (DIM, DIM)}
    state = {"head.modulation": torch.randn(1, 2, DIM)}
    for block in (f"blocks.{number}" for number in range(LAYERS)):
        shapes |= {f"{block}.ffn.0": (160, DIM), f"{block}.ffn.2": (DIM, 160), f"{block}.norm3": (DIM,)}
        shapes[f"{block}.{trained}"] = (DIM, DIM) if trained == GATE else (HEAD, HEAD)
        state[f"{block}.modulation"] = torch.randn(1, 6, DIM)
        for part in (f"{block}.self_attn", f"{block}.cross_attn"):
            shapes |= {f"{part}.{x}": (DIM, DIM) for x in "qkvo"}
            state |= {f"{part}.norm_{x}.weight": 1 + torch.rand(DIM) for x in "qk"}
    for name, shape in shapes.items():
        state |= {f"{name}.weight": torch.randn(shape) / shape[-1] ** 0.5, f"{name}.bias": torch.randn(shape[0]) / 4}
    return state


def checkpoint(publisher):
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    if publisher == "TurboDiffusion":
        return dict(wans_own(PROJECTION))
    state = convert_wan_transformer_to_diffusers(dict(wans_own(GATE)))
    return state | {"patch_embedding.weight": state["patch_embedding.weight"].view(DIM, 4, 1, 2, 2)}


def inputs(grid=GRID):
    generator = torch.Generator().manual_seed(1)
    latents = torch.randn(1, 4, grid[0], 2 * grid[1], 2 * grid[2], generator=generator)
    return latents, torch.tensor([500.0]), torch.randn(1, 6, 8, generator=generator)


@functools.cache
def expected(publisher, keep=None, grid=GRID):
    weights = {name: x.double() for name, x in wans_own(GATE if publisher == "FastWan" else PROJECTION).items()}
    (latents, timestep, text), tokens = (x.double() for x in inputs(grid)), math.prod(grid)

    def linear(name, x):
        return F.linear(x, weights[f"{name}.weight"], weights[f"{name}.bias"])

    def pair(name, x):
        x = linear(f"{name}.0", x)
        return linear(f"{name}.2", F.silu(x) if name == "time_embedding" else F.gelu(x, approximate="tanh"))

    def norm(x):
        return F.layer_norm(x, (DIM,), eps=1e-6)

    def split(x):
        return x.unflatten(2, (HEADS, HEAD)).transpose(1, 2)

    def project(name, x, context):
        q, k = (
            F.rms_norm(linear(f"{name}.{kind}", source), (DIM,), weights[f"{name}.norm_{kind}.weight"], 1e-6)
            for kind, source in (("q", x), ("k", context))
        )
        return split(q), split(k), split(linear(f"{name}.v", context))

    def rotate(x):
        places = torch.unravel_index(torch.arange(tokens), grid)
        angles = [place[:, None] * 1e4 ** -(torch.arange(n).double() / n) for place, n in zip(places, (6, 5, 5))]
        turned = torch.view_as_complex(x.unflatten(3, (-1, 2))) * torch.exp(1j * torch.cat(angles, 1))
        return torch.view_as_real(turned).flatten(3)

    def vsa(block, q, k, v, x):
        cubes = tiles_of(0, grid, (4, 4, 4))
        coarse = (means(q, cubes) @ means(k, cubes).mT / HEAD**0.5).softmax(3)
        fine = attention(q, k, v, tile_mask(top(coarse, math.ceil((keep or 0.2) * len(cubes))), cubes, tokens))
        spread = (coarse @ means(v, cubes))[:, :, membership(cubes, tokens, "cpu")]
        return fine + split(linear(f"{block}.{GATE}", x)) * spread

    def sla(block, q, k, v, x):
        scores, mixing = sla_scores(q, k, (128, 64)), q.softmax(3) @ k.softmax(3).mT
        kept = pairs_of(top(scores, int((keep or 0.1) * scores.shape[3])), (128, 64), tokens, tokens)
        everything = mixing @ v / (1e-5 + mixing.sum(3, keepdim=True))
        return attention(q, k, v, kept) + linear(f"{block}.{PROJECTION}", everything)

    patches = latents.view(4, grid[0], grid[1], 2, grid[2], 2).permute(1, 2, 4, 0, 3, 5)
    x, text = linear("patch_embedding", patches.reshape(1, tokens, 16)), pair("text_embedding", text)
    angles = timestep * 1e4 ** -(torch.arange(4).double() / 4)
    time = pair("time_embedding", torch.cat([angles.cos(), angles.sin()]))
    for block in (f"blocks.{number}" for number in range(LAYERS)):
        e = weights[f"{block}.modulation"][0] + linear("time_projection.1", F.silu(time)).view(6, DIM)
        q, k, v = project(f"{block}.self_attn", *[modulated := norm(x) * (1 + e[1]) + e[0]] * 2)
        out = (vsa if publisher == "FastWan" else sla)(block, rotate(q), rotate(k), v, modulated)
        x = x + e[2] * linear(f"{block}.self_attn.o", out.transpose(1, 2).flatten(2))
        normed = norm(x) * weights[f"{block}.norm3.weight"] + weights[f"{block}.norm3.bias"]
        out = attention(*project(f"{block}.cross_attn", normed, text))
        x = x + linear(f"{block}.cross_attn.o", out.transpose(1, 2).flatten(2))
        x = x + e[5] * pair(f"{block}.ffn", norm(x) * (1 + e[4]) + e[3])
    e = weights["head.modulation"][0] + time
    out = linear("head.head", norm(x) * (1 + e[1]) + e[0])
    return out.view(*grid, 2, 2, 4).permute(5, 0, 1, 3, 2, 4).reshape(latents.shape)


@torch.no_grad()
def run(model, grid=GRID):
    return model(*inputs(grid))[0]


def assert_same_weights(model, other):
    torch.testing.assert_close(model.state_dict(), other.state_dict(), rtol=0, atol=0)


@pytest.fixture
def without_inductor(monkeypatch):
    skip_inductor(monkeypatch)


@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_it_runs_the_method_that_it_was_trained_with(publisher):
    model = wan()
    assert sc.load_checkpoint(model, checkpoint(publisher)) is model
    assert_close(run(model), expected(publisher), 1e-4)
    sc.load_checkpoint(model, checkpoint(publisher), keep=0.5)
    assert_close(run(model), expected(publisher, 0.5), 1e-4)
    assert error(expected(publisher), expected(publisher, 0.5)) > 0.01


@pytest.mark.parametrize("publisher", PUBLISHERS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32], ids=str)
def test_on_each_device_and_in_the_models_own_type(device, dtype, publisher):
    model = sc.load_checkpoint(wan().to(device.device, dtype), checkpoint(publisher), keep=0.5)
    with sc.record() as log, torch.no_grad():
        latents, timestep, text = (x.to(device.device) for x in inputs())
        out = model(latents.to(dtype), timestep, text.to(dtype))[0]
    assert [call.sparse for call in log.calls] == [True] * LAYERS and out.dtype == dtype
    assert_close(out.cpu(), expected(publisher, 0.5), 0.06)  # in 16 bits a near tie may pick another block


@pytest.mark.parametrize("publisher", PUBLISHERS)
@pytest.mark.usefixtures("without_inductor")
@pytest.mark.filterwarnings("error:sparse_attn")
def test_compiled_and_on_a_second_grid(publisher):
    compiled = torch.compile(wan(), backend="sparse_attn", fullgraph=True, dynamic=False)
    sc.load_checkpoint(compiled, checkpoint(publisher))
    for grid in (GRID, (7, 10, 10))[: 1 + (publisher == "FastWan")]:  # as many tokens, in other cubes
        with sc.record() as log:
            assert_close(run(compiled, grid), expected(publisher, None, grid), 1e-4)
        assert [call.module for call in log.calls] == ["blocks.0.attn1.processor", "blocks.1.attn1.processor"]


@pytest.mark.parametrize("publisher", PUBLISHERS)
@pytest.mark.parametrize("switch", ["enable", "compile_pipeline"])
@pytest.mark.usefixtures("without_inductor")
@pytest.mark.filterwarnings("error:sparse_attn")
def test_a_schedule_and_its_options_leave_the_selection_alone(publisher, switch):
    def generate():
        latents, _, text = inputs()
        arguments = dict(prompt_embeds=text, latents=latents, guidance_scale=1.0, num_inference_steps=2)
        return pipe(**arguments, output_type="latent")[0]

    model, scheduler = sc.load_checkpoint(wan(), checkpoint(publisher)), diffusers.FlowMatchEulerDiscreteScheduler()
    pipe = diffusers.WanPipeline(None, None, None, scheduler=scheduler, transformer=model)
    want = generate()
    getattr(sc, switch)(pipe, dense_steps=1, dense_layers=[-1], keep=0.9, min_tokens=16)
    with sc.record() as log:
        assert_close(generate(), want)
    assert sum(call.sparse for call in log.calls) == 2 * LAYERS


@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_what_diffusers_does_to_a_model_afterwards(publisher):
    loaded, want = sc.load_checkpoint(wan(), checkpoint(publisher), keep=0.5), expected(publisher, 0.5)
    fused, offloaded, narrow, training = (copy.deepcopy(loaded) for _ in range(4))
    fused.fuse_qkv_projections()
    offloaded.enable_group_offload(torch.device("cpu"), offload_type="leaf_level")
    narrow.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32)
    for model, tolerance in ((fused, 1e-4), (offloaded, 1e-4), (narrow, 0.15)):
        assert_close(run(model), want, tolerance)
    training.enable_gradient_checkpointing()
    training(*inputs())[0].square().sum().backward()
    assert all(x.grad.any() for x in training.blocks[0].attn1.processor.parameters())


def test_another_checkpoint_or_diffusers_own_attention_can_take_over():
    model = sc.load_checkpoint(wan(), checkpoint("FastWan"))
    assert_close(run(sc.load_checkpoint(model, checkpoint("TurboDiffusion"))), expected("TurboDiffusion"), 1e-4)
    plain = wan()
    model.set_attn_processor(plain.attn_processors)
    plain.load_state_dict(model.state_dict())
    assert torch.equal(run(model), run(plain))


def prefixed(prefix, state):
    return {prefix + name: x for name, x in state.items()}


def one_file(name, wrap=lambda state: state, **how):
    def save(state, folder):
        (save_file if name.lower().endswith("safetensors") else torch.save)(wrap(state), folder / name, **how)
        return str(folder / name)

    return save


def shards(state, folder, suffix="safetensors", encoding="utf-8"):
    files = {name: f"model-0000{1 + number % 2}-of-00002.{suffix}" for number, name in enumerate(state)}
    for file in set(files.values()):
        one_file(file)({name: x for name, x in state.items() if files[name] == file}, folder)
    if encoding:
        (folder / f"model.{suffix}.index.json").write_text(json.dumps({"weight_map": files}), encoding)
    (folder / f"._model.{suffix}").write_text("what macOS leaves on another file system")
    return folder


def pipeline_folder(state, folder):
    for part in ("transformer", "vae"):
        (folder / part).mkdir()
        shards(state if part == "transformer" else {"decoder.weight": torch.zeros(1)}, folder / part)
    return folder


def saved_after_loading(state, folder):
    sc.load_checkpoint(wan(), state).save_pretrained(folder, max_shard_size="200KB")
    return folder


def wrapped_blocks(state, _):
    return {re.sub(r"^(blocks\.\d+\.)", r"\1_checkpoint_wrapped_module.", name): x for name, x in state.items()}


def in_fastvideos_names(state, _, patches="patch_embedding."):
    spellings = {
        "attn1.processor.proj_l": "ATTN1.attn_impl.proj_l", "attn1.processor.": "", "to_out.0": "to_out", "attn1.": "",
        "ATTN1": "attn1", "norm2": "self_attn_residual_norm.norm", "net.0.proj": "fc_in", "net.2": "fc_out",
        "time_embedder": "time_embedder.mlp", "linear_1": "fc_in", "linear_2": "fc_out",
        "time_proj": "time_modulation.linear", "patch_embedding.": patches,
    }  # fmt: skip
    weights = sc.load_checkpoint(wan(), state).named_parameters()
    return {functools.reduce(lambda x, pair: x.replace(*pair), spellings.items(), name): x for name, x in weights}


def renamed(name, new):
    def save(state, folder):
        one_file(name)(state, folder)
        return (folder / name).rename(folder / new)

    return save


def without_checksums(state, folder):
    with torch.utils.serialization.config.patch({"save.compute_crc32": False}):
        return one_file("model.pth")(state, folder)


def compressed(state, folder):
    with (
        zipfile.ZipFile(one_file("model.pth")(state, folder)) as plain,
        zipfile.ZipFile(folder / "small.pth", "w", zipfile.ZIP_DEFLATED) as small,
    ):
        for name in plain.namelist():
            small.writestr(name, plain.read(name))
    return folder / "small.pth"


FORMS = {
    "FastVideo's converter": in_fastvideos_names,
    "FastVideo's trainer": lambda *xs: prefixed("net.", in_fastvideos_names(*xs, "patch_embedding.proj.")),
    "safetensors called .pth": renamed("model.safetensors", "model.pth"),
    "pth called .safetensors": renamed("model.pth", "model.safetensors"),
    "pth with no checksums": without_checksums,
    "pth compressed again": compressed,
    "safetensors": one_file("Model (1).SAFETENSORS"),
    "pth": one_file("model.pth"),
    "a trainer's": one_file("last.ckpt", lambda state: {"step": 3, "state_dict": prefixed("net.", state)}),
    "ComfyUI's prefix": one_file("model.safetensors", functools.partial(prefixed, "model.diffusion_model.")),
    "compiled in DDP": lambda state, _: prefixed("module._orig_mod.", state),
    "wrapped blocks": wrapped_blocks,
    "shards": shards,
    "pickled shards": functools.partial(shards, suffix="bin"),
    "shards with no index": functools.partial(shards, encoding=None),
    "an index from Notepad": lambda *xs: shards(*xs, encoding="utf-8-sig") / "model.safetensors.index.json",
    "a pipeline's folder": pipeline_folder,
    "saved after loading": saved_after_loading,
    "with diffusers' unused norm": lambda state, _: state | {"blocks.0.attn2.norm_added_q.weight": torch.ones(DIM)},
}


@pytest.mark.parametrize("publisher", PUBLISHERS)
@pytest.mark.parametrize("form", FORMS)
def test_files_as_people_have_them(publisher, form, tmp_path):
    loaded = sc.load_checkpoint(wan(), FORMS[form](checkpoint(publisher), tmp_path))
    assert_same_weights(loaded, sc.load_checkpoint(wan(), checkpoint(publisher)))


def test_an_old_pickle_loads_where_torch_reads_it_safely(tmp_path):
    file = one_file("model.bin", _use_new_zipfile_serialization=False)(state := checkpoint("FastWan"), tmp_path)
    try:
        torch.load(file, weights_only=True)
    except pickle.UnpicklingError:  # from torch 2.16
        with pytest.raises(ValueError, match="old format"):
            sc.load_checkpoint(wan(), file)
    else:
        assert_same_weights(sc.load_checkpoint(wan(), file), sc.load_checkpoint(wan(), state))


def test_either_method_under_either_set_of_names_and_a_model_with_no_weights_yet():
    from accelerate import init_empty_weights

    with init_empty_weights():
        empty = wan()
    assert_close(run(sc.load_checkpoint(empty, wans_own(GATE))), expected("FastWan"), 1e-4)
    assert empty.proj_out.weight.data_ptr() != wans_own(GATE)["head.head.weight"].data_ptr()


def test_fastwan_keeps_less_at_the_width_of_14b():
    assert checkpoints._guess(checkpoints.Checkpoint(wans_own(GATE)), 40 * 128) == {"keep": 0.1}


def test_the_image_embedder_of_wan_21():
    from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers

    shapes = {f"img_emb.proj.{n}": shape for n, shape in ((0, (8,)), (1, (8, 8)), (3, (DIM, 8)), (4, (DIM,)))}
    shapes |= {f"blocks.{n}.cross_attn.{x}_img": (DIM, DIM) for n in range(LAYERS) for x in "kv"}
    extra = {f"blocks.{n}.cross_attn.norm_k_img.weight": torch.randn(DIM) for n in range(LAYERS)}
    for name, shape in shapes.items():
        extra |= {f"{name}.weight": torch.randn(shape), f"{name}.bias": torch.randn(shape[0])}
    loaded = sc.load_checkpoint(wan(image_dim=8, added_kv_proj_dim=DIM), wans_own(PROJECTION) | extra).state_dict()
    for name, x in convert_wan_transformer_to_diffusers(extra).items():
        assert torch.equal(loaded[name], x)


def test_turbodiffusions_int8_weights():
    integers, state = torch.randint(-128, 128, (160, DIM), dtype=torch.int8), checkpoint("TurboDiffusion")
    del state["blocks.1.ffn.0.weight"]
    state |= {"blocks.1.ffn.0.int8_weight": integers, "blocks.1.ffn.0.scale": torch.tensor([[0.5], [0.25]])}
    weight = sc.load_checkpoint(wan(), state).blocks[1].ffn.net[0].proj.weight
    assert torch.equal(weight, torch.cat([integers[:128] / 2, integers[128:] / 4]))


def assert_refused(source, message, kind=ValueError, **options):
    model = wan()
    before, processors = copy.deepcopy(model), model.attn_processors
    with pytest.raises(kind, match=message):
        sc.load_checkpoint(model, source, **options)
    assert_same_weights(model, before)
    assert model.attn_processors == processors and not model.rope._forward_hooks


@pytest.mark.parametrize(
    ("publisher", "key", "tensor", "message"),
    [
        ("FastWan", f"blocks.1.{GATE}.bias", None, "missing: KEY"),
        ("FastWan", "blocks.1.norm2.weight", None, "missing: KEY"),
        ("FastWan", f"blocks.2.{GATE}.weight", torch.zeros(DIM, DIM), "unexpected: KEY"),
        ("FastWan", "proj_out.bias", torch.zeros(1), r"KEY has shape \(1,\), and the model needs \(16,\)"),
        ("FastWan", "proj_out.bias", torch.zeros(16, dtype=torch.uint8), "KEY holds torch.uint8"),
        ("FastWan", "proj_out.bias", torch.zeros(16, device="meta"), "KEY is not an ordinary tensor with data"),
        ("TurboDiffusion", f"blocks.0.{PROJECTION}.weight", None, "missing: KEY"),
        ("TurboDiffusion", "blocks.1.norm3.bias", None, "missing: KEY"),
        ("TurboDiffusion", "blocks.0.cross_attn.attn_op.local_attn.proj_l.bias", torch.zeros(HEAD), "unexpected: KEY"),
        ("TurboDiffusion", f"blocks.0.{GATE}.bias", torch.zeros(DIM), "unexpected: KEY"),
        ("TurboDiffusion", "patch_embedding.weight", torch.zeros(16, DIM), r"KEY has shape \(16, 64\)"),
        ("TurboDiffusion", "blocks.1.ffn.2.weight", torch.zeros(160, DIM), r"KEY has shape \(160, 64\)"),
    ],
)
def test_a_bad_key_is_named_as_the_file_spells_it(publisher, key, tensor, message):
    state = {name: x for name, x in (checkpoint(publisher) | {key: tensor}).items() if x is not None}
    assert_refused(prefixed("net.", state), message.replace("KEY", re.escape(f"'net.{key}'")))


def test_other_mistakes(tmp_path):
    state = checkpoint("FastWan")
    assert_refused(wan().state_dict(), f"not trained for sparse attention.*{GATE}.*proj_l")
    assert_refused(prefixed("net.", state) | prefixed("net_ema.", state), "several models, under 'net.', 'net_ema.'")
    assert_refused(state, "'keep'", keep=0)
    assert_refused(state, "'preset'", preset="sla")
    assert_refused(tmp_path, "holds no file", FileNotFoundError)
    assert_refused(tmp_path / "absent.pth", "absent.pth", FileNotFoundError)

    dated = one_file("dated.pth", lambda state: state | {"when": datetime.date(2025, 1, 1)})(state, tmp_path)
    assert_refused(dated, "(?s)dated.pth.*datetime")  # only tensors are unpickled
    for name in ("pointer.safetensors", "pointer.pth"):
        (tmp_path / name).write_text("version https://git-lfs.github.com/spec/v1\n")
        assert_refused(tmp_path / name, f"{name} .43 bytes.*Git LFS")
    for experts in ("files", "folders"):
        (tmp_path / experts).mkdir()
    for name in ("transformer", "transformer_2"):
        one_file(f"{name}.pth")(state, tmp_path / "files")
        (tmp_path / "folders" / name).mkdir()
    assert_refused(tmp_path / "files", "in both .*transformer.pth and .*transformer_2.pth")
    assert_refused(tmp_path / "folders", "more than one model.*transformer_2")
    (shards(state, tmp_path) / "model-00002-of-00002.safetensors").unlink()
    assert_refused(tmp_path, "model-00002-of-00002", FileNotFoundError)


@pytest.mark.parametrize("hole", [4, 65536], ids=["inside a tensor", "across records"])
def test_a_damaged_file(hole, tmp_path):
    state, file = checkpoint("TurboDiffusion"), tmp_path / "model.pth"
    torch.save(state, file)
    data = bytearray(file.read_bytes())
    start = data.index(state["blocks.0.ffn.0.weight"].numpy().tobytes()) + 64
    data[start : start + hole] = bytes(hole)
    for damaged in (data, data[:start]):
        file.write_bytes(damaged)
        assert_refused(file, "model.pth.*damaged")


def test_another_format_is_named(tmp_path):
    (tmp_path / "model.gguf").write_bytes(b"GGUF\3\0\0\0" + bytes(64))
    for path in (tmp_path / "model.gguf", tmp_path):
        assert_refused(path, "is a GGUF file")
    np.savez(tmp_path / "model.npz", weight=np.zeros(3))
    assert_refused(tmp_path / "model.npz", "is a NumPy file")
    with zipfile.ZipFile(tmp_path / "model.zip", "w") as archive:
        archive.writestr("transformer/config.json", "{}")
    assert_refused(tmp_path / "model.zip", "is a zip archive")
    (tmp_path / "model.safetensors").write_text("<!DOCTYPE html>")
    assert_refused(tmp_path / "model.safetensors", "is a web page")


@pytest.mark.parametrize("publisher", PUBLISHERS)
def test_inference_mode_on_either_side(publisher):
    with torch.inference_mode():
        frozen = wan()
    sc.load_checkpoint(frozen, checkpoint(publisher))
    trainable = wan()
    with torch.inference_mode():
        sc.load_checkpoint(trainable, checkpoint(publisher))
        assert_close(run(frozen), expected(publisher), 1e-4)
    assert_same_weights(frozen, trainable)
    assert not any(x.is_inference() for x in trainable.parameters())


def test_a_late_failure_changes_nothing():
    model = wan()
    model.proj_out.bias.data = torch.zeros(1).expand(16)  # the last weight, and torch refuses to write it
    before = copy.deepcopy(model)
    with pytest.raises(RuntimeError, match="single memory location"):
        sc.load_checkpoint(model, checkpoint("FastWan"))
    assert_same_weights(model, before)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert_refused(checkpoint("FastWan"), "guessed", UserWarning)


@pytest.mark.parametrize("share", [0.2, 0.8])
def test_an_interrupt_leaves_the_old_model_or_the_new(share, monkeypatch):
    model, new = wan(), sc.load_checkpoint(wan(), checkpoint("FastWan"))
    old, weight, reads = copy.deepcopy(model), checkpoints.Checkpoint.weight, []

    def interrupted(*args):
        reads.append(args)
        if len(reads) == int(share * 2 * len(new.state_dict())):  # each weight is rehearsed, and then written
            raise KeyboardInterrupt
        return weight(*args)

    monkeypatch.setattr(checkpoints.Checkpoint, "weight", interrupted)
    with pytest.raises(KeyboardInterrupt):
        sc.load_checkpoint(model, checkpoint("FastWan"))
    assert_same_weights(model, old if share < 0.5 else new)


@pytest.mark.parametrize(
    ("publisher", "options"), [("FastWan", {"keep": 0.55}), ("TurboDiffusion", {"keep": 0.4, "feature_map": "relu"})]
)
@pytest.mark.filterwarnings("error:load_checkpoint")
def test_a_saved_model_keeps_its_options_and_a_guess_is_announced(publisher, options, tmp_path):
    model = sc.load_checkpoint(wan(), checkpoint(publisher), **options)
    want, state = run(model), model.state_dict()
    model.save_pretrained(tmp_path)
    cast = {name: x if x.is_floating_point() else x.bfloat16() for name, x in state.items()}
    for saved in (tmp_path, one_file("again.pth")(state, tmp_path), cast):
        assert torch.equal(run(sc.load_checkpoint(wan(), saved)), want)
    other = sc.load_checkpoint(wan(), state, keep=0.1)
    other.load_state_dict(weights := dict(model.named_parameters()))  # as release 6fb5b7d saved it
    assert error(run(other), want) > 0.01
    other.load_state_dict(state)
    assert torch.equal(run(other), want)
    with pytest.warns(UserWarning, match="guessed " + ".* and ".join(options)):
        sc.load_checkpoint(wan(), weights)
    assert_refused(state | {"blocks.1.attn1.processor._extra_state": torch.zeros(9)}, "options.*are damaged")


def test_a_model_that_cannot_take_a_checkpoint():
    from accelerate import cpu_offload

    with pytest.raises(TypeError, match="WanTransformer3DModel, not a Linear"):
        sc.load_checkpoint(torch.nn.Linear(1, 1), checkpoint("FastWan"))
    for change, message in (
        (lambda model: model.fuse_qkv_projections(), "before fusing"),
        (lambda model: model.enable_group_offload(torch.device("cpu"), num_blocks_per_group=1), "before offloading"),
        (lambda model: cpu_offload(model, torch.device("cpu")), "before offloading"),
    ):
        change(model := wan())
        with pytest.raises(ValueError, match=message):
            sc.load_checkpoint(model, checkpoint("FastWan"))
