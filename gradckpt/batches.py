"""The same inputs at another batch size, and the search for the largest size that has room."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from gradckpt.errors import GradckptError
from gradckpt.nested import Flattened
from gradckpt.spec import Spec

TOLERANCE = 1.03
_AIM = 0.99  # a guess that is just too large costs another trial
_FAR_ENOUGH = 0.8  # the slope between closer sizes would mostly show the planner's luck


def batch_size(call: Flattened) -> int:
    return next((len(tensor) for tensor in call.tensors if tensor.dim()), 0)


class Batches:
    """The batch is the first dimension of the first input, and of every other input where that is as long."""

    def __init__(self, args: Sequence, kwargs: dict[str, Any] | None) -> None:
        self.call = Flattened((tuple(args), kwargs or {}))
        self.example_size = batch_size(self.call)
        if not self.example_size:
            raise GradckptError("the inputs have no batch to enlarge", hint="give an input with the batch first")
        batched = list(filter(self._is_batched, self.call.tensors))
        self.sample_bytes = sum(tensor[0].nbytes for tensor in batched)
        self.other_bytes = sum(tensor.nbytes for tensor in self.call.tensors if not self._is_batched(tensor))

    def _is_batched(self, tensor: torch.Tensor) -> bool:
        return tensor.shape[:1] == (self.example_size,)

    def of_size(self, size: int) -> tuple[tuple, dict[str, Any]]:
        return self.call.rebuild(_resized(t, size) if self._is_batched(t) else t for t in self.call.tensors)


def _resized(tensor: torch.Tensor, size: int) -> torch.Tensor:
    """Repeats the example's samples, which are known to be valid, in the example's layout."""
    layout = [0, *(dim for dim in Spec.of(tensor).order if dim)]
    resized = torch.empty_permuted((size, *tensor.shape[1:]), layout, dtype=tensor.dtype, device=tensor.device)
    for part in resized.split(len(tensor)):
        part.copy_(tensor.detach()[: len(part)])
    return resized.requires_grad_(tensor.requires_grad)


def largest_batch(
    need: Callable[[int], float], room: float, known: Mapping[int, float], ceiling: Callable[[], int]
) -> int:
    """The largest size up to `ceiling()` whose `need` is within `room`, to 3%, or 0 if there is none.

    Asking for a need means planning at that size, so it asks little: memory is nearly linear in the batch, and
    convex, since the step's peak is the highest of many lines. `known` holds at least one need to start from.
    """
    needs, misses = dict(known), 0
    while True:
        low = max((size for size, nbytes in needs.items() if nbytes <= room), default=0)
        high = min([ceiling() + 1, *(size for size, nbytes in needs.items() if nbytes > room and size > low)])
        bound = _upper_bound(needs, low, room)
        if min(high - 1, int(bound or high)) <= low * TOLERANCE:
            return low
        if bound and bound < high:
            guess = _AIM * bound
        elif high in needs:
            # Between the two, in steps that a curve or a plateau cannot make tiny.
            share = (room - needs.get(low, 0)) / (needs[high] - needs.get(low, 0))
            guess = min(low + (high - low) * (max(share, 0.25) if misses < 2 else 0.5), high / TOLERANCE + 1)
        else:
            guess = bound or max(low * room / max(needs.get(low, 0), 1), 2 * low)
        size = min(max(int(guess), low + 1), high - 1)
        needs[size] = need(size)
        misses = misses + 1 if needs[size] > room else 0


def _upper_bound(needs: Mapping[int, float], low: int, room: float) -> float | None:
    """Where the line through `low` and a smaller size reaches `room`. A convex need gets there no later."""
    smaller = max((size for size in needs if size <= _FAR_ENOUGH * low), default=None)
    if smaller is None or needs[smaller] >= needs[low]:
        return None
    return low + (room - needs[low]) * (low - smaller) / (needs[low] - needs[smaller])
