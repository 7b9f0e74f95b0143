"""Offers to keep max-pool indices as small offsets within their windows, in the place of eight bytes each."""

from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.ops import aten
from gradckpt.rewrite.shape_only import offer_pool_stand_ins
from gradckpt.runtime.primitives import pack_pool_indices, unpack_pool_indices


def _pair(value: Any, default: Any) -> list[int]:
    value = value or default
    return [value, value] if isinstance(value, int) else [value[0], value[-1]]


def offer_packed_pool_indices(graph: Graph) -> None:
    offer_pool_stand_ins(graph)
    for node in g.find(graph, aten.max_pool2d_with_indices.default):
        named = ops.named_arguments(node.target, node.args, node.kwargs)
        kernel, dilation = _pair(named["kernel_size"], 1), _pair(named.get("dilation"), 1)
        width = g.spec(g.argument(node)).shape[-1]
        window = (width, _pair(named.get("stride"), kernel), _pair(named.get("padding"), 0))
        furthest = (kernel[0] - 1) * dilation[0] * width + (kernel[1] - 1) * dilation[1]
        dtype = next(kind for kind in (torch.int8, torch.int16, torch.int32) if furthest < 1 << 8 * kind.itemsize)
        indices = g.results(node)[1]
        packed = replace(g.spec(indices), dtype=dtype)
        indices.meta["packed"] = g.add_after(
            node,
            pack_pool_indices,
            (indices, *window, dtype),
            packed,
            optional=True,
            named_after=indices,
            suffix="packed",
        )
        g.add_alternative(indices, unpack_pool_indices, (indices.meta["packed"], *window))
