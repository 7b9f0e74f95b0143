"""The fastest plan within a budget, exactly, as an integer program for scipy's HiGHS.

It has the shape of Jain et al., "Checkmate": there is one round for each op of the step, in eager's order, and before
its op a round may replay any forward op once. The search may also reorder, tile and pack, and so can beat it.
"""

import random
from collections import defaultdict

import numpy
import torch
import typer
from random_graphs import OPS, RandomModel
from scipy import optimize, sparse

from gradckpt import graph as g
from gradckpt.options import Options
from gradckpt.plan.recipes import outputs_of
from gradckpt.plan.schedule import Expander
from gradckpt.plan.search import Search
from gradckpt.planner import Planner
from gradckpt.trace import trace_step


class Program:
    def __init__(self):
        self.costs, self.rows, self.limits = [], [], []

    def variable(self, cost=0.0):
        self.costs.append(cost)
        return len(self.costs) - 1

    def at_most(self, terms, limit):
        """`terms` are (factor, variable) pairs. The variable True is always 1, and None always 0."""
        self.rows.append([(factor, index) for factor, index in terms if index is not True and index is not None])
        self.limits.append(limit - sum(factor for factor, index in terms if index is True))

    def solve(self, seconds):
        entries = [(factor, row, index) for row, terms in enumerate(self.rows) for factor, index in terms]
        factors, rows, columns = zip(*entries)
        matrix = sparse.coo_array((factors, (rows, columns)), shape=(len(self.rows), len(self.costs)))
        constraints = optimize.LinearConstraint(matrix, ub=self.limits)
        options = {"time_limit": seconds, "mip_rel_gap": 1e-3}
        integral = numpy.ones(len(self.costs))
        return optimize.milp(self.costs, integrality=integral, bounds=(0, 1), constraints=constraints, options=options)


def least_added_seconds(problem, budget, time_limit=60):
    """The optimum's time over keeping everything. Infinite if nothing fits, and None if the solver ran out of time."""
    expander = Expander(problem)
    steps = expander.keep_all().steps
    replays = [
        recipe for segment in expander.replays for recipe in segment if not set(recipe.outputs) & set(problem.outputs)
    ]
    loss = steps.index(problem.markers[problem.segments - 1])
    unit = max(recipe.seconds for recipe in replays)
    made_in = {value: index for index, step in enumerate(steps) for value in step.outputs if problem.size(value)}
    last_read = {value: index for index, step in enumerate(steps) for value in step.inputs}
    # A value may be needed as long as anything that can be replayed from it is.
    for recipe in reversed(replays):
        latest = max(last_read.get(value, 0) for value in recipe.outputs)
        last_read |= {value: max(last_read.get(value, 0), latest) for value in recipe.inputs}

    program, held = Program(), {}
    for index, step in enumerate(steps):
        reads_forward = index > loss and any(made_in.get(value, loss) < loss for value in step.inputs)
        useful = [r for r in replays if reads_forward and any(last_read.get(value, 0) >= index for value in r.outputs)]
        for recipe, runs in [*((r, program.variable(r.seconds / unit)) for r in useful), (step, True)]:
            # `held` says which values are in memory between one op and the next.
            after = dict(held)
            during = defaultdict(list, {value: [variable] for value, variable in held.items()})
            for value in filter(made_in.__contains__, recipe.inputs):
                program.at_most([(1, runs), (-1, held.get(value))], 0)
                after[value] = program.variable()
                program.at_most([(1, after[value]), (-1, held.get(value))], 0)
            for value in filter(made_in.__contains__, recipe.outputs):
                after[value] = program.variable()
                program.at_most([(1, after[value]), (-1, held.get(value)), (-1, runs)], 0)
                during[value].append(runs)
            terms = [(problem.size(value) / budget, each) for value, found in during.items() for each in found]
            twins = (
                [r for r in problem.producers[recipe.outputs[0]] if r.members == recipe.members]
                if recipe.members
                else []
            )
            if free := [r.overwritten for r in twins if r.overwritten and not r.is_kernel]:
                choices = [program.variable() for _ in free]
                program.at_most([(-1, runs), *((1, choice) for choice in choices)], 0)
                for value, choice in zip(free, choices):
                    program.at_most([(1, choice), (1, after[value])], 1)
                    terms.append((-g.nbytes(value) / budget, choice))
            program.at_most([*terms, (recipe.workspace / budget, runs)], 1)
            held = after
        held = {value: variable for value, variable in held.items() if last_read.get(value, 0) > index}
    result = program.solve(time_limit)
    return {0: lambda: result.fun * unit, 2: lambda: numpy.inf}.get(result.status, lambda: None)()


def least_peak(problem):
    """No plan is leaner than its hungriest op, computed in the leanest way on offer."""

    def footprint(recipe):
        held = {*recipe.inputs, *recipe.outputs} - {recipe.overwritten}
        return recipe.workspace + sum(map(problem.size, held))

    leanest = defaultdict(lambda: numpy.inf)
    for recipe in problem.recipes:
        for value in (value for op in recipe.members for value in outputs_of(op)):
            leanest[value] = min(leanest[value], footprint(recipe))
    return max(leanest[value] for step in Expander(problem).keep_all().steps if step.members for value in step.outputs)


def main(graphs: int = 12, time_limit: float = 20):
    """Judges the search on random graphs of up to 60 ops."""
    torch.set_num_threads(1)
    dice, ratios = random.Random(0), []
    while len(ratios) < graphs:
        names = dice.choices([*OPS, *["conv_norm_relu", "conv"] * 6], k=dice.randint(6, 12))
        model = RandomModel([(name, dice.choice([1, 1, 2]), dice.randint(1, 4), dice.randrange(3)) for name in names])
        planner = Planner(trace_step(model, (torch.randn(16, 3, 32, 32),)), Options())
        if not 25 <= planner.traced_ops <= 60:
            continue
        search = Search(planner.problem)
        leanest, full = search.leanest().peak, search.partitioner.keep_all.peak
        budget = int(leanest + dice.uniform(0.3, 0.7) * (full - leanest))
        optimum = least_added_seconds(planner.problem, budget, time_limit)
        if optimum and optimum < numpy.inf:
            ratios.append((search.within(budget).seconds - planner.eager_seconds) / optimum)
            bound = leanest / least_peak(planner.problem)
            print(f"{planner.traced_ops} ops: {ratios[-1]:.3f} of the optimum's added time, {bound:.2f} of the bound")
    print(f"worst {max(ratios):.3f}, median {numpy.median(ratios):.3f}")


if __name__ == "__main__":
    typer.run(main)
