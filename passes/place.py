"""Where in a model a graph is, in the paths of `named_modules()`.

Dynamo's names for modules say how the code reached them, which hooks change. After a graph break they also start at
whichever module was running. So modules are told by identity, and by name only where the graph outlived them.
"""

import functools
import re
import weakref

from torch import nn
from torch.fx import GraphModule, Node

from sparse_compile.kernels import private

_paths: weakref.WeakKeyDictionary[nn.Module, dict[int, str]] = weakref.WeakKeyDictionary()


class Place:
    """Of the code that is running now, or that Dynamo is about to run."""

    def __init__(self, follows: bool = False) -> None:
        """With `follows`, whoever runs the graph applies the globs then, to the paths in `deferred`."""
        self.follows, self.deferred = follows, set[str]()
        self.call = private.running_compile()
        running = self.call.modules if self.call else []
        self.root = running[0] if running else None
        paths = (_path_in(running[0], module) for module in reversed(running[1:]) if module is not self.root)
        self.prefix = next(filter(None, paths), "")  # of the innermost module that is running
        self._outermost: dict[int, dict[int, str]] = {}

    def path(self, node: Node) -> str:
        """Returns the path of the innermost module that the node is in."""
        stack = [(_identity(key), _spelled(path)) for key, (path, _) in node.meta.get("nn_module_stack", {}).items()]
        known = self._paths_from_root if self.root is not None or not stack else self._paths_from(*stack[0])
        found = next((known[key] for key, _ in reversed(stack) if key in known), None)
        return joined(self.prefix, stack[-1][1] if stack else "") if found is None else found

    def known_paths(self, graph: GraphModule) -> set[str]:
        """Lists the compiled module's parts, or else the modules that the graph calls and their parts."""
        if self.root is not None:
            return set(self._paths_from_root.values())
        graphs = [x.graph for x in graph.modules() if isinstance(x, GraphModule)]
        found = {self.path(node) for x in graphs for node in x.nodes}
        return found.union(*(paths.values() for paths in self._outermost.values()))

    @functools.cached_property
    def twins(self) -> list[str]:
        """Returns the paths of the modules that Dynamo may run this same graph in."""
        if self.root is None or not self.prefix:
            return [self.prefix]
        kind = type(self.root.get_submodule(self.prefix))
        return [path for path, module in self.root.named_modules() if type(module) is kind]

    @functools.cached_property
    def _paths_from_root(self) -> dict[int, str]:
        return {} if self.root is None else _listing(self.root)

    def _paths_from(self, identity: int, path: str) -> dict[int, str]:
        """Lists the paths for a compiled function, whose modules have no common root."""
        if identity not in self._outermost:
            module = private.traced_module(identity)
            self._outermost[identity] = {} if module is None else _listing(module, path)
        return self._outermost[identity]


def joined(*paths: str) -> str:
    return ".".join(filter(None, paths))


def moved(path: str, old: str, new: str) -> str:
    """Returns what a path becomes when a graph from the module at `old` runs in the one at `new`."""
    return joined(new, path[len(old) :].lstrip(".")) if not old or f"{path}.".startswith(f"{old}.") else path


def _listing(root: nn.Module, prefix: str = "") -> dict[int, str]:
    return {id(module): path for path, module in root.named_modules(prefix=prefix)}


def _path_in(root: nn.Module, module: nn.Module) -> str | None:
    """The listing is kept, because this is asked whenever a graph runs, and checked, because models get changed."""
    found: object = root
    for part in _paths.get(root, {}).get(id(module), "").split("."):
        found = getattr(found, part, None)
    if found is not module:
        _paths[root] = _listing(root)
    return _paths[root].get(id(module))


def _identity(key: str) -> int:
    """Dynamo's key is the module's `id`, with a count from its second call on. Export's is a name."""
    return int(number) if (number := str(key).partition("@")[0]).isdigit() else 0


def _spelled(path: str) -> str:
    """Returns a dotted path, from any of Dynamo's and export's spellings."""
    path = re.sub(r"getattr\(|(?<=')\)|\.__dict__|\['_modules'\]|\._modules", "", path)
    path = re.sub(r"^[LG]\['args'\]\[\d+\]|^[LG]\['\w+'\]", "", path)
    path = re.sub(r"\.\w+\.__self__", "", path)  # a hook reaches its module through the bound `forward`
    path = re.sub(r"\[slice\([^\]]*\]", "", path)
    return re.sub(r"(?:\[|, )'?([\w-]+)'?\]?", r".\1", path).lstrip(".")
