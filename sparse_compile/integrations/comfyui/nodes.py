"""The two nodes. A saved workflow holds its widgets' values by position, so a new input goes last."""

import sys
from typing import Any

from comfy_api.latest import ComfyExtension, io, ui

from sparse_compile.integrations.comfyui import report
from sparse_compile.integrations.comfyui.patch import KEY, apply_patch
from sparse_compile.integrations.comfyui.sampling import story_of
from sparse_compile.kernels.methods import METHODS, parse
from sparse_compile.kernels.runtime.observers import Log
from sparse_compile.schedule.steps import Schedule

CATEGORY = "advanced/model"
DEFAULTS = parse({})
BY_THE_WORK = -1  # a widget cannot hold None, and a `min_tokens` of 0 makes every length sparse

TOOLTIPS = {
    "target_error": "The relative error that each attention head aims for. Raise it for speed, and lower it to stay "
    "closer to the dense result. Only the preset auto uses it, and only while keep is 0.",
    "min_tokens": "Attention with fewer tokens stays dense. -1 decides by the work: only what would get faster on this "
    "card goes sparse. 0 makes every length sparse. 81 frames of Wan at 480p are 32,760 tokens.",
    "preset": "How blocks are chosen. auto measures its error and needs no tuning. The others are published methods "
    "that keep a fixed share.",
    "keep": "A fixed share of the blocks to compute, in place of target_error. 0 leaves it to the preset.",
    "int8": "Multiply queries and keys in 8 bits. It adds a little error.",
    "dense_steps": "How many of the schedule's first steps stay dense. They decide the composition. A sampler that "
    "goes on from another does not start counting again.",
    "dense_last_steps": "How many of the schedule's last steps stay dense.",
    "dense_layers": 'Layers that stay dense, such as "0, 47-49". The first is 0 and the last is -1. Single blocks '
    "are numbered after the double blocks.",
}


def _optional(kind: Any, name: str, **details: Any) -> Any:
    return kind.Input(name, optional=True, tooltip=TOOLTIPS[name], **details)


class SparseCompileAttention(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SparseCompileAttention",
            display_name="Sparse Compile Attention",
            category=CATEGORY,
            description="Makes the model's long attention sparse, within an error that it measures as it runs.",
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
                _optional(io.Int, "min_tokens", default=BY_THE_WORK, min=BY_THE_WORK, max=2**31 - 1),
                _optional(io.Combo, "preset", options=list(METHODS), default=DEFAULTS.preset),
                _optional(io.Float, "keep", default=0.0, min=0.0, max=1.0, step=0.005, round=0.001),
                _optional(io.Boolean, "int8", default=False),
                _optional(io.Int, "dense_steps", default=0, min=0, max=10000),
                _optional(io.Int, "dense_last_steps", default=Schedule.dense_last_steps, min=0, max=10000),
                _optional(io.String, "dense_layers", default=""),
            ],
            outputs=[io.Model.Output(display_name="model")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        target_error: float | None = None,
        min_tokens: int = BY_THE_WORK,
        preset: str = DEFAULTS.preset,
        keep: float = 0.0,
        int8: bool = False,
        dense_steps: float | None = None,
        dense_last_steps: float = Schedule.dense_last_steps,
        dense_layers: str = "",
    ) -> Any:
        options = {
            "preset": preset,
            "keep": keep or None,
            "min_tokens": None if min_tokens == BY_THE_WORK else min_tokens,
            "precision": "int8" if int8 else None,
        }
        aims = parse(options).target_error is not None  # a widget always has a value, also where it has no use
        settings = parse(options | {"target_error": target_error if aims else None})
        return io.NodeOutput(apply_patch(model, settings, Schedule(dense_steps, dense_last_steps), dense_layers, _log))


def _log() -> Log:
    """To measure every call takes time, which only a workflow with a report should spend."""
    server = getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)
    running = server.prompt_queue.get_current_queue_volatile()[0] if server else []
    kinds = {node.get("class_type") for job in running for node in job[2].values()}
    return Log() if SparseCompileReport.__name__ in kinds else Log.sampling()


class SparseCompileReport(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> Any:
        return io.Schema(
            node_id="SparseCompileReport",
            display_name="Sparse Compile Report",
            category=CATEGORY,
            description="Shows density and error by layer and step, and why any attention stayed dense.",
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
        story = story_of(latent["samples"]) or (patch.latest if patch else None)
        picture, text = report.as_picture(story), report.as_text(story)
        return io.NodeOutput(
            picture, text, ui=ui.PreviewImage(picture, cls=cls).as_dict() | ui.PreviewText(text).as_dict()
        )


class Extension(ComfyExtension):
    async def get_node_list(self) -> list[type]:
        return [SparseCompileAttention, SparseCompileReport]
