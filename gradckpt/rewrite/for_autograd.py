"""Prepares the traced forward pass to run under autograd again, for the `autograd` form.

Here in-place ops and views stay as they were, since autograd's order of summing gradients follows them.
"""

import bisect
import operator
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.node import map_arg

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.errors import GradckptError
from gradckpt.trace import Trace
from gradckpt.trace.functions import FunctionCall
from gradckpt.trace.recorder import Source


def apply_function(function: Any, *tensors: torch.Tensor) -> list:
    """Stands for a call of a custom autograd.Function, which is one of the `input_vars`."""
    return function(*tensors)


def set_data(tensor: torch.Tensor, value: torch.Tensor) -> None:
    """Stands for this statement."""
    tensor.data = value


def _changed_by(node: Node) -> list[Node]:
    if ops.has_tag(node.target, torch.Tag.inplace_view):
        return [g.argument(node)]
    return ops.written_arguments(node.target, node.args, node.kwargs)


@dataclass
class ForwardGraph:
    trace: Trace

    def __post_init__(self) -> None:
        if self.trace.gradient_hook:
            raise GradckptError(
                "the model registers a gradient hook, which the autograd form would lose",
                origin=self.trace.gradient_hook,
                hint='compile with backward="scheduled" (--backward scheduled)',
            )
        self.graph = Graph()
        self.writes: defaultdict[int, list[int]] = defaultdict(list)  # the positions at which each storage changes
        self.once: list[int] = []  # the positions of what a replay must not repeat
        self._uncuttable: set[int] = set()
        self._copies: dict[Node, Node] = {}
        for index, node in enumerate(self.trace.values):
            self._copy(node).meta["index"] = index
        self._state = {node.meta["storage"]: node for node in self.trace.values}
        self._copy_forward()
        self._remove_unused()
        self._forbid_cuts_through_aliases()

    def allows_cut(self, position: int) -> bool:
        return position not in self._uncuttable

    def unreplayable(self, cuts: list[int]) -> set[int]:
        return {bisect.bisect_right(cuts, position) for position in self.once}

    def changes(self, placeholder: Node) -> bool:
        is_written = placeholder.meta.get("storage") in self.writes
        return is_written or placeholder.meta.get("rebound", False) or placeholder.meta.get("repointed", False)

    def _copy(self, node: Node) -> Node:
        self._copies[node] = self.graph.node_copy(node, self._copies.__getitem__)
        return self._copies[node]

    def _copy_forward(self) -> None:
        calls = [call for call in self.trace.function_calls if call.is_differentiable]
        starts = {call.before: call for call in calls}
        inside: FunctionCall | None = None
        for node in self.trace.graph.nodes:
            if node.op == "call_function" and not node.meta["backward"]:
                self._note_effects(node, inside is not None)
                if inside is None:
                    self._copy_op(node)
                elif inside.before is not node.prev:
                    self._uncuttable.add(node.meta["position"])
                if "repoints" in node.meta:
                    self._copies[node] = self._copies[node.meta["repoints"]]
            if inside and node is inside.last:
                self._add_call(inside, len(self.trace.values) + calls.index(inside))
                inside = None
            inside = starts.get(node, inside)
        outputs = map_arg(self.trace.graph.output_node().args[0], self._copies.__getitem__)
        self.graph.output(None).args = (outputs, [])

    def _note_effects(self, node: Node, in_function: bool) -> None:
        changed = [argument.meta["storage"] for argument in _changed_by(node)]
        for storage in changed:
            self.writes[storage].append(node.meta["position"])
        is_foreign = isinstance(node.target, ops.OpOverload) and not ops.is_aten(node.target)
        changes_state = "repoints" in node.meta or any(storage in self._state for storage in changed)
        # A checkpoint would save the memory of that moment, where eager's backward reads the tensor's latest.
        read = (argument.meta.get("repoints", argument) for argument in node.all_input_nodes)
        saves_repointed = any(each.meta.get("repointed") and each.meta.get("saved") for each in read)
        if is_foreign or saves_repointed or (in_function and changes_state):
            self.once.append(node.meta["position"])

    def _copy_op(self, node: Node) -> None:
        copy = self._copy(node)
        if "repoints" in node.meta:
            copy.target, copy.args = set_data, (self._copies[node.meta["repoints"]], *copy.args)
            copy.meta.update(val=None, has_effect=True)
            return
        op = g.argument(node) if node.target is operator.getitem else node
        changed = _changed_by(op)
        copy.meta["has_effect"] = bool(changed) or "draw" in node.meta or node.meta["val"] is None
        for argument in changed:
            if argument.meta["storage"] != node.meta["storage"]:
                continue
            # An in-place op returns the very same tensor, which takes a new name only if it is done with the old.
            if self._copies[argument].op == "placeholder" or max(argument.users) is not op:
                self._copies[node] = self._copies[argument]
                copy.meta["val"] = None
            else:
                copy.meta["renames"] = self._copies[argument]
        copy.meta["has_effect"] &= op is node

    def _add_call(self, call: FunctionCall, index: int) -> None:
        assert call.last
        place = {"origin": call.origin, "position": call.last.meta["position"], "backward": False, "no_grad": False}
        function = self.graph.placeholder("function")
        function.meta.update(source=Source("function", call.bound.function.__name__), index=index, val=None)
        node = self.graph.call_function(apply_function, (function, *map(self._copies.__getitem__, call.inputs)))
        node.meta.update(
            place, val=[output and g.spec(output) for output in call.outputs], has_effect=True, storage=None
        )
        for item, output in enumerate(call.outputs):
            if output:
                self._copies[output] = self.graph.call_function(operator.getitem, (node, item))
                self._copies[output].meta.update(place, val=g.spec(output), storage=output.meta["storage"])

    def _remove_unused(self) -> None:
        for node in reversed(self.graph.nodes):
            if node.op == "call_function" and not node.users and not node.meta.get("has_effect"):
                self.graph.erase_node(node)

    def _forbid_cuts_through_aliases(self) -> None:
        """A segment copies an input before changing it, which a view made in an earlier segment would not follow."""
        seen, bases = set(self._state), set()
        for node in self.graph.nodes:
            storage = node.meta.get("storage")
            if node.op != "call_function" or not isinstance(storage, int) or not node.users:
                continue
            is_view = storage in seen and node.meta.get("renames") not in bases
            seen.add(storage)
            bases |= set() if is_view else {node}
            last_use = max(user.meta.get("position", 10**6) for user in node.users)
            is_state = storage in self._state and self.changes(self._state[storage])
            until = last_use if is_state else min(last_use, max(self.writes.get(storage, [0]))) if is_view else 0
            self._uncuttable.update(range(node.meta["position"] + 1, min(until, len(self.trace.graph.nodes)) + 1))
