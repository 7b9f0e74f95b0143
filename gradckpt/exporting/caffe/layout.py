"""Ops that only move elements: reshapes, slices, concatenation, padding, broadcasts and permutations."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch

from gradckpt.exporting.caffe.linear import convolve, mix_along
from gradckpt.exporting.caffe.net import Blob, Inexpressible, Net, Shape, rule

# A permutation is a square matrix, which suits a shuffle of channels but not of whole images.
_MOST_ELEMENTS_PERMUTED = 2048


@rule("view", "_unsafe_view", "squeeze", "unsqueeze", "alias", "detach", "clone", "_to_copy")
def same_elements(net: Net, x: Blob, *_args: Any, **_options: Any) -> Blob:
    return x


@rule("as_strided")
def restride(net: Net, x: Blob, size: list[int], stride: list[int], storage_offset: int | None = None) -> Blob:
    """Global pooling restrides the axes of length one in a channels-last result."""
    before = net.node.all_input_nodes[0].meta["val"].stride
    moves = any(length > 1 and old != new for length, old, new in zip(size, before, stride))
    if tuple(size) != x.shape or moves or storage_offset is not None:
        raise Inexpressible("Caffe's blobs have no strides")
    return x


@rule("cat")
def concatenate(net: Net, parts: list[Blob], dim: int = 0) -> Blob:
    parts = [part for part in parts if math.prod(part.shape)]
    if not all(isinstance(part, Blob) for part in parts):
        raise Inexpressible("one of its parts is a constant")
    if len(parts) == 1:
        return parts[0]
    axis = parts[0].axis(dim)
    shape = parts[0].resized(axis, sum(part.shape[axis] for part in parts))
    return net.add("Concat", *parts, shape=shape, concat_param={"axis": axis})


@rule("stack")
def stack(net: Net, parts: list[Blob], dim: int = 0) -> Blob:
    axis = dim % len(net.result_shape)
    return concatenate(net, [part.view(*part.shape[:axis], 1, *part.shape[axis:]) for part in parts], axis)


@rule("slice")
def take_range(
    net: Net, x: Blob, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Blob:
    positions = range(x.shape[dim])[start:end:step]
    if len(positions) == x.shape[dim]:
        return x
    axis = x.axis(dim)
    x = net.crop(x, axis, positions.start, positions.stop)
    return x if step == 1 else _filter_along(net, x, axis, torch.ones(1), len(positions), stride=step)


@rule("select")
def take_one(net: Net, x: Blob, dim: int, index: int) -> Blob:
    start = index % x.shape[dim]
    return net.crop(x, x.axis(dim), start, start + 1)


@rule("split", "split_with_sizes")
def split(net: Net, x: Blob, _sizes: Any, dim: int = 0) -> list[Blob]:
    axis = x.axis(dim)
    bounds = [0, *itertools.accumulate(part.shape[axis] for part in net.node.meta["val"])]
    return [net.crop(x, axis, start, stop) for start, stop in itertools.pairwise(bounds)]


@rule("unbind")
def unbind(net: Net, x: Blob, dim: int = 0) -> list[Blob]:
    return [take_one(net, x, dim, index) for index in range(x.shape[dim])]


@rule("constant_pad_nd")
def pad_with_zeros(net: Net, x: Blob, amounts: list[int], value: float = 0) -> Blob:
    if value != 0:
        raise Inexpressible("Caffe pads with zeros only")
    for dim, before, after in zip(itertools.count(-1, -1), amounts[::2], amounts[1::2]):
        if before or after:
            # Caffe pads both ends alike; a kernel with a single 1 picks the part to keep.
            pad = max(before, after, 0)
            kernel = torch.zeros(2 * pad - before - after + 1)
            kernel[pad - before] = 1
            x = _filter_along(net, x, x.axis(dim), kernel, x.shape[dim] + before + after, pad=pad)
    return x


def _filter_along(net: Net, x: Blob, axis: int, kernel: torch.Tensor, size: int, stride: int = 1, pad: int = 0) -> Blob:
    before, old_size, after = x.around(axis)
    column, shape = x.view(before, 1, old_size, after), (before, 1, size, after)
    result = convolve(net, "Convolution", column, kernel.view(1, 1, -1, 1), shape, stride=[stride, 1], pad=[pad, 0])
    return result.view(*x.resized(axis, size))


@rule("expand")
def expand(net: Net, x: Blob, _size: list[int], *, implicit: bool = False) -> Blob:
    return broadcast(net, x, net.result_shape)


def broadcast(net: Net, x: Blob, shape: Shape) -> Blob:
    if x.ndim != len(shape):
        raise Inexpressible("it broadcasts the batch onto another axis")
    for dim, size in enumerate(shape):
        if x.shape[dim] != size:
            x = mix_along(net, x, x.axis(dim), torch.ones(size, 1))
    return x


@rule("transpose")
def transpose(net: Net, x: Blob, first: int, second: int) -> Blob:
    order = list(range(x.ndim))
    order[first], order[second] = order[second], order[first]
    return permute(net, x, order)


@rule("permute")
def permute(net: Net, x: Blob, dims: Sequence[int]) -> Blob:
    order = [dim % x.ndim for dim in dims]
    long_axes = [axis for axis in order if x.shape[axis] > 1]
    if long_axes == sorted(long_axes):
        return x
    moved = [position for position, axis in enumerate(order) if position != axis]
    first, stop = x.axis(moved[0]), moved[-1] + 1
    count = math.prod(x.shape[first:stop])
    if count > _MOST_ELEMENTS_PERMUTED:
        raise Inexpressible(f"Caffe has no layer that reorders axes of over {_MOST_ELEMENTS_PERMUTED} elements in all")
    sources = torch.arange(count).view(x.shape[first:stop]).permute([axis - first for axis in order[first:stop]])
    return mix_along(net, x.view(*x.shape[:first], count, *x.shape[stop:]), first, torch.eye(count)[sources.flatten()])
