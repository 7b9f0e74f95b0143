"""Cuts the edges along which no data flows, so that a tensor is not kept for the sake of its shape.

zeros_like(y)                                ->    filled(0, shape, ...)
batch_norm_backward(..., running_mean, ...)  ->    batch_norm_backward(..., None, ...)
"""

from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.ops import aten
from gradckpt.runtime.primitives import filled, stand_in
from gradckpt.spec import Spec

# The value to fill with, or the name of the argument that gives it.
_FACTORIES = {
    aten.empty_like.default: None,
    aten.new_empty.default: None,
    aten.new_empty_strided.default: None,
    aten.zeros_like.default: 0,
    aten.new_zeros.default: 0,
    aten.ones_like.default: 1,
    aten.new_ones.default: 1,
    aten.full_like.default: "fill_value",
    aten.new_full.default: "fill_value",
}
_BATCH_NORM_BACKWARDS = (
    aten.native_batch_norm_backward.default,
    aten.cudnn_batch_norm_backward.default,
    aten.miopen_batch_norm_backward.default,
)
# The second argument of each is the forward's input.
_POOL_BACKWARDS = (
    aten.max_pool2d_with_indices_backward.default,
    aten.max_pool3d_with_indices_backward.default,
    aten.avg_pool2d_backward.default,
    aten.avg_pool3d_backward.default,
    aten._adaptive_avg_pool2d_backward.default,
    aten._adaptive_avg_pool3d_backward.default,
    aten.adaptive_max_pool2d_backward.default,
)


def drop_unread_arguments(graph: Graph) -> None:
    for node in g.find(graph, *_FACTORIES):
        fill, spec = _FACTORIES[node.target], g.spec(node)
        if isinstance(fill, str):
            fill = ops.named_arguments(node.target, node.args, node.kwargs)[fill]  # type: ignore[arg-type, assignment]
        node.target, node.kwargs = filled, {}
        node.args = (fill, list(spec.shape), list(spec.stride), spec.dtype, spec.device)
    for node in g.find(graph, *_BATCH_NORM_BACKWARDS):
        if node.target is not aten.native_batch_norm_backward.default or node.args[7]:
            node.args = (*node.args[:3], None, None, *node.args[5:])
    g.remove_unused(graph)


def offer_stand_in(op: Node, unless: Node | None = None) -> None:
    """Offers `op`, which reads only the shape of its second argument, with an empty tensor in that place.

    `unless` is a better alternative, which takes this one's place, and its name, wherever it is admitted.
    """
    gradient, unread = g.argument(op), g.spec(g.argument(op, 1))
    if unread.is_dense and unread.shape[0] == g.spec(gradient).shape[0] and unread.dtype == g.spec(gradient).dtype:
        args = (gradient, list(unread.shape[1:]), list(unread.order))
        empty = g.add_before(op, stand_in, args, unread, view=True)
        other = g.add_after(op, op.target, (gradient, empty, *op.args[2:]), g.spec(op), optional=True, unless=unless)
        if isinstance(g.spec(op), Spec):
            other.meta["same_as"] = op
        else:
            g.results(other)[0].meta["same_as"] = g.results(op)[0]


def offer_pool_stand_ins(graph: Graph) -> None:
    for node in g.find(graph, *_POOL_BACKWARDS):
        offer_stand_in(node)
