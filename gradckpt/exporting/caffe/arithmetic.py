"""Sums and products of blobs, constants and numbers, with torch's broadcasting."""

import math

import torch
from torch import Tensor

from gradckpt.exporting.caffe.layout import broadcast
from gradckpt.exporting.caffe.net import Blob, Inexpressible, Net, Shape, rule

Operand = Blob | Tensor | float


def power(net: Net, x: Blob, exponent: float = 1, *, scale: float = 1, shift: float = 0) -> Blob:
    """(scale * x + shift) ** exponent"""
    settings = [("power", exponent, 1), ("scale", scale, 1), ("shift", shift, 0)]
    options = {field: value for field, value, default in settings if value != default}
    return net.add("Power", x, power_param=options) if options else x


def eltwise(net: Net, operation: str, x: Blob, y: Blob, coefficients: tuple[float, float] = (1, 1)) -> Blob:
    shape = tuple(torch.broadcast_shapes(x.shape, y.shape))
    options = {"operation": operation, "coeff": None if coefficients == (1, 1) else coefficients}
    return net.add("Eltwise", broadcast(net, x, shape), broadcast(net, y, shape), eltwise_param=options)


def affine(net: Net, x: Blob, scale: Tensor | float = 1, shift: Tensor | float = 0) -> Blob:
    """x * scale + shift, for constants that broadcast against x."""
    scales, shifts = torch.broadcast_tensors(torch.as_tensor(scale).float(), torch.as_tensor(shift).float())
    x = broadcast(net, x, tuple(torch.broadcast_shapes(x.shape, scales.shape)))
    both = torch.stack([scales, shifts]).view(2, *[1] * (x.ndim - scales.ndim), *scales.shape)
    for dim in range(1, both.ndim):
        if (both == (first_only := both.narrow(dim, 0, 1))).all():
            both = first_only
    varying = [dim for dim, size in enumerate(both.shape[1:]) if size > 1]
    if not varying:
        return power(net, x, scale=both[0].item(), shift=both[1].item())
    # OpenCV folds a Scale into the layer before as if it were per channel, so make the varying axes the channels.
    first, stop = x.axis(varying[0]), varying[-1] + 1
    span = x.shape[first:stop]
    scales, shifts = both.reshape(2, *both.shape[1 + first : 1 + stop]).expand(2, *span).flatten(1)
    channels = x if varying == [1] else x.view(math.prod(x.shape[:first]), math.prod(span), 1, -1)
    has_bias = bool(shifts.any())
    weights = [scales, shifts if has_bias else None]
    return net.add("Scale", channels, weights=weights, scale_param={"bias_term": has_bias}).view(*x.shape)


@rule("add")
def add(net: Net, x: Operand, y: Operand, alpha: float = 1) -> Blob:
    if not isinstance(y, Blob):
        assert isinstance(x, Blob)
        return affine(net, x, shift=y * alpha)
    return eltwise(net, "SUM", x, y, (1, alpha)) if isinstance(x, Blob) else affine(net, y, alpha, x)


@rule("sub")
def subtract(net: Net, x: Operand, y: Operand, alpha: float = 1) -> Blob:
    return add(net, x, y, -alpha)


@rule("rsub")
def subtract_from(net: Net, x: Operand, y: Operand, alpha: float = 1) -> Blob:
    return add(net, y, x, -alpha)


@rule("neg")
def negate(net: Net, x: Blob) -> Blob:
    return power(net, x, scale=-1)


@rule("mul")
def multiply(net: Net, x: Operand, y: Operand) -> Blob:
    if not isinstance(x, Blob):
        return multiply(net, y, x)
    if not isinstance(y, Blob):
        return affine(net, x, scale=y)
    for whole, gate in [(x, y), (y, x)]:
        # Scale broadcasts its second input over trailing axes, which is squeeze-and-excite.
        leading = _without_trailing_ones(gate.shape)
        if gate.ndim == whole.ndim and gate.shape != whole.shape and whole.shape[: len(leading)] == leading:
            rows = whole.view(whole.shape[0], math.prod(leading[1:]), -1) if len(leading) != 2 else whole
            scaled = net.add("Scale", rows, gate.view(*rows.shape[:2]), scale_param={"axis": 0})
            return scaled.view(*whole.shape)
    return eltwise(net, "PROD", x, y)


def _without_trailing_ones(shape: Shape) -> Shape:
    return _without_trailing_ones(shape[:-1]) if len(shape) > 1 and shape[-1] == 1 else shape


@rule("div")
def divide(net: Net, x: Operand, y: Operand, *, rounding_mode: str | None = None) -> Blob:
    if rounding_mode:
        raise Inexpressible("Caffe has no layer that rounds")
    return multiply(net, x, power(net, y, -1) if isinstance(y, Blob) else torch.as_tensor(y).reciprocal())


@rule("pow")
def raise_to(net: Net, x: Operand, exponent: Operand) -> Blob:
    if not isinstance(x, Blob) or not isinstance(exponent, int | float):
        raise Inexpressible("its exponent is a tensor")
    return power(net, x, exponent)


@rule("sqrt")
def square_root(net: Net, x: Blob) -> Blob:
    return power(net, x, 0.5)


@rule("rsqrt")
def reciprocal_root(net: Net, x: Blob) -> Blob:
    return power(net, x, -0.5)


@rule("reciprocal")
def reciprocal(net: Net, x: Blob) -> Blob:
    return power(net, x, -1)


@rule("maximum")
def maximum(net: Net, x: Operand, y: Operand) -> Blob:
    if not (isinstance(x, Blob) and isinstance(y, Blob)):
        raise Inexpressible("one side is a constant tensor; `clamp` with a number works")
    return eltwise(net, "MAX", x, y)
