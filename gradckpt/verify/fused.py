"""Verifies fused kernels in two exact halves, since no tolerance on a whole step can tell rounding from a fault.

Each kernel is compared with its own aten ops, on the step's real data. And the step, with every kernel run as its
aten ops, must match the original bit for bit, once the original's batch norms are split as ours are.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradckpt import ops
from gradckpt.errors import GradckptError
from gradckpt.measure.probe import made_up
from gradckpt.ops import aten
from gradckpt.rewrite.batch_norm import as_native_backward, can_split
from gradckpt.runtime.kernel import Kernel, Places
from gradckpt.runtime.primitives import batch_norm_apply, batch_norm_statistics
from gradckpt.spec import Spec
from gradckpt.torch_private import TorchDispatchMode

# Where rounding lands on a tie or a threshold, an index or a mask bit differs outright.
_FLIPPED_INTEGERS, _FLIPPED_FLOATS = 0.01, 0.001
_SLICES = 16


def is_close(got: Tensor, expected: Tensor, roundoff: float, noise: float = 0.0) -> bool:
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return False
    if not expected.numel():
        return True
    wrong = 0
    for ours, theirs in zip(*(t.chunk(_SLICES) if t.dim() > 1 else [t] for t in (got, expected))):
        if theirs.is_floating_point():
            ours, theirs = ours.double(), theirs.double()
            if not torch.equal(ours.isnan(), theirs.isnan()):
                return False
            allowed = roundoff * float(theirs.nan_to_num(0, 0, 0).square().mean().sqrt()) + noise / roundoff
            wrong += int((~torch.isclose(ours, theirs, roundoff, allowed, equal_nan=True)).sum())
        else:
            wrong += int((ours != theirs).sum())
    return wrong <= (_FLIPPED_FLOATS if expected.is_floating_point() else _FLIPPED_INTEGERS) * expected.numel()


def _noises(kernel: Kernel, args: Sequence[Tensor], expected: Sequence[Tensor]) -> list[float]:
    """How far each result moves when the arguments are rounded the other way. A sum that cancels is nothing else."""

    def nudged(seed: int, arg: Tensor) -> Tensor:
        if not arg.is_floating_point():
            return arg
        return arg * (1 + torch.finfo(arg.dtype).eps * made_up(Spec.of(arg), seed).sign())

    moved = kernel.plain(list(itertools.starmap(nudged, enumerate(args))), ())
    # The median, since a few values jump where a mask flips.
    return [
        float((a - b).abs().nanmedian().nan_to_num(0, 0)) if a.is_floating_point() else 0
        for a, b in zip(moved, expected)
    ]


def _roundoff(tensors: Sequence[Tensor]) -> float:
    """Generous enough for long sums: 18% for bfloat16, 0.07% for float32."""
    return 2 * max((torch.finfo(t.dtype).eps for t in tensors if t.is_floating_point()), default=0.0) ** 0.5


class KernelChecker:
    """Runs each kernel as its aten ops without tiles, and the first time that it meets a shape, fused as well."""

    def __init__(self) -> None:
        self.checked: set[tuple] = set()

    def __call__(self, kernel: Kernel, args: Sequence[Tensor], places: Places) -> list[Tensor]:
        key = kernel, places, *map(Spec.of, args)
        if key in self.checked:
            return kernel.plain(args, places)
        self.checked.add(key)
        # Running statistics are small, and are changed in place.
        vectors = [place for place, arg in enumerate(args) if arg.stride() == (1,) and place not in places]
        copies = [arg.clone() if place in (*places, *vectors) else arg for place, arg in enumerate(args)]
        got = kernel.compiled(copies, places)
        expected = kernel.plain(args, ())
        roundoff = _roundoff([*args, *expected])

        def results_match(noises: Iterable[float]) -> bool:
            return all(map(is_close, got, expected, itertools.repeat(roundoff), noises))

        matches = results_match(itertools.repeat(0.0)) or results_match(_noises(kernel, args, expected))
        if not (matches and all(is_close(copies[place], args[place], roundoff) for place in vectors)):
            raise GradckptError(
                f"the fused {kernel.body.__name__} differs from its aten ops by more than rounding",
                hint='compile with kernels="aten" (--kernels aten)',
            )
        return [*(args[place].copy_(result) for place, result in zip(places, expected)), *expected[len(places) :]]


class SplitBatchNorms(TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        if op is aten.cudnn_batch_norm_backward.default:
            return aten.native_batch_norm_backward(*as_native_backward(*args))
        if op not in ops.BATCH_NORMS or not args[5] or not can_split(args[0], args[1]):
            return op(*args, **(kwargs or {}))
        x, weight, bias, running_mean, running_var, _, momentum, eps = args
        theirs = op(x, weight, bias, None, None, True, momentum, eps)
        statistics = batch_norm_statistics(x, running_mean, running_var, momentum, eps)
        ours = batch_norm_apply(x, weight, bias, *statistics), *statistics
        if not is_close(ours[0], theirs[0], _roundoff([x])):
            raise GradckptError(
                "a split batch norm differs from torch's by more than rounding", hint="use aten kernels"
            )
        return *ours, *theirs[3:]
