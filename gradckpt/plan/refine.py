"""Improves a plan tensor by tensor: what to keep, replay, pack, tile or fuse, and in which order.

This file turns a problem into the tables that `annealing` works on, and its results back into plans.
"""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy
from torch.fx import Node

from gradckpt import graph as g
from gradckpt.log import log
from gradckpt.plan.annealing import Found, Heat, Tables, anneal, front, tidied
from gradckpt.plan.moves import anneal_round
from gradckpt.plan.problem import Problem
from gradckpt.plan.recipes import Recipe
from gradckpt.plan.schedule import Plan, are_twins, overwriting_what_dies, without_unused
from gradckpt.plan.timeline import EMPTY, SIZE

_MOVES_PER_OP, _MOST_MOVES = 3000, 16_000_000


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
        self.tables = Tables(
            numpy.array([self._recipe_row(recipe) for recipe in self.all_recipes], numpy.int64),
            numpy.array([self._value_row(value) for value in self.value_ids], numpy.int64),
            numpy.array(self._lists, numpy.int64),
            numpy.array([recipe.seconds for recipe in self.all_recipes]),
            problem.segments,
        )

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

    def search(self, start: Plan, budget: int | None, heats: Sequence[Heat], effort: float, seed: int) -> list[Found]:
        """The best plans of one run for each heat, leanest first. Each run has a thread, and no other affects it."""
        steps = numpy.array([self.recipe_ids[step] for step in start.steps], numpy.int64)
        if not (anneal_round.signatures or _is_cached()):
            log.info("Preparing the search, which takes a moment once after installing")
        headroom = self.problem.headroom
        aim = None if budget is None else max(budget - headroom, 0)
        moves = int(effort * min(_MOVES_PER_OP * len(self.problem.plain), _MOST_MOVES))
        met = [self.tables.found(steps)]
        if self.tables.values[:, SIZE].any():
            with ThreadPoolExecutor(len(heats)) as pool:
                seeds = range(seed * len(heats), (seed + 1) * len(heats))
                for run in pool.map(lambda *own: anneal(self.tables, steps, aim, own[0], moves, own[1]), heats, seeds):
                    met += run
        return [found._replace(peak=found.peak + headroom) for found in front(met)]

    def plan(self, found: Found, budget: int = 0) -> Plan:
        steps = tidied(self.tables, found.steps, max(budget, found.peak) - self.problem.headroom)
        return overwriting_what_dies(Plan(self.problem, without_unused([self.all_recipes[index] for index in steps])))
