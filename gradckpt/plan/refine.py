"""Improves a plan tensor by tensor: what to keep, replay, pack, tile or fuse, and in which order.

Simulated annealing over the list of steps. This file turns a problem into the tables that `moves` works on.
"""

import numpy
from torch.fx import Node

from gradckpt import graph as g
from gradckpt.plan import timeline as columns
from gradckpt.plan.moves import anneal, tidy
from gradckpt.plan.problem import Problem
from gradckpt.plan.recipes import Recipe
from gradckpt.plan.schedule import Plan, are_twins, without_unused
from gradckpt.plan.timeline import EMPTY

_MOVES_PER_STEP = 3000
_MOST_MOVES = 12_000_000
_ROUNDS = 200
_URN_SIZE = 2**16


class Refiner:
    """Holds the tables for the problem's recipes as they are now."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.all_recipes = [*problem.markers, *problem.recipes]
        self.recipe_ids = {recipe: index for index, recipe in enumerate(self.all_recipes)}
        values = dict.fromkeys(value for recipe in self.all_recipes for value in (*recipe.outputs, *recipe.inputs))
        # The model's own tensors are always there.
        self.value_ids = {v: index for index, v in enumerate(v for v in values if v.op != "placeholder" or not g.external(v))}
        self._lists: list[int] = []
        self.recipes = numpy.array([self._recipe_row(recipe) for recipe in self.all_recipes], numpy.int64)
        self.values = numpy.array([self._value_row(value) for value in self.value_ids], numpy.int64)
        self.lists = numpy.array(self._lists, numpy.int64)
        self.seconds = numpy.array([recipe.seconds for recipe in self.all_recipes])

    def _listed(self, items: list[int]) -> int:
        self._lists += items
        return len(self._lists) - len(items)

    def _recipe_row(self, recipe: Recipe) -> list[int]:
        inputs = self._listed([self.value_ids[value] for value in recipe.inputs if value in self.value_ids])
        outputs = self._listed([self.value_ids[value] for value in recipe.outputs])
        twins = self.problem.producers[recipe.outputs[0]] if recipe.overwritten else []
        twin = next((other for other in twins if other is not recipe and are_twins(other, recipe)), None)
        packs = recipe.members and recipe.members[-1].meta.get("suffix") in ("bits", "packed")
        anchor = recipe.inputs[0] if packs and len(recipe.members) == 1 else recipe.outputs[0] if packs else None
        return [
            *(inputs, outputs, len(self._lists), recipe.workspace, self.value_ids.get(recipe.overwritten, EMPTY)),  # type: ignore[arg-type]
            *(recipe.parts if recipe.members else (-1, -1)),
            *(recipe.pinned, self.recipe_ids.get(twin, EMPTY), self.value_ids.get(anchor, EMPTY)),  # type: ignore[arg-type]
            recipe.parts[recipe.parts[0] >= self.problem.segments],
        ]

    def _value_row(self, value: Node) -> list[int]:
        producers = [self.recipe_ids[recipe] for recipe in self.problem.producers[value] if not recipe.pinned]
        return [self.problem.size(value), self._listed(producers), len(self._lists), [*producers, EMPTY][0], 0, 0, 0, 0]

    def refine(self, start: Plan, budget: int, effort: float = 1.0, seed: int = 0) -> Plan:
        """The fastest plan found within `budget`, or else the leanest."""
        sizes = self.values[:, columns.SIZE]
        if not sizes.any():
            return start
        # Large tensors get more of the moves.
        weights = numpy.cumsum(numpy.sqrt(sizes))
        urn = numpy.searchsorted(weights, (numpy.arange(_URN_SIZE) + 0.5) * weights[-1] / _URN_SIZE)
        steps = numpy.array([self.recipe_ids[step] for step in start.steps], numpy.int64)
        moves = int(effort * min(_MOVES_PER_STEP * len(self.problem.plain), _MOST_MOVES))
        typical = float(self.seconds[steps].mean())
        penalty = typical / max(sizes.max(), 1) * 0.05
        tables = (self.recipes, self.values, self.lists, self.seconds, urn)
        rounds = max(int(_ROUNDS * effort**0.5), 1)
        best = anneal(*tables, steps, budget, rounds, moves // rounds, 0.3 * typical, 0.005 * typical, penalty, seed)
        best = tidy(*tables[:-1], best, max(budget, self._plan(best).peak), self.problem.segments)
        return self._plan(best)

    def _plan(self, steps: numpy.ndarray) -> Plan:
        return Plan(self.problem, without_unused([self.all_recipes[index] for index in steps]))
