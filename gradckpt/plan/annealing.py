"""Steers simulated annealing over a list of steps. The energy is time, plus a price on memory above a budget.

Each part of the step has its own price, which rises while that part breaks the budget and falls while it does not.
Prices start low, so the plan is squeezed from above and gives up its cheapest memory first.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy

from gradckpt.plan.moves import anneal_round, tidy_round
from gradckpt.plan.timeline import BLOCK, SIZE, Timeline, new_timeline, steps_in

_ROUNDS, _TIDY_ROUNDS = 300, 16
_URN_SIZE = 2**16
_PRICE_RISE, _PRICE_FALL, _ALL_FIT_FALL = 1.08, 0.99, 0.7
# The highest price: for 1% of the budget in one slot, this many percent of the whole step's time.
_DEAREST = 3.0


class Heat(NamedTuple):
    """In a typical step's time. The price is the first one, for the largest tensor in one slot."""

    hot: float
    cold: float
    price: float
    rise: float = _PRICE_RISE
    gaps: tuple[float, float] = (0.0, 0.0)  # how far below its leanest plan a descent aims, at first and at last


class Found(NamedTuple):
    peak: int
    seconds: float
    steps: numpy.ndarray


@dataclass(frozen=True)
class Tables:
    """A problem in the form that `timeline` describes."""

    recipes: numpy.ndarray
    values: numpy.ndarray
    lists: numpy.ndarray
    seconds: numpy.ndarray
    segments: int

    def timeline(self, steps: numpy.ndarray) -> Timeline:
        return new_timeline(self.recipes, self.values, self.lists, self.seconds, steps)

    def found(self, steps: numpy.ndarray) -> Found:
        return Found(int(self.timeline(steps).memory.max()), float(self.seconds[steps].sum()), steps)


def anneal(tables: Tables, steps: numpy.ndarray, budget: int | None, heat: Heat, moves: int, seed: int) -> list[Found]:
    """The plans met on the way. With no budget, it descends: it always aims below the leanest of them."""
    rng = numpy.full(1, seed, numpy.uint64)
    sizes = tables.values[:, SIZE]
    # Large tensors get more of the moves.
    weights = numpy.cumsum(numpy.sqrt(sizes))
    urn = numpy.searchsorted(weights, (numpy.arange(_URN_SIZE) + 0.5) * weights[-1] / _URN_SIZE)
    typical = float(tables.seconds[steps].mean())
    prices = numpy.full(2 * tables.segments, heat.price * typical / sizes.max())
    met = [tables.found(steps)]
    leanest, fastest = met[0].peak, numpy.inf
    t = tables.timeline(steps)
    for progress in numpy.linspace(0, 1, _ROUNDS):
        aim = budget if budget is not None else int(leanest * (1 - _between(*heat.gaps, progress)))
        parts = numpy.minimum(t.parts[BLOCK // 2 :: BLOCK], len(prices) - 1)
        t.prices[:] = prices[parts]
        slots, to_beat = t.slots.copy(), numpy.inf if budget is None else fastest
        temperature = typical * _between(heat.hot, heat.cold, progress)
        fastest = anneal_round(t, rng, urn, moves // _ROUNDS, aim, temperature, slots, to_beat)
        broken = numpy.zeros(len(prices), bool)
        broken[parts[t.tallest + t.lift > aim]] = True
        if fastest < to_beat:
            met.append(tables.found(steps_in(slots)))
        steps = steps_in(t.slots)
        t = tables.timeline(steps)
        met.append(Found(int(t.memory.max()), float(tables.seconds[steps].sum()), steps))
        leanest = min(leanest, met[-1].peak, met[-2].peak)
        hurry = 3 if budget is not None and leanest > budget and progress > 0.6 else 1
        prices *= numpy.where(broken, heat.rise**hurry, _PRICE_FALL) if broken.any() else _ALL_FIT_FALL
        prices = numpy.minimum(prices, _DEAREST * met[-1].seconds / max(aim, 1))
    return met


def _between(first: float, last: float, progress: float) -> float:
    return first ** (1 - progress) * last**progress


def front(plans: list[Found]) -> Iterator[Found]:
    """Those that no other beats in both memory and time, leanest first."""
    fastest = numpy.inf
    for plan in sorted(plans, key=lambda plan: plan[:2]):
        if plan.seconds < fastest:
            fastest = plan.seconds
            yield plan


def tidied(tables: Tables, steps: numpy.ndarray, budget: int) -> numpy.ndarray:
    """Annealing leaves steps wherever they happen to fit, which makes the text hard to read."""
    rng = numpy.zeros(1, numpy.uint64)
    for _ in range(_TIDY_ROUNDS):
        timeline = tables.timeline(steps)
        tidy_round(timeline, rng, budget, tables.segments)
        steps = steps_in(timeline.slots)
    return steps
