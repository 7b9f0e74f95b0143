"""What a segment is called, and the short names that its variables have inside it."""

import os
from collections import defaultdict
from collections.abc import Iterable

from torch.fx import Node

from gradckpt.rewrite.names import RESERVED, identifier


def module_span(ops: Iterable[Node]) -> tuple[str, str]:
    """The innermost module that holds all of `ops`, and a description of them."""
    origins = [op.meta["origin"] for op in ops]
    paths = [origin.module.split(".") for origin in origins if origin.module]
    shared = ".".join(os.path.commonprefix(paths)) if paths else ""  # type: ignore[arg-type]
    depth = len(shared.split(".")) + 1 if shared else 1
    ends = dict.fromkeys(".".join(path[:depth]) for path in paths[:1] + paths[-1:])
    lines = defaultdict(list)
    for origin in origins:
        lines[origin.place.rpartition(":")[0]].append(origin.line)
    places = [f"{file}:{min(found)}-{max(found)}" for file, found in lines.items() if file][:1]
    return shared, ", ".join(filter(None, [shared or " to ".join(ends), *places])) or "The model"


class Scope:
    """Inside the segment `layer1.0`, `layer1_0_conv1` is `conv1`."""

    def __init__(self, module: str, all_names: set[str]) -> None:
        self._prefix = f"{identifier(module)}_" if module else ""
        self._all_names = all_names

    def __call__(self, node: Node) -> str:
        name = node.meta["name"]
        start = "grad_" * name.startswith("grad_")
        short = start + name.removeprefix(start).removeprefix(self._prefix)
        usable = short.isidentifier() and short not in self._all_names and short not in RESERVED
        return short if usable and not short.startswith("grad_" * (not start) or "kernel_") else name
