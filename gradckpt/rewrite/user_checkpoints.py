"""Undoes the model's own `torch.utils.checkpoint` calls, so that the planner decides about those tensors too.

An op that backward repeats is replaced by its forward twin. A repeated batch norm stays for its side effect: eager
updates the running statistics a second time, and we match eager.
"""

from collections.abc import Hashable

from torch.fx import Graph, Node
from torch.fx.node import map_arg

from gradckpt import graph as g
from gradckpt import ops


def merge_recomputed_ops(graph: Graph) -> None:
    forward: dict[Hashable, Node] = {}
    for node in list(graph.nodes):
        if not g.is_op(node):
            continue
        if not node.meta["backward"]:
            forward.setdefault(_key(node), node)
        elif _key(node) in forward:
            _merge(node, forward[_key(node)])
    g.remove_unused(graph)


def _describe(node: Node) -> Hashable:
    if not g.is_view(node):
        return id(node)
    return str(node.target), _describe(g.argument(node)), repr((node.args[1:], node.kwargs))


def _key(op: Node) -> Hashable:
    args = op.args
    if "draw" in op.meta:
        # What `bernoulli_` and its kind overwrite does not matter.
        args = args[1:] if g.updates(op) else args
    elif op.target in ops.BATCH_NORMS and op.args[5]:
        args = (*args[:3], args[7])
    elif g.is_pinned(op):
        return op
    return op.target, op.meta.get("draw"), repr(map_arg((args, op.kwargs), _describe))


def _merge(repeat: Node, first: Node) -> None:
    has_effect = any(map(g.external, g.updates(repeat)))
    for old, new in zip(g.results(repeat), g.results(first)):
        old.replace_all_uses_with(new)
    if not has_effect:
        for old, new in zip(g.updates(repeat), g.updates(first)):
            old.replace_all_uses_with(new)
        repeat.meta.pop("draw", None)
