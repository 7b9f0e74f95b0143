"""Lets ops that read changing state be replayed, by giving them a copy of what they read the first time.

y = x - centre                      copy = clone(centre)
centre.lerp_(...)          ->       y = x - copy
                                    centre.lerp_(...)
"""

from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.ops import aten


def may_change(placeholder: Node) -> bool:
    """Whether the tensor can change before backward in a way that its version would not show, or must not stop."""
    # A batch norm that is frozen now may train in another call, and that does not count as an in-place change.
    statistics = any(user.target in ops.BATCH_NORMS and placeholder in user.args[3:5] for user in placeholder.users)
    return statistics or placeholder.meta.get("rebound", False)


def snapshot_state(graph: Graph) -> None:
    written = {g.external(node) for node in g.find(graph, g.updated)}
    for value in list(graph.nodes):
        placeholder = g.external(value)
        if placeholder is None or not (placeholder in written or may_change(placeholder)):
            continue
        is_last = not any(user.target is g.updated for user in value.users)
        if is_last and placeholder.meta["source"].kind == "input" and not may_change(placeholder):
            continue  # the next call has inputs of its own
        replayable = [op for op in dict.fromkeys(g.readers(value)) if g.is_op(op) and not g.is_pinned(op)]
        if replayable:
            _redirect(value, replayable)
    g.remove_unused(graph)


def _redirect(value: Node, readers: list[Node]) -> None:
    spec = g.spec(value)
    arguments = (aten.clone.default, (value,), spec if spec.is_dense else spec.contiguous())
    if value.op == "placeholder":
        first = min(op for op in g.readers(value) if g.is_op(op))
        copy = g.add_before(first, *arguments, pinned=True, named_after=value, suffix="copy")
    else:
        copy = g.add_after(g.producer(value), *arguments, pinned=True, named_after=g.external(value), suffix="copy")
    for op in readers:
        for arg in op.all_input_nodes:
            if g.root(arg) is value:
                op.replace_input_with(arg, g.copy_view(arg, copy, op))
