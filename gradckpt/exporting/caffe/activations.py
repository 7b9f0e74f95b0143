"""Elementwise nonlinearities, and softmax."""

import math
from collections.abc import Callable

from torch import Tensor

from gradckpt.exporting.caffe.arithmetic import add, eltwise, multiply, power, subtract
from gradckpt.exporting.caffe.net import Blob, Inexpressible, Net, require_constant, rule
from gradckpt.exporting.caffe.pooling import largest, total


def _plain_layer(op_name: str, kind: str) -> Callable[[Net, Blob], Blob]:
    return rule(op_name)(lambda net, x: net.add(kind, x))


relu = _plain_layer("relu", "ReLU")
sigmoid = _plain_layer("sigmoid", "Sigmoid")
tanh = _plain_layer("tanh", "TanH")
absolute = _plain_layer("abs", "AbsVal")
exp = _plain_layer("exp", "Exp")
log = _plain_layer("log", "Log")


@rule("leaky_relu")
def leaky_relu(net: Net, x: Blob, negative_slope: float = 0.01) -> Blob:
    return net.add("ReLU", x, relu_param={"negative_slope": negative_slope})


@rule("_prelu_kernel")
def prelu(net: Net, x: Blob, slopes: Tensor) -> Blob:
    require_constant(slopes)
    # The runtimes disagree on the shape of a shared slope.
    return leaky_relu(net, x, slopes.item()) if slopes.numel() == 1 else net.add("PReLU", x, weights=[slopes.flatten()])


@rule("elu")
def elu(net: Net, x: Blob, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Blob:
    if input_scale <= 0:
        raise Inexpressible("its alpha is negative")
    curved = net.add("ELU", power(net, x, scale=input_scale), elu_param={"alpha": alpha * input_scale})
    return power(net, curved, scale=scale / input_scale)


@rule("celu")
def celu(net: Net, x: Blob, alpha: float = 1) -> Blob:
    return elu(net, x, alpha, 1, 1 / alpha)


@rule("clamp", "clamp_min")
def clamp(net: Net, x: Blob, low: float | None = None, high: float | None = None) -> Blob:
    """Caffe has no Clip. Adding back only the excess leaves the values in between exact, however small."""
    if not all(isinstance(bound, int | float | None) for bound in (low, high)):
        raise Inexpressible("its bounds are tensors")
    if low is not None and low > -math.inf:
        x = relu(net, x) if low == 0 else add(net, x, relu(net, power(net, x, scale=-1, shift=low)))
    if high is not None and high < math.inf:
        x = subtract(net, x, relu(net, power(net, x, shift=-high)))
    return x


@rule("clamp_max")
def clamp_max(net: Net, x: Blob, high: float) -> Blob:
    return clamp(net, x, None, high)


@rule("hardtanh")
def hardtanh(net: Net, x: Blob, low: float = -1, high: float = 1) -> Blob:
    return clamp(net, x, low, high)


@rule("hardsigmoid")
def hardsigmoid(net: Net, x: Blob) -> Blob:
    return clamp(net, power(net, x, scale=1 / 6, shift=0.5), 0, 1)


@rule("hardswish")
def hardswish(net: Net, x: Blob) -> Blob:
    return multiply(net, x, hardsigmoid(net, x))


@rule("silu")
def silu(net: Net, x: Blob) -> Blob:
    return multiply(net, x, sigmoid(net, x))


@rule("gelu")
def gelu(net: Net, x: Blob, *, approximate: str = "none") -> Blob:
    if approximate != "tanh":
        raise Inexpressible("Caffe has no erf; `approximate='tanh'` works")
    # (1 + tanh(u)) / 2 is sigmoid(2u).
    slope = 2 * math.sqrt(2 / math.pi)
    return multiply(net, x, sigmoid(net, eltwise(net, "SUM", x, power(net, x, 3), (slope, slope * 0.044715))))


@rule("_softmax")
def softmax(net: Net, x: Blob, dim: int, _half_to_float: bool) -> Blob:
    return net.add("Softmax", x, softmax_param={"axis": x.axis(dim)})


@rule("_log_softmax")
def log_softmax(net: Net, x: Blob, dim: int, _half_to_float: bool) -> Blob:
    # The log of a Softmax layer would be -inf for every unlikely class.
    shifted = subtract(net, x, largest(net, x, [dim]))
    return subtract(net, shifted, log(net, total(net, exp(net, shifted), [dim])))
