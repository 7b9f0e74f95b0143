"""Splits a convolution's backward into its input gradient and its weight gradient, which keeps the bits.

The planner can then order them freely, and the input gradient does not need the input at all.
"""

from torch.fx import Graph

from gradckpt import graph as g
from gradckpt.ops import aten
from gradckpt.rewrite.shape_only import offer_stand_in


def split_convolution_backward(graph: Graph) -> None:
    for node in g.find(graph, aten.convolution_backward.default):
        items = {item.args[1]: item for item in g.results(node) if item.users}
        for part in ({1, 2}, {0}):
            mask = [index in part and index in items for index in range(3)]
            if not any(mask):
                continue
            # Some kernels compute the bias gradient only together with the weight's.
            mask[1] = mask[1] or (mask[2] and node.args[-1][1])
            specs = [spec if wanted else None for spec, wanted in zip(node.meta["val"], mask)]
            half = g.add_before(node, node.target, (*node.args[:-1], mask), specs)
            for result in g.results(half):
                if result.args[1] in items:
                    items[result.args[1]].replace_all_uses_with(result)
            if mask[0]:
                offer_stand_in(half)
        g.erase_op(node)
