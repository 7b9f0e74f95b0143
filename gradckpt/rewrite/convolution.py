"""Splits a convolution's backward into its input gradient and its weight gradient, which keeps the bits.

The planner can then order them freely, and the input gradient does not need the input at all.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt.measure.probe import same_bits
from gradckpt.ops import aten
from gradckpt.rewrite.layouts import with_callers_layout
from gradckpt.rewrite.shape_only import offer_stand_in
from gradckpt.spec import Spec


def split_convolution_backward(graph: Graph) -> None:
    any_layout = with_callers_layout(graph)
    for node in g.find(graph, aten.convolution_backward.default):
        items = {item.args[1]: item for item in g.results(node) if item.users}
        halves = []
        for part in ({1, 2}, {0}):
            mask = [index in part and index in items for index in range(3)]
            if not any(mask):
                continue
            # Some kernels compute the bias gradient only together with the weight's.
            mask[1] = mask[1] or (mask[2] and node.args[-1][1])
            specs = [spec if wanted else None for spec, wanted in zip(node.meta["val"], mask)]
            half = g.add_before(node, node.target, (*node.args[:-1], mask), specs)
            halves.append(half)
            for result in g.results(half):
                if result.args[1] in items:
                    items[result.args[1]].replace_all_uses_with(result)
            if mask[0]:
                # A transposed convolution's result follows its input's layout, where this op's follows the forward's.
                is_safe = g.root(g.argument(half)) not in any_layout
                offer_stand_in(half, unless=_offer_transposed(half) if is_safe else None)
        if len(halves) == 2:
            halves[0].meta["joined"] = g.results(halves[1])[0], node.meta["workspace"]
        g.erase_op(node)


def _offer_transposed(op: Node) -> Node | None:
    """The input gradient as the opposite convolution, which needs not even an empty tensor of the input's size."""
    gradient, x, weight, _, stride, padding, dilation, transposed, _, groups, _ = args = list[Any](op.args)
    rank = len(g.spec(x).shape) - 2
    per_side = (each if len(each) == rank else each * rank for each in (stride, padding, dilation))
    sides = zip(*(g.spec(node).shape[2:] for node in (x, gradient, weight)), *per_side)
    unreached = [size - (out - 1) * s + 2 * p - d * (k - 1) - 1 for size, out, k, s, p, d in sides]
    if transposed and any(pad >= step for pad, step in zip(args[8] * rank, stride * rank)):
        return None  # the output's padding is a whole step, which would give the result another row
    opposite = (None, stride, padding, dilation, not transposed, [0] * rank if transposed else unreached, groups)
    result, check = g.results(op)[0], partial(_matches, g.spec(x), tuple(args[3:]))
    names = {"named_after": result, "suffix": "by_convolution_backward"}
    return g.add_alternative(result, aten.convolution.default, (gradient, weight, *opposite), check=check, **names)


def _matches(x: Spec, options: tuple, fresh: Callable[[], Any], results: list) -> bool:
    gradient, weight = fresh()[0]
    return same_bits(results[0], aten.convolution_backward(gradient, x.empty(), weight, *options)[0])
