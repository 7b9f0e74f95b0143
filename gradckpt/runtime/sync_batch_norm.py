"""SyncBatchNorm's forward and backward as two ops that each run exactly once, since they talk to other processes.

Both call torch's own code. A replay needs only the statistics, which are kept.
"""

from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from gradckpt import torch_private


def _like(result: Tensor, x: Tensor) -> Tensor:
    return result if result.stride() == x.stride() else torch.empty_like(x).copy_(result)


def _statistics_like(x: Tensor) -> Tensor:
    return x.new_empty(x.shape[1], dtype=torch.promote_types(x.dtype, torch.float32))


@torch.library.custom_op("gradckpt::sync_batch_norm", mutates_args=("running_mean", "running_var"))
def sync_batch_norm(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    eps: float,
    momentum: float,
    group: str,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The result, the mean, the inverse standard deviation and each process's count."""
    saved: list[Tensor] = []
    context = SimpleNamespace(save_for_backward=lambda *tensors: saved.extend(tensors))
    processes = torch_private.process_group(group)
    arguments = x, weight, bias, running_mean, running_var, eps, momentum, processes, processes.size()
    result = torch_private.SyncBatchNorm.forward(context, *arguments)
    return _like(result, x), saved[2], saved[3], saved[4]


@sync_batch_norm.register_fake
def _(x: Tensor, *args: Any) -> tuple[Tensor, ...]:
    counts = x.new_empty(torch_private.process_group(args[-1]).size(), 1, dtype=torch.int32)
    return torch.empty_like(x), _statistics_like(x), _statistics_like(x), counts


@torch.library.custom_op("gradckpt::sync_batch_norm_backward", mutates_args=())
def sync_batch_norm_backward(
    grad: Tensor, x: Tensor, weight: Tensor | None, statistics: list[Tensor], wanted: list[bool], group: str
) -> list[Tensor]:
    """Those of the gradients for the input, the weight and the bias that are `wanted`."""
    processes = torch_private.process_group(group)
    context = SimpleNamespace(saved_tensors=(x, weight, *statistics), needs_input_grad=wanted, process_group=processes)
    gradients = torch_private.SyncBatchNorm.backward(context, grad)
    return [
        _like(gradient, like)
        for gradient, like, want in zip(gradients, (x, weight, weight), wanted)
        if want and like is not None
    ]


@sync_batch_norm_backward.register_fake
def _(grad: Tensor, x: Tensor, weight: Any, statistics: list, wanted: list[bool], group: str) -> list[Tensor]:
    return [torch.empty_like(like) for like, want in zip((x, weight, weight), wanted) if want]


class Traceable(torch.autograd.Function):
    """Takes the place of torch's Function during a trace."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, *args: Any) -> Tensor:
        *args, processes, _ = args  # type: ignore[assignment]
        if not any(x.is_contiguous(memory_format=layout) for layout in (torch.channels_last, torch.channels_last_3d)):
            x = x.contiguous()
        ctx.group = processes.group_name
        result, *statistics = sync_batch_norm(x, weight, *args, ctx.group)
        ctx.save_for_backward(x, weight, *statistics)
        return result

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        x, weight, *statistics = ctx.saved_tensors
        wanted = list(ctx.needs_input_grad[:3])
        gradients = iter(sync_batch_norm_backward(grad, x, weight, statistics, wanted, ctx.group))
        return *(next(gradients) if want else None for want in wanted), *[None] * 6
