"""The fastest nesting of checkpoints over the segments, by dynamic programming.

After Beaumont, Eyraud-Dubois, Hermann, Joly and Shilova, "Optimal checkpointing for heterogeneous chains" (Rotor).
Two departures: a checkpoint is charged only for what was computed since the one before, so a long skip is paid for
once; and the table's memory is only a guide, with each answer judged by the simulator.
"""

from collections.abc import Collection

import numba
import numpy

from gradckpt.plan.problem import Problem
from gradckpt.plan.schedule import Expander, Nesting, Plan, without_unused

_LEVELS = 200
_KEEP = 0
_CURVE_STEP = 0.9


@numba.njit(cache=True)
def _fill_table(seconds, saved, crossing, forward_peak, backward_peak, gradients):  # type: ignore[no-untyped-def]
    """cost[i, j, m]: the replay time for segments i to j, within m besides their input. Sizes are in levels."""
    count = len(seconds)
    cost = numpy.full((count, count, _LEVELS + 1), numpy.inf, numpy.float32)
    choice = numpy.zeros((count, count, _LEVELS + 1), numpy.uint8)
    for length in range(count):
        for i in range(count - length):
            j = i + length
            best, chosen = cost[i, j], choice[i, j]
            for m in range(max(backward_peak[i], forward_peak[i] + gradients[j], saved[i]), _LEVELS + 1):
                best[m] = 0 if i == j else cost[i + 1, j, m - saved[i]]
            replay, needed = 0.0, 0
            for k in range(i + 1, j + 1):
                replay += seconds[k - 1]
                needed = max(needed, crossing[i, k - 1] + forward_peak[k - 1] + gradients[j])
                later, earlier, held = cost[k, j], cost[i, k - 1], crossing[i, k]
                for m in range(max(needed, held), _LEVELS + 1):
                    total = numpy.float32(replay) + later[m - held] + earlier[m]
                    if total < best[m]:
                        best[m], chosen[m] = total, k
    return cost[0, count - 1], choice


class Partitioner:
    def __init__(self, problem: Problem, unreplayable: Collection[int] = ()) -> None:
        self.expander = Expander(problem)
        self.keep_all = plan = self.expander.keep_all()
        count = problem.segments
        self.seconds = numpy.array([sum(step.seconds for step in steps) + 1e-9 for steps in self.expander.replays])
        self.seconds[list(unreplayable)] = numpy.inf
        loss = plan.parts[count - 1][-1]
        part_at = [part for part, steps in enumerate(plan.parts) for _ in steps]
        forward = Plan(problem, without_unused(plan.steps[: loss + 1]))
        reach = {life.value: life.last for life in forward.lifetimes}
        forward_part_at = [part for part, steps in enumerate(forward.parts) for _ in steps]
        replayable = {value for steps in self.expander.replays for step in steps for value in step.outputs}

        self.saved, for_backward = numpy.zeros((2, count))
        crossing = numpy.zeros((count + 1, count + 1))
        for life in plan.lifetimes:
            if life.first < loss:
                size, home = problem.size(life.value), part_at[life.first]
                last_use = forward_part_at[reach[life.value]] if life.value in reach else home
                for_backward[home] += size * (life.last > loss)
                if life.value in replayable:
                    self.saved[home] += size * (life.last > loss or last_use > home)
                    crossing[home, home + 1 : last_use + 1] += size
        # crossing[i, k]: the bytes made in segments i to k - 1 that segment k or a later one reads.
        self.crossing = crossing[::-1].cumsum(0)[::-1]
        memory, before = plan.memory, numpy.cumsum(for_backward) - for_backward
        backward = [plan.parts[problem.backward_part(segment)] for segment in range(count)]
        self.backward_peak = numpy.array([memory[steps].max() for steps in backward]) - before
        self.backward_peak[-1] = max(self.backward_peak[-1], memory[loss] - before[-1])
        self.forward_peak = (
            numpy.array([forward.memory[steps].max() for steps in forward.parts]) - self.crossing[0, :-1]
        )
        first_steps = [steps[0] - 1 for steps in backward]
        self.gradients = numpy.array([sum(map(problem.size, _gradients_after(plan, i, loss))) for i in first_steps])
        self._plans: dict[int, Plan | None] = {}

    def within(self, budget: int) -> Plan:
        """The fastest nesting found within `budget`, or else the leanest."""
        if self.keep_all.peak <= budget:
            return self.keep_all
        low, high = 1, self.keep_all.peak
        guess = budget
        for _ in range(9):
            plan = self._solve(guess)
            low, high = (guess, high) if plan is None or plan.peak <= budget else (low, guess)
            guess = min(round((low * high) ** 0.5), round(1.5 * low)) if low > 1 else round(high / 1.5)
        plans = [self.keep_all, *filter(None, self._plans.values())]
        return min(plans, key=lambda plan: (max(plan.peak, budget), plan.seconds))

    def curve(self) -> list[Plan]:
        """Plans from keeping everything down to the leanest found."""
        memory = self.keep_all.peak
        while memory := int(_CURVE_STEP * memory):
            if not self._solve(memory):
                break
        self.within(0)
        return [self.keep_all, *filter(None, self._plans.values())]

    def _solve(self, memory: int) -> Plan | None:
        if memory not in self._plans:
            saved, crossing, *others = (
                numpy.rint(numpy.maximum(sizes, 0) * (_LEVELS / max(memory, 1))).astype(numpy.int64)
                for sizes in (self.saved, self.crossing, self.forward_peak, self.backward_peak, self.gradients)
            )
            cost, choice = _fill_table(self.seconds, saved, crossing, *others)

            def read(i: int, j: int, m: int) -> Nesting:
                nesting: Nesting = []
                while i <= j:
                    k = int(choice[i, j, m])
                    nesting.append(i if k == _KEEP else read(i, k - 1, m))
                    i, m = (i + 1, m - saved[i]) if k == _KEEP else (k, m - crossing[i, k])
                return nesting

            feasible = numpy.isfinite(cost[_LEVELS])
            self._plans[memory] = self.expander.expand(read(0, len(saved) - 1, _LEVELS)) if feasible else None
        return self._plans[memory]


def _gradients_after(plan: Plan, index: int, loss: int) -> list:
    return [life.value for life in plan.lifetimes if loss <= life.first <= index < life.last]
