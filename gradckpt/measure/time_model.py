"""How long an op takes, from its arithmetic and its memory traffic. A model, so that plans do not follow noise."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import torch
from torch.fx import Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.ops import aten
from gradckpt.runtime import primitives

_MATRIX_PRODUCTS = {aten.mm.default: 0, aten.bmm.default: 0, aten.addmm.default: 1, aten.baddbmm.default: 1}
# How many times an op goes over its arguments, where that is more than once.
_PASSES = {"batch_norm": 2.0, "layer_norm": 1.5, "group_norm": 2.0, "softmax": 2.0, "max_pool": 3.0, "upsample": 2.0}
SMALLER_CALLS = 1.1  # how much slower a library call is by tiles


@dataclass(frozen=True)
class Hardware:
    flops: float  # a second, for float32
    low_precision_flops: float
    bandwidth: float  # bytes a second
    launch: float  # seconds for each op
    overlaps: bool  # whether arithmetic hides memory traffic
    least_channels: int  # a filter with fewer takes as long as one with this many
    batch_norm_passes: float  # over its input, in training
    batch_norm_backward_passes: float
    unpacking_passes: float  # what reading a mask as bits adds to a fused kernel, in passes over its result


# Fitted to two x86 cores and to an H100. Plans depend only on the ratios.
CPU = Hardware(
    flops=150e9,
    low_precision_flops=150e9,
    bandwidth=25e9,
    launch=10e-6,
    overlaps=False,
    least_channels=1,
    batch_norm_passes=3,
    batch_norm_backward_passes=2,
    unpacking_passes=5,
)
CUDA = Hardware(
    flops=330e12,
    low_precision_flops=620e12,
    bandwidth=2.75e12,
    launch=6e-6,
    overlaps=True,
    least_channels=48,
    batch_norm_passes=5.5,
    batch_norm_backward_passes=2.5,
    unpacking_passes=0.25,
)


def flops(op: Node) -> int:
    """The arithmetic of convolutions, matrix products and attention: the step's *work*."""
    if op.target in ops.CONVOLUTIONS:
        return 2 * g.spec(g.argument(op) if op.args[6] else op).numel * _filter_size(g.argument(op, 1))
    if op.target is aten.convolution_backward.default:
        wide = g.spec(g.argument(op, 1 if op.args[7] else 0))
        return 2 * wide.numel * _filter_size(g.argument(op, 2)) * sum(op.args[10][:2])  # type: ignore[index, arg-type]
    if op.target in _MATRIX_PRODUCTS:
        return 2 * g.spec(op).numel * g.spec(g.argument(op, _MATRIX_PRODUCTS[op.target])).shape[-1]
    if ops.is_attention(op.target):
        backward = ops.is_backward(op.target)
        query, key = (g.spec(g.argument(op, index + backward)) for index in (0, 1))
        return 2 * (5 if backward else 2) * query.numel * key.shape[-2]
    return 0


def _filter_size(weight: Node) -> int:
    return math.prod(g.spec(weight).shape[1:])


def _idle_factor(hardware: Hardware, op: Node) -> float:
    """Matrix units are mostly idle in a convolution of an image's three channels, or in a depthwise one."""
    is_backward = op.target is aten.convolution_backward.default
    if not (is_backward or op.target in ops.CONVOLUTIONS):
        return 1.0
    return max(hardware.least_channels / max(g.spec(g.argument(op, 1 + is_backward)).shape[1], 1), 1.0)


def traffic(nodes: Iterable[Node]) -> int:
    """The bytes that reading or writing each of these once moves."""
    tensors = (g.spec(node) for node in nodes if g.spec(node) and node.target is not primitives.stand_in)
    return sum(min(spec.nbytes, spec.numel * spec.dtype.itemsize) for spec in tensors)


def passes(hardware: Hardware, op: Node) -> float:
    if op.target in ops.BATCH_NORMS and op.args[5]:
        return hardware.batch_norm_passes
    if "batch_norm_backward" in ops.name_of(op.target):
        return hardware.batch_norm_backward_passes
    if op.target in (primitives.batch_norm_apply, primitives.batch_norm_statistics):
        return 1.0
    name = ops.name_of(op.target)
    return next((count for word, count in _PASSES.items() if word in name), 1.0)


def read_arguments(op: Node) -> list[Node]:
    if op.target is aten.convolution_backward.default and not op.args[10][1]:
        return [g.argument(op), g.argument(op, 2)]
    if "pool" in ops.name_of(op.target) and ops.is_backward(op.target):
        return [arg for arg in op.all_input_nodes if arg is not op.args[1]]
    return op.all_input_nodes


def seconds(hardware: Hardware, members: Iterable[Node], moved: float, launches: float = 1) -> float:
    arithmetic = 0.0
    for op in members:
        if work := flops(op) * _idle_factor(hardware, op):
            first = g.spec(g.argument(op, 1))
            arithmetic += work / (hardware.low_precision_flops if first.dtype.itemsize < 4 else hardware.flops)
    memory = moved / hardware.bandwidth
    return launches * hardware.launch + (max(arithmetic, memory) if hardware.overlaps else arithmetic + memory)


def op_seconds(hardware: Hardware, op: Node) -> float:
    moved = passes(hardware, op) * traffic(read_arguments(op)) + traffic(g.results(op))
    launches = 16 if op.target in (primitives.pack_bits, primitives.relu_backward_from_bits) else 1
    return seconds(hardware, [op], moved * (1.5 if launches > 1 else 1), launches)


def hardware_of(device: torch.device) -> Hardware:
    return CUDA if device.type == "cuda" else CPU
