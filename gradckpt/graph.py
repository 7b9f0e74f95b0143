"""The vocabulary of a graph in single-assignment form, which the rewrites, the planner and the emitter share.

A *value* is a node with memory of its own: a placeholder, an op's result, or an `updated` tensor. A *view* is an
expression over one value and costs nothing. An *op* is any other call. An op with `meta["same_as"]` on its result is
an *alternative*: another way to compute that value, which the planner may take or leave.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.fx import Graph, Node

from gradckpt import ops
from gradckpt.runtime import primitives
from gradckpt.spec import Spec

_EFFECTS = (primitives.expect, primitives.cumulative_momentum)


def updated(before: torch.Tensor, writer: Any) -> torch.Tensor:
    """Stands for the tensor `before` once the op `writer` has changed it in place."""
    return before


def unless_ignored(gradient: torch.Tensor, *outputs: int) -> torch.Tensor:
    """Stands for `Frame.unless_ignored`."""
    return gradient


def spec(node: Node) -> Spec:
    return node.meta["val"]


def nbytes(node: Node) -> int:
    return spec(node).nbytes if isinstance(spec(node), Spec) else 0


def argument(node: Node, index: int = 0) -> Node:
    found = node.args[index]
    assert isinstance(found, Node)
    return found


def is_view(node: Node) -> bool:
    return node.meta.get("view", False)


def is_op(node: Node) -> bool:
    return node.op == "call_function" and not is_view(node) and node.target not in (operator.getitem, updated)


def is_alternative(node: Node) -> bool:
    return node.meta.get("optional", False)


def root(node: Node) -> Node:
    """The value that `node` is a view of, or is another way to compute."""
    while is_view(node):
        node = argument(node)
    return node.meta.get("same_as", node)


def producer(value: Node) -> Node:
    return (
        argument(value, 1)
        if value.target is updated
        else argument(value)
        if value.target is operator.getitem
        else value
    )


def external(value: Node) -> Node | None:
    """The placeholder whose memory `value` is, if the caller or the model owns it."""
    while value.target is updated:
        value = argument(value)
    return value if value.op == "placeholder" and value.meta["source"].kind != "seed" else None


def results(op: Node) -> list[Node]:
    """The nodes for the new tensors that `op` returns."""
    if isinstance(spec(op), list):
        items = (user for user in op.users if user.target is operator.getitem and spec(user))
        return sorted(items, key=lambda item: item.args[1])  # type: ignore[arg-type, return-value]
    return [op] if spec(op) or op.target is primitives.cumulative_momentum else []


def updates(op: Node) -> list[Node]:
    return [user for user in op.users if user.target is updated and user.args[1] is op]


def inputs(op: Node) -> list[Node]:
    return list(dict.fromkeys(map(root, op.all_input_nodes)))


def readers(value: Node) -> Iterator[Node]:
    """The ops, and the output node, that read `value` or a view of it."""
    for user in value.users:
        if is_view(user):
            yield from readers(user)
        elif user.target not in (updated, operator.getitem):
            yield user


def is_pinned(op: Node) -> bool:
    """Whether `op` must run exactly once, in its turn: it draws, changes state, or is not known to be pure."""
    return (
        "draw" in op.meta
        or op.meta.get("pinned", False)
        or op.target in _EFFECTS
        or not (results(op) or updates(op))
        or any(map(external, updates(op)))
        or (isinstance(op.target, ops.OpOverload) and not ops.is_aten(op.target))
    )


def outputs_and_gradients(graph: Graph) -> tuple[list[Node], list[tuple[Node, Node]]]:
    return graph.output_node().args


def find(graph: Graph, *targets: Any) -> list[Node]:
    return [node for node in graph.nodes if node.target in targets]


def _add(
    place: Node, following: Node, target: Callable, args: tuple, val: Any, kwargs: dict | None, meta: dict
) -> Node:
    inherited = {key: place.meta[key] for key in ("origin", "position", "backward")}
    with place.graph.inserting_before(following):
        node = place.graph.call_function(target, args, kwargs)
        node.meta.update(inherited, val=val, **meta)
        for index, item in enumerate(val if isinstance(val, list) else ()):
            if item:
                place.graph.call_function(operator.getitem, (node, index)).meta.update(inherited, val=item)
    return node


def add_before(op: Node, target: Callable, args: tuple, val: Any, kwargs: dict | None = None, **meta: Any) -> Node:
    """A new node that belongs where `op` does. For a list `val`, see `results` for its items."""
    return _add(op, op, target, args, val, kwargs, meta)


def add_after(op: Node, target: Callable, args: tuple, val: Any, kwargs: dict | None = None, **meta: Any) -> Node:
    """The same, after `op`, its results and the alternatives to them."""
    following = op.next
    while following.target in (operator.getitem, updated) or is_alternative(following):
        following = following.next
    return _add(op, following, target, args, val, kwargs, meta)


def add_alternative(original: Node, target: Callable, args: tuple, kwargs: dict | None = None, **meta: Any) -> Node:
    """Offers `target(*args)` as another way to compute the value `original`."""
    return add_after(producer(original), target, args, spec(original), kwargs, same_as=original, optional=True, **meta)


def copy_view(view: Node, base: Node, anchor: Node) -> Node:
    """The same view of another value, placed before `anchor`."""
    if not is_view(view):
        return base
    parent = copy_view(argument(view), base, anchor)
    with anchor.graph.inserting_before(anchor):
        copy = anchor.graph.node_copy(view, lambda node: parent)
    return copy


def remove_unused(graph: Graph) -> None:
    for node in reversed(graph.nodes):
        if node.op != "call_function" or is_alternative(node):
            continue
        if is_view(node) and not node.users:
            graph.erase_node(node)
        elif is_op(node) and not is_pinned(node):
            parts = [user for user in node.users if user.target is operator.getitem] + updates(node)
            if len(parts) == len(node.users) and not any(part.users for part in parts):
                for dead in [*parts, node]:
                    graph.erase_node(dead)


def erase_op(op: Node) -> None:
    for node in [*op.users, op]:
        op.graph.erase_node(node)
