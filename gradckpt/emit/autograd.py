"""The `autograd` form: the forward pass alone, in nested checkpoints, with autograd's own backward."""

import itertools
import operator
from collections.abc import Callable

from torch.fx import Node

from gradckpt import graph as g
from gradckpt.emit import spelling
from gradckpt.emit.kernels import result_names
from gradckpt.emit.scope import Scope, module_span
from gradckpt.plan.schedule import Nesting, Plan, segments_in
from gradckpt.rewrite.for_autograd import ForwardGraph, apply_function, set_data
from gradckpt.rewrite.snapshots import may_change


def emit_autograd(plan: Plan, forward: ForwardGraph) -> list[list[str]]:
    assert plan.nesting is not None
    writer = _Writer(plan, forward)
    variables = forward.graph.find_nodes(op="placeholder")
    changing = [str(node.meta["index"]) for node in variables if forward.changes(node) or may_change(node)]
    start = f'input_vars = InputVars(input_vars, "{plan.problem.device}", draws={plan.problem.draws}, changing={{'
    repointed = [node.meta["index"] for node in variables if node.meta.get("repointed")]
    body = spelling.wrapped(start, changing, f"}}, repointed={repointed})" if repointed else "})")
    body += writer.calls(plan.nesting)
    outputs = [f"input_vars[{n.meta['index']}]" if n.op == "placeholder" else n.meta["name"] for n in writer.outputs]
    driver = spelling.function("forward_(self, input_vars)", "", [*body, *spelling.wrapped("return [", outputs, "]")])
    return [driver, *map(writer.segment, range(plan.problem.segments)), *writer.groups]


class _Writer:
    def __init__(self, plan: Plan, forward: ForwardGraph) -> None:
        self.forward, self.count = forward, plan.problem.segments
        self.outputs, _ = g.outputs_and_gradients(forward.graph)
        self.groups: list[list[str]] = []
        self.ops: list[list[Node]] = [[] for _ in range(self.count)]
        self.homes: dict[Node, int] = {}
        self.uses: dict[Node, list[int]] = {}
        self.copied: list[list[Node]] = [[] for _ in range(self.count)]
        segment_of = plan.problem.segment_of
        for node in forward.graph.nodes:
            if node.op == "call_function":
                home = self.homes[node] = segment_of(g.producer(node))
                self.uses[node] = [
                    self.count if user.op == "output" else segment_of(g.producer(user)) for user in node.users
                ]
                self.ops[home] += [node] * (node.target is not operator.getitem)
                storage = node.meta["storage"]
                writes = forward.writes.get(storage, ()) if isinstance(storage, int) else ()
                for segment in {plan.problem.segment_at(position) for position in writes} & set(self.uses[node]) - {
                    home
                }:
                    self.copied[segment].append(node)

    def inputs(self, segments: list[int]) -> list[Node]:
        wanted = (arg for segment in segments for op in self.ops[segment] for arg in op.all_input_nodes)
        return [arg for arg in dict.fromkeys(wanted) if self.homes.get(arg, self.count) < segments[0]]

    def results(self, segments: list[int]) -> list[Node]:
        made = (node for s in segments for node in [*self.copied[s], *itertools.chain(*map(g.results, self.ops[s]))])
        return [node for node in dict.fromkeys(made) if max(self.uses[node], default=0) > segments[-1]]

    def calls(self, nesting: Nesting) -> list[str]:
        lines = []
        for item in nesting:
            segments = segments_in(item)
            inputs, results = self.inputs(segments), self.results(segments)
            arguments = ", ".join(["input_vars", *(node.meta["name"] for node in inputs)])
            if isinstance(item, int):
                text = f"self.jojo_{item}({arguments})"
            else:
                text = (
                    f"checkpoint(self.jojo_{segments[0] if item == segments[:1] else self._group(item)}, {arguments})"
                )
            assigned = f"{', '.join(node.meta['name'] for node in results)} = " if results else ""
            lines.append(f"{assigned}{text}  # {spelling.plain_text(self._title(segments).split(',')[0])}")
            if done := [node.meta["name"] for node in inputs if max(self.uses[node]) <= segments[-1]]:
                lines.append(f"del {', '.join(done)}")
        return lines

    def _title(self, segments: list[int]) -> str:
        first, last = (module_span(self.ops[segment])[1] for segment in (segments[0], segments[-1]))
        return first if len(segments) == 1 else f"{first.split(',')[0]} to {last.split(',')[0]}"

    def _group(self, nesting: Nesting) -> int:
        segments = segments_in(nesting)
        body = self.calls(nesting)
        number = self.count + len(self.groups)
        self.groups.append(self._method(number, segments, body, lambda node: node.meta["name"]))
        return number

    def _method(self, number: int, segments: list[int], body: list[str], name: Callable[[Node], str]) -> list[str]:
        parameters = ", ".join(["self", "input_vars", *map(name, self.inputs(segments))])
        ending = f"return {', '.join(map(name, self.results(segments))) or None}"
        return spelling.function(f"jojo_{number}({parameters})", f"{self._title(segments)}.", [*body, ending])

    def segment(self, number: int) -> list[str]:
        ops = self.ops[number]
        name = Scope(module_span(ops)[0], (node for op in ops for node in [*op.all_input_nodes, *g.results(op)]))
        variables = {
            arg.meta["index"]: name(arg) for op in ops for arg in op.all_input_nodes if arg.op == "placeholder"
        }
        lines = spelling.take_input_vars(variables, "input_vars")
        lines += [f"{name(node)} = {name(node)}.clone()  # a replay needs the original" for node in self.copied[number]]
        last_use = {node: op for op in ops for node in [*g.results(op), *op.all_input_nodes] if node in self.homes}
        results = self.results([number])
        for no_grad, run in itertools.groupby(ops, key=lambda op: op.meta["no_grad"]):
            statements = []
            for op in run:
                if op.target is apply_function:
                    text = f"{name(g.argument(op))}({', '.join(spelling.literal(arg, name) for arg in op.args[1:])})"
                elif op.target is set_data:
                    text = f"{name(g.argument(op))}.data = {name(g.argument(op, 1))}"
                elif op.meta.get("is_data"):
                    text = f"{name(g.argument(op))}.data"
                else:
                    text = spelling.call(op.target, op.args, op.kwargs, name)
                made = g.results(op)
                statements.append(
                    (f"{result_names(op, name)} = " if made else "") + text + spelling.note(op, [*made, None][0])
                )
                done = [
                    node for node in [*op.all_input_nodes, *made] if last_use.get(node) is op and node not in results
                ]
                statements += [f"del {', '.join(map(name, done))}"] if done and op is not ops[-1] else []
            lines += ["with torch.no_grad():", *spelling.indented(statements)] if no_grad else statements
        return self._method(number, [number], lines, name)
