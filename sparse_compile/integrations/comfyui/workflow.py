"""What ComfyUI's server knows: the workflow that is running, and its nodes. A script has no server."""

import functools
import graphlib
import json
import pathlib
import sys
from collections.abc import Hashable, Mapping
from typing import Any


def has_node(class_type: str) -> bool:
    return any(node.get("class_type") == class_type for node in _graph().values())


def show_status(node_id: str | None, text: str) -> None:
    """Writes on the node, in the browser that queued the workflow."""
    if node_id is not None and (server := _server()):
        server.send_progress_text(text, node_id, server.client_id)


def origin() -> Hashable:
    """Identifies the node that is running by its inputs and all that leads to them, as ComfyUI's cache does."""
    if not (now := _executing()):
        return None
    return _upstream(now.node_id).get(now.node_id, now.prompt_id)  # a loop makes nodes that no workflow lists


def origins_upstream() -> set[Hashable]:
    """Returns the `origin` of every node whose result can have reached the one that is running."""
    if not (now := _executing()):
        return {None}
    return {None, now.prompt_id, *_upstream(now.node_id).values()}


def node_name(function: Any) -> str:
    """Names the node that made a function, as well as its module and its own name tell."""
    while isinstance(function, functools.partial):
        function = function.func
    module, name = (
        getattr(function, "__module__", None) or "",
        getattr(function, "__qualname__", type(function).__name__),
    )
    nodes: Any = sys.modules.get("nodes")
    classes = getattr(nodes, "NODE_CLASS_MAPPINGS", {})
    beside = {key: kind for key, kind in classes.items() if kind.__module__ == module}
    makers = [key for key, kind in beside.items() if name.startswith(f"{kind.__name__}.")] or list(beside)
    if len(makers) == 1:
        return f'"{nodes.NODE_DISPLAY_NAME_MAPPINGS.get(makers[0], makers[0])}"'
    return f"{name.partition('.')[0]} in {pathlib.PurePath(module).name}"  # a pack's module is named by its path


def _server() -> Any:
    return getattr(getattr(sys.modules.get("server"), "PromptServer", None), "instance", None)


def _executing() -> Any:
    return getattr(sys.modules.get("comfy_execution.utils"), "get_executing_context", lambda: None)()


def _graph() -> Mapping[str, Any]:
    running = server.prompt_queue.get_current_queue_volatile()[0] if (server := _server()) else []
    return running[0][2] if running else {}


def _upstream(node_id: str) -> dict[str, int]:
    """Hashes that node and those before it. Their ids do not count, since the cache outlives them."""
    graph, links = _graph(), {}
    waiting = [node_id] if node_id in graph else []
    while waiting:
        if (node := waiting.pop()) not in links:
            inputs = graph[node].get("inputs", {}).items()
            links[node] = {key: x for key, x in inputs if isinstance(x, list) and len(x) == 2 and str(x[0]) in graph}
            waiting += [str(source) for source, _ in links[node].values()]
    hashes: dict[str, int] = {}
    sources = {node: [str(source) for source, _ in own.values()] for node, own in links.items()}
    for node in graphlib.TopologicalSorter(sources).static_order():
        linked = {key: [hashes[str(source)], slot] for key, (source, slot) in links[node].items()}
        values = [graph[node].get("class_type"), graph[node].get("inputs", {}) | linked]
        hashes[node] = hash(json.dumps(values, sort_keys=True, default=str))
    return hashes
