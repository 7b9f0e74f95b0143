"""Drops the copy that autograd takes of an in-place op's input. In single assignment the input itself is still there.

kept = clone(x); y = silu(x); silu_backward(grad, kept)    ->    y = silu(x); silu_backward(grad, x)
"""

from torch.fx import Graph

from gradckpt import graph as g
from gradckpt.ops import aten


def drop_saved_copies(graph: Graph) -> None:
    # The caller may change these before backward.
    outputs = set(map(g.root, g.outputs_and_gradients(graph)[0]))
    for copy in g.find(graph, aten.clone.default):
        original = g.argument(copy)
        is_saved = not copy.meta["backward"] and all(reader.meta.get("backward") for reader in g.readers(copy))
        is_ours = not (g.is_view(original) or g.external(original) or original in outputs)
        # An op that writes one of the two may read the other.
        is_written = any(user.target is g.updated and user.meta["backward"] for user in [*copy.users, *original.users])
        if is_saved and is_ours and not is_written and g.spec(copy) == g.spec(original):
            copy.replace_all_uses_with(original)
            graph.erase_node(copy)
