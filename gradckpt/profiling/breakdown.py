"""A plan as plain data, for the report and for `explain`. All of it is predicted."""

import itertools
from dataclasses import dataclass

from torch.fx import Node

from gradckpt import graph as g
from gradckpt.emit.scope import module_span
from gradckpt.ops import name_of
from gradckpt.plan.schedule import Plan
from gradckpt.profiling.text import count_of
from gradckpt.units import format_bytes


@dataclass(frozen=True)
class Holding:
    """Something that takes memory."""

    name: str
    module: str
    kind: str  # activation, replayed, gradient or workspace
    shape: str
    nbytes: int


@dataclass(frozen=True)
class Moment:
    """One step of the plan."""

    start: float  # as a share of the plan's time
    nbytes: int
    doing: str


@dataclass(frozen=True)
class Segment:
    modules: str
    source: str
    kept: list[Holding]
    replays: list[str]

    @property
    def kept_bytes(self) -> int:
        return sum(holding.nbytes for holding in self.kept)

    @property
    def summary(self) -> str:
        return f"keeps {format_bytes(self.kept_bytes)}, replays {count_of(len(self.replays), 'op')}"


@dataclass(frozen=True)
class Breakdown:
    timeline: list[Moment]
    peak: Moment
    at_peak: list[Holding]
    segments: list[Segment]  # none where the backward pass is not ours to plan


def break_down(plan: Plan, with_segments: bool) -> Breakdown:
    reader = _Reader(plan)
    starts = itertools.accumulate((step.seconds / (plan.seconds or 1) for step in plan.steps), initial=0.0)
    timeline = list(map(Moment, starts, plan.memory.tolist(), map(reader.doing, range(len(plan.steps)))))
    peak = int(plan.memory.argmax())
    segments = list(map(reader.segment, range(plan.problem.segments))) if with_segments else []
    return Breakdown(timeline, timeline[peak], reader.held_at(peak), segments)


def _name(node: Node) -> str:
    return node.meta.get("name") or ("grad_output" if node.op == "placeholder" else name_of(g.producer(node).target))


class _Reader:
    def __init__(self, plan: Plan) -> None:
        self.plan, self.problem = plan, plan.problem
        self.loss = plan.parts[self.problem.segments - 1][-1]
        self.forward_ops = [op for op in self.problem.plain if not op.meta["backward"]]
        self.modules = {op.meta["position"]: op.meta["origin"].module for op in self.forward_ops}

    def module(self, node: Node) -> str:
        """A gradient op belongs to the module of the op that it differentiates."""
        return node.meta["origin"].module or self.modules.get(node.meta.get("position"), "")

    def doing(self, index: int) -> str:
        if not self.plan.steps[index].members:
            return "the loss" if index == self.loss else "the end of a segment"
        op = self.plan.steps[index].members[-1]
        phase = "backward" if op.meta["backward"] else "replay" if index > self.loss else "forward"
        return f"the {phase} of {self.module(op) or 'the model'} ({name_of(op.target)})"

    def holding(self, value: Node, is_replayed: bool = False) -> Holding:
        kind = "gradient" if value.meta["backward"] else "replayed" if is_replayed else "activation"
        return Holding(_name(value), self.module(value), kind, str(g.spec(value)), self.problem.size(value))

    def held_at(self, index: int) -> list[Holding]:
        replayed = {life.value for life in self.plan.lifetimes if self.loss < life.first <= index}
        held = [self.holding(value, value in replayed) for value in self.plan.alive_at(index)]
        step = self.plan.steps[index]
        if step.workspace:
            name, module = (
                ("workspace", self.module(step.members[-1])) if step.members else ("reserve for the loss", "")
            )
            held.append(Holding(name, module, "workspace", "", step.workspace))
        return sorted(held, key=lambda holding: -holding.nbytes)

    def segment(self, index: int) -> Segment:
        title = module_span(op for op in self.forward_ops if self.problem.segment_of(op) == index)[1]
        modules, comma, source = title.rpartition(", ")
        values = (value for value in self.plan.kept(index) if value not in self.problem.seeds)
        kept = [self.holding(value) for value in values if self.problem.size(value)]
        replays = [_name(next(map(g.root, g.results(op)), op)) for op in self.plan.replays(index)]
        kept.sort(key=lambda holding: -holding.nbytes)
        return Segment(modules if comma else title, source if comma else "", kept, replays)
