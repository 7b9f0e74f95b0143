"""Checksums over every bit of many tensors, with no memory to speak of, and without waiting for the device."""

import functools
from collections import defaultdict
from collections.abc import Mapping

import numpy
import torch
import xxhash
from torch import Tensor

from gradckpt.log import log

_PIECE = 2**22  # bytes at a time, where a tensor must be copied to the host


def _is_freed(tensor: Tensor) -> bool:
    """Sharding and offloading free a tensor's memory in place, and reading that would crash."""
    return not tensor.untyped_storage().nbytes()


@functools.lru_cache(maxsize=4096)
def byte_runs(shape: tuple[int, ...], strides: tuple[int, ...], width: int) -> tuple[tuple[int, int], ...]:
    """The sizes and strides that reach a tensor's bytes and none of its gaps, from the innermost outwards."""
    runs = [(width * all(shape), 1)]
    for stride, size in sorted((stride * width, size) for size, stride in zip(shape, strides) if stride and size > 1):
        inner_size, inner_stride = runs[-1]
        if stride == inner_size * inner_stride:
            runs[-1] = inner_size * size, inner_stride
        else:
            runs.append((size, stride))
    return tuple(runs)


def on_host(tensor: Tensor) -> int | None:
    """The checksum of a tensor on any device, computed by the CPU."""
    if _is_freed(tensor):
        return None
    width = tensor.element_size()
    sizes, strides = zip(*reversed(byte_runs(tensor.shape, tensor.stride(), width)))
    data = torch.empty(0, dtype=torch.uint8, device=tensor.device)
    # Not `view`, which insists on a dense last dimension. `numpy` would forbid resizing the storage from then on.
    data.set_(tensor.untyped_storage(), tensor.storage_offset() * width, sizes, strides)
    digest = xxhash.xxh3_64()
    _feed(digest, data)
    return digest.intdigest()


def _feed(digest: xxhash.xxh3_64, data: Tensor) -> None:
    if data.numel() > _PIECE and not (data.is_cpu and data.dim() == 1):
        for piece in data.chunk(2) if len(data) > 1 else data:
            _feed(digest, piece)
    else:
        digest.update(numpy.ascontiguousarray(numpy.from_dlpack(data.cpu())).data)


class OnDevice:
    """The checksums of CUDA tensors, as they are at this point of the current stream."""

    has_triton = True

    def __init__(self, tensors: Mapping[int, Tensor]) -> None:
        self._known: dict[int, int | None] = {}
        self._coming: list[tuple[list[int], Tensor]] = []
        self._copied = torch.cuda.Event()
        if OnDevice.has_triton:
            try:
                self._start(tensors)
                return
            except torch.OutOfMemoryError:
                raise
            except Exception as error:  # Triton is missing, or finds no C compiler, or does not know this GPU
                log.warning(f"gradckpt: Triton cannot run, so weights are checked on the CPU, which is slow ({error})")
                OnDevice.has_triton = False
        self._known = {key: on_host(tensor) for key, tensor in tensors.items()}

    def _start(self, tensors: Mapping[int, Tensor]) -> None:
        from gradckpt.runtime.checksum_kernel import add_up, describe

        kinds: defaultdict[tuple[int, int], dict[int, list[int]]] = defaultdict(dict)
        for key, tensor in tensors.items():
            if _is_freed(tensor):
                self._known[key] = None
            else:
                word, row = describe(tensor.data_ptr(), byte_runs(tensor.shape, tensor.stride(), tensor.element_size()))
                kinds[word, len(row)][key] = row
        device = next(iter(tensors.values())).device
        with torch.cuda.device(device):
            for (word, _), rows in kinds.items():
                pinned = torch.from_numpy(numpy.array([*rows.values()], numpy.int64)).pin_memory()
                table = pinned.to(device, non_blocking=True)
                add_up(table, word)
                self._coming.append(([*rows], pinned.copy_(table, non_blocking=True)))
            self._copied.record()

    def wait(self) -> dict[int, int | None]:
        """Waits for the checksums, but for nothing that was queued after them."""
        if self._coming:
            self._copied.synchronize()
            self._known |= {key: row[0] for keys, table in self._coming for key, row in zip(keys, table.tolist())}
            self._coming = []
        return self._known
