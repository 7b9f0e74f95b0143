"""Names nodes after the model's own modules and parameters."""

import builtins
import keyword
import operator
import re
from collections import Counter

from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.ops import aten
from gradckpt.runtime import primitives

_IN_GENERATED_CODE = ("self", "frame", "torch", "aten", "input_vars", "checkpoint", "cudnn_flags", "kernel")
RESERVED = frozenset([*keyword.kwlist, *vars(builtins), *vars(primitives), *_IN_GENERATED_CODE])
# By the first of these words that is in the op's name.
_SECOND_RESULTS = {
    "statistics": ["mean", "invstd"],
    "rms_norm": ["", "invstd"],
    "norm": ["", "mean", "invstd", "reserve"],
    "pool": ["", "indices"],
    "dropout": ["", "mask"],
}


def identifier(text: str) -> str:
    name = re.sub(r"[^0-9A-Za-z]+", "_", text).strip("_")[-60:].lstrip("_") or "x"
    return f"layer{name}" if name[0].isdigit() else name


def name_nodes(graph: Graph, leaf_modules: set[str]) -> None:
    """Sets `meta["name"]` on every value and op. A name does not depend on which alternatives there are."""
    namer = _Namer(graph, leaf_modules)
    named = [node for node in graph.nodes if node.op != "output" and not g.is_view(node)]
    for node in sorted(named, key=lambda node: g.is_alternative(g.producer(node))):
        better = node.meta.get("unless")
        node.meta["name"] = better.meta["name"] if better else namer.unique(namer.describe(node))


class _Namer:
    def __init__(self, graph: Graph, leaf_modules: set[str]) -> None:
        self.leaf_modules = leaf_modules
        self.taken = set(RESERVED)
        self.counts: Counter[str] = Counter()
        self.forward: dict[int, Node] = {}
        self.gradients = {g.root(gradient): owner for owner, gradient in g.outputs_and_gradients(graph)[1]}

    def unique(self, text: str) -> str:
        name = base = identifier(text)
        while name in self.taken or name.startswith("kernel_"):
            base = base.replace("kernel_", "kernel", 1)
            self.counts[base] += 1
            name = f"{base}_{self.counts[base]}"
        self.taken.add(name)
        return name

    def describe(self, node: Node) -> str:
        if node.op == "placeholder":
            return node.meta["source"].name
        op = g.producer(node)
        if not node.meta["backward"] and not g.is_alternative(op):
            self.forward[node.meta["position"]] = op
        if "named_after" in node.meta:
            return f"{_name(node.meta['named_after'])}_{node.meta['suffix']}"
        if g.is_alternative(op):
            return f"{_name(g.root(g.results(op)[0]))}_{'by_' * (node is op)}{ops.name_of(op.target)}"
        if node.target is g.updated:
            return _name(g.argument(node))
        if node in self.gradients:
            return f"grad_{_name(self.gradients[node])}"
        if node.meta["backward"]:
            return self._describe_gradient(node, op)
        kind = ops.name_of(op.target).strip("_")
        if op.target is aten._to_copy.default:
            return f"{_name(g.root(g.argument(op)))}_cast"
        if getattr(op.target, "is_view", False):
            return f"{_name(g.argument(op))}_{kind}"
        module = node.meta["origin"].module
        base = module if module in self.leaf_modules else f"{module}_{kind}"
        if node.target is operator.getitem:
            labels = next((labels for word, labels in _SECOND_RESULTS.items() if word in kind), [""])
            index: int = node.args[1]
            return f"{base}_{labels[index] if index < len(labels) else index}"
        return base if g.results(op) == [op] else f"{module}_{kind}_op"

    def _describe_gradient(self, node: Node, op: Node) -> str:
        forward = self.forward.get(node.meta["position"])
        if forward is None or node not in g.results(op):
            return f"{node.meta['origin'].module or 'grad'}_{ops.name_of(op.target)}"
        same_shape = (arg for arg in g.inputs(forward) if g.spec(arg) and g.spec(arg).shape == g.spec(node).shape)
        return f"grad_{_name(next(same_shape, [*g.results(forward), forward][0]))}"


def _name(node: Node) -> str:
    return node.meta.get("name", "x")
