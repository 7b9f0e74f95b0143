"""Offers to keep ReLU and dropout masks as bits, which is 32 times smaller than float32 and loses nothing."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt.measure.probe import same_bits
from gradckpt.ops import aten
from gradckpt.runtime.primitives import pack_bits, relu_backward_from_bits, unpack_bits


def offer_packed_masks(graph: Graph) -> None:
    for node in g.find(graph, aten.threshold_backward.default):
        gradient, result = g.argument(node), g.argument(node, 1)
        same_layout = g.spec(gradient) == g.spec(result) == g.spec(node)
        if result.target is aten.relu.default and node.args[2] == 0 and same_layout and (bits := _pack(result)):
            g.add_alternative(node, relu_backward_from_bits, (gradient, bits, list(g.spec(result).order)))
    for node in g.find(graph, aten.bernoulli_.float, aten.bernoulli_.Tensor):
        if not g.is_view(g.argument(node)):
            _offer_unpacking(g.updates(node)[0])
    for node in g.find(graph, aten.native_dropout.default):
        result, mask = g.results(node)
        _offer_unpacking(mask)
        rate: Any = node.args[1]
        if rate < 1 and node.args[2] is not False:
            args = (node.args[0], mask, 1 / (1 - rate))
            g.add_alternative(result, aten.native_dropout_backward.default, args, check=partial(_rescales, rate))


def _rescales(rate: float, fresh: Any, _: Any) -> bool:
    x = fresh()[0][0]
    expected, mask = aten.native_dropout(x, rate, True)
    return same_bits(aten.native_dropout_backward(x, mask, 1 / (1 - rate)), expected)


def _pack(value: Node) -> Node | None:
    spec = g.spec(value)
    if "packed" not in value.meta:
        if len(spec.shape) < 2 or not (spec.numel and spec.is_dense) or spec.order[0] != 0 or g.external(value):
            return None
        if spec.numel // spec.shape[0] % 8:
            return None
        rows = replace(spec, shape=(spec.shape[0], spec.numel // spec.shape[0] // 8), dtype=torch.uint8).contiguous()
        args = (value, list(spec.order))
        value.meta["packed"] = g.add_after(
            g.producer(value), pack_bits, args, rows, optional=True, named_after=value, suffix="bits"
        )
    return value.meta["packed"]


def _offer_unpacking(mask: Node) -> None:
    spec = g.spec(mask)
    if bits := _pack(mask):
        g.add_alternative(mask, unpack_bits, (bits, list(spec.shape[1:]), list(spec.order), spec.dtype))
