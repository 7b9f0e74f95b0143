"""Decides whether an incoming gradient can be used in whatever layout it arrives in, as eager uses it.

Otherwise it is copied to the layout that it was traced with, which can change the order of a sum.
"""

from torch.fx import Node

from gradckpt import graph as g
from gradckpt.ops import aten
from gradckpt.plan.schedule import Plan
from gradckpt.rewrite.layouts import passes_layout_on
from gradckpt.runtime.primitives import stand_in

# Its results take their layout from the forward's tensors.
_END_OF_INFLUENCE = (aten.convolution_backward.default,)


def takes_any_layout(plan: Plan, seed: Node) -> bool:
    influenced = {seed}
    for step in plan.steps:
        for op in step.members:
            arguments = [arg for arg in op.all_input_nodes if g.root(arg) in influenced and arg.target is not stand_in]
            if not arguments:
                continue
            if step.fused or any(map(g.is_view, arguments)):
                return False
            if passes_layout_on(op):
                influenced.update(map(g.root, g.results(op)))
            elif op.target not in _END_OF_INFLUENCE:
                return False
    return not any(
        g.is_view(gradient) and g.root(gradient) in influenced
        for pairs in plan.problem.deliveries
        for _, gradient in pairs
    )
