"""Gives the outputs of the `scheduled` form the relations that they have in eager.

    pooled = pool(features)             _Outputs <- pooled <- logits
    logits = head(pooled)       ->          ^--------------------'

Each output gets an autograd node of its own, so that its hooks run only if backward reaches it. The gradient that
`logits` passes to `pooled` stays inside the schedule, so the edge between them carries nothing. It is there to make the
node of `logits` run first, and refuse if anyone is waiting for the whole gradient of `pooled`.
"""

import weakref
from collections.abc import Sequence
from graphlib import TopologicalSorter
from typing import Any

import torch
from torch import Tensor

from gradckpt import torch_private
from gradckpt.errors import GradckptError


def find_parents(outputs: Sequence[Tensor]) -> dict[int, list[int]]:
    """For each of eager's outputs, the nearest others that its gradient flows to. Parents come before children."""
    edges = {index: torch_private.edge_of(output) for index, output in enumerate(outputs) if output.requires_grad}
    if len(edges) < 2:
        return {index: [] for index in range(len(outputs))}
    following: dict[Any, list] = {}
    nodes = [node for node, _ in edges.values()]
    for node in nodes:
        if node not in following:
            following[node] = [earlier for earlier, _ in node.next_functions if earlier]
            nodes += following[node]
    # Sets of outputs are bit masks: there is one for every node of the step.
    bits = {edge: 1 << index for index, edge in edges.items()}
    reached: dict[Any, int] = {}
    hidden: dict[Any, int] = {}  # those that are reached through another output
    for node in TopologicalSorter(following).static_order():
        reached[node] = hidden[node] = 0
        for edge in node.next_functions:
            if edge[0]:
                reached[node] |= reached[edge[0]] | bits.get(edge, 0)
                hidden[node] |= reached[edge[0]] if edge in bits else hidden[edge[0]]
    nearest = {index: reached[node] & ~hidden[node] for index, (node, _) in edges.items()}
    parents = {index: [other for other in edges if nearest.get(index, 0) >> other & 1] for index in range(len(outputs))}
    return {index: parents[index] for index in TopologicalSorter(parents).static_order()}


class _Parent:
    """What can ask for a tensor's gradient. Its hooks stay in force when the caller lets go of the tensor."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor, self.edge = weakref.ref(tensor), torch_private.edge_of(tensor)
        self.hook_tables = torch_private.gradient_hook_tables(tensor)

    def asker(self) -> str | None:
        tensor = self.tensor()
        if torch_private.is_requested(self.edge):
            return "autograd.grad or backward(inputs=...)"
        if tensor is not None and tensor.retains_grad and torch_private.edge_of(tensor) == self.edge:
            return "retain_grad"
        hooks = (hook for table in self.hook_tables for hook in table.values())
        return None if all(map(torch_private.only_marks_time, hooks)) else "a gradient hook"


class _Link(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, watched: list[_Parent], remedy: str, output: Tensor, *parents: Tensor) -> Tensor:
        ctx.watched, ctx.remedy, ctx.parent_count = watched, remedy, len(parents)
        ctx.set_materialize_grads(False)
        return output.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple:
        for parent in ctx.watched:
            if asker := parent.asker():
                raise GradckptError(
                    f"{asker} asks for the gradient of an output that other outputs are computed from, "
                    "and part of that gradient never leaves the compiled module",
                    hint=ctx.remedy,
                )
        return None, None, gradient, *[None] * ctx.parent_count


def link(output: Tensor, parents: Sequence[Tensor], remedy: str) -> Tensor:
    """`output`, with a node that refuses to pass by a request for the gradient of one of `parents`."""
    # An input that the model changed in place may be a view, and then its base has changed too.
    bases = [base for base in map(torch_private.base_of, parents) if base is not None]
    return _Link.apply([_Parent(tensor) for tensor in (*parents, *bases)], remedy, output, *parents)
