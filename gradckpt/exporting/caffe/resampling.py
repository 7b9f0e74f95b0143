"""Interpolation, and padding that repeats pixels."""

from typing import Any

import torch

from gradckpt.exporting.caffe.linear import convolve, mix_along
from gradckpt.exporting.caffe.net import Blob, Net, rule


@rule(
    *("upsample_nearest2d", "_upsample_nearest_exact2d", "upsample_bilinear2d", "upsample_bicubic2d"),
    *("upsample_nearest1d", "upsample_linear1d", "_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"),
    *("reflection_pad2d", "replication_pad2d", "reflection_pad1d", "replication_pad1d"),
)
def resample(net: Net, x: Blob, *args: Any) -> Blob:
    """Any op that takes weighted averages along each spatial axis in turn, the same for every channel."""
    matrices = {axis: _matrix_of(net, x, axis, args) for axis in range(2, x.ndim)}
    factors = [_repeat_factor(matrix) for matrix in matrices.values()]
    if x.ndim == 4 and all(factors) and factors != [1, 1]:
        kernel = torch.ones(x.shape[1], 1, *factors)
        return convolve(net, "Deconvolution", x, kernel, net.result_shape, stride=factors, groups=x.shape[1])
    for axis, matrix in matrices.items():
        x = mix_along(net, x, axis, matrix)
    return x


def _matrix_of(net: Net, x: Blob, axis: int, args: tuple[Any, ...]) -> torch.Tensor:
    """Read the weights from torch's own kernel, one lit line at a time, so its rounding and borders carry over."""
    op: Any = net.node.target
    columns = []
    for position in range(x.shape[axis]):
        image = torch.zeros(1, 1, *x.shape[2:])
        image.select(axis, position).fill_(1)
        response = op(image, *args).movedim(axis, 0)
        columns.append(response.reshape(len(response), -1)[:, 0].clone())
    return torch.stack(columns, dim=1)


def _repeat_factor(matrix: torch.Tensor) -> int:
    """How many times `matrix` repeats each position, or 0 if it does something else."""
    outputs, inputs = matrix.shape
    factor = outputs // inputs
    return factor if torch.equal(matrix, torch.eye(inputs).repeat_interleave(factor, dim=0)) else 0
