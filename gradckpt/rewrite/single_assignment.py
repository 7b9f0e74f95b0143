"""Gives every state of a tensor its own node, so that any of them can be kept, dropped or computed again.

    y = bn(x)                      y = bn(x)
    relu_(y)             ->        z = relu(y)
    mul_(y[:, :4], 2)              w = updated(z, mul_(z[:, :4], 2))
    conv(y)                        conv(w)

The emitter brings the in-place ops back wherever the plan has no further use for the old state.
"""

import operator
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.errors import GradckptError
from gradckpt.measure.probe import Prober, leaves
from gradckpt.ops import aten
from gradckpt.trace import Trace

_SAME_TENSOR = (aten.detach.default, aten.alias.default, aten.detach_.default)


def single_assignment(trace: Trace) -> Graph:
    builder = _Builder(trace.prober)
    indices = {node: index for index, node in enumerate(trace.values)}
    seeds = {node: index for index, node in trace.seeds.items()}
    for node in trace.graph.nodes:
        if node in indices or node in seeds:
            builder.add_value(node).meta["index"] = indices.get(node, seeds.get(node))
        elif node.op == "call_function":
            builder.add(node)
        elif node.op == "output":
            args = builder.current(node.args[0]), [(builder.copies[p], builder.current(d)) for p, d in node.args[1]]
            builder.graph.output(None).args = args
    return builder.graph


class _Builder:
    def __init__(self, prober: Prober) -> None:
        self.prober = prober
        self.graph = Graph()
        self.copies: dict[Node, Node] = {}
        self.states: dict[int, Node] = {}  # the latest value of each storage
        self.bases: set[Node] = set()
        self.aliases: dict[Node, Node] = {}
        self.views: dict[tuple[Node, Node], Node] = {}

    def current(self, argument: Any) -> Any:
        return map_arg(argument, self._current)

    def _current(self, node: Node) -> Node:
        while node in self.aliases:
            node = self.aliases[node]
        if node in self.bases:
            return self.states[node.meta["storage"]]
        if node in self.copies:
            return self.copies[node]
        parent = self._current(g.argument(node))
        if (node, parent) not in self.views:
            target = node.target
            if ops.has_tag(target, torch.Tag.inplace_view):
                target = ops.out_of_place(target)  # type: ignore[arg-type, assignment]
            view = self.graph.call_function(target, (parent, *node.args[1:]), node.kwargs)
            view.meta.update(node.meta, view=True)
            self.views[node, parent] = view
        return self.views[node, parent]

    def add_value(self, node: Node) -> Node:
        args, kwargs = self.current((node.args, node.kwargs))
        copy = self.copies[node] = self.graph.create_node(node.op, node.target, args, kwargs)
        copy.meta.update(node.meta)
        if isinstance(node.meta["storage"], int):
            self.bases.add(node)
            self.states[node.meta["storage"]] = copy
        return copy

    def add(self, node: Node) -> None:
        storages = leaves(node.meta["storage"])
        written = ops.written_arguments(node.target, node.args, node.kwargs)
        if node.target is operator.getitem:
            self._add_item(node)
        elif written:
            self._add_write(node, written)
        elif node.target in _SAME_TENSOR:
            self.aliases[node] = g.argument(node)
        elif storages and all(storage in self.states for storage in storages):
            if node.all_input_nodes != [node.args[0]]:
                raise GradckptError(f"{node.target} returns one of its arguments", origin=node.meta["origin"])
        elif storages:
            self.add_value(node)

    def _add_item(self, item: Node) -> None:
        op = g.argument(item)
        if op not in self.copies or item.meta["val"] is None:
            return  # one of a list of views, made when needed
        if item.meta["storage"] in self.states:
            self._alias_to_argument(item, op)
        else:
            self.add_value(item)

    def _alias_to_argument(self, result: Node, op: Node) -> None:
        written = ops.written_arguments(op.target, op.args, op.kwargs)
        candidates = [arg for arg in [*written, *op.all_input_nodes] if arg.meta["storage"] == result.meta["storage"]]
        if g.spec(candidates[0]) != g.spec(result):
            raise GradckptError(
                f"{op.target} resizes its `out` argument", origin=op.meta["origin"], hint="call it without `out=`"
            )
        self.aliases[result] = candidates[0]

    def _add_write(self, node: Node, written: list[Node]) -> None:
        returns_argument = isinstance(node.meta["storage"], int) and node.meta["storage"] in self.states
        states = {arg.meta["storage"]: self.states[arg.meta["storage"]] for arg in written}
        twin = self._pure_twin(node, written) if returns_argument else None
        op = self.add_value(node)
        if returns_argument:
            self.bases.discard(node)
            self._alias_to_argument(node, node)
        if twin:
            op.target, op.meta["was_in_place"] = twin, True
            return
        if returns_argument:
            op.meta["val"] = None
        for storage, before in states.items():
            self.states[storage] = self.graph.call_function(g.updated, (before, op))
            self.states[storage].meta.update(node.meta, val=g.spec(before))

    def _pure_twin(self, node: Node, written: list[Node]) -> Any:
        """The out-of-place op that gives the same tensor, if there is one."""
        target = self._current(written[0])
        if not ops.is_pointwise(node.target) or written != [node.args[0]] or "draw" in node.meta:
            return None
        twin = ops.out_of_place(node.target)
        if twin is None or g.is_view(target) or g.external(target):
            return None
        specs: Any = map_arg((node.args, node.kwargs), g.spec)
        measured = self.prober.measure(str(twin), twin, specs, [g.spec(node)])
        return twin if measured.results in (None, [g.spec(node)]) else None
