"""From a trace to a plan and its text: the rewrite, plan and emit stages."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch.fx import Graph

from gradckpt import graph as g
from gradckpt.emit.autograd import emit_autograd
from gradckpt.emit.kernels import compile_recipes, measure_recipe
from gradckpt.emit.module import emit_module
from gradckpt.emit.scheduled import emit_scheduled
from gradckpt.errors import GradckptError
from gradckpt.measure.cache import machine_key
from gradckpt.ops import name_of
from gradckpt.options import Options
from gradckpt.plan.problem import Problem
from gradckpt.plan.schedule import Expander, Plan, from_keys, runs_each_pinned_op_in_turn, with_tiles_on_offer
from gradckpt.plan.search import Search, confirmed
from gradckpt.plan.segments import find_cuts
from gradckpt.record import Record, fingerprint, outline
from gradckpt.rewrite import passes_for
from gradckpt.rewrite.for_autograd import ForwardGraph
from gradckpt.rewrite.names import name_nodes
from gradckpt.rewrite.single_assignment import single_assignment
from gradckpt.rewrite.user_checkpoints import merge_recomputed_ops
from gradckpt.trace import Trace
from gradckpt.units import format_bytes


def eager_plan(trace: Trace, reserve: int | None) -> Plan:
    """What autograd would do with the step."""
    graph = single_assignment(trace)
    g.remove_unused(graph)
    problem = Problem(graph, [], trace.device, reserve, by_autograd=True, padded=False)
    return Expander(problem).keep_all()


class Planner:
    def __init__(
        self,
        trace: Trace,
        options: Options,
        *,
        cuts: list[int] | None = None,
        after_pass: Callable[[str, Graph], None] = lambda name, graph: None,
    ) -> None:
        self.trace, self.options = trace, options
        self.fused = options.fused_on(trace.device)
        self.forward = ForwardGraph(trace) if options.backward == "autograd" else None
        self.leaf_modules = {
            path for path, module in trace.model.named_modules() if path and not any(module.children())
        }
        eager = eager_plan(trace, options.reserve)
        graph = eager.problem.graph
        after_pass("single_assignment", graph)
        self.traced_ops = sum(map(g.is_op, graph.nodes))
        self.eager_peak, self.eager_work = eager.peak, eager.work
        merge_recomputed_ops(graph)
        if cuts is None:
            cuts = (
                find_cuts(graph, self.forward.allows_cut)
                if self.forward
                else find_cuts(graph, most_weights=self.eager_peak / 8)
            )
        for rewrite in [] if self.forward else passes_for(self.fused):
            rewrite(graph)
            after_pass(rewrite.__name__, graph)
        for named in [graph, *([self.forward.graph] if self.forward else [])]:
            name_nodes(named, self.leaf_modules)
        self._graph, self._cuts = graph, cuts
        self.problem, self._has_searched = self.new_problem(), False
        # Our rewrites add a few launches, which should not count as a slowdown. A step may also have no ops.
        unfused = eager.seconds if self.fused else Expander(self.problem).keep_all().seconds
        self.eager_seconds = unfused or self.problem.costs.launch

    def new_problem(self) -> Problem:
        setting = self.trace.device, self.options.reserve, bool(self.forward), self.fused
        probing = partial(measure_recipe, self.trace.prober), partial(compile_recipes, self.trace.prober)
        return Problem(self._graph, self._cuts, *setting, *probing)

    @property
    def budget(self) -> int | None:
        """In bytes, if the user gave one."""
        budget = self.options.budget
        return (budget and (budget.bytes or (budget.share and int(budget.share * self.eager_peak)))) or None

    def _search(self) -> Search:
        """A search from the first estimates, so that its result does not depend on the searches before it."""
        if self._has_searched:
            self.problem = self.new_problem()
        self._has_searched = True
        return Search(self.problem, self.forward.unreplayable(self.problem.cuts) if self.forward else ())

    def plan(self, budget: int | None = None) -> Plan:
        """The plan for `budget`, or by default for the options. It exceeds a budget that nothing found can meet."""
        budget = budget or self.budget
        if budget:
            plan = self._search().within(budget)
            if plan.peak <= budget:
                return plan
            search = self._search()
            leanest = search.leanest()
            # Always the same plan for "min", so that the budget which a refusal offers can be met again.
            plan = search.within(budget, leanest) if leanest.peak < budget else leanest
            return plan if plan.peak <= budget else leanest
        if self.options.budget:
            return self._search().leanest()
        if self.options.slowdown is None:
            return self._search().knee(self.eager_peak, self.eager_seconds)
        seconds = (1 + self.options.slowdown) * self.eager_seconds * (1 + 1e-9)
        plan = self._search().leanest(seconds)
        if plan.seconds > seconds:
            fastest = plan.seconds / self.eager_seconds - 1
            raise GradckptError(
                f"no plan is within {self.options.slowdown:+.0%} of eager's time",
                detail=f"The fastest is predicted at {fastest:+.0%}.",
                hint=f"allow a slowdown of {fastest + 0.01:.0%}",
            )
        return plan

    def reuse(self, stored: dict[str, Any]) -> Plan | None:
        """The stored plan, for a graph with the same outline."""
        if self.forward:
            segments = self.forward.unreplayable(self.problem.cuts)
            fits = all(map(self.forward.allows_cut, self.problem.cuts)) and all(
                s in stored["nesting"] for s in segments
            )
            return Expander(self.problem).expand(stored["nesting"]) if fits else None
        plan = confirmed(from_keys(self.problem, with_tiles_on_offer(self.problem, stored["steps"])))
        return plan if runs_each_pinned_op_in_turn(plan) else None

    def refusal(self, plan: Plan, least: int) -> GradckptError:
        """Says why the budget cannot be met."""
        index = int(plan.memory.argmax())
        step = plan.steps[index]
        op = step.members[-1] if step.members else None
        what = f"{'the backward of ' * op.meta['backward']}this line ({name_of(op.target)})" if op else "the loss"
        alive = [f"{value.meta['name']} {g.spec(value)}" for value in plan.alive_at(index)[:4]]
        alive += [f"{format_bytes(step.workspace)} of {'workspace' if op else 'reserve'}"] * (step.workspace > 0)
        forward = op and next((n for n in self.trace.graph.nodes if n.meta.get("position") == op.meta["position"]), op)
        offer = format_bytes(least, round_up=True)
        other_form = ', or use backward="scheduled"' * bool(self.forward)
        return GradckptError(
            f"no plan found for {type(self.trace.model).__name__} within {format_bytes(self.budget or 0)}",
            origin=forward.meta["origin"] if forward else None,
            detail=f"At the peak, {what} holds {', '.join(alive)}.\nThe smallest plan found peaks at {offer}.",
            hint=f"pass a budget of {offer.replace(' ', '')} or min, or reduce the batch{other_form}",
        )

    @property
    def setting(self) -> str:
        inputs = [str(node.meta["val"]) for node in self.trace.values if node.meta["source"].kind == "input"]
        name = f"{type(self.trace.model).__name__}({', '.join(inputs[:6])}) on {self.trace.device.type}"
        specs = (node.meta["val"] for node in self.trace.values)
        channels_last = any(len(spec.shape) > 3 and spec.order[-1] == 1 and spec.shape[-1] > 1 for spec in specs)
        casts = [f"{str(dtype).removeprefix('torch.')} autocast" for dtype in self.trace.autocast if dtype]
        return ", ".join([name, *casts, *["channels-last"] * channels_last])

    def record(self, plan: Plan) -> Record:
        stored = {"nesting": plan.nesting} if self.forward else {"steps": [step.key for step in plan.steps]}
        identity = fingerprint(self.trace), machine_key(self.trace.device)
        sizes = plan.peak, self.eager_peak
        return Record(
            self.options, self.setting, *identity, *sizes, outline(self.trace), {"cuts": plan.problem.cuts, **stored}
        )

    def emit(self, plan: Plan, made_from: dict | None = None) -> str:
        methods, kernels = (emit_autograd(plan, self.forward), []) if self.forward else emit_scheduled(plan)
        docstring = [
            f"Generated by gradckpt for {self.setting}.",
            "",
            f"Predicted step memory: {format_bytes(plan.peak)}, against {format_bytes(self.eager_peak)} for eager.",
            f"Backward: {self.options.backward}. Kernels: {'fused' if self.fused else 'aten'}.",
            "Use it as `model = Checkpointed(model)`. It holds no weights: `input_vars` is the flat list of the",
            "model's inputs, parameters and buffers, in the order of their first use.",
        ]
        return emit_module(docstring, methods, kernels, made_from or {}, self.record(plan).as_literals())
