"""Lets ops that read changing state be replayed, by giving them a copy of what they read the first time.

y = x - centre                      copy = clone(centre)
centre.lerp_(...)          ->       y = x - copy
                                    centre.lerp_(...)

Gradient ops get no such copy: in eager they read the state as it is by then, whatever another call has done to it.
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
        placeholder.meta["replays_from_copy"] = is_last
        replayable = [op for op in dict.fromkeys(g.readers(value)) if g.is_op(op) and not g.is_pinned(op)]
        # What is read here of a repointed tensor is its old memory, which a later call leaves alone.
        late = [op for op in replayable if op.meta["backward"] and not placeholder.meta.get("rebound")]
        if early := [op for op in replayable if op not in late]:
            _redirect(value, early)
        if late and not is_last:
            _redirect(value, late, before=min(late))
    g.remove_unused(graph)


def _redirect(value: Node, readers: list[Node], before: Node | None = None) -> None:
    spec = g.spec(value)
    arguments = (aten.clone.default, (value,), spec if spec.is_dense else spec.contiguous())
    if before or value.op == "placeholder":
        first = before or min(op for op in g.readers(value) if g.is_op(op))
        copy = g.add_before(first, *arguments, pinned=True, named_after=g.external(value), suffix="copy")
    else:
        copy = g.add_after(g.producer(value), *arguments, pinned=True, named_after=g.external(value), suffix="copy")
    for op in readers:
        for arg in op.all_input_nodes:
            if g.root(arg) is value:
                op.replace_input_with(arg, g.copy_view(arg, copy, op))
