"""Improves a plan tensor by tensor: what to keep, replay, pack, tile or fuse, and in which order.

Simulated annealing over the list of steps. This file turns a problem into the tables that `moves` works on.
"""

from pathlib import Path

import numpy
from torch.fx import Node

from gradckpt import graph as g
from gradckpt.log import log
from gradckpt.plan import timeline as columns
from gradckpt.plan.moves import anneal_round, tidy_round
from gradckpt.plan.problem import Problem
from gradckpt.plan.recipes import Recipe
from gradckpt.plan.schedule import Plan, are_twins, overwriting_what_dies, without_unused
from gradckpt.plan.timeline import BLOCK, EMPTY, Timeline, new_timeline, steps_in

_MOVES_PER_OP, _MOST_MOVES = 3000, 12_000_000
_ROUNDS, _TIDY_ROUNDS = 400, 24
_URN_SIZE = 2**16
_SMALL = 200  # ops
# The first temperature and price of each run, in a typical step's time. A price is for the largest tensor in one slot.
_HEATS = [(1.0, 0.001), (3.0, 0.03)]
_COLD = 0.005
_PRICE_RISE, _PRICE_FALL = 1.07, 0.7
# The highest price: for 1% of the budget in one slot, this many percent of the whole step's time.
_DEAREST = 3.0


def _is_cached() -> bool:
    return any(Path(anneal_round.stats.cache_path).glob("moves.anneal_round-*.nbi"))


class Refiner:
    """Holds the tables for the problem's recipes as they are now."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.all_recipes = [*problem.markers, *problem.recipes]
        self.recipe_ids = {recipe: index for index, recipe in enumerate(self.all_recipes)}
        values = dict.fromkeys(value for recipe in self.all_recipes for value in (*recipe.outputs, *recipe.inputs))
        # The model's own tensors are always there.
        self.value_ids = {
            v: index for index, v in enumerate(v for v in values if v.op != "placeholder" or not g.external(v))
        }
        self._lists: list[int] = []
        self.recipes = numpy.array([self._recipe_row(recipe) for recipe in self.all_recipes], numpy.int64)
        self.values = numpy.array([self._value_row(value) for value in self.value_ids], numpy.int64)
        self.lists = numpy.array(self._lists, numpy.int64)
        self.seconds = numpy.array([recipe.seconds for recipe in self.all_recipes])

    def _listed(self, items: list[int]) -> int:
        self._lists += items
        return len(self._lists) - len(items)

    def _recipe_row(self, recipe: Recipe) -> list:
        inputs = self._listed([self.value_ids[value] for value in recipe.inputs if value in self.value_ids])
        outputs = self._listed([self.value_ids[value] for value in recipe.outputs])
        twins = self.problem.producers[recipe.outputs[0]] if recipe.overwritten else []
        twin = next((other for other in twins if other is not recipe and are_twins(other, recipe)), None)
        packs = recipe.members and recipe.members[-1].meta.get("suffix") in ("bits", "packed")
        anchor = recipe.inputs[0] if packs and len(recipe.members) == 1 else recipe.outputs[0] if packs else None
        return [
            *(inputs, outputs, len(self._lists), recipe.workspace, self.value_ids.get(recipe.overwritten, EMPTY)),
            *(recipe.parts if recipe.members else (-1, -1)),
            *(recipe.pinned, self.recipe_ids.get(twin, EMPTY), self.value_ids.get(anchor, EMPTY)),  # type: ignore[arg-type]
            recipe.parts[recipe.parts[0] >= self.problem.segments],
        ]

    def _value_row(self, value: Node) -> list:
        producers = [self.recipe_ids[recipe] for recipe in self.problem.producers[value] if not recipe.pinned]
        return [self.problem.size(value), self._listed(producers), len(self._lists), [*producers, EMPTY][0]]

    def refine(self, start: Plan, budget: int, effort: float = 1.0, seed: int = 0) -> Plan:
        """The fastest plan found within `budget`, or else the leanest."""
        if not self.values[:, columns.SIZE].any():
            return start
        if not (anneal_round.signatures or _is_cached()):
            log.info("Preparing the search, which takes a moment once after installing")
        rng = numpy.full(1, seed, numpy.uint64)
        steps = numpy.array([self.recipe_ids[step] for step in start.steps], numpy.int64)
        budget -= self.problem.headroom
        # A cool run stays near a good start, and a hot one finds plans far from it. Neither is always the better.
        heats = _HEATS if effort >= 1 else _HEATS[:1]
        share = 1 if len(self.problem.plain) < _SMALL else len(heats) ** -0.5
        runs = (self._anneal(steps, budget, effort * share, heat, rng) for heat in heats)
        steps = min(runs, key=lambda run: (max(self.timeline(run).memory.max(), budget), self.seconds[run].sum()))
        # Annealing leaves steps wherever they happen to fit, which makes the text hard to read.
        budget = max(budget, self.timeline(steps).memory.max())
        for _ in range(_TIDY_ROUNDS):
            timeline = self.timeline(steps)
            tidy_round(timeline, rng, budget, self.problem.segments)
            steps = steps_in(timeline.slots)
        return overwriting_what_dies(Plan(self.problem, without_unused([self.all_recipes[index] for index in steps])))

    def timeline(self, steps: numpy.ndarray) -> Timeline:
        return new_timeline(self.recipes, self.values, self.lists, self.seconds, steps)

    def _anneal(
        self, steps: numpy.ndarray, budget: int, effort: float, heat: tuple[float, float], rng: numpy.ndarray
    ) -> numpy.ndarray:
        """The energy is time, plus a price on memory above the budget.

        Each part of the step has its own price, which rises while that part breaks the budget. All fall when none
        does. That keeps the search at the edge of what fits, and lets it pass through plans that nearly do.
        """
        sizes = self.values[:, columns.SIZE]
        # Large tensors get more of the moves.
        weights = numpy.cumsum(numpy.sqrt(sizes))
        urn = numpy.searchsorted(weights, (numpy.arange(_URN_SIZE) + 0.5) * weights[-1] / _URN_SIZE)
        rounds = int(_ROUNDS * effort**0.5)
        moves = int(effort * min(_MOVES_PER_OP * len(self.problem.plain), _MOST_MOVES)) // rounds
        typical = float(self.seconds[steps].mean())
        hot, first_price = heat
        prices = numpy.full(len(self.problem.markers), first_price * typical / sizes.max())
        dearest = _DEAREST * float(self.seconds[steps].sum()) / max(budget, 1)
        best, best_seconds, lowest_peak = steps, numpy.inf, numpy.inf
        for round_, temperature in enumerate(numpy.geomspace(hot * typical, _COLD * typical, rounds)):
            t = self.timeline(steps)
            peak, seconds = t.memory.max(), self.seconds[steps].sum()
            if (max(peak, budget), seconds) < (lowest_peak, best_seconds):
                best, lowest_peak, best_seconds = steps, max(peak, budget), seconds
            parts = numpy.minimum(t.parts[BLOCK // 2 :: BLOCK], len(prices) - 1)
            t.prices[:] = prices[parts]
            slots, to_beat = t.slots.copy(), best_seconds if lowest_peak == budget else numpy.inf
            fastest = anneal_round(t, rng, urn, moves, budget, temperature, slots, to_beat)
            if fastest < to_beat:
                best, lowest_peak, best_seconds = steps_in(slots), budget, fastest
            broken = numpy.unique(parts[t.tallest + t.lift > budget])
            hurry = 3 if lowest_peak > budget and round_ > 0.6 * rounds else 1
            prices[broken] = numpy.minimum(prices[broken] * _PRICE_RISE ** (hurry / effort**0.5), dearest)
            prices *= 1.0 if len(broken) else _PRICE_FALL
            steps = steps_in(t.slots)
        return best
