"""The `scheduled` form: each `jojo_N` has a companion that holds its replays and its gradient ops."""

import itertools
from collections.abc import Sequence

from torch.fx import Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.emit import spelling
from gradckpt.emit.kernels import KernelTable, result_names, returned
from gradckpt.emit.layouts import takes_any_layout
from gradckpt.emit.scope import Scope, module_span
from gradckpt.plan.joining import with_halves_joined
from gradckpt.plan.recipes import WRITES_TO_OUT, Recipe, arguments_of
from gradckpt.plan.schedule import Plan
from gradckpt.rewrite.ignored_outputs import gradient_sources
from gradckpt.units import format_bytes


def emit_scheduled(plan: Plan) -> tuple[list[list[str]], list[str]]:
    """The class's methods, and the kernels that they call."""
    writer = _Writer(*with_halves_joined(plan))
    forwards = [writer.forward(segment) for segment in range(plan.problem.segments)]
    backwards = [writer.backward(segment) for segment in reversed(range(plan.problem.segments))]
    methods = [writer.driver()]
    for pair in zip(forwards, reversed(backwards)):
        methods += pair
    return methods, writer.kernels.definitions()


class _Writer:
    def __init__(self, plan: Plan, joined: set[int]) -> None:
        self.plan, self.problem, self.joined = plan, plan.problem, joined
        self.kernels = KernelTable()
        self.outputs, _ = g.outputs_and_gradients(self.problem.graph)
        own_ops: list[list[Node]] = [[] for _ in range(self.problem.segments)]
        for op in self.problem.plain:
            if not op.meta["backward"]:
                own_ops[self.problem.segment_of(op)].append(op)
        spans = list(map(module_span, own_ops))
        self.modules = [module for module, _ in spans]
        self.titles = [title for _, title in spans]
        self.sources = gradient_sources(self.problem.graph) if len(self.problem.seeds) > 1 else {}
        self.stored: set[Node] = set()  # the values in the frame
        self.read: set[int] = set()  # the `input_vars` that the backwards written so far ask the frame for
        # The markers hold on to outputs and gradients for the caller's sake; the frame need not.
        self.released: list[list[Node]] = [[] for _ in plan.steps]
        read_later: set[Node] = set()
        for index, needs in reversed(list(enumerate(self._needs()))):
            made = plan.steps[index].outputs
            self.released[index] = [v for v in (*needs, *made) if v not in read_later and not g.external(v)]
            read_later.difference_update(made)
            read_later.update(needs)
        self.changed_in_backward = {
            g.external(state) for state in g.find(self.problem.graph, g.updated) if state.meta["backward"]
        }
        # Eager's own checkpoints would compute from the new values, where the plan has only the old.
        state = [node for node in self.problem.graph.find_nodes(op="placeholder") if not node.meta.get("recomputed")]
        self.unguarded = {
            "overwritten": {node for node in state if node.meta.get("replays_from_copy")},
            "repointed": {node for node in state if node.meta.get("afresh")},
        }

    def _needs(self) -> list[Sequence[Node]]:
        needs: list[Sequence[Node]] = [step.inputs for step in self.plan.steps]
        for segment, pairs in enumerate(self.problem.deliveries):
            marker = self.plan.parts[self.problem.backward_part(segment)][-1]
            needs[marker] = list(dict.fromkeys(g.root(gradient) for _, gradient in pairs))
        return needs

    def driver(self) -> list[str]:
        lines = [f'step = Step(input_vars, "{self.problem.device}")']
        for segment, pairs in enumerate(self.problem.deliveries):
            kept = format_bytes(sum(map(self.problem.size, self.plan.kept(segment))))
            lines.append(f"# {spelling.plain_text(self.titles[segment].split(',')[0])}: keeps {kept}")
            trains = [str(index) for index in sorted(owner.meta["index"] for owner, _ in pairs)]
            start = f"step.checkpoint(self.jojo_{segment}, self.jojo_{segment}_backward"
            lines += spelling.wrapped(f"{start}, trains=[", trains, "])") if trains else [f"{start})"]
        with_gradient = {seed.meta["index"] for seed in self.problem.seeds}
        constant = [index for index in range(len(self.outputs)) if index not in with_gradient]
        lists = {"constant": constant} if constant else {}
        lists |= {"read": sorted(self.read), "replayed": self._replayed()}
        options = (spelling.wrapped(f"{key}=[", map(str, indices), "],", 12) for key, indices in lists.items())
        lines += ["return step.outputs(", *spelling.indented(itertools.chain(*options)), ")"]
        return spelling.function("forward_(self, input_vars)", "", lines)

    def _replayed(self) -> list[int]:
        """The `input_vars` of which backward needs the values that forward saw."""
        read = set()
        for segment in range(self.problem.segments):
            for index in self.plan.parts[self.problem.backward_part(segment)]:
                for op in self.plan.steps[index].members:
                    state = filter(None, map(g.external, g.inputs(op)))
                    # The model's own checkpoints count, since eager would replay those.
                    read |= {node for node in state if not op.meta["backward"] or node.meta.get("recomputed")}
        return sorted(node.meta["index"] for node in read - self.changed_in_backward)

    def forward(self, segment: int) -> list[str]:
        body = _Body(self, segment, segment)
        if segment == self.problem.segments - 1:
            body.lines += spelling.wrapped("frame.outputs = [", body.final_expressions(self.outputs), "]")
        variables = {value.meta["index"]: body.name(value) for value in body.externals}
        lines = [*spelling.take_input_vars(variables, "frame.input_vars"), *body.lines, *body.keep()]
        return spelling.function(f"jojo_{segment}(self, frame)", f"{self.titles[segment]}.", lines)

    def backward(self, segment: int) -> list[str]:
        body = _Body(self, segment, self.problem.backward_part(segment))
        pairs = sorted(self.problem.deliveries[segment], key=lambda pair: pair[0].meta["index"])
        gradients = body.final_expressions([gradient for _, gradient in pairs])
        for place, (_, gradient) in enumerate(pairs):
            if 0 < len(self.sources.get(gradient, ())) < len(self.problem.seeds):
                gradients[place] = (
                    f"frame.if_reached({gradients[place]}, {', '.join(map(str, self.sources[gradient]))})"
                )
        changing = {v.meta["index"]: body.name(v) for v in body.externals if v in self.changed_in_backward}
        checked = sorted((v.meta["index"], body.name(v)) for v in body.externals if v not in self.changed_in_backward)
        self.read.update(index for index, _ in checked)
        arguments = [str(index) for index, _ in checked]
        for keyword, state in self.unguarded.items():
            indices = sorted(v.meta["index"] for v in body.externals if v in state)
            arguments += [f"{keyword}={indices}"] if indices else []
        source = f"frame.inputs({', '.join(arguments)})"
        lines = spelling.take_input_vars(changing, "frame.input_vars")
        lines += spelling.unpacking([name for _, name in checked], source) if checked else []
        lines += [*body.lines, *body.keep(), *spelling.wrapped("return [", gradients, "]")]
        replays = len(self.plan.replays(segment))
        title = f"{self.titles[segment].split(',')[0]}: replays {replays} op{'s' * (replays != 1)}."
        return spelling.function(f"jojo_{segment}_backward(self, frame)", title, lines)


class _Body:
    """The statements of one part of the step."""

    def __init__(self, writer: _Writer, segment: int, part: int) -> None:
        self.writer, self.indices = writer, writer.plan.parts[part]
        steps = (writer.plan.steps[index] for index in self.indices)
        values = (g.external(value) or value for step in steps for value in (*step.inputs, *step.outputs))
        self.scope = Scope(writer.modules[segment], values)
        self.lines: list[str] = []
        self.local: dict[Node, bool] = {}  # and whether the frame lacks it
        self.externals: dict[Node, None] = {}
        self.ending = {value for index in self.indices for value in writer.released[index]}
        indices = iter(self.indices[:-1])
        for index in indices:
            if index in writer.joined:
                self._joined(writer.plan.steps[index : index + 2])
                self._release([*writer.released[index], *writer.released[next(indices)]])
            else:
                self._step(writer.plan.steps[index], writer.plan.freed[index])
                self._release(writer.released[index])

    def name(self, value: Node) -> str:
        return self.scope(g.external(value) or value)

    def expression(self, node: Node) -> str:
        return (
            spelling.call(node.target, node.args, node.kwargs, self.expression) if g.is_view(node) else self.name(node)
        )

    def final_expressions(self, nodes: Sequence[Node]) -> list[str]:
        self._fetch([g.root(node) for node in nodes])
        for value in self.writer.released[self.indices[-1]]:
            self.local.pop(value, None)
        return list(map(self.expression, nodes))

    def keep(self) -> list[str]:
        new = [value for value, is_new in self.local.items() if is_new]
        self.writer.stored.update(new)
        return spelling.wrapped("frame.keep(", (f"{v.meta['name']}={self.name(v)}" for v in new), ")") if new else []

    def _fetch(self, values: Sequence[Node]) -> None:
        for value in values:
            if placeholder := g.external(value):
                self.externals[placeholder] = None
            elif value not in self.local:
                ends_here = value in self.ending or value not in self.writer.stored
                if value in self.writer.stored:
                    source = f'frame.{"pop" if ends_here else "peek"}("{value.meta["name"]}")'
                else:
                    as_it_is = ", any_layout=True" * takes_any_layout(self.writer.plan, value)
                    source = f"frame.gradient({value.meta['index']}{as_it_is})"
                self.local[value] = ends_here
                self.lines.append(f"{self.name(value)} = {source}")

    def _step(self, recipe: Recipe, freed: list[Node]) -> None:
        self._fetch(recipe.inputs)
        op = recipe.members[-1]
        into = recipe.overwrites if recipe.overwritten in freed else None
        if recipe.is_kernel:
            arguments = arguments_of(recipe.members)
            parts = [*map(self.expression, arguments), *([f"into={arguments.index(into)}"] if into else [])]
            names = ", ".join(map(self.name, returned(recipe)))
            text = f"{names} = {self.writer.kernels.name(recipe)}({', '.join(parts)})"
        elif g.updates(op):
            text = self._writing(op, recipe.overwritten if into else None)
        else:
            text = self._call(op, into)
        self.lines.append(text + spelling.note(op, next(iter(returned(recipe)), None)))
        self.local |= dict.fromkeys(returned(recipe), True)

    def _joined(self, halves: list[Recipe]) -> None:
        for_input, for_weights = sorted(halves, key=lambda half: "joined" in half.members[0].meta)
        [op], [gradient] = for_weights.members, for_input.outputs
        self._fetch([*for_weights.inputs, *for_input.inputs])
        names = self.name(gradient) + result_names(op, self.name).removeprefix("_")
        text = spelling.call(op.target, (*op.args[:-1], [True, *op.args[-1][1:]]), {}, self.expression)
        self.lines.append(f"{names} = {text}{spelling.note(op, gradient)}")
        self.local |= dict.fromkeys([gradient, *for_weights.outputs], True)

    def _release(self, released: list[Node]) -> None:
        for value in released:
            del self.local[value]
        if released:
            self.lines.append(f"del {', '.join(map(self.name, released))}")

    def _assigned(self, op: Node, text: str) -> str:
        return f"{result_names(op, self.name)} = {text}" if g.results(op) else text

    def _call(self, op: Node, into: Node | None) -> str:
        target, kwargs = op.target, dict(op.kwargs)
        if into and target in WRITES_TO_OUT:
            kwargs["out"] = into
        elif into:
            if out := ops.with_out(target):
                target, kwargs[ops.argument_names(out)[-1]] = out, into
            else:
                target = ops.in_place(target)  # type: ignore[arg-type, assignment]
        return self._assigned(op, spelling.call(target, op.args, kwargs, self.expression))

    def _writing(self, op: Node, free: Node | None) -> str:
        """An op that has no out-of-place twin changes a copy, unless nothing else needs the original."""
        renamed = {}
        for state in g.updates(op):
            if not g.external(state):
                before = g.argument(state)
                self.lines.append(f"{self.name(state)} = {self.name(before)}{'' if before is free else '.clone()'}")
                renamed[before] = state

        def expression(node: Node) -> str:
            if g.is_view(node):
                return spelling.call(node.target, node.args, node.kwargs, expression)
            # As in eager, such a write leaves the version alone.
            is_data = g.external(node) and node.meta["storage"] in op.meta.get("through_data", ())
            return self.name(renamed.get(node, node)) + (".data" if is_data else "")

        return self._assigned(op, spelling.call(op.target, op.args, op.kwargs, expression))
