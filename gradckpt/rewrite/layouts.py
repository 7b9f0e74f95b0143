"""An output's gradient arrives in whatever layout the caller's loss gives it, and simple ops pass that layout on."""

from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.ops import aten

_OTHERS = (aten._to_copy.default, aten.native_batch_norm_backward.default, aten.sum.dim_IntList)


def passes_layout_on(op: Node) -> bool:
    is_upsampling = ops.name_of(op.target).startswith("upsample_")
    return (is_upsampling or ops.is_pointwise(op.target) or op.target in _OTHERS) and not g.updates(op)


def with_callers_layout(graph: Graph) -> set[Node]:
    found = {node for node in graph.find_nodes(op="placeholder") if node.meta["source"].kind == "seed"}
    for op in filter(g.is_op, graph.nodes):
        if not found.isdisjoint(op.all_input_nodes) and passes_layout_on(op):
            found.update(g.results(op))
    return found
