"""`gradckpt fit`: the largest batch that trains in a given memory, eager and compiled."""

import gc
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from gradckpt.batches import TOLERANCE, Batches, largest_batch
from gradckpt.errors import GradckptError, pointing_at
from gradckpt.log import log
from gradckpt.measure.memory import capacity_bytes
from gradckpt.measure.room import allocator_limit, free_bytes, is_out_of_memory, release_cached
from gradckpt.options import Options
from gradckpt.profiling import methods
from gradckpt.profiling.bench import Bench
from gradckpt.profiling.fit_results import Answer, Fit
from gradckpt.profiling.footprint import Footprint
from gradckpt.profiling.methods import Method
from gradckpt.profiling.subject import Subject
from gradckpt.profiling.timing import interleave
from gradckpt.units import format_bytes

_FIRST_BATCH = 2  # the least that batch norm trains on
# By the time model, so that the answer does not follow the machine's load.
_QUICK_STEP_SECONDS, _SLOW_STEP_SECONDS = 5, 60
_MOST_RUNS = 6
_BACK_OFF = 1.05


def fit(
    model: torch.nn.Module,
    args: Sequence,
    kwargs: dict[str, Any] | None,
    options: Options,
    *,
    memory: int | None = None,
    optimizer: str = "adam",
    run: bool | None = None,
    rounds: int | None = None,
) -> Fit:
    """Each answer is run, unless `run` is False, the machine has no room, or `run` is None and a step is slow."""
    batches = Batches(args, kwargs)
    device = next(model.parameters(), batches.call.tensors[0]).device
    footprint = Footprint.of(model, optimizer, device)
    memory = capacity_bytes(device) if memory is None else memory
    if (least := footprint.resident + footprint.optimizer_scratch) >= memory:
        raise GradckptError(
            f"weights, gradients and the optimizer alone take {format_bytes(least)}, more than {format_bytes(memory)}",
            hint="recomputation cannot shrink those: freeze or shard parameters, or use a leaner optimizer",
        )

    def subject_at(size: int) -> Subject:
        return Subject(model, *batches.of_size(size), options)

    name = methods.name_for(options)
    ways: dict[str, Callable] = {"eager": methods.eager, name: partial(methods.compiled, name=name, options=options)}
    answers = []
    with pointing_at(model):
        for label, prepare in ways.items():
            answers.append(_Fitter(label, subject_at, prepare, batches, footprint, memory).answer(run, rounds))
            release_cached(device)
    return Fit(type(model).__name__, device, memory, optimizer, footprint, answers)


@dataclass(frozen=True)
class _Prediction:
    step_bytes: float
    seconds: float
    # The largest batches that this machine has room to plan and to run, judging by this one.
    ceiling_to_plan: int
    ceiling_to_run: int


_IMPOSSIBLE = _Prediction(math.inf, 0, 0, 0)


@dataclass
class _Fitter:
    name: str
    subject_at: Callable[[int], Subject]
    prepare: Callable[[Subject], Method]
    batches: Batches
    footprint: Footprint
    memory: int

    def __post_init__(self) -> None:
        self.room = self.memory - self.footprint.resident - self.batches.other_bytes
        self.most_samples = (self.room - self.footprint.optimizer_scratch) // max(self.batches.sample_bytes, 1)
        self.predictions: dict[int, _Prediction] = {}
        self.correction = 1.0  # measured over predicted
        self._latest: dict[int, tuple[Subject, Method]] = {}

    def answer(self, run: bool | None, rounds: int | None) -> Answer:
        self._need(_FIRST_BATCH)
        if self.predictions[_FIRST_BATCH] is _IMPOSSIBLE:
            raise GradckptError("one op is too large to try on this machine", hint="use a smaller input size")
        size = self._search(_QUICK_STEP_SECONDS)
        if not size:
            smallest = min(size for size, known in self.predictions.items() if known is not _IMPOSSIBLE)
            answer = self._answer_at(smallest, self.predictions[smallest].step_bytes)
            note = f"a batch of {smallest} is predicted to need {format_bytes(answer.total_bytes)}"
            return Answer(self.name, 0, answer.total_bytes, answer.step_bytes, note=note)
        scaled, known = self._scaled_up(size), self.predictions[size]
        if scaled <= TOLERANCE * size:
            return self._confirmed(_QUICK_STEP_SECONDS if run is False else math.inf, rounds)
        device, seconds = self.batches.call.tensors[0].device, known.seconds * scaled / size
        # On the very GPU that is to train, the largest batch that can be compiled there is the answer.
        is_the_target = device.type == "cuda" and self.memory <= capacity_bytes(device)
        if run is False:
            reason = "as asked"
        elif scaled > min(known.ceiling_to_plan, known.ceiling_to_run) and not is_the_target:
            reason = "as this machine has no room for it"
        elif seconds > _SLOW_STEP_SECONDS and not run:
            reason = "as its steps would be slow here (--run insists)"
        else:
            return self._confirmed(math.inf, rounds)
        trial = self._run(size, rounds) or self._answer_at(size, known.step_bytes)
        answer = self._answer_at(scaled, max(trial.step_bytes, known.step_bytes) * scaled / size)
        answer.run_at, answer.round_seconds = trial.run_at, trial.round_seconds
        answer.note = f"not run, {reason}; scaled up from a batch of {size}, which errs low"
        return answer

    def _confirmed(self, most_seconds: float, rounds: int | None) -> Answer:
        """Runs the predicted batch, and searches again with the prediction's error taken off."""
        best = Answer(self.name, note="every batch that was tried took more than was predicted, and too much")
        back_off = _BACK_OFF
        for _ in range(_MOST_RUNS):
            size = self._search(most_seconds)
            if size <= best.batch * TOLERANCE:
                break
            answer = self._run(size, rounds)
            if answer:
                self.correction = answer.step_bytes / max(self.predictions[size].step_bytes, 1)
            if answer and answer.total_bytes <= self.memory:
                best = answer
            elif answer:
                self.most_samples = size - 1
            else:
                # Where the allocator refused, the prediction does not say by how much: fragments count too.
                self.most_samples, back_off = min(size - 1, int(size / back_off)), back_off**1.5
        if best.batch and (scaled := self._scaled_up(best.batch)) > _BACK_OFF**2 * best.batch:
            best.note = f"a batch of {scaled} is predicted to fit, but could not be planned and run on this machine"
        return best

    def _search(self, most_seconds: float) -> int:
        def ceiling() -> int:
            size = max(size for size, known in self.predictions.items() if known is not _IMPOSSIBLE)
            known = self.predictions[size]
            # A batch that is less than twice as large would tell little more, and cost another search.
            growth = most_seconds / max(known.seconds, 1e-9)
            in_time = size * growth if growth >= 2 else size
            return int(min(self.most_samples, known.ceiling_to_plan, known.ceiling_to_run, in_time))

        known = {size: self._need(size) for size in self.predictions}
        return largest_batch(self._need, self.room, known, ceiling)

    def _scaled_up(self, size: int) -> int:
        """A batch that fits if `size` does, since the memory per sample only falls as the batch grows."""
        too_large = [other for other in self.predictions if other > size and self.room < self._need(other) < math.inf]
        scaled = int(size * self.room / max(self._need(size), 1) / TOLERANCE)
        return min([scaled, self.most_samples, *(other - 1 for other in too_large)])

    def _need(self, size: int) -> float:
        if size not in self.predictions:
            self.predictions[size] = self._predict(size)
        if size > self.most_samples:
            return math.inf
        return size * self.batches.sample_bytes + self.correction * self.predictions[size].step_bytes

    def _predict(self, size: int) -> _Prediction:
        log.info(f"Planning  {self.name} at a batch of {size}")
        try:
            subject, method = self._prepared(size)
        except GradckptError as error:
            if size < _FIRST_BATCH:
                return _IMPOSSIBLE
            error.cause += f" (at a batch of {size})"
            raise
        assert method.plan
        if subject.prober.gave_up:
            return _IMPOSSIBLE
        free = free_bytes(subject.device) - self.footprint.gradients
        to_plan = size * subject.prober.allowance // max(subject.prober.largest, 1)
        to_run = size * free // (method.plan.peak + size * self.batches.sample_bytes)
        return _Prediction(method.plan.peak, method.plan.seconds, to_plan, to_run)

    def _prepared(self, size: int) -> tuple[Subject, Method]:
        if size not in self._latest:
            # A trace is cyclic, and holds its batch.
            self._latest.clear()
            gc.collect()
            subject = self.subject_at(size)
            self._latest[size] = subject, self.prepare(subject)
        return self._latest[size]

    def _run(self, size: int, rounds: int | None) -> Answer | None:
        """None if it runs out of memory."""
        if size > self.predictions[size].ceiling_to_run:
            return None
        log.info(f"Running   {self.name} at a batch of {size}")
        subject, method = self._prepared(size)
        bench = Bench(subject)
        allowed = self.room - size * self.batches.sample_bytes + bench.unallocated_bytes
        try:
            with allocator_limit(subject.device, allowed):
                answer = self._answer_at(size, bench.peaks(method).allocated)
                if answer.total_bytes <= self.memory:
                    samples = interleave({self.name: partial(bench.seconds, method)}, rounds)
                    answer.run_at, answer.round_seconds = size, samples.get(self.name, [])
        except (RuntimeError, MemoryError) as error:
            if is_out_of_memory(error):
                return None
            raise
        return answer

    def _answer_at(self, size: int, step_bytes: float) -> Answer:
        transient = max(int(step_bytes), self.footprint.optimizer_scratch)
        total = self.memory - self.room + size * self.batches.sample_bytes + transient
        return Answer(self.name, size, total, int(step_bytes))
