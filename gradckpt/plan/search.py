"""Finds the plan that a user's goal asks for. Every search is seeded and bounded by steps, never by the clock."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch.fx.node import map_arg

from gradckpt import graph as g
from gradckpt.measure.time_model import flops
from gradckpt.plan.annealing import Found, Heat
from gradckpt.plan.partition import Partitioner
from gradckpt.plan.problem import Problem
from gradckpt.plan.recipes import Recipe
from gradckpt.plan.refine import Refiner
from gradckpt.plan.schedule import Plan, from_keys

_MEASURING_ROUNDS, _BISECTIONS = 4, 4
# Each pair runs side by side. A cool run stays near a good start and a hot one finds plans far from it, and neither is
# always the better.
_SQUEEZE = Heat(0.3, 0.02, 0.0001), Heat(3.0, 0.02, 0.003, 1.15)
_POLISH = _SQUEEZE[0], Heat(2.0, 0.02, 3.0)
_POLISH_LEANEST = Heat(5.0, 0.02, 30.0), _POLISH[1]
_REPAIR = Heat(0.1, 0.01, 0.1), Heat(0.4, 0.01, 0.03)
_GENTLE = Heat(0.3, 0.03, 0.003, 1.1, gaps=(0.1, 0.03)), Heat(0.2, 0.05, 0.003, 1.04, gaps=(0.1, 0.1))
_STEEP = Heat(0.5, 0.1, 0.01, 1.1, gaps=(0.4, 0.02)), Heat(1.0, 0.5, 0.01, 1.1, gaps=(0.3, 0.02))


@dataclass
class Search:
    problem: Problem
    unreplayable: Collection[int] = ()

    def __post_init__(self) -> None:
        self.partitioner = Partitioner(self.problem, self.unreplayable)
        self._seeds = itertools.count()

    def within(
        self, budget: int, start: Plan | None = None, effort: float = 1.0, heats: Sequence[Heat] = _POLISH
    ) -> Plan:
        """The fastest plan found within `budget`, or else the leanest. All of its recipes are measured."""
        if self.problem.by_autograd:
            return self.partitioner.within(budget)
        plan = start or self.partitioner.within(budget)
        if start:
            plan = self._refine(plan, budget, heats, effort)
        elif plan is not self.partitioner.keep_all or plan.peak > budget:
            plan = self._refine(plan, budget, _SQUEEZE, effort)
            # The few costly choices freeze early in a run, and not always for the best.
            plan = self._refine(plan if self.problem.fused else confirmed(plan), budget, (_SQUEEZE[0],) * 2, effort / 2)
        elif self.problem.fused:
            plan = self._refine(plan, budget, _SQUEEZE, effort / 2)
        for rounds_left in reversed(range(_MEASURING_ROUNDS)):
            estimated, plan = plan.peak, confirmed(plan)
            if plan.peak <= max(budget, estimated):
                break
            if not rounds_left:
                self.problem.withdraw(r for r in self.problem.recipes if r.tiling and not r.measured)
            plan = self._refine(plan, budget, _REPAIR, effort / 3)
        return confirmed(plan)

    def leanest(self, seconds: float = math.inf) -> Plan:
        """The plan with the least memory that was found within that time, or else the fastest."""

        def cost(plan: Plan | Found) -> tuple:
            return max(plan.seconds, seconds), plan.peak, plan.seconds

        if seconds == math.inf:
            return self._cheapest(self.partitioner.within(0), _STEEP, _POLISH_LEANEST, cost)
        best = self._cheapest(self.partitioner.keep_all, (_GENTLE[0], _STEEP[0]), _POLISH, cost)
        if best.seconds > seconds:  # its kernels were refused, and it is too slow without them
            best = min(best, confirmed(self.partitioner.keep_all), key=cost)
        # A descent passes each size in haste, so a slower look at a smaller one may still be in time.
        too_small = int(0.7 * best.peak)
        for _ in range(0 if self.problem.by_autograd or best.seconds > seconds else _BISECTIONS):
            budget = (too_small + best.peak) // 2
            best = min(best, self.within(budget, best, 0.25), key=cost)
            too_small = too_small if best.peak <= budget else budget
        return best

    def knee(self, eager_peak: int, eager_seconds: float) -> Plan:
        """The plan beyond which each 1% of eager's memory costs more than 1% of eager's time."""

        def cost(plan: Plan | Found) -> float:
            return plan.peak / max(eager_peak, 1) + plan.seconds / eager_seconds

        return self._cheapest(self.partitioner.keep_all, _GENTLE, _POLISH, cost)

    def _cheapest(
        self, start: Plan, descent: Sequence[Heat], polish: Sequence[Heat], cost: Callable[[Any], Any]
    ) -> Plan:
        if self.problem.by_autograd:
            return min(self.partitioner.curve(), key=cost)
        best = self._descend(start, descent, cost)
        polished = self.within(best.peak, best, 0.7, polish)
        return polished if best.unmeasured else min(polished, best, key=cost)

    def _descend(self, start: Plan, heats: Sequence[Heat], cost: Callable[[Any], Any]) -> Plan:
        """The cheapest plan on the way down. A short run first finds out which of the promising tiles are refused."""
        plans = [start]
        for attempt, effort in enumerate([0.15, 0.5, 0.3, 0.3][self.problem.fused :]):
            refiner, met = self._anneal(start, None, heats, effort)
            plan = refiner.plan(min(met, key=cost))
            if self.problem.fused:
                return plan  # each takes seconds to measure, and none is refused
            estimated = plan.peak
            plans.append(confirmed(plan))
            if attempt and plans[-1].peak <= 1.01 * estimated:
                break
        return min(plans, key=cost)

    def _refine(self, start: Plan, budget: int, heats: Sequence[Heat], effort: float) -> Plan:
        refiner, met = self._anneal(start, budget, heats, effort)
        return refiner.plan(min(met, key=lambda found: (max(found.peak, budget), found.seconds)), budget)

    def _anneal(
        self, start: Plan, budget: int | None, heats: Sequence[Heat], effort: float
    ) -> tuple[Refiner, list[Found]]:
        refiner = Refiner(self.problem)
        if not all(step in refiner.recipe_ids for step in start.steps):
            start = from_keys(self.problem, [step.key for step in start.steps])
        return refiner, refiner.search(start, budget, heats, effort, next(self._seeds))


def _likeness(recipe: Recipe) -> tuple:
    """Equal for recipes that would measure alike, such as the same kernel in two blocks."""
    manner = recipe.fused, recipe.tiling and recipe.tiling.label, recipe.overwrites is None
    shapes = [g.spec(value) for value in (*recipe.inputs, *recipe.outputs)]
    return *manner, *(op.target for op in recipe.members), *shapes


def _suspects(recipe: Recipe) -> set[tuple]:
    """What a refusal is put down to. A tiled convolution that changes the bits does so in every chain."""
    heavy = [op for op in recipe.members if flops(op)] if recipe.tiling else []
    label = recipe.tiling and recipe.tiling.label
    return {(label, op.target, repr(map_arg(op.args, g.spec))) for op in heavy} or {_likeness(recipe)}


def confirmed(plan: Plan) -> Plan:
    """Measures the kernels that the plan uses. One that does not give the right bits gives way to its plain ops."""
    problem = plan.problem
    essential = set(problem.plain.values())
    while unmeasured := plan.unmeasured:
        problem.prepare([use for use in unmeasured if use.recipe.fused])
        refused: set[tuple] = set()
        for step, in_place in unmeasured:
            if refused.isdisjoint(_suspects(step)):
                workspace = problem.measure(step, in_place)
                if workspace is None:
                    refused |= _suspects(step)
                else:
                    step.workspace = max(workspace, step.workspace if step.measured else 0)
            # A refused step stays unmeasured, so that no other plan which has it passes for confirmed.
            if step in essential or refused.isdisjoint(_suspects(step)):
                step.measured += (in_place,)
        workspaces = {_likeness(step): step.workspace for step, _ in unmeasured}
        for recipe in problem.recipes:
            if recipe.is_kernel and not recipe.measured:
                recipe.workspace = workspaces.get(_likeness(recipe), recipe.workspace)
        if refused:
            kernels = (recipe for recipe in problem.recipes if recipe.is_kernel and recipe not in essential)
            problem.withdraw(recipe for recipe in kernels if not refused.isdisjoint(_suspects(recipe)))
            plan = from_keys(problem, [step.key for step in plan.steps])
    return plan
