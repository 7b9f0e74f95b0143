"""Runs a program and the original on the same step, and names the first tensor that differs."""

import contextlib
import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradckpt import torch_private
from gradckpt.errors import GradckptError, origin_of
from gradckpt.measure.probe import leaves, same_bits
from gradckpt.measure.room import free_bytes
from gradckpt.runtime.kernel import intercepting_fused_kernels
from gradckpt.spec import Spec
from gradckpt.trace import Trace
from gradckpt.verify.alone import without_other_processes
from gradckpt.verify.attention import TracedMasks
from gradckpt.verify.fused import KernelChecker, SplitBatchNorms
from gradckpt.verify.rehearsal import Outcome, Rehearsal

# The original may keep this share of what it saves at a time, so it runs forward about five more times.
# It may keep more where the plan itself needs more.
_WINDOW_SHARE = 8
_SMALLEST_WINDOW = 2**22
_WORKING_TENSORS = 6  # of the largest size
_NOISE_MARGIN, _MOST_NOISE, _MOST_REPEATS = 8, 0.01, 4
_HINT = "compile the model again; if this text is fresh from the compiler, compile the model's blocks one by one"
_FUSED_HINT = 'use kernels="aten", which needs neither Inductor nor a C++ compiler'


@dataclass(frozen=True)
class Verdict:
    peak: int  # measured
    kernels: int = 0
    noise: float = 0.0  # how far the original is from itself, where its kernels are not deterministic
    with_traced_masks: bool = False
    batch: int = 0  # at which the two were compared, if there was no room at full size

    def __str__(self) -> str:
        match = f"match within the original's own noise ({self.noise:.0e})" if self.noise else "match bit for bit"
        kernels = f"{self.kernels} fused kernels match their aten ops; run as those, " * bool(self.kernels)
        masks = ", once the original keeps the attention masks that it has when traced" * self.with_traced_masks
        size = f"with no room at full size, at a batch of {self.batch}: " * bool(self.batch)
        return f"{size}{kernels}outputs, gradients, buffers and the random stream {match}{masks}"


def verify_program(trace: Trace, program: Any, fused: bool, peak: int, eager_peak: int) -> Verdict:
    """The peaks are the predicted ones."""
    window = max(eager_peak // _WINDOW_SHARE, peak - 2 * eager_peak // _WINDOW_SHARE, _SMALLEST_WINDOW)
    window = min(window, max(free_bytes(trace.device) - working_bytes(trace), peak // 2))
    with _rehearsing(trace) as rehearsal:
        checker, masks = KernelChecker(), TracedMasks(trace.graph)

        def original(mode: Callable[[], Any]) -> Outcome:
            with mode(), masks.added():
                return rehearsal.run_original(window)

        def unfused(measure: bool = False) -> tuple[Outcome, int]:
            with intercepting_fused_kernels(checker):
                return rehearsal.run_program(program, measure)

        with _blaming("the model", "check that the model runs on these inputs"):
            expected = original(SplitBatchNorms if fused else contextlib.nullcontext)
        with _blaming("the generated code", _FUSED_HINT if fused else _HINT):
            # On CUDA the first run of a kernel takes memory for autotuning, which no later step needs.
            runs_twice = fused or trace.device.type != "cpu"
            got, measured = unfused(measure=not runs_twice)
            measured = rehearsal.run_program(program, measure=True)[1] if runs_twice else measured
        noise = 0.0
        if _differing(got, expected):
            # A dispatch mode makes torch take the formulas that it takes when traced.
            again = partial(original, SplitBatchNorms if fused else _Unchanged)
            noise = _judge(got, expected, again, lambda: unfused()[0], trace)
        return Verdict(measured, len(checker.checked), noise, masks.were_added)


def working_bytes(trace: Trace) -> int:
    """What comparing takes besides the plan's own peak, or the original's window."""
    specs = (spec for node in trace.graph.nodes for spec in leaves(node.meta.get("val")) if spec)
    gradients = sum(owner.meta["val"].nbytes for owner, _ in trace.graph.output_node().args[1])
    return _WORKING_TENSORS * max(spec.nbytes for spec in specs) + 2 * gradients


def measure_program(trace: Trace, program: Any) -> int:
    """Its step memory, with nothing compared."""
    with _rehearsing(trace) as rehearsal, _blaming("the generated code", _HINT):
        if trace.device.type != "cpu":
            rehearsal.run_program(program, measure=False)  # for autotuning
        return rehearsal.run_program(program, measure=True)[1]


@contextlib.contextmanager
def _rehearsing(trace: Trace) -> Iterator[Rehearsal]:
    with torch_private.isolated(), without_other_processes(trace), torch.no_grad():
        yield Rehearsal(trace)


class _Unchanged(torch_private.TorchDispatchMode):
    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        return op(*args, **(kwargs or {}))


def _judge(
    got: Outcome, expected: Outcome, original: Callable[[], Outcome], program: Callable[[], Outcome], trace: Trace
) -> float:
    """Allows each tensor as much as the original differs from itself, and returns the typical such noise."""
    distances = _distances(got, expected)
    rounded = [name for name, t in expected.items() if t is not None and (t.is_floating_point() or t.is_complex())]
    own: dict[str, float] = {}
    floor = 0.0
    for _ in range(1 if trace.device.type == "cpu" else _MOST_REPEATS):
        own |= {name: max(distance, own.get(name, 0.0)) for name, distance in _distances(original(), expected).items()}
        # Sums taken in any order and then rounded to 16 bits differ only now and then, so a repeat may show nothing.
        if trace.device.type != "cpu" and not floor and (own or _differing(program(), got)):
            floor = _coarsest_rounding(trace)
        typical = min(statistics.median_low(own.values() or [0.0]), _MOST_NOISE)
        # A gradient that is zero but for rounding, such as a bias's before a norm, is all noise.
        least = dict.fromkeys(rounded, max(_NOISE_MARGIN * typical, floor))
        allowed = {name: max(_NOISE_MARGIN * own.get(name, 0.0), least.get(name, 0.0)) for name in distances}
        wrong = [n for n, d in distances.items() if not (allowed[n] and d <= allowed[n] and math.isfinite(d))]
        if not wrong:
            return typical or statistics.median_low(distances.values())
    detail = _describe(got.get(wrong[0]), expected.get(wrong[0]))
    raise GradckptError(f"{wrong[0]} differs from the original's", detail=detail, hint=_HINT)


def _coarsest_rounding(trace: Trace) -> float:
    dtypes = {spec.dtype for node in trace.graph.nodes if isinstance(spec := node.meta.get("val"), Spec)}
    return min(max(torch.finfo(dtype).eps for dtype in dtypes if dtype.is_floating_point), _MOST_NOISE)


@contextlib.contextmanager
def _blaming(culprit: str, hint: str) -> Iterator[None]:
    try:
        yield
    except GradckptError:
        raise
    except torch.OutOfMemoryError as error:
        raise GradckptError(
            f"{culprit} ran out of memory in verification", hint="compile for a smaller batch"
        ) from error
    except Exception as error:
        cause = f"{culprit} raised {type(error).__name__}: {error}"
        raise GradckptError(cause, origin=origin_of(error), hint=hint) from error


def _differing(got: Outcome, expected: Outcome) -> list[str]:
    def same(ours: Tensor | None, theirs: Tensor | None) -> bool:
        return ours is theirs if ours is None or theirs is None else same_bits(ours, theirs)

    return [name for name in expected | got if not same(got.get(name), expected.get(name))]


def _distances(got: Outcome, expected: Outcome) -> dict[str, float]:
    return {name: _distance(got.get(name), expected.get(name)) for name in _differing(got, expected)}


def _distance(got: Tensor | None, expected: Tensor | None) -> float:
    if got is None or expected is None or (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return float("inf")
    difference = torch.linalg.vector_norm((got.double() - expected.double()).nan_to_num())
    return float(difference / torch.linalg.vector_norm(expected.double().nan_to_num()).clamp(min=1e-300))


def _describe(got: Tensor | None, expected: Tensor | None) -> str:
    if got is None or expected is None:
        return f"Only the {'original' if got is None else 'generated code'} has one."
    if (got.shape, got.dtype) != (expected.shape, expected.dtype):
        return f"It is {got.dtype}{list(got.shape)}, and the original's is {expected.dtype}{list(expected.shape)}."
    largest = float((got.double() - expected.double()).abs().max())
    return f"The largest difference is {largest:.3g}, in values of up to {float(expected.double().abs().max()):.3g}."
