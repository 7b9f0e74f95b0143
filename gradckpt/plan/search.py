"""Finds the plan that a user's goal asks for. Every search is seeded and bounded by steps, never by the clock."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from torch.fx.node import map_arg

from gradckpt import graph as g
from gradckpt.measure.time_model import flops
from gradckpt.plan.partition import Partitioner
from gradckpt.plan.problem import Problem
from gradckpt.plan.recipes import Recipe
from gradckpt.plan.refine import Refiner
from gradckpt.plan.schedule import Plan, from_keys

_QUICK = 0.25
_MEASURING_ROUNDS = 4


@dataclass
class Search:
    problem: Problem
    unreplayable: Collection[int] = ()

    def __post_init__(self) -> None:
        self.partitioner = Partitioner(self.problem, self.unreplayable)
        self.eager_seconds = self.partitioner.keep_all.seconds
        self._refiner: Refiner | None = None
        self._seed = 0

    def within(self, budget: int, start: Plan | None = None, effort: float = 1.0) -> Plan:
        """The fastest plan found within `budget`, or else the leanest. All of its recipes are measured."""
        plan = self._attempt(budget, start, effort)
        for round_ in reversed(range(_MEASURING_ROUNDS)):
            if not plan.unmeasured:
                break
            estimated, plan, self._refiner = plan.peak, confirmed(plan), None
            if plan.peak <= max(budget, estimated):
                break
            if not round_ and effort > _QUICK:
                self.problem.withdraw(r for r in self.problem.recipes if not r.measured and r.tiling)
            plan = self._refine(plan, budget, effort / 2)
        return confirmed(plan)

    def leanest(self, seconds: float = float("inf")) -> Plan:
        """The plan with the least memory that was found within that time."""
        best = self.partitioner.within(0)
        if best.seconds > seconds:
            best = self.within(self.partitioner.keep_all.peak, None, _QUICK)
        *earlier, best = self._descend(best, lambda plan, best: plan.seconds <= seconds)
        # The last steps down buy memory at any price, so a plan from before them may be the better start.
        polished = [self.within(best.peak, start, 0.5) for start in [*earlier[-3:][:1], best]]
        return min((plan for plan in [best, *polished] if plan.peak <= best.peak), key=lambda plan: plan.seconds)

    def knee(self, eager_peak: int) -> Plan:
        """The plan beyond which each 1% of eager's memory costs more than 1% of eager's time."""

        def cost(plan: Plan) -> float:
            return plan.peak / max(eager_peak, 1) + plan.seconds / self.eager_seconds

        shares = (0.7**step for step in range(12))
        start = min(self.partitioner.curve(int(share * eager_peak) for share in shares), key=cost)
        start = self.within(start.peak, start, _QUICK)
        best = self._descend(start, lambda plan, best: cost(plan) < cost(best), ratio=0.85, finest=0.93)[-1]
        return self.within(best.peak, best, 0.5)

    def _descend(
        self, start: Plan, acceptable: Callable[[Plan, Plan], bool], ratio: float = 0.8, finest: float = 0.98
    ) -> list[Plan]:
        """Ever leaner plans: lowers the budget in ever smaller steps, for as long as the plans are acceptable."""
        plans = [start]
        while ratio < finest:
            best = plans[-1]
            budget = int(best.peak * ratio)
            plan = self.within(budget, best, _QUICK)
            improved = plan.peak < 0.995 * best.peak and acceptable(plan, best)
            plans += [plan] * improved
            ratio = ratio if improved and plan.peak <= budget else ratio**0.5
        return plans

    def _attempt(self, budget: int, start: Plan | None, effort: float) -> Plan:
        nested = self.partitioner.within(budget) if start is None or self.problem.by_autograd else start
        if self.problem.by_autograd or (
            nested is self.partitioner.keep_all and nested.peak <= budget and not self.problem.fused
        ):
            return nested
        return self._refine(nested, budget, effort)

    def _refine(self, start: Plan, budget: int, effort: float) -> Plan:
        self._refiner = self._refiner or Refiner(self.problem)
        self._seed += 1
        if not all(step in self._refiner.recipe_ids for step in start.steps):
            start = from_keys(self.problem, [step.key for step in start.steps])
        return self._refiner.refine(start, budget, effort, self._seed)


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
            step.measured += (in_place,)
        workspaces = {_likeness(step): step.workspace for step, _ in unmeasured}
        for recipe in problem.recipes:
            if recipe.is_kernel and not recipe.measured:
                recipe.workspace = workspaces.get(_likeness(recipe), recipe.workspace)
        if refused:
            essential = set(problem.plain.values())
            kernels = (recipe for recipe in problem.recipes if recipe.is_kernel and recipe not in essential)
            problem.withdraw(recipe for recipe in kernels if not refused.isdisjoint(_suspects(recipe)))
            plan = from_keys(problem, [step.key for step in plan.steps])
    return plan
