"""Batch, instance, group and layer norm."""

import math

import torch
from torch import Tensor

from gradckpt.exporting.caffe.arithmetic import affine, multiply, power
from gradckpt.exporting.caffe.net import Blob, Inexpressible, Net, require_constant, rule
from gradckpt.exporting.caffe.pooling import mean


@rule("native_batch_norm")
def batch_norm(
    net: Net,
    x: Blob,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    _momentum: float,
    eps: float,
) -> list[Blob | None]:
    per_channel = [weight, bias, running_mean, running_var]
    require_constant(*per_channel)
    if x.shape[0] == 1 and x.shape[1] % net.batch == 0:
        # Instance norm reaches aten as batch norm of one sample, with the batch folded into the channels.
        x = x.view(net.batch, -1, *x.shape[2:])
        weight, bias, running_mean, running_var = (None if each is None else each[: x.shape[1]] for each in per_channel)
    elif training:
        raise Inexpressible("it uses the statistics of the batch, even in eval mode")
    if training:
        x = _standardise(net, x, 2, eps)
    else:
        # Caffe divides the statistics by the third blob.
        weights = [running_mean, running_var, torch.ones(1)]
        x = net.add("BatchNorm", x, weights=weights, batch_norm_param={"use_global_stats": True, "eps": eps})
    return [_scale_and_shift(net, x, weight, bias, x.ndim - 2), None, None]


@rule("native_group_norm")
def group_norm(
    net: Net,
    x: Blob,
    weight: Tensor | None,
    bias: Tensor | None,
    _batch: int,
    _channels: int,
    _area: int,
    groups: int,
    eps: float,
) -> list[Blob | None]:
    standardised = _standardise(net, x.view(x.shape[0], groups, -1), 2, eps).view(*x.shape)
    return [_scale_and_shift(net, standardised, weight, bias, x.ndim - 2), None, None]


@rule("native_layer_norm")
def layer_norm(
    net: Net, x: Blob, shape: list[int], weight: Tensor | None, bias: Tensor | None, eps: float
) -> list[Blob | None]:
    return [_scale_and_shift(net, _standardise(net, x, x.axis(-len(shape)), eps), weight, bias, 0), None, None]


def _standardise(net: Net, x: Blob, first_axis: int, eps: float) -> Blob:
    """Zero mean and unit variance from `first_axis` on. MVN only centres: BVLC adds its eps outside the root."""
    is_image = x.ndim == 4 and first_axis == 2
    planes = x if is_image else x.view(x.shape[0], -1, 1, math.prod(x.shape[first_axis:]))
    centred = net.add("MVN", planes, mvn_param={"normalize_variance": False})
    variance = mean(net, power(net, centred, 2), [2, 3])
    return multiply(net, centred, power(net, variance, -0.5, shift=eps)).view(*x.shape)


def _scale_and_shift(net: Net, x: Blob, weight: Tensor | None, bias: Tensor | None, trailing_axes: int) -> Blob:
    require_constant(weight, bias)
    spread = (..., *[None] * trailing_axes)
    return affine(net, x, 1 if weight is None else weight[spread], 0 if bias is None else bias[spread])
