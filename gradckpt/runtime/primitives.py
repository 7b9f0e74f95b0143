"""The few ops of a generated file that are not aten's own."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import torch
from torch import Tensor

from gradckpt.torch_private import FakeTensor


def expect(valid: Tensor, message: str) -> None:
    """The argument check of a torch distribution."""
    if not valid:
        raise ValueError(message)


def cumulative_momentum(batches_tracked: Tensor) -> float:
    """The momentum of a batch norm whose `momentum` is None."""
    return 1.0 / float(batches_tracked)


def filled(value: Any, shape: Sequence[int], stride: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    """What `zeros_like` and its kind return; for a `value` of None, what `empty_like` does."""
    tensor = torch.empty_strided(shape, stride, dtype=dtype, device=device)
    return tensor if value is None else tensor.fill_(value)


def stand_in(batch: Tensor, sample_shape: Sequence[int], order: list[int]) -> Tensor:
    """An argument of which a kernel reads only the shape and layout."""
    return torch.empty_permuted([len(batch), *sample_shape], order, dtype=batch.dtype, device=batch.device)


def lstm_layer(*args: Any) -> tuple[Tensor, ...]:
    with torch.enable_grad():
        return torch.ops.aten.mkldnn_rnn_layer(*(arg.detach() if isinstance(arg, Tensor) else arg for arg in args))


def _is_being_fused(tensor: Tensor) -> bool:
    return isinstance(tensor, FakeTensor)


def _per_channel(values: Tensor, like: Tensor) -> Tensor:
    return values.view(-1, *[1] * (like.dim() - 2))


def batch_norm_statistics(
    x: Tensor, running_mean: Tensor | None, running_var: Tensor | None, momentum: float, eps: float
) -> tuple[Tensor, Tensor]:
    """The batch's mean and inverse standard deviation. Also updates the running statistics."""
    precise = torch.promote_types(x.dtype, torch.float32)
    if _is_being_fused(x):
        variance, mean = torch.var_mean(x.to(precise), [0, *range(2, x.dim())], correction=0)
    else:
        # A few channels at a time, since `precise` may take twice the room.
        slices = [torch.var_mean(part.to(precise), [0, *range(2, x.dim())], correction=0) for part in x.chunk(8, 1)]
        variance, mean = map(torch.cat, zip(*slices))
    if running_mean is not None and running_var is not None:
        count = x.numel() // x.shape[1]
        running_mean.copy_(momentum * mean + (1 - momentum) * running_mean)
        running_var.copy_(momentum * count / (count - 1) * variance + (1 - momentum) * running_var)
    return mean, torch.rsqrt(variance + eps)


def batch_norm_apply(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, mean: Tensor, invstd: Tensor, out: Tensor | None = None
) -> Tensor:
    """Batch norm with known statistics: one elementwise pass, with no side effects."""
    scale = invstd if weight is None else invstd * weight
    if _is_being_fused(x):
        result = (x - _per_channel(mean, x)) * _per_channel(scale, x)
        return (result if bias is None else result + _per_channel(bias, x)).to(x.dtype)
    shift = None if bias is None else bias.to(mean.dtype)
    outs = None if out is None else (out, mean.new_empty(0), mean.new_empty(0))
    return torch.native_batch_norm(x, scale, shift, mean, torch.ones_like(mean), False, 0.0, 0.0, out=outs)[0]


def pack_bits(x: Tensor, order: list[int]) -> Tensor:
    """Where `x` is not zero, eight places to a byte and a row for each sample. `order` is its order in memory."""
    planes = x.permute(order).reshape(len(x), 8, -1)
    if _is_being_fused(x):  # Inductor does not vectorise arithmetic on bytes
        return reduce(torch.add, (torch.where(planes[:, bit] != 0, 2.0**bit, 0) for bit in range(8))).to(torch.uint8)
    packed = planes[:, 0].to(torch.bool).to(torch.uint8)
    for bit in range(1, 8):
        packed = torch.add(packed, planes[:, bit].to(torch.bool), alpha=1 << bit)
    return packed


def unpack_bits(packed: Tensor, sample_shape: Sequence[int], order: list[int], dtype: torch.dtype) -> Tensor:
    """The zeros and ones that `pack_bits` was given."""
    packed = packed.int() if _is_being_fused(packed) else packed
    bits = torch.arange(8, dtype=packed.dtype, device=packed.device).unsqueeze(1)
    planes = (packed.unsqueeze(1) >> bits).bitwise_and_(1).to(dtype)
    shape = [len(packed), *sample_shape]
    return planes.view([shape[dim] for dim in order]).permute([order.index(dim) for dim in range(len(shape))])


def relu_backward_from_bits(grad: Tensor, packed: Tensor, order: list[int], out: Any = None) -> Tensor:
    """`threshold_backward`, given `pack_bits` of the ReLU's result."""
    if _is_being_fused(grad):
        return torch.where(unpack_bits(packed, grad.shape[1:], order, torch.bool), grad, 0)
    out = torch.empty_like(grad) if out is None else out
    planes, results = (tensor.permute(order).view(len(grad), 8, -1) for tensor in (grad, out))
    for bit in range(8):
        passed = (packed & (1 << bit)).to(grad.dtype)
        torch.ops.aten.threshold_backward.grad_input(planes[:, bit], passed, 0, grad_input=results[:, bit])
    return out


def _window_corners(like: Tensor, width: int, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    rows, columns = (
        (torch.arange(size, device=like.device) * step - pad).clamp(min=0)
        for size, step, pad in zip(like.shape[-2:], stride, padding)
    )
    return rows.unsqueeze(1) * width + columns


def pack_pool_indices(
    indices: Tensor, width: int, stride: Sequence[int], padding: Sequence[int], dtype: torch.dtype
) -> Tensor:
    """Max-pool indices as unsigned offsets from the corner of each window."""
    # Narrowing first wraps around, which the difference undoes.
    return indices.to(dtype).sub_(_window_corners(indices, width, stride, padding).to(dtype))


def unpack_pool_indices(offsets: Tensor, width: int, stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    unsigned = offsets.to(torch.int64).bitwise_and_((1 << 8 * offsets.element_size()) - 1)
    return unsigned.add_(_window_corners(offsets, width, stride, padding))
