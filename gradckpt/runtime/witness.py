"""Notices changes made through `.data` between forward and backward, which no version counter shows.

`w.data = ...` is always seen. A write into the old memory is seen only if it touches one of a few sampled elements,
as an optimizer's step or an average does: to be sure would take two passes over the weights in every step.
"""

import functools
from collections import defaultdict
from collections.abc import Sequence

import numpy
import torch
from torch import Tensor

from gradckpt.errors import GradckptError

_SAMPLES = 8


@functools.lru_cache(maxsize=4096)
def _sampled(shape: tuple[int, ...], strides: tuple[int, ...]) -> tuple[tuple[int], tuple[int]]:
    """The size and stride of a few elements spread along the longest dimension."""
    size, stride = max(zip(shape, strides), default=(1, 1))
    return (min(size, _SAMPLES),), (stride * max(size // _SAMPLES, 1),)


def _read(samples: list[Tensor], wait: bool) -> numpy.ndarray:
    """As bytes, so that a NaN equals itself, and in memory that is not the plan's to account for."""
    if not samples[0].is_cpu:
        return torch.cat(samples).view(torch.uint8).to("cpu", non_blocking=not wait).numpy()
    found = numpy.empty(sum(sample.nbytes for sample in samples), numpy.uint8)
    torch.cat(samples, out=torch.from_numpy(found).view(samples[0].dtype))
    return found


class Witness:
    def __init__(self, tensors: Sequence[Tensor], writable: Sequence[Tensor] = ()) -> None:
        """Those that are `writable` come last, and are watched for `.data = ...` only."""
        self._tensors = [*tensors, *writable]
        self._memory = [tensor.data for tensor in self._tensors]
        kinds: defaultdict[tuple, dict[int, Tensor]] = defaultdict(dict)
        for index, memory in enumerate(self._memory[: len(tensors)]):
            if memory.numel():
                kinds[memory.dtype, memory.device][index] = memory.as_strided(*_sampled(memory.shape, memory.stride()))
        self._before = [(samples, _read([*samples.values()], wait=False)) for samples in kinds.values()]

    def overwritten(self) -> set[int]:
        """The tensors whose memory of that time has other values by now."""
        found: set[int] = set()
        for samples, before in self._before:
            # Sharding and offloading free a tensor's memory in place, and reading that would crash.
            readable = [
                each if each.untyped_storage().nbytes() else each.new_zeros(each.shape) for each in samples.values()
            ]
            differs = _read(readable, wait=True) != before
            if differs.any():
                owners = numpy.repeat([*samples], [sample.nbytes for sample in samples.values()])
                found.update(owners[differs].tolist())
        return found

    def is_repointed(self, index: int) -> bool:
        """Whether the tensor has other memory by now, with other values."""
        now, before = self._tensors[index], self._memory[index]
        if now.data_ptr() == before.data_ptr() and now.stride() == before.stride():
            return False
        is_alike = (now.dtype, now.device) == (before.dtype, before.device)
        return not (is_alike and torch.equal(now, before))

    def refusal(self, index: int) -> GradckptError:
        tensor = self._memory[index]
        return GradckptError(
            f"a weight, buffer or input of shape {list(tensor.shape)} was changed through `.data` between forward "
            "and backward, and the compiled backward needs the values that forward saw",
            hint="call backward before the change, or run forward again after it",
        )

    def refuse_if_changed(self, *_: object) -> None:
        for index in [*self.overwritten(), *filter(self.is_repointed, range(len(self._tensors)))]:
            raise self.refusal(index)
