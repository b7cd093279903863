"""Error against density on pretrained models, which are downloaded by name. Every layer is sparse."""

import argparse
import json
import pathlib
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import sparse_compile as sc
from benchmarks.inputs import DINOV2, PHOTOGRAPHS, cosine, normalised, photograph
from benchmarks.timing import chosen_cases, print_machine
from sparse_compile.kernels.methods.auto import DEFAULT_TARGET_ERROR
from sparse_compile.schedule.steps import GENERATION_TARGET_ERROR

RESULTS = pathlib.Path(__file__).parents[1] / "docs" / "quality.json"
CURVES = [{"keep": 0.125}, {"keep": 0.25}, {"preset": "sla", "keep": 0.25}, {"preset": "sla", "keep": 0.5}]
TOPICS, PASSCODE = ("execmodel", "types", "calls"), "48213"
Row = dict[str, Any]


def measure(run: Callable[[], Tensor], options: dict[str, Any]) -> tuple[Tensor, Row]:
    """The pass runs without Inductor, which changes no attention."""
    torch.compiler.reset()
    with sc.record(verify=True) as log:
        out = torch.compile(run, backend=lambda graph, _: sc.rewrite(graph, min_tokens=0, **options).forward)()
    errors = torch.cat([call.head_error.flatten() for call in log.calls if call.head_error is not None])
    row = {
        "preset": options.get("preset", "auto"),
        "keep": options.get("keep"),
        "density": sum(call.density for call in log.calls) / len(log.calls),
        "head_error": float(errors.mean()),
    }
    if "keep" not in options:
        row |= _against_target(errors, options.get("target_error", DEFAULT_TARGET_ERROR))
    return out, row


def _against_target(errors: Tensor, target: float) -> Row:
    within, worst = float((errors <= 1.2 * target).float().mean()), float(errors.max() / target)
    return {"target_error": target, "heads": len(errors), "heads_within_1.2": within, "worst_head": worst}


def _features(title: str, name: str, run: Callable[[], Tensor], settings: list[dict[str, Any]]) -> list[Row]:
    dense, rows = run(), []
    for options in settings:
        out, row = measure(run, options)
        rows.append({"model": title, "input": name, **row, "cosine": cosine(out, dense)})
        print(json.dumps(_rounded(rows[-1])), flush=True)
    return rows


def _load(name: str, device: str, loader: str = "AutoModel") -> Any:
    import transformers

    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    return getattr(transformers, loader).from_pretrained(name, dtype=dtype).to(device)


def dinov2(arguments: argparse.Namespace) -> list[Row]:
    model, rows = _load(arguments.dinov2, arguments.device), []
    for patches in arguments.patches:
        for name in arguments.photographs:
            tokens = model.embeddings(photograph(name, patches).to(model.device, model.dtype))

            def run(tokens: Tensor = tokens) -> Tensor:
                return model.layernorm(model.encoder(tokens).last_hidden_state)

            settings = [{}, *(CURVES if name == arguments.photographs[0] else [])]
            rows += _features(f"DINOv2-small, {patches**2 + 1:,} tokens", name, run, settings)
    return rows


def vjepa2(arguments: argparse.Namespace) -> list[Row]:
    import imageio.v3

    if arguments.video is None:
        raise SystemExit("vjepa2 needs --video, a clip of at least 128 frames")
    frames = torch.tensor(imageio.v3.imread(arguments.video, plugin="pyav")[:128:2])
    model = _load("facebook/vjepa2-vitl-fpc64-256", arguments.device)
    video = normalised(frames, 256)[None].to(model.device, model.dtype)

    def run() -> Tensor:
        return model(video, skip_predictor=True).last_hidden_state

    return _features(
        "V-JEPA 2, 8,192 tokens", arguments.video.name, run, [{"target_error": x} for x in arguments.target_error]
    )


def dinov2_gradients(arguments: argparse.Namespace) -> list[Row]:
    """Each head's gradients against dense attention's, for the output's gradient under a loss on every patch."""
    from transformers import AttentionInterface

    model, calls = _load(arguments.dinov2, arguments.device), []

    def keep(_: Any, *qkv: Tensor, **__: Any) -> tuple[Tensor, None]:
        calls.append((qkv[:3], out := F.scaled_dot_product_attention(*qkv[:3])))
        return out.transpose(1, 2).contiguous(), None

    AttentionInterface.register("keep", keep)
    model.set_attn_implementation("keep")
    with torch.enable_grad():
        features = model(photograph(arguments.photographs[0], 64).to(model.device, model.dtype)).last_hidden_state[0]
        classifier = torch.randn(features.shape[1], 10, generator=torch.Generator().manual_seed(0)).to(features) / 20
        stripes = torch.arange(len(features), device=model.device) // (7 * 64)
        d_outs = torch.autograd.grad(F.cross_entropy(features @ classifier, stripes), [out for _, out in calls])
        errors = []
        for (qkv, _), d_out in zip(calls, d_outs):
            own = [x.detach().requires_grad_() for x in qkv]
            outs = sc.attention(*own, min_tokens=0), F.scaled_dot_product_attention(*own)
            got, want = (torch.cat(torch.autograd.grad(out, own, d_out)).float() for out in outs)
            errors.append((got - want).norm(dim=(2, 3)) / want.norm(dim=(2, 3)))
    by_head = torch.cat(errors, 1)
    row = {"model": "DINOv2-small's gradients", "input": arguments.photographs[0], "preset": "auto"}
    row |= {f"d{x}": float(own.mean()) for x, own in zip("qkv", by_head)} | {"worst_head": float(by_head.max())}
    print(json.dumps(_rounded(row)), flush=True)
    return [row]


def testbed(arguments: argparse.Namespace) -> list[Row]:
    """Every head of every call in a generation, whose plans are reused."""
    from benchmarks.testbed import model

    pipe = sc.enable(model.pipeline(arguments.testbed, arguments.device), min_tokens=4096)
    pipe.set_progress_bar_config(disable=True)
    with sc.record(verify=True) as log:
        model.generate(pipe, [1, 9], seed=7)
    errors = torch.cat([call.head_error.flatten() for call in log.calls if call.head_error is not None])
    row = {"model": "The testbed, 16,384 tokens", "input": "two videos", "preset": "auto"}
    row |= {"head_error": float(errors.mean()), **_against_target(errors, GENERATION_TARGET_ERROR)}
    print(json.dumps(_rounded(row)), flush=True)
    return [row]


def smollm2(arguments: argparse.Namespace) -> list[Row]:
    """Prefill at the longest context: a passcode is planted a third of the way into a text, and asked for last."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model, tokenizer = _load(name, arguments.device, "AutoModelForCausalLM"), AutoTokenizer.from_pretrained(name)
    text = arguments.text.read_text() if arguments.text else " ".join(topics[x] for x in TOPICS)
    pieces = " ".join(text.split()), f" The secret passcode is {PASSCODE}. ", " The secret passcode is ", PASSCODE
    body, planted, question, answer = (tokenizer(piece).input_ids for piece in pieces)
    body = body[: model.config.max_position_embeddings - len(planted + question + answer)]
    ids = torch.tensor([body[: len(body) // 3] + planted + body[len(body) // 3 :] + question + answer]).to(model.device)

    def run() -> Tensor:
        logits = model(ids, attention_mask=torch.ones_like(ids), use_cache=False).logits[0, :-1].float()
        losses = F.cross_entropy(logits, ids[0, 1:], reduction="none")
        return torch.stack([losses.mean(), -losses[-len(answer) :].sum()]).exp()

    found, row = measure(run, {})
    source = arguments.text.name if arguments.text else "Python's language reference"
    row = {"model": f"SmolLM2-135M, {ids.shape[1]:,} tokens", "input": source, **row}
    for prefix, own in (("", found), ("dense_", run())):
        row |= dict(zip((f"{prefix}perplexity", f"{prefix}passcode_probability"), own.tolist()))
    print(json.dumps(_rounded(row)), flush=True)
    return [row]


def plot(arguments: argparse.Namespace) -> list[Row]:
    """Draws the stored results."""
    import matplotlib.pyplot as plt

    rows = json.loads(arguments.results.read_text())
    models = list(dict.fromkeys(row["model"] for row in rows if row["preset"] == "sla"))
    figure, panels = plt.subplots(1, len(models), figsize=(3.3 * len(models), 3.2), sharey=True, squeeze=False)
    for model, panel in zip(models, panels[0]):
        own = [row for row in rows if row["model"] == model]
        own = sorted((row for row in own if row["input"] == own[0]["input"]), key=lambda row: row["density"])
        for preset, label in (("sla", "SLA's top-k"), ("auto", "auto, fixed keep")):
            points = [(row["density"], row["head_error"]) for row in own if row["preset"] == preset and row["keep"]]
            panel.plot(*zip(*points), "o-", label=label)
        for row in (row for row in own if not row["keep"]):
            panel.plot(row["density"], row["head_error"], "k*", markersize=11, label="auto, default")
        panel.set(title=model, xlabel="density", xlim=(0, 0.55))
    panels[0, 0].set(ylabel="mean head error", ylim=(0, None))
    figure.legend(*panels[0, 0].get_legend_handles_labels(), loc="lower center", bbox_to_anchor=(0.5, 0.97), ncols=3)
    figure.savefig(arguments.results.with_suffix(".png"), dpi=110, bbox_inches="tight")
    return []


def _rounded(row: Row) -> Row:
    return {key: round(found, 4) if isinstance(found, float) else found for key, found in row.items()}


if __name__ == "__main__":
    parser, cases = chosen_cases(__doc__, [dinov2, dinov2_gradients, vjepa2, smollm2, testbed, plot])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dinov2", default=DINOV2, help="the model's name or folder")
    parser.add_argument("--patches", type=int, nargs="+", default=[64, 192], help="along each side of a photograph")
    parser.add_argument("--photographs", nargs="+", default=PHOTOGRAPHS, help="scikit-image's samples, or files")
    parser.add_argument("--video", type=pathlib.Path)
    parser.add_argument("--target-error", type=float, nargs="+", default=[DEFAULT_TARGET_ERROR], help="for vjepa2")
    parser.add_argument("--testbed", type=pathlib.Path, help="weights from benchmarks.testbed.train")
    parser.add_argument("--text", type=pathlib.Path)
    parser.add_argument("--results", type=pathlib.Path, default=RESULTS, help="a model's new rows replace its old ones")
    parsed = parser.parse_args()
    print_machine(parsed.device)
    for case in parsed.cases:
        with torch.no_grad():
            new = [_rounded(row) for row in cases[case](parsed)]
        stored = json.loads(parsed.results.read_text()) if parsed.results.exists() else []
        stored = [row for row in stored if row["model"] not in {fresh["model"] for fresh in new}] + new
        parsed.results.write_text("[\n" + ",\n".join(map(json.dumps, stored)) + "\n]\n")
