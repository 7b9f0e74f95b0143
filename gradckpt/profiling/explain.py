"""`gradckpt explain`: a plan, and the graph that it was made from, as text."""

import itertools
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt.emit import spelling
from gradckpt.errors import pointing_at
from gradckpt.log import log
from gradckpt.options import Options
from gradckpt.plan.schedule import Plan
from gradckpt.planner import Planner
from gradckpt.profiling.breakdown import Holding, Segment, break_down
from gradckpt.profiling.methods import program_of
from gradckpt.profiling.subject import UNMEASURED, Subject
from gradckpt.profiling.text import count_of, lines_of, printable, table
from gradckpt.rewrite.names import identifier
from gradckpt.runtime import CheckpointedModule
from gradckpt.spec import Spec
from gradckpt.units import format_bytes

_SHOWN_AT_THE_PEAK = 10
_WIDTH = 100


def explain(
    model: torch.nn.Module, args: Sequence, kwargs: dict[str, Any] | None, options: Options, *, passes: bool = False
) -> str:
    """The plan that `compile` would make or, for an already compiled model, the one that it would run."""
    with pointing_at(model):
        log.info(printable(f"Planning  {type(model).__name__}"))
        subject = Subject(model, args, kwargs, options)
        if isinstance(model, CheckpointedModule):
            _, planner, plan = program_of(subject, model)
        else:
            planner = Planner(subject.trace, options)
            plan = planner.plan()
            if planner.budget and plan.peak > planner.budget:
                raise planner.refusal(plan, plan.peak)
        lines = [*(_passes(subject, planner.options) if passes else ()), *_plan(planner, plan)]
    return lines_of([*lines, *["", f"Note: {UNMEASURED}"] * subject.prober.gave_up])


def _plan(planner: Planner, plan: Plan) -> Iterator[str]:
    breakdown = break_down(plan, with_segments=True)
    segments = breakdown.segments
    yield planner.setting
    yield ""
    kept = _aligned_sizes([holding for segment in segments for holding in segment.kept])
    for index, segment in enumerate(segments):
        yield from _segment(index, segment, kept)
    yield f"The peak comes in {breakdown.peak.doing}, with"
    shown, rest = breakdown.at_peak[:_SHOWN_AT_THE_PEAK], breakdown.at_peak[_SHOWN_AT_THE_PEAK:]
    rows = [[holding.kind, holding.name, holding.shape, format_bytes(holding.nbytes)] for holding in shown]
    rows += [["", f"{len(rest):,} more", "", format_bytes(sum(holding.nbytes for holding in rest))]] * bool(rest)
    yield from (f"  {line}" for line in table([""] * 4, rows, text_columns=3))
    yield ""
    kept_bytes, replays = sum(each.kept_bytes for each in segments), sum(len(each.replays) for each in segments)
    yield f"{count_of(len(segments), 'segment')}: {format_bytes(kept_bytes)} kept, {count_of(replays, 'op')} replayed."
    yield (
        f"Predicted: {format_bytes(plan.peak)} of step memory against eager's {format_bytes(planner.eager_peak)}, "
        f"in {plan.seconds / planner.eager_seconds:.2f} times the time. `gradckpt profile` measures both."
    )


def _aligned_sizes(holdings: list[Holding]) -> Iterator[str]:
    """A line for each, with the same columns in all segments."""
    rows = ([holding.name, holding.shape, format_bytes(holding.nbytes)] for holding in holdings)
    return iter(table([""] * 3, rows, text_columns=2))


def _segment(index: int, segment: Segment, kept: Iterator[str]) -> Iterator[str]:
    title = ", ".join(filter(None, [segment.modules, segment.source]))
    yield f"jojo_{index}  {title}: {segment.summary}"
    for place, line in enumerate(itertools.islice(kept, len(segment.kept))):
        yield f"  {'' if place else 'keeps':9}{line}"
    replays = ", ".join(segment.replays)
    yield from textwrap.wrap(replays, _WIDTH, initial_indent="  replays  ", subsequent_indent=" " * 11)
    yield ""


def _passes(subject: Subject, options: Options) -> list[str]:
    listings = [("trace", _listing(subject.trace.graph))]
    Planner(subject.trace, options, after_pass=lambda name, graph: listings.append((name, _listing(graph))))
    lines = []
    for (_, before), (name, listing) in itertools.pairwise([("", []), *listings]):
        heading = f"# ==== After {name}"
        lines += [f"{heading}: no change", ""] if listing == before else [heading, *listing, ""]
    return lines


def _listing(graph: Graph) -> list[str]:
    """The graph as Python, with the model's own names for its tensors."""
    sources = {node: identifier(node.meta["source"].name) for node in graph.find_nodes(op="placeholder")}
    repeated = {name for name, group in itertools.groupby(sorted(sources.values())) if len(list(group)) > 1}
    numbers = itertools.count()
    names = {node: f"{name}_{next(numbers)}" if name in repeated else name for node, name in sources.items()}

    def name(node: Node) -> str:
        return names.get(node) or node.name.replace("_default", "")

    lines, in_backward = [], False
    for node in graph.nodes:
        if node.op == "output":
            outputs, gradients = g.outputs_and_gradients(graph)
            pairs = ", ".join(f"{name(owner)}: {name(gradient)}" for owner, gradient in gradients)
            lines.append(f"return {spelling.literal(outputs, name)}, {{{pairs}}}")
            continue
        if node.meta["backward"] and not in_backward:
            lines.append("# backward")
            in_backward = True
        if node.op == "placeholder":
            statement = f"{name(node)} = <{node.meta['source'].kind}>"
        else:
            statement = f"{name(node)} = {spelling.call(node.target, node.args, node.kwargs, name)}"
        spec, original = node.meta.get("val"), node.meta.get("same_as")
        remarks = [str(spec) if isinstance(spec, Spec) else "", node.meta["origin"].module]
        remarks += [f"another way to {name(original)}"] if original else []
        lines.append("  # ".join(filter(None, [statement, ", ".join(filter(None, remarks))])))
    return lines
