"""Gives the original the attention masks that it builds only when traced.

A model may look at a mask's values and leave it out if it hides nothing, or nothing but the future. It cannot look at
a fake tensor, so the trace has the mask. On CUDA that picks another kernel, which rounds and drops out differently.
On the CPU it matters only where heads share their keys, whose gradients are then summed outside the kernel.
"""

from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.fx import Graph

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.ops import aten

_KERNELS = (
    aten._scaled_dot_product_flash_attention_for_cpu.default,
    aten._scaled_dot_product_flash_attention.default,
    aten._scaled_dot_product_efficient_attention.default,
    aten._scaled_dot_product_cudnn_attention.default,
)
_attend = torch.nn.functional.scaled_dot_product_attention


def _sizes(query: Any, key: Any) -> tuple[int, ...]:
    return *query.shape[:-1], key.shape[-2]


class TracedMasks:
    def __init__(self, graph: Graph) -> None:
        self.were_added = False
        self._masked: set[tuple] = set()
        self._unmasked: set[tuple] = set()
        for node in g.find(graph, *_KERNELS):
            named = ops.named_arguments(node.target, node.args, node.kwargs)
            sizes = _sizes(g.spec(named["query"]), g.spec(named["key"]))
            if named.get("attn_bias", named.get("attn_mask")) is None:
                self._unmasked.add((sizes, named.get("is_causal", False)))
            else:
                self._masked.add(sizes)

    def added(self) -> AbstractContextManager:
        patch = mock.patch.object(torch.nn.functional, "scaled_dot_product_attention", self._attend)
        return patch if self._masked else nullcontext()

    def _attend(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        **options: Any,
    ) -> Tensor:
        sizes = _sizes(query, key)
        is_as_traced = attn_mask is not None or sizes not in self._masked or (sizes, is_causal) in self._unmasked
        if is_as_traced or (query.is_cpu and not options.get("enable_gqa")):
            return _attend(query, key, value, attn_mask, dropout_p, is_causal, **options)
        self.were_added = True
        mask = query.new_ones(len(query), 1, *sizes[-2:], dtype=torch.bool)
        if options.pop("enable_gqa", False):  # kernels that take a mask need a key and a value for each head
            repeats = query.shape[1] // key.shape[1]
            key, value = (each.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(1, 2) for each in (key, value))
        return _attend(query, key, value, mask.tril() if is_causal else mask, dropout_p, **options)
