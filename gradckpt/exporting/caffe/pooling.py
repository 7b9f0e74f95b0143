"""Pooling with torch's rounding, and reductions."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.functional import avg_pool2d

from gradckpt.exporting.caffe.arithmetic import affine, power
from gradckpt.exporting.caffe.layout import concatenate
from gradckpt.exporting.caffe.linear import per_axis
from gradckpt.exporting.caffe.net import Blob, Inexpressible, Net, rule
from gradckpt.exporting.caffe.resampling import resample


@rule("max_pool2d_with_indices")
def max_pool(
    net: Net,
    x: Blob,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    _ceil_mode: bool = False,
) -> list[Blob | None]:
    if set(dilation) != {1}:
        raise Inexpressible("Caffe's pooling has no dilation")
    return [_pool(net, "MAX", x, net.result_shape[-2:], kernel, stride or kernel, padding), None]


@rule("avg_pool2d")
def average_pool(
    net: Net,
    x: Blob,
    kernel: list[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Blob:
    pooled = _pool(net, "AVE", x, net.result_shape[-2:], kernel, stride or kernel, padding)
    # Caffe always counts the padding. Pooling ones both ways gives each window's correction.
    common = (torch.ones(1, *x.shape[-2:]), kernel, list(stride or kernel), list(padding), ceil_mode)
    return affine(net, pooled, avg_pool2d(*common, count_include_pad, divisor_override) / avg_pool2d(*common))


@rule("_adaptive_avg_pool2d")
def adaptive_average_pool(net: Net, x: Blob, size: list[int]) -> Blob:
    return _pool_evenly(net, "AVE", x, size) or resample(net, x, size)


@rule("adaptive_max_pool2d")
def adaptive_max_pool(net: Net, x: Blob, size: list[int]) -> list[Blob | None]:
    if evenly := _pool_evenly(net, "MAX", x, size):
        return [evenly, None]
    for axis, count in zip([x.ndim - 2, x.ndim - 1], size):
        strips = [net.crop(x, axis, window.start, window.stop) for window in _windows(x.shape[axis], count)]
        x = concatenate(net, [largest(net, strip, [axis]) for strip in strips], axis)
    return [x, None]


def _windows(length: int, count: int) -> list[range]:
    return [range(index * length // count, math.ceil((index + 1) * length / count)) for index in range(count)]


def _pool_evenly(net: Net, method: str, x: Blob, size: list[int]) -> Blob | None:
    """Adaptive pooling as plain pooling, if its windows have one size and one spacing."""
    kernel, stride = [], []
    for length, count in zip(x.shape[-2:], size):
        windows = _windows(length, count)
        width, step = len(windows[0]), windows[1].start if count > 1 else 1
        if not step or windows != [range(index * step, index * step + width) for index in range(count)]:
            return None
        kernel.append(width)
        stride.append(step)
    return _pool(net, method, x, size, kernel, stride)


def _pool(
    net: Net,
    method: str,
    x: Blob,
    size: Sequence[int],
    kernel: Sequence[int],
    stride: Sequence[int] = (1,),
    pad: Sequence[int] = (0,),
) -> Blob:
    """Pool the last two axes down to `size`. Caffe always rounds up, so cut off what torch would not compute."""
    kernel, stride, pad = per_axis(kernel), per_axis(stride), per_axis(pad)
    # Rounding up lets torch take a window larger than the image, which Caffe does not.
    kernel = [min(width, length + 2 * margin) for width, length, margin in zip(kernel, x.shape[-2:], pad)]
    if kernel == stride == [1, 1]:
        return x
    leading = x.shape[:-2]
    x = x.view(x.shape[0], -1, *x.shape[-2:])
    rounded_up = []
    for axis, count, width, step, margin in zip([2, 3], size, kernel, stride, pad):
        if not margin:
            x = net.crop(x, axis, 0, min((count - 1) * step + width, x.shape[axis]))
        windows = math.ceil((x.shape[axis] + 2 * margin - width) / step) + 1
        # A last window that would start in the padding is dropped.
        rounded_up.append(windows - ((windows - 1) * step >= x.shape[axis] + margin))
    options: dict[str, Any] = {"pool": method}
    if kernel == list(x.shape[2:]) and not any(pad):
        options["global_pooling"] = True
    else:
        for field, (down, across) in {"kernel_size": kernel, "stride": stride, "pad": pad}.items():
            stem = field.removesuffix("_size")
            options |= {field: down} if down == across else {f"{stem}_h": down, f"{stem}_w": across}
    x = net.add("Pooling", x, shape=(*x.shape[:2], *rounded_up), pooling_param=options)
    for axis, count in zip([2, 3], size):
        x = net.crop(x, axis, 0, count)
    return x.view(*leading, *size)


@rule("mean")
def mean(net: Net, x: Blob, dims: Sequence[int] | None = None, _keepdim: bool = False, *, dtype: Any = None) -> Blob:
    return _reduce(net, "AVE", x, dims)


@rule("sum")
def total(net: Net, x: Blob, dims: Sequence[int] | None = None, _keepdim: bool = False, *, dtype: Any = None) -> Blob:
    averaged = mean(net, x, dims)
    return power(net, averaged, scale=math.prod(x.shape) // math.prod(averaged.shape))


@rule("amax")
def largest(net: Net, x: Blob, dims: Sequence[int] = (), _keepdim: bool = False) -> Blob:
    return _reduce(net, "MAX", x, dims)


@rule("max")
def largest_and_index(net: Net, x: Blob, dim: int = 0, _keepdim: bool = False) -> list[Blob | None]:
    return [largest(net, x, [dim]), None]


def _reduce(net: Net, method: str, x: Blob, dims: Sequence[int] | None) -> Blob:
    """Pool each of `dims` down to length one."""
    axes = sorted(map(x.axis, dims or [0]))
    if x.ndim == 4 and axes[-2:] == [2, 3]:
        x, axes = _pool(net, method, x, [1, 1], x.shape[2:]), axes[:-2]
    for axis in axes:
        _, size, after = x.around(axis)
        x = _pool(net, method, x.view(x.shape[0], -1, size, after), [1, after], [size, 1]).view(*x.resized(axis, 1))
    return x
