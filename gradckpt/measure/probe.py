"""Runs one op at its real size, on made-up data, to learn what fake tensors cannot tell.

That is its workspace, the layout of its results (torch's shape functions often disagree with its kernels), and
whether it gives the same bits as another way of computing the same thing.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch.fx.node import map_aggregate

from gradckpt import torch_private
from gradckpt.errors import GradckptError
from gradckpt.measure.cache import cache_for
from gradckpt.measure.memory import allocated_bytes, capacity_bytes, peak_bytes
from gradckpt.spec import Spec
from gradckpt.units import format_bytes

# Drawing random numbers is slow, so a block of this prime length is repeated.
_BLOCK = 65_521


@dataclass(frozen=True)
class Measurement:
    workspace: int = 0
    results: list[Spec | None] | None = None  # None where the op could not be run
    agrees: bool = True


def leaves(value: Any) -> list[Any]:
    return list(value) if isinstance(value, list | tuple) else [value]


def op_bytes(arguments: tuple[Sequence, dict], results: Sequence[Spec | None]) -> int:
    """What an op reads and writes, lists of tensors and keyword arguments included."""
    sizes: list[int] = []
    map_aggregate((arguments, results), lambda leaf: sizes.append(leaf.nbytes if isinstance(leaf, Spec) else 0))
    return sum(sizes)


@contextmanager
def untouched_rng(device: torch.device) -> Iterator[None]:
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        yield


def made_up(spec: Spec, seed: int, low: float = -1.0) -> torch.Tensor:
    """Repeatable data: floats from `low` to 1, any booleans and bytes, and zeros for what may be an index."""
    tensor = spec.empty()
    flat = tensor.as_strided([spec.span], [1])
    # In float64, sums of float32's products are exact in any order, so every tiling would seem to give the same bits.
    dtype = torch.float64 if spec.dtype in (torch.float64, torch.complex128) else torch.float32
    generator = torch.Generator().manual_seed(seed)
    block = torch.rand(min(_BLOCK, spec.span + 1), generator=generator, dtype=dtype, device="cpu")
    if spec.dtype.is_floating_point or spec.dtype.is_complex:
        block.mul_(1 - low).add_(low)  # in place: as a loss gradient it must fit the reserve
    else:
        block = block * {torch.bool: 2, torch.uint8: 256}.get(spec.dtype, 0) // 1
    block = block.to(spec.device, spec.dtype)
    whole = len(flat) - len(flat) % len(block)
    flat[:whole].view(-1, len(block)).copy_(block)
    flat[whole:].copy_(block[: len(flat) - whole])
    return tensor


def same_bits(left: torch.Tensor, right: torch.Tensor) -> bool:
    """Equal values, where NaN equals NaN."""
    if (left.shape, left.dtype) != (right.shape, right.dtype):
        return False
    return torch.equal(left, right) or bool(((left == right) | (left.isnan() & right.isnan())).all())


class Prober:
    """Measures on `device`, or recalls an earlier measurement."""

    gave_up = False  # and runs nothing

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.cache = cache_for(device)

    def measure(
        self,
        name: str,
        run: Callable,
        arguments: tuple[Sequence, dict],
        expected: Sequence[Spec | None],
        check: Callable[[Callable[[], Any], Any], bool] | None = None,
    ) -> Measurement:
        """Measures `run`, called with a tensor for each Spec in `arguments`.

        `name` must identify what `run` does. `check` is given a maker of fresh arguments, and the result.
        """
        # Of a float argument (a momentum, a dropout rate), only whether it is zero can choose another kernel.
        shapes = map_aggregate(arguments, lambda leaf: "float" if isinstance(leaf, float) and leaf else leaf)
        key = repr((name, shapes, expected)).replace(repr(self.device), "device")
        entry = self.cache.get(key)
        if entry is None:
            try:
                # The CPU's allocator does not refuse: the system kills the process.
                if self.device.type == "cpu" and op_bytes(arguments, expected) > capacity_bytes(self.device) / 2:
                    raise torch.OutOfMemoryError
                with torch_private.without_dispatch_modes(), untouched_rng(self.device):
                    entry = self._run(run, arguments, expected, check)
            except torch.OutOfMemoryError as error:
                raise self._too_large(name, op_bytes(arguments, expected)) from error
            if entry[1] is not None:  # a failure may not come again
                self.cache.put(key, entry)
        workspace, layouts, agrees = entry
        if layouts is None:
            return Measurement(workspace, None, agrees)
        return Measurement(workspace, [layout and self._spec(*layout) for layout in layouts], agrees)

    def _spec(self, shape: list[int], stride: list[int], dtype: str, on_cpu: bool) -> Spec:
        return Spec(tuple(shape), tuple(stride), getattr(torch, dtype), torch.device("cpu") if on_cpu else self.device)

    def _too_large(self, name: str, needed: int) -> GradckptError:
        share = "half" if self.device.type == "cpu" else "is free"
        return GradckptError(
            f"one op, {name.splitlines()[0]}, holds {format_bytes(needed)} and its workspace at once, "
            f"more than {share} of the {format_bytes(capacity_bytes(self.device))} that {self.device} has",
            hint="use a smaller batch or input size",
        )

    def _run(self, run: Callable, arguments: Any, expected: Sequence[Spec | None], check: Callable | None) -> list:
        # Some ops insist on probabilities.
        for low in (-1.0, 0.0):
            try:
                return self._run_with(low, run, arguments, expected, check)
            except torch.OutOfMemoryError:
                raise
            except (RuntimeError, ValueError, IndexError):
                if check is not None:
                    break
        return [0, None, False]

    def _run_with(self, low: float, run: Callable, arguments: Any, expected: Sequence, check: Callable | None) -> list:
        def fresh() -> Any:
            seeds = iter(range(1_000_000))
            # A failed assertion in a CUDA kernel cannot be caught, so plain ops get probabilities there.
            least = 0.0 if self.device.type != "cpu" and check is None else low
            return map_aggregate(arguments, lambda a: made_up(a, next(seeds), least) if isinstance(a, Spec) else a)

        def call(args: Sequence, kwargs: dict) -> None:
            # Some kernels do less with gradients off. No argument needs one, so no history is recorded.
            with torch.enable_grad(), torch_private.without_autocast():
                results[:] = leaves(run(*args, **kwargs))

        results: list[Any] = []
        if self.device.type != "cpu":
            call(*fresh())  # autotuning and library handles allocate only the first time
            results.clear()
        args, kwargs = fresh()
        peak = peak_bytes(partial(call, args, kwargs), self.device)
        given = {torch_private.storage_id(arg) for arg in [*args, *kwargs.values()] if isinstance(arg, torch.Tensor)}
        tensors = [result if isinstance(result, torch.Tensor) else None for result in results]
        made = [tensor for tensor in tensors if tensor is not None and torch_private.storage_id(tensor) not in given]
        workspace = peak - sum(allocated_bytes(Spec.of(tensor).nbytes, self.device) for tensor in made)
        layouts = [
            None if t is None else [t.shape, t.stride(), str(t.dtype).removeprefix("torch."), t.is_cpu] for t in tensors
        ]
        del args, kwargs
        with torch.no_grad(), torch_private.without_autocast():
            agrees = check is None or check(fresh, results)
        return [max(workspace, 0), layouts if len(layouts) == len(expected) else None, agrees]


class Estimator(Prober):
    """Runs nothing: layouts are torch's predictions and workspaces are zero. For sizes that cannot be run."""

    gave_up = True

    def __init__(self, device: torch.device) -> None:
        self.device = device

    def measure(self, *args: Any, **kwargs: Any) -> Measurement:
        return Measurement()
