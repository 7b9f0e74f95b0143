"""Makes an output that the loss ignores contribute nothing, as in eager, where its branch of backward never runs.

Its gradient arrives as zeros, but zero times infinity is NaN. So wherever its branch joins another, the frame is
asked to zero what the branch computed.
"""

import networkx
from torch.fx import Graph, Node

from gradckpt import graph as g


def guard_ignored_outputs(graph: Graph) -> None:
    sources = gradient_sources(graph)
    for op in [node for node in sources if g.is_op(node)]:
        for arg in op.all_input_nodes:
            joins = sources.get(arg) and sources[arg] != sources[op]
            if joins and g.root(arg).op != "placeholder":
                checked = g.add_before(op, g.unless_ignored, (arg, *sources[arg]), g.spec(arg), view=True)
                op.replace_input_with(arg, checked)


def gradient_sources(graph: Graph) -> dict[Node, list[int]]:
    """For each node that depends on an incoming gradient, the outputs whose gradients it depends on."""
    backward = (node for node in graph.nodes if node.meta.get("backward"))
    flow = networkx.DiGraph((node, user) for node in backward for user in node.users)
    sources: dict[Node, list[int]] = {}
    for seed in graph.find_nodes(op="placeholder"):
        if seed in flow:
            for node in networkx.dfs_preorder_nodes(flow, seed):
                sources.setdefault(node, []).append(seed.meta["index"])
    return sources
