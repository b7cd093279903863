"""A comparison as one HTML page that needs no other file."""

import base64
import io
import os
import pathlib
from collections.abc import Iterable, Sequence
from html import escape
from typing import Any

try:
    from matplotlib import image
    from matplotlib.figure import Figure
except ImportError as error:
    raise ImportError("the HTML page needs matplotlib: install sparse-compile with its `plot` extra") from error

STYLE = """
body { font: 15px system-ui, sans-serif; max-width: 62em; margin: 2em auto; padding: 0 1em; color: #222 }
table { border-collapse: collapse; margin: 1em 0 }
th, td { padding: .25em .8em; border-bottom: 1px solid #ddd; text-align: right; font-variant-numeric: tabular-nums }
th:first-child, td:first-child { text-align: left; overflow-wrap: anywhere }
img { max-width: 100% }
figure { display: inline-block; width: 140px; margin: 0 .8em .8em 0; vertical-align: top }
figure img { width: 140px; height: 140px; image-rendering: pixelated; border: 1px solid #ccc }
figcaption { font-size: 12px }
figcaption, blockquote { overflow-wrap: anywhere }
blockquote { margin: 1em 0; padding-left: 1em; border-left: 3px solid #ddd; white-space: pre-wrap }
.frames { overflow-x: auto }
.frames table { width: 100%; table-layout: fixed }
.frames th, .frames td { width: 14em; padding: .2em; border: 0; text-align: center }
.frames th:first-child { width: 3.5em }
.frames img { width: 100%; display: block }
"""


def save(comparison: Any, path: str | os.PathLike[str]) -> None:
    parts = ["<h1>Sparse against dense</h1>", *(f"<p>{escape(line)}</p>" for line in comparison.findings())]
    parts += _of_generations(comparison) if comparison.has_frames else _of_model(comparison)
    if (left_dense := comparison.left_dense()).rows:
        parts += ["<h2>Left dense</h2>", _table(*left_dense)]
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width"><title>sparse-compile</title>'
    body = "".join(parts)
    page = f'<!doctype html><html lang="en"><head>{head}<style>{STYLE}</style></head><body>{body}</body></html>'
    pathlib.Path(path).expanduser().write_text(page, encoding="utf-8", errors="replace")


def _of_model(comparison: Any) -> list[str]:
    parts = [f"<p>Measured on {escape(comparison.device)}. Errors are relative L2.</p>"]
    parts += [_table(*comparison.overview()), _trade_off(comparison)]
    for run in comparison.runs:
        parts.append(f"<h2>{escape(run.label)}</h2>")
        if run.calls:
            parts += [_by_layer(run), _table(*run.layers()), _maps(run)]
    return parts


def _of_generations(comparison: Any) -> list[str]:
    dense = comparison.frames(comparison.dense)
    kind = "latents, and the pictures show their first channels" if dense.are_latents else "pixels"
    return [
        f"<p>Measured on {escape(comparison.device)}, from one seed. PSNR is of {kind}.</p>",
        f"<blockquote>{escape(comparison.prompt)}</blockquote>" if comparison.prompt else "",
        _table(*comparison.overview()),
        _side_by_side(comparison, dense) if dense.is_picture else "",
    ]


def _side_by_side(comparison: Any, dense: Any) -> str:
    runs = (comparison.dense, *comparison.runs)
    columns = [comparison.frames(run).shown(dense) for run in runs]

    def cell(run: Any, number: int, pixels: Any) -> str:
        return f"<td>{_picture(lambda file: image.imsave(file, pixels.numpy()), f'{run.label}, frame {number}')}</td>"

    rows = ["<th>frame</th>" + "".join(f"<th>{escape(run.label)}</th>" for run in runs)]
    for number in columns[0]:
        rows.append(f"<th>{number}</th>" + "".join(cell(run, number, x[number]) for run, x in zip(runs, columns)))
    return f'<div class="frames"><table>{"".join(f"<tr>{row}</tr>" for row in rows)}</table></div>'


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(tag: str, cells: Sequence[str]) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    return f"<table>{row('th', header)}{''.join(row('td', cells) for cells in rows)}</table>"


def _picture(save: Any, description: str) -> str:
    save(png := io.BytesIO())
    return f'<img alt="{escape(description)}" src="data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}">'


def _trade_off(comparison: Any) -> str:
    figure = Figure(figsize=(7, 3.4), layout="constrained")
    panel, runs = figure.subplots(), sorted((comparison.dense, *comparison.runs), key=lambda run: run.error)
    panel.plot([run.error for run in runs], [run.speedup for run in runs], "o-")
    for run in runs:
        panel.annotate(run.label, (run.error, run.speedup), (0, 7), textcoords="offset points", ha="center")
    panel.set(xlabel="output error", ylabel="speed-up")
    panel.margins(0.15)
    return _picture(figure.savefig, "speed-up against error")


def _by_layer(run: Any) -> str:
    figure = Figure(figsize=(9, 2.6), layout="constrained")
    density, error = figure.subplots(1, 2)
    density.bar(range(len(run.calls)), [call.density for call in run.calls])
    density.set(xlabel="layer", ylabel="density", ylim=(0, 1))
    error.plot([call.estimated_error for call in run.calls], "o-", label="estimated")
    error.plot([call.error for call in run.calls], "x--", label="true")
    error.margins(y=0.3)
    error.set(xlabel="layer", ylabel="mean head error", ylim=(0, None))
    error.legend()
    for panel in (density, error):
        panel.locator_params(axis="x", integer=True, min_n_ticks=1)
    return _picture(figure.savefig, "density and error by layer")


def _maps(run: Any) -> str:
    def figure(name: str, kept: Any) -> str:
        picture = _picture(lambda file: image.imsave(file, kept.numpy(), vmin=0, vmax=1, cmap="Blues"), "kept blocks")
        return f"<figure>{picture}<figcaption>{escape(name)}</figcaption></figure>"

    figures = "".join(figure(call.module, call.kept_map) for call in run.calls if call.kept_map is not None)
    return f"<p>Kept blocks of each layer's first head: queries down, keys across, in the method's order.</p>{figures}"
