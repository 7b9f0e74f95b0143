"""The allocator's peak while something runs."""

import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from gradckpt import torch_private


def peak_bytes(run: Callable[[], object], device: torch.device) -> int:
    """The most that `run` has allocated on `device` at any moment. It must set its own grad and autocast modes."""
    if device.type != "cpu":
        before = torch.accelerator.memory_allocated(device)
        torch.accelerator.reset_peak_memory_stats(device)
        run()
        return torch.accelerator.max_memory_allocated(device) - before
    if torch_private.is_profiling():
        # A thread can have only one profiler, and this one's is the user's.
        with ThreadPoolExecutor(1) as pool:
            return pool.submit(peak_bytes, run, device).result()
    with torch_private.cpu_allocations() as changes:
        run()
    return max(itertools.accumulate(changes, initial=0))


def capacity_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return psutil.virtual_memory().total


def allocated_bytes(nbytes: int, device: torch.device) -> int:
    """What the allocator charges, at most, for a request of `nbytes`."""
    if device.type != "cuda":
        return nbytes
    # CUDA blocks come in multiples of 512 bytes, and a large one is not split for a remainder of 1 MiB or less.
    return -(-nbytes // 512) * 512 + (2**20 if nbytes > 2**20 else 0)
