"""Notices changes made through `.data` between forward and backward, which no version counter shows."""

from collections.abc import Collection, Iterable, Mapping
from functools import partial

import torch
from torch import Tensor

from gradckpt import torch_private
from gradckpt.errors import GradckptError
from gradckpt.runtime import checksum


class Witness:
    """Watches tensors, each under a number, for one call of the model."""

    def __init__(self) -> None:
        self._tensors: dict[int, Tensor] = {}
        self._memory: dict[int, Tensor] = {}
        self._on_host: dict[int, int | None] = {}
        self._on_device: dict[int, Tensor] = {}
        self._device_sums: list[checksum.OnDevice] = []
        self._backward: int | None = None
        self._asked: set[int] = set()  # during that backward

    def watch(self, tensors: Mapping[int, Tensor], values_of: Collection[int]) -> None:
        """Watches all for `.data = ...`, and those at `values_of` for writes in place too."""
        new = {index: tensor for index, tensor in tensors.items() if index not in self._tensors}
        self._tensors |= new
        self._memory |= {index: tensor.data for index, tensor in new.items()}
        summed = {index: self._memory[index] for index in values_of if index in new}
        self._on_host |= {index: checksum.on_host(memory) for index, memory in summed.items() if memory.is_cpu}
        if on_device := {index: memory for index, memory in summed.items() if not memory.is_cpu}:
            self._on_device |= on_device
            self._device_sums.append(checksum.OnDevice(on_device))

    def check(self, indices: Iterable[int], writable: Collection[int] = ()) -> None:
        """Refuses if one of these has changed. For a write in place on CUDA, that comes when this backward ends."""
        backward = torch_private.running_backward()
        is_new = backward is None or backward != self._backward
        if is_new:
            self._backward, self._asked = backward, set()
        for index in indices:
            if self._is_repointed(index):
                raise self._refusal(index)
            if index not in writable and index not in self._asked:
                self._asked.add(index)
                if index in self._on_host and self._on_host[index] != checksum.on_host(self._memory[index]):
                    raise self._refusal(index)
        if is_new and self._on_device:
            # To compare now would leave the device with nothing queued.
            torch_private.after_backward(partial(self._compare, checksum.OnDevice(self._on_device), self._asked))

    def _compare(self, later: checksum.OnDevice, asked: set[int]) -> None:
        now = later.wait()
        for earlier in self._device_sums:
            for index, before in earlier.wait().items():
                if now[index] != before and index in asked:
                    raise self._refusal(index)

    def _is_repointed(self, index: int) -> bool:
        """Whether the tensor has other memory by now, with other values."""
        now, before = self._tensors[index], self._memory[index]
        if now.data_ptr() == before.data_ptr() and now.stride() == before.stride():
            return False
        is_alike = (now.dtype, now.device) == (before.dtype, before.device)
        return not (is_alike and torch.equal(now, before))

    def _refusal(self, index: int) -> GradckptError:
        return GradckptError(
            f"a weight, buffer or input of shape {list(self._memory[index].shape)} was changed through `.data` between "
            "forward and backward, and the compiled backward needs the values that forward saw",
            hint="call backward before the change, or run forward again after it",
        )
