"""Error against density on pretrained models, which are downloaded by name. Every layer is sparse."""

import argparse
import json
import pathlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import sparse_compile as sc
from benchmarks.inputs import DINOV2, PHOTOGRAPHS, cosine, normalised, photograph
from benchmarks.timing import chosen_cases, print_machine
from sparse_compile.kernels.methods.auto import DEFAULT_TARGET_ERROR

RESULTS = pathlib.Path(__file__).parents[1] / "docs" / "quality.json"
CURVES = [{"keep": 0.125}, {"keep": 0.25}, {"preset": "sla", "keep": 0.25}, {"preset": "sla", "keep": 0.5}]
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
        row["heads_over"] = float((errors > 1.5 * DEFAULT_TARGET_ERROR).float().mean())
    return out, row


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

    return _features("V-JEPA 2, 8,192 tokens", arguments.video.name, run, [{}, *CURVES])


def smollm2(arguments: argparse.Namespace) -> list[Row]:
    """Default settings, with the tokenizer's mask."""
    from pydoc_data.topics import topics

    from transformers import AutoTokenizer

    name, rows = "HuggingFaceTB/SmolLM2-135M-Instruct", []
    model = _load(name, arguments.device, "AutoModelForCausalLM")
    text = arguments.text.read_text() if arguments.text else " ".join((topics["execmodel"] + topics["types"]).split())
    inputs = AutoTokenizer.from_pretrained(name)(text, return_tensors="pt", truncation=True, max_length=4096)
    inputs = inputs.to(model.device)

    def run() -> Tensor:
        logits = model(**inputs, use_cache=False).logits[0, :-1].float()
        return torch.nn.functional.cross_entropy(logits, inputs.input_ids[0, 1:]).exp()

    perplexity, row = measure(run, {})
    source = arguments.text.name if arguments.text else "Python's language reference"
    rows.append({"model": f"SmolLM2-135M, {inputs.input_ids.shape[1]:,} tokens", "input": source, **row})
    rows[0] |= {"perplexity": float(perplexity), "dense_perplexity": float(run())}
    print(json.dumps(_rounded(rows[0])), flush=True)
    return rows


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
    parser, cases = chosen_cases(__doc__, [dinov2, vjepa2, smollm2, plot])
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--dinov2", default=DINOV2, help="the model's name or folder")
    parser.add_argument("--patches", type=int, nargs="+", default=[64, 192], help="along each side of a photograph")
    parser.add_argument("--photographs", nargs="+", default=PHOTOGRAPHS, help="scikit-image's samples, or files")
    parser.add_argument("--video", type=pathlib.Path)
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
