"""A plan, and the memory simulator.

A recipe reads the latest instance of each input, and an instance is freed after the last recipe that reads it.
"""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TypeAlias

import numpy
import torch
from torch.fx import Node

from gradckpt import graph as g
from gradckpt.measure.memory import allocated_bytes
from gradckpt.measure.time_model import flops
from gradckpt.plan.problem import Problem
from gradckpt.plan.recipes import Recipe, Use

# Segments in order. A nested list is a checkpoint: it runs again, as that list says, when backward reaches it.
Nesting: TypeAlias = list["int | Nesting"]


@dataclass(frozen=True)
class Lifetime:
    value: Node
    first: int
    last: int


@dataclass(eq=False)
class Plan:
    problem: Problem
    steps: list[Recipe]
    nesting: Nesting | None = None
    overhead: int = 0  # what torch's checkpoints note down for their replays

    @cached_property
    def lifetimes(self) -> list[Lifetime]:
        found = []
        last_read: dict[Node, int] = {}
        for index in reversed(range(len(self.steps))):
            found += [Lifetime(value, index, last_read.pop(value, index)) for value in self.steps[index].outputs]
            for value in self.steps[index].inputs:
                last_read.setdefault(value, index)
        missing = [value for value in last_read if value.op != "placeholder"]
        assert not missing, f"the plan never computes {missing[0].meta['name']}"
        return found[::-1]

    @cached_property
    def freed(self) -> list[list[Node]]:
        """The values that nothing needs after each step."""
        freed: list[list[Node]] = [[] for _ in self.steps]
        for life in self.lifetimes:
            freed[life.last].append(life.value)
        return freed

    @property
    def unmeasured(self) -> list[Use]:
        """The kernels whose workspace is an estimate, and which may yet be refused."""
        uses = (Use(step, step.overwritten in freed) for step, freed in zip(self.steps, self.freed) if step.is_kernel)
        return [use for use in dict.fromkeys(uses) if use.in_place not in use.recipe.measured]

    @property
    def memory(self) -> numpy.ndarray:
        """The bytes in use during each step."""
        return self._tensors + self.overhead + self.problem.headroom + [step.workspace for step in self.steps]

    @cached_property
    def _tensors(self) -> numpy.ndarray:
        changes = [0] * (len(self.steps) + 1)
        for life in self.lifetimes:
            size = self.problem.size(life.value)
            changes[life.first] += size
            changes[life.last + (self.steps[life.last].overwritten is not life.value)] -= size
        return numpy.cumsum(changes[:-1], dtype=numpy.int64)

    @property
    def peak(self) -> int:
        return int(self.memory.max())

    @cached_property
    def seconds(self) -> float:
        return sum(step.seconds for step in self.steps)

    @cached_property
    def work(self) -> int:
        return sum(flops(op) for step in self.steps for op in step.members)

    @cached_property
    def parts(self) -> list[range]:
        """The steps of each segment's forward, then of each one's backward. The last of each is its marker."""
        ends = [index + 1 for index, step in enumerate(self.steps) if not step.members]
        return list(map(range, [0, *ends], ends))

    def alive_at(self, index: int) -> list[Node]:
        alive = (life.value for life in self.lifetimes if life.first <= index <= life.last)
        reused = self.steps[index].overwritten in self.freed[index] and self.steps[index].overwritten
        sized = [value for value in alive if self.problem.size(value) and value is not reused]
        return sorted(sized, key=self.problem.size, reverse=True)

    def kept(self, segment: int) -> list[Node]:
        """What the segment's forward leaves for backward."""
        loss = self.parts[self.problem.segments - 1][-1]
        return [life.value for life in self.lifetimes if life.first in self.parts[segment] and life.last > loss]

    def replays(self, segment: int) -> list[Node]:
        """The forward ops that the segment's backward runs."""
        steps = (self.steps[index] for index in self.parts[self.problem.backward_part(segment)])
        return [op for step in steps for op in step.members if not op.meta["backward"]]


def segments_in(nesting: "int | Nesting") -> list[int]:
    return [nesting] if isinstance(nesting, int) else [segment for item in nesting for segment in segments_in(item)]


def without_unused(steps: Sequence[Recipe], wanted: Iterable[Node] = ()) -> list[Recipe]:
    """Drops each step whose results nothing reads, except the first run of a pinned one."""
    first_runs = {step: index for index, step in reversed(list(enumerate(steps))) if step.pinned}
    needed = set(wanted)
    kept = []
    for index, step in reversed(list(enumerate(steps))):
        if first_runs.get(step) == index or not needed.isdisjoint(step.outputs):
            needed.difference_update(step.outputs)
            needed.update(step.inputs)
            kept.append(step)
    return kept[::-1]


class Expander:
    """Turns a nesting of segments into a plan."""

    def __init__(self, problem: Problem) -> None:
        self.problem = problem
        self.ops: defaultdict[int, list[Node]] = defaultdict(list)
        for op in problem.plain:
            if not g.is_alternative(op):
                self.ops[problem.part_of(op)].append(op)
        self.replays = [[r for op in self.ops[part] for r in problem.replay_of(op)] for part in range(problem.segments)]

    def keep_all(self) -> Plan:
        return self.expand(list(range(self.problem.segments)))

    def expand(self, nesting: Nesting) -> Plan:
        problem = self.problem
        held: defaultdict[int, list[Node]] = defaultdict(list)
        backward = list(self._backward(nesting, held))
        steps = [step for part in range(problem.segments) for step in self._part(part, held)] + backward
        return overwriting_what_dies(
            Plan(problem, without_unused(steps, problem.gradients), nesting, self._overhead(nesting))
        )

    def _overhead(self, nesting: Nesting) -> int:
        """Each checkpoint notes the random generator's state and the buffers that it changes, and copies both again."""
        total = 0
        for item in nesting if self.problem.by_autograd else ():
            if not isinstance(item, int):
                made = (
                    value for segment in segments_in(item) for step in self.replays[segment] for value in step.outputs
                )
                changed = sum(
                    allocated_bytes(g.nbytes(value), self.problem.device) for value in made if g.external(value)
                )
                total += 2 * (changed + self.problem.draws * torch.get_rng_state().nbytes) + self._overhead(item)
        return total

    def _part(self, part: int, held: dict[int, list[Node]]) -> Iterator[Recipe]:
        yield from (self.problem.plain[op] for op in self.ops[part])
        yield self.problem.holding(part, held[part]) if part in held else self.problem.markers[part]

    def _backward(self, nesting: Nesting, held: dict[int, list[Node]]) -> Iterator[Recipe]:
        for item in reversed(nesting):
            if isinstance(item, int):
                yield from self._part(self.problem.backward_part(item), held)
                continue
            segments = segments_in(item)
            steps = [step for segment in segments for step in self.replays[segment]]
            if self.problem.by_autograd:
                # torch's checkpoint holds its inputs until the last of its ops has had its backward.
                made = {value for step in steps for value in step.outputs}
                held[self.problem.backward_part(segments[0])] += [v for s in steps for v in s.inputs if v not in made]
            yield from steps
            yield from self._backward(item, held)


def overwriting_what_dies(plan: Plan) -> Plan:
    """Where an op could overwrite either of two arguments, picks the first that is free."""
    steps = list(plan.steps)
    for index, (step, freed) in enumerate(zip(plan.steps, plan.freed)):
        if step.overwritten and (step.overwritten not in freed or not step.measured):
            twins = (other for other in plan.problem.producers[step.outputs[0]] if are_twins(other, step))
            steps[index] = next((other for other in twins if other.overwritten in freed), step)
    return plan if steps == plan.steps else Plan(plan.problem, steps, plan.nesting, plan.overhead)


def are_twins(one: Recipe, other: Recipe) -> bool:
    return (one.members, one.tiling, one.fused) == (other.members, other.tiling, other.fused)


def with_tiles_on_offer(problem: Problem, keys: Iterable[str]) -> list[str]:
    """Whether batch tiles come coarse, fine or both depends on the batch, and either saves more than none."""
    offered = {recipe.key for recipe in problem.recipes}
    choices = ([key, key.replace("/fine", "/batch"), key.replace("/batch", "/fine")] for key in keys)
    return [next((key for key in each if key in offered), each[0]) for each in choices]


def from_keys(problem: Problem, keys: Iterable[str]) -> Plan:
    """The plan closest to a stored one. What is not on offer at this size runs as its plain ops."""
    recipes = {recipe.key: recipe for recipe in problem.recipes}
    plain = {op.meta["name"]: recipe for op, recipe in problem.plain.items()}
    markers = iter(problem.markers)
    steps: list[Recipe] = []
    made: set[Node] = set()

    def add(recipe: Recipe) -> None:
        for value in recipe.inputs:
            if value not in made and value.op != "placeholder":
                add(problem.plain[g.producer(value)])
        made.update(recipe.outputs)
        steps.append(recipe)

    for key in keys:
        if not key or key in recipes:
            add(recipes[key] if key else next(markers))
            continue
        for name in key.split("/")[0].split(">")[0].split("+"):
            if name in plain:
                add(plain[name])
    return overwriting_what_dies(Plan(problem, without_unused(steps)))


def runs_each_pinned_op_in_turn(plan: Plan) -> bool:
    pinned = [op for op, recipe in plan.problem.plain.items() if recipe.pinned]
    return [step.members[0] for step in plan.steps if step.pinned and step.members] == pinned
