"""What a segment is called, and the short names that its variables have inside it."""

import itertools
from collections import defaultdict
from collections.abc import Iterable

from torch.fx import Node

from gradckpt.rewrite.names import RESERVED, identifier


def module_span(ops: Iterable[Node]) -> tuple[str, str]:
    """The innermost module that holds all of `ops`, and a description of them."""
    origins = [op.meta["origin"] for op in ops]
    paths = [origin.module.split(".") for origin in origins if origin.module]
    shared = ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, zip(*paths)))
    depth = len(shared.split(".")) + 1 if shared else 1
    ends = dict.fromkeys(".".join(path[:depth]) for path in paths[:1] + paths[-1:])
    lines = defaultdict(list)
    for origin in origins:
        lines[origin.place.rpartition(":")[0]].append(origin.line)
    places = [f"{file}:{min(found)}-{max(found)}" for file, found in lines.items() if file][:1]
    return shared, ", ".join(filter(None, [shared or " to ".join(ends), *places])) or "The model"


class Scope:
    """Inside the segment `layer1.0`, `layer1_0_conv1` is `conv1`, unless the function has another `conv1`."""

    def __init__(self, module: str, nodes: Iterable[Node]) -> None:
        prefix = f"{identifier(module)}_" if module else ""
        names = {node.meta["name"]: node.meta["name"] for node in nodes}
        taken = {*names, *RESERVED}
        for name in names:
            start = "grad_" * name.startswith("grad_")
            short = start + name.removeprefix(start).removeprefix(prefix)
            if short.isidentifier() and short not in taken and not short.startswith("kernel_"):
                names[name] = short
                taken.add(short)
        self._names = names

    def __call__(self, node: Node) -> str:
        return self._names.get(node.meta["name"], node.meta["name"])
