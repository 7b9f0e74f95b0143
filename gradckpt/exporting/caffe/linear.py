"""Convolutions and matrix products."""

from collections.abc import Sequence

import torch
from torch import Tensor

from gradckpt.exporting.caffe.net import Blob, Inexpressible, Net, require_constant, rule


@rule("convolution", "_convolution")
def convolution(
    net: Net,
    x: Blob,
    weight: Tensor,
    bias: Tensor | None,
    stride: list[int],
    padding: list[int],
    dilation: list[int],
    transposed: bool,
    output_padding: list[int],
    groups: int,
    *_cudnn_flags: bool,
) -> Blob:
    require_constant(weight, bias)
    shape = net.result_shape
    if x.ndim == 3:
        x, weight, shape = x.view(*x.shape, 1), weight[..., None], (*shape, 1)
        stride, padding, dilation, output_padding = [*stride, 1], [*padding, 0], [*dilation, 1], [*output_padding, 0]
    if transposed:
        if x.ndim > 4:
            raise Inexpressible("OpenCV cannot verify a transposed convolution in three dimensions")
        weight, dilation = _spread(weight, per_axis(dilation), per_axis(output_padding)), [1]
    if _opencv_mishandles(x, weight, padding, dilation, transposed):
        # A border of zeros on the kernel, and as much more padding, is the same sum by OpenCV's general code.
        weight = torch.nn.functional.pad(weight, [1] * 4)
        padding = [margin + step for margin, step in zip(per_axis(padding), per_axis(dilation))]
    kind = "Deconvolution" if transposed else "Convolution"
    return convolve(net, kind, x, weight, shape, bias, stride=stride, pad=padding, dilation=dilation, groups=groups)


def _opencv_mishandles(x: Blob, weight: Tensor, padding: list[int], dilation: list[int], transposed: bool) -> bool:
    """Whether OpenCV 4 would take a shortcut that reads or writes out of bounds."""
    if transposed:
        return weight.shape[2:] == (1, 1) and any(padding)
    is_depthwise_3x3 = weight.shape == (x.shape[1], 1, 3, 3)
    return is_depthwise_3x3 and 1 in padding and (1 in x.shape[2:] or max(dilation) > 1)


def convolve(
    net: Net,
    kind: str,
    x: Blob,
    weight: Tensor,
    shape: Sequence[int],
    bias: Tensor | None = None,
    *,
    stride: Sequence[int] = (1,),
    pad: Sequence[int] = (0,),
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Blob:
    options: dict[str, object] = {"num_output": shape[1], "bias_term": bias is not None}
    settings = [("kernel_size", weight.shape[2:], 0), ("stride", stride, 1), ("pad", pad, 0), ("dilation", dilation, 1)]
    for field, values, default in settings:
        if set(values) != {default}:
            # OpenCV takes a single value for two axes, never three.
            options[field] = values[:1] if len(set(values)) == 1 and x.ndim == 4 else per_axis(values, x.ndim - 2)
    if groups > 1:
        options["group"] = groups
    return net.add(kind, x, shape=shape, weights=[weight, bias], convolution_param=options)


def per_axis(values: Sequence[int], count: int = 2) -> list[int]:
    """Aten lets one value stand for every spatial axis."""
    return list(values) * (count // len(values))


def _spread(weight: Tensor, dilation: list[int], output_padding: list[int]) -> Tensor:
    """Deconvolution has no output padding, and OpenCV misreads its dilation. Zeros in the kernel do both."""
    height, width = ((size - 1) * step + 1 for size, step in zip(weight.shape[2:], dilation))
    kernel = weight.new_zeros(*weight.shape[:2], height + output_padding[0], width + output_padding[1])
    kernel[:, :, : height : dilation[0], : width : dilation[1]] = weight
    return kernel


@rule("mm")
def matrix_product(net: Net, x: Blob, weight: Tensor, bias: Tensor | None = None) -> Blob:
    require_constant(weight, bias)
    outputs = weight.shape[1]
    options = {"num_output": outputs, "bias_term": bias is not None}
    shape = (x.shape[0], outputs)
    return net.add("InnerProduct", x, shape=shape, weights=[weight.t(), bias], inner_product_param=options)


@rule("addmm")
def linear(net: Net, bias: Tensor, x: Blob, weight: Tensor, *, beta: float = 1, alpha: float = 1) -> Blob:
    require_constant(weight, bias)
    if bias.shape[:-1].numel() > 1:
        raise Inexpressible("its bias differs from row to row")
    return matrix_product(net, x, weight * alpha, (bias * beta).flatten().expand(weight.shape[1]))


def mix_along(net: Net, x: Blob, axis: int, matrix: Tensor) -> Blob:
    """Any linear map of one axis: position i of the result is `matrix[i]` times the positions of `x`."""
    before, size, after = x.around(axis)
    if len(matrix) == size and torch.equal(matrix, torch.eye(size)):
        return x
    if after == 1:
        mixed = matrix_product(net, x.view(before, size), matrix.t())
    else:
        shape = (before, len(matrix), 1, after)
        mixed = convolve(net, "Convolution", x.view(before, size, 1, after), matrix[..., None, None], shape)
    return mixed.view(*x.resized(axis, len(matrix)))
