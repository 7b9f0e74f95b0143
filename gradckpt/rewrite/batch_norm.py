"""Batch norm's statistics are tiny and always kept, so a replay is one elementwise pass with no side effects."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.measure.probe import same_bits
from gradckpt.ops import aten
from gradckpt.runtime.primitives import batch_norm_apply, batch_norm_statistics


def _training_norms(graph: Graph) -> list[Node]:
    return [node for node in g.find(graph, *ops.BATCH_NORMS) if node.args[5]]


def offer_batch_norm_replay(graph: Graph) -> None:
    """Offers two replays. The cheap one is admitted only where it is measured to give the same bits."""
    for node in g.find(graph, torch.ops.gradckpt.sync_batch_norm.default):
        result, mean, invstd, _ = g.results(node)
        g.add_alternative(result, aten.batch_norm_elemt.default, (*node.args[:3], mean, invstd, node.args[5]))
    for node in _training_norms(graph):
        result, mean, invstd, *_ = g.results(node)
        if not result.users:
            continue
        check = partial(_apply_matches, node.target, node.args[7], [arg is not None for arg in node.args[:3]])
        g.add_alternative(result, batch_norm_apply, (*node.args[:3], mean, invstd), check=check)
        if g.is_pinned(node):
            args = (*node.args[:3], None, None, True, 0.0, node.args[7])
            again = g.add_after(node, node.target, args, node.meta["val"], optional=True)
            g.results(again)[0].meta["same_as"] = result


def _apply_matches(op: Callable, eps: float, present: list[bool], fresh: Callable[[], Any], _: Any) -> bool:
    tensors = iter(fresh()[0])
    x, weight, bias = (next(tensors) if given else None for given in present)
    assert x is not None
    expected, mean, invstd, *_ = op(x, weight, bias, None, None, True, 0.0, eps)
    return same_bits(batch_norm_apply(x, weight, bias, mean, invstd), expected)


def can_split(x: Any, weight: Any) -> bool:
    """False where torch keeps the statistics in low precision, as its backward then expects them."""
    return x.device.type != "cpu" or (x if weight is None else weight).dtype.itemsize >= 4


def split_batch_norm(graph: Graph) -> None:
    """Statistics, then apply, so that the apply fuses with what follows. This changes rounding."""
    for node in _training_norms(graph):
        x, weight, bias, running_mean, running_var, _, momentum, eps = node.args
        if not can_split(g.spec(x), weight and g.spec(weight)):
            continue
        old = g.results(node)
        vector = g.spec(old[1])
        arguments = (x, running_mean, running_var, momentum, eps)
        statistics = g.add_before(node, batch_norm_statistics, arguments, [vector, vector])
        moments = g.results(statistics)
        for state in g.updates(node):
            state.args = (state.args[0], statistics)
            node.prepend(state)
        result = g.add_before(node, batch_norm_apply, (x, weight, bias, *moments), g.spec(old[0]))
        for user in list(old[1].users):
            if user.target is aten.cudnn_batch_norm_backward.default:
                user.target, user.args = aten.native_batch_norm_backward.default, as_native_backward(*user.args)
                user.meta.pop("workspace", None)
        for before, after in zip(old, [result, *moments]):
            before.replace_all_uses_with(after)
        g.erase_op(node)


def as_native_backward(x: Any, grad: Any, weight: Any, *rest: Any) -> tuple:
    """The arguments of `native_batch_norm_backward`, from those of cuDNN's."""
    _, _, mean, invstd, eps, _ = rest
    return grad, x, weight, None, None, mean, invstd, True, eps, [True, True, True]
