"""How much memory may be used. The CPU's allocator does not refuse: the system kills a process, so we ask first."""

import contextlib
import gc
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil
import torch

from gradckpt.errors import GradckptError
from gradckpt.measure.probe import Measurement, Prober, op_bytes
from gradckpt.spec import Spec

# The rest is for malloc's overhead, the libraries' own buffers and other processes.
_USABLE_SHARE = 0.8
# Measuring an op holds its arguments and results, a workspace, and at times a second run to compare with.
# CUDA's allocator refuses what is too much, so there it is safe to try.
_COPIES_TO_MEASURE = {"cpu": 3, "cuda": 1}
# cuDNN passes over each algorithm whose workspace does not fit, and then reports only that it has none left.
_NO_ROOM = ("DefaultCPUAllocator", "_ALLOC_FAILED", "unable to find an engine", "find a valid cuDNN algorithm")
# For each version of Linux's control groups: the folder, the limit, the usage, and the part of that which is cache.
_CGROUP_FILES = [
    ("", "memory.max", "memory.current", "inactive_file"),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
]


def free_bytes(device: torch.device) -> int:
    """What new tensors on `device` may safely take now."""
    if device.type == "cuda":
        cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
        free, total = torch.cuda.mem_get_info(device)
        allowed = int(total * torch.cuda.get_per_process_memory_fraction(device))
        return min(free + cached, allowed - torch.cuda.memory_allocated(device))
    return int(_USABLE_SHARE * min([psutil.virtual_memory().available, *free_in_cgroups()]))


def free_in_cgroups(root: Path = Path("/sys/fs/cgroup"), memberships: Path = Path("/proc/self/cgroup")) -> list[int]:
    """What is left under each limit that a container or a job scheduler has set, which psutil does not see."""
    groups = {Path("/")}
    with contextlib.suppress(OSError):
        groups |= {Path(line.split(":", 2)[-1]) for line in memberships.read_text().splitlines()}
    left = []
    for group in {each for own in groups for each in (own, *own.parents)}:
        for controller, limit, usage, cache in _CGROUP_FILES:
            folder = root.joinpath(controller, *group.parts[1:])
            with contextlib.suppress(OSError, ValueError):  # no such group, or a limit of "max"
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
                used = int((folder / usage).read_text()) - int(statistics.get(cache, 0))
                left.append(max(int((folder / limit).read_text()) - used, 0))
    return left


def is_out_of_memory(error: BaseException | None) -> bool:
    while error:
        if isinstance(error, torch.OutOfMemoryError | MemoryError) or any(text in str(error) for text in _NO_ROOM):
            return True
        error = error.__cause__
    return False


def release_cached(device: torch.device) -> None:
    """On CUDA, a small tensor that stays would otherwise be cut from a large cached block, and pin it."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.empty_cache()


@contextlib.contextmanager
def allocator_limit(device: torch.device, nbytes: int) -> Iterator[None]:
    """Lets CUDA's allocator reserve only `nbytes` more, so that it behaves as on a device with that much left."""
    if device.type != "cuda":
        yield
        return
    release_cached(device)
    before = torch.cuda.get_per_process_memory_fraction(device)
    share = (torch.cuda.memory_allocated(device) + nbytes) / torch.cuda.mem_get_info(device)[1]
    torch.cuda.set_per_process_memory_fraction(min(share, before), device)
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(before, device)


class CarefulProber(Prober):
    """Stops measuring at the first op that is too large to run here. Its plans can then be read, but not run."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self.allowance = free_bytes(device) // _COPIES_TO_MEASURE[device.type]
        self.largest = 0  # the bytes that one op reads and writes
        self.gave_up = False

    def measure(
        self,
        name: str,
        run: Callable,
        arguments: tuple[Sequence, dict],
        expected: Sequence[Spec | None],
        check: Callable[[Callable[[], Any], Any], bool] | None = None,
    ) -> Measurement:
        self.largest = max(self.largest, op_bytes(arguments, expected))
        self.gave_up |= self.largest > self.allowance
        if not self.gave_up:
            try:
                return super().measure(name, run, arguments, expected, check)
            except GradckptError:  # that it ran out of memory
                self.gave_up = True
        return Measurement()
