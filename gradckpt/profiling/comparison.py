"""Runs methods side by side. Whatever goes wrong with one of them ends up in its row."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

from gradckpt.errors import GradckptError
from gradckpt.log import log
from gradckpt.measure.room import free_bytes, is_out_of_memory
from gradckpt.profiling.bench import Bench
from gradckpt.profiling.breakdown import Breakdown, break_down
from gradckpt.profiling.methods import Method
from gradckpt.profiling.results import FAILED, MEASURED, TOO_LARGE, Run
from gradckpt.profiling.subject import Subject
from gradckpt.profiling.text import printable, size_or_dash
from gradckpt.profiling.timing import Estimate, interleave
from gradckpt.units import format_bytes


class Comparison:
    def __init__(self, subject: Subject, bench: Bench, limit: int | None) -> None:
        self.subject, self.bench, self.limit = subject, bench, limit
        self.runs: dict[str, Run] = {}
        self.breakdowns: dict[str, Breakdown] = {}
        self.inapplicable: list[str] = []
        self._methods: dict[str, Method] = {}

    def add(self, name: str, prepare: Callable[[], Method | None]) -> None:
        """Predicts the method and, if it has room, measures its memory."""
        run = Run(name)
        with self._contained(run):
            if (method := prepare()) is None:
                self.inapplicable.append(name)
                return
            self._predict(run, method)
            if reason := self._why_not_to_run(method):
                run.status, run.note = TOO_LARGE, reason
            else:
                log.info(printable(f"Running   {name}" + ", which compiles kernels first" * method.compiles))
                peaks = self.bench.peaks(method)
                run.peak_bytes, run.reserved_bytes = peaks.allocated, peaks.reserved
                self._methods[name] = method
        self.runs[name] = run
        if run.status == MEASURED:
            log.info(printable(f"Measured  {name}: {size_or_dash(run.peak_bytes)}"))
        else:
            log.info(printable(f"Skipped   {name}: {run.status}; {run.note}"))

    def _predict(self, run: Run, method: Method) -> None:
        run.note, run.predicted_time_ratio = method.note, method.time_ratio
        if method.plan:
            eager_work = self.subject.eager_plan.work
            run.predicted_peak_bytes = method.plan.peak
            run.replayed_work = method.plan.work / eager_work - 1 if eager_work else 0.0
            self.breakdowns[run.method] = break_down(method.plan, with_segments=run.is_ours)

    def _why_not_to_run(self, method: Method) -> str:
        device = self.subject.device
        free = max(free_bytes(device) - self.bench.unallocated_bytes, 0)
        is_limited = self.limit is not None and self.limit < free
        room = self.limit if self.limit is not None and is_limited else free
        available = f"the limit is {format_bytes(room)}" if is_limited else f"{format_bytes(room)} is free"
        if method.plan and method.plan.peak > room:
            return f"not run, as it is predicted to take {format_bytes(method.plan.peak)}, and {available}"
        if self.subject.prober.gave_up:
            return "not run, as its prediction is incomplete"
        eager_peak = self.subject.eager_plan.peak
        # Only CUDA's allocator can be relied on to refuse.
        if not method.plan and eager_peak > room and (is_limited or device.type != "cuda"):
            return f"not run, as it may take as much as eager's {format_bytes(eager_peak)}, and {available}"
        return ""

    def time(self, rounds: int | None) -> dict[str, list[float]]:
        samples = interleave({name: partial(self._seconds, name) for name in self._methods}, rounds)
        for name, seconds in samples.items():
            run, step = self.runs[name], Estimate.of(seconds)
            run.round_seconds, run.step_seconds, run.step_seconds_spread = seconds, step.median, step.spread
            if "eager" in samples:
                ratio = Estimate.of_ratio(seconds, samples["eager"])
                run.time_ratio, run.time_ratio_spread = ratio.median, None if name == "eager" else ratio.spread
        return samples

    def _seconds(self, name: str) -> float | None:
        with self._contained(self.runs[name]):
            return self.bench.seconds(self._methods[name])
        return None

    @contextmanager
    def _contained(self, run: Run) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            if is_out_of_memory(error):
                run.status, run.note = TOO_LARGE, "it ran out of memory"
            else:
                text = error.cause if isinstance(error, GradckptError) else f"{type(error).__name__}: {error}"
                run.status, run.note = FAILED, text.strip().split("\n")[0]
            run.peak_bytes = run.reserved_bytes = None
            log.debug(f"{printable(run.method)} raised", exc_info=True)
