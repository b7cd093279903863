"""The two nodes. A saved workflow holds its widgets' values by position, so a new input goes last."""

import dataclasses
import pathlib
from typing import Any

from comfy_api.latest import ComfyExtension, io, ui

from sparse_compile.integrations.checkpoints.files import PICKLES, SAFETENSORS
from sparse_compile.integrations.comfyui import report, workflow
from sparse_compile.integrations.comfyui.patch import KEY, apply_patch
from sparse_compile.integrations.comfyui.sampling import story_by, story_of
from sparse_compile.integrations.comfyui.trained import PRESETS, Trained, attention_modules, gates_of, read_trained
from sparse_compile.kernels.methods import METHODS, parse
from sparse_compile.kernels.runtime.observers import Log
from sparse_compile.schedule.steps import Schedule, for_generation

CATEGORY = "model/patch"
ALIASES = [
    "sparse attention",
    "speed",
    "speed up",
    "faster",
    "accelerate",
    "sla",
    "vsa",
    "h3",
    "veda",
    "fastwan",
    "turbo",
]
DEFAULTS = parse(for_generation({}))
AUTOMATIC = -1  # a widget cannot hold None, and 0 has a meaning of its own
FROM_THE_MODEL, NO_LAYERS = "from the model", "none"
FOLDERS = ("diffusion_models", "model_patches", "loras")  # where files with trained layers are kept

TOOLTIPS = {
    "target_error": "The relative error that each attention head aims for. Raise it for speed, and lower it to stay "
    "closer to the dense result. Only the preset auto uses it, and only while keep is 0.",
    "min_tokens": "Attention with fewer tokens stays dense. -1 decides by the work: only what would beat your dense "
    "kernel goes sparse. 0 makes the picture's attention sparse at every length. The prompt always stays exact.",
    "preset": "auto works with any model, and measures its error. The others keep a fixed share of the blocks, and "
    "need a model that was trained for them. sla: TurboDiffusion's TurboWan. vsa: FastWan or FastH3. h3: MiniMax H3 "
    "with an SLA LoRA. veda: a model for Veda, here without its trained predictor.",
    "keep": "A fixed share of the blocks to compute, in place of target_error. 0 leaves it to the preset, or to what "
    "the trained layers' publishers use.",
    "int8": "Use 8 bits with keep or a preset too, where nothing measures their error. A target has them by itself.",
    "dense_steps": "How many of the schedule's first steps stay dense. -1 is none with a target_error, which is "
    "stricter there, and otherwise one. A sampler that goes on from another does not start counting again.",
    "dense_last_steps": "How many of the schedule's last steps stay dense.",
    "dense_layers": 'Layers that stay dense, such as "0, 47-49". The first is 0 and the last is -1. Single blocks '
    "are numbered after the double blocks.",
    "trained_layers": "The file with FastWan's or FastH3's gates, for vsa, or TurboDiffusion's projections, for sla. "
    "By default those presets look in the model's own file. Choose another if the model is a GGUF or uses a LoRA.",
}
UNTRAINED = "No trained layers were found, so {} runs without its trained branch. Choose their file in trained_layers"


def _optional(kind: Any, name: str, **details: Any) -> Any:
    return kind.Input(name, optional=True, advanced=True, tooltip=TOOLTIPS[name], **details)


class SparseCompileAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SparseCompileAttention",
            display_name="Sparse Compile Attention",
            category=CATEGORY,
            search_aliases=ALIASES,
            description="Makes sampling faster: long attention goes sparse, within an error that it measures.",
            inputs=[
                io.Model.Input("model"),
                io.Float.Input(
                    "target_error",
                    default=DEFAULTS.target_error,
                    min=0.001,
                    max=1.0,
                    step=0.005,
                    round=0.001,
                    tooltip=TOOLTIPS["target_error"],
                ),
                _optional(io.Int, "min_tokens", default=AUTOMATIC, min=AUTOMATIC, max=2**31 - 1),
                _optional(io.Combo, "preset", options=list(METHODS), default=DEFAULTS.preset),
                _optional(io.Float, "keep", default=0.0, min=0.0, max=1.0, step=0.005, round=0.001),
                _optional(io.Boolean, "int8", default=False),
                _optional(io.Int, "dense_steps", default=AUTOMATIC, min=AUTOMATIC, max=10000),
                _optional(io.Int, "dense_last_steps", default=Schedule.dense_last_steps, min=0, max=10000),
                _optional(io.String, "dense_layers", default=""),
                _optional(
                    io.Combo,
                    "trained_layers",
                    options=[FROM_THE_MODEL, NO_LAYERS, *_trained_files()],
                    default=FROM_THE_MODEL,
                ),
            ],
            outputs=[io.Model.Output(display_name="model")],
            hidden=[io.Hidden.unique_id],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        target_error: float | None = None,
        min_tokens: int = AUTOMATIC,
        preset: str = DEFAULTS.preset,
        keep: float = 0.0,
        int8: bool = False,
        dense_steps: float = AUTOMATIC,
        dense_last_steps: float = Schedule.dense_last_steps,
        dense_layers: str = "",
        trained_layers: str = FROM_THE_MODEL,
    ) -> Any:
        trained = _trained(model, preset, trained_layers)
        options = {
            "preset": trained.preset if trained else preset,
            "keep": keep or (trained.keep if trained else None),
            "min_tokens": None if min_tokens == AUTOMATIC else min_tokens,
            "precision": "int8" if int8 else None,
        }
        aims = parse(options).target_error is not None  # a widget always has a value, also where it has no use
        settings = parse(for_generation(options | {"target_error": target_error if aims else None}))
        notes = (trained.note,) if trained else ()
        if not trained and preset in PRESETS.values() and trained_layers == FROM_THE_MODEL:
            notes = (UNTRAINED.format(preset),)
        schedule = Schedule(None if dense_steps == AUTOMATIC else dense_steps, dense_last_steps)
        node_id = cls.hidden and cls.hidden.unique_id
        patched = apply_patch(
            model, settings, schedule, dense_layers, _log, trained=trained, node_id=node_id, notes=notes
        )
        return io.NodeOutput(patched)


def _trained_files() -> list[str]:
    import folder_paths

    return [f"{folder}/{name}" for folder in FOLDERS for name in folder_paths.get_filename_list(folder)]


def _trained(model: Any, preset: str, choice: str) -> Trained | None:
    """A file that the user chose must have the layers, and stands for their preset."""
    network = model.get_model_object("diffusion_model")
    if choice == NO_LAYERS or (choice == FROM_THE_MODEL and preset not in PRESETS.values()):
        return None
    if choice == FROM_THE_MODEL:
        own = _own_file(model) if attention_modules(network) else None
        found = gates_of(network) or (read_trained(own, network) if own else None)
        return found if found and found.preset == preset else None
    import folder_paths

    folder, _, name = choice.partition("/")
    if not (found := read_trained(pathlib.Path(folder_paths.get_full_path_or_raise(folder, name)), network)):
        raise ValueError(f"trained_layers: {name} has neither the gates of vsa nor the projections of sla")
    if preset not in (DEFAULTS.preset, found.preset):
        raise ValueError(f"trained_layers: {name} was trained for the preset {found.preset}, not {preset}")
    return found


def _own_file(model: Any) -> pathlib.Path | None:
    """ComfyUI's loaders note how to load a model again, with its path as the first argument."""
    path = next(iter((getattr(model, "cached_patcher_init", None) or (None, ()))[1]), None)
    return pathlib.Path(path) if isinstance(path, str) and path.lower().endswith(SAFETENSORS + PICKLES) else None


def _log() -> Log:
    """To measure every call takes time, which only a workflow with a report should spend."""
    return Log() if workflow.has_node(SparseCompileReport.__name__) else Log.sampling()


class SparseCompileReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SparseCompileReport",
            display_name="Sparse Compile Report",
            category=CATEGORY,
            search_aliases=["sparse attention", "time saved", "density"],
            description="Shows the time saved, density and error by layer and step, and why attention stayed dense.",
            inputs=[
                io.Latent.Input("latent", tooltip="From the sampler. Of two on one schedule, from the second."),
                io.Model.Input(
                    "model", optional=True, tooltip="The patched model, if a node changes the latent on its way here."
                ),
            ],
            outputs=[io.Image.Output(display_name="picture"), io.String.Output(display_name="text")],
            is_output_node=True,
        )

    @classmethod
    def execute(cls, latent: dict[str, Any], model: Any = None) -> Any:
        patch = model.get_attachment(KEY) if model else None
        story = story_of(latent["samples"])
        if story is None and patch and (story := story_by(patch.identity)):
            story = dataclasses.replace(story, notes=[*story.notes, report.CHANGED])
        picture, text = report.as_picture(story), report.as_text(story)
        return io.NodeOutput(
            picture, text, ui=ui.PreviewImage(picture, cls=cls).as_dict() | ui.PreviewText(text).as_dict()
        )


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type]:
        return [SparseCompileAttention, SparseCompileReport]
