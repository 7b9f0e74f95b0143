"""Walk the aten graph: compute what does not depend on the input, and give the rest to the rules."""

import inspect
import operator
import textwrap
from collections import defaultdict
from dataclasses import replace
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from gradckpt import ops
from gradckpt.errors import GradckptError, Origin
from gradckpt.exporting.caffe import activations, normalisation  # noqa: F401  (these import every other rule)
from gradckpt.exporting.caffe.net import RULES, Blob, Inexpressible, Net
from gradckpt.exporting.inference import Inference, path_in_model
from gradckpt.spec import Spec
from gradckpt.trace import trace_inference


def convert(inference: Inference, output_names: list[str]) -> list[Any]:
    """The layers of the net, with their weights. Refuses once, with every op that Caffe cannot express."""
    converter = _Converter(inference, output_names)
    converter.run()
    if converter.problems:
        count = sum(map(len, converter.problems.values()))
        raise GradckptError(
            f"Caffe cannot express {count} {'op' if count == 1 else 'ops'} of {inference.title}",
            detail=_listing(converter.problems),
            hint="replace these, or export to ONNX, which has far more operators",
        )
    return converter.net.finish(output_names)


class _Converter:
    def __init__(self, inference: Inference, output_names: list[str]) -> None:
        self.inference, self.output_names = inference, output_names
        inputs = inference.inputs_to_trace()
        try:
            self.trace = trace_inference(inference, inputs)
        except GradckptError as refusal:
            refusal.origin = refusal.origin and _within_model(refusal.origin)
            raise
        self.net = Net(len(inputs[inference.is_batched.index(True)]), [*inference.input_names, *output_names])
        self.leaf_paths = {path for path, module in inference.named_modules() if not list(module.children())}
        self.values: dict[Node, Any] = dict(self.trace.values)
        self.varying: set[Node] = set()  # the nodes that depend on the input
        self.overwritten: dict[Node, Node] = {}  # by which op, through another view of the same memory
        self.problems: dict[str, list[Origin]] = defaultdict(list)

    def run(self) -> None:
        # After the results come the tensors that the model stores on itself.
        results: Any = self.trace.graph.output_node().args[0]
        results = results[: len(self.output_names)]
        needed = _ancestors(self.trace.graph, results)
        self._declare_inputs()
        aliases: dict[int, list[Node]] = defaultdict(list)
        for node in self.trace.graph.nodes:
            if node.op == "call_function":
                self._evaluate(node, node in needed)
            if isinstance(storage := node.meta.get("storage"), int):
                self._note_writes(node, aliases)
                aliases[storage].append(node)
        self._declare_outputs(results)

    def _evaluate(self, node: Node, is_needed: bool) -> None:
        if _is_random(node) or not self.varying.isdisjoint(node.all_input_nodes):
            self.varying.add(node)
            if is_needed:
                self.values[node] = self._translate(node)
        else:
            function: Any = node.target
            args, kwargs = map_arg((node.args, node.kwargs), self.values.__getitem__)
            self.values[node] = function(*args, **kwargs)

    def _declare_inputs(self) -> None:
        inference = self.inference
        nodes = [node for node in self.trace.graph.find_nodes(op="placeholder") if node.meta["source"].kind == "input"]
        for node, name, example, batched in zip(nodes, inference.input_names, inference.example, inference.is_batched):
            if example.dtype != torch.float32 or not batched:
                self._report(f"input {name!r}: Caffe's inputs are batches of floats", node)
            self.varying.add(node)
            self.values[node] = self.net.add_input(name, tuple(example.shape), node.meta["val"].shape)

    def _declare_outputs(self, results: list[Node]) -> None:
        for name, result in zip(self.output_names, results, strict=True):
            try:
                if result not in self.varying:
                    raise Inexpressible("it does not depend on the input")
                self.net.add_output(name, self._read(result))
            except Inexpressible as reason:
                # An op that was refused already says enough.
                if result not in self.varying or self.values[result].name:
                    self._report(f"output {name!r}: {reason}", result.all_input_nodes[0])

    def _translate(self, node: Node) -> Any:
        source = node.all_input_nodes[0] if node.target is operator.getitem else node
        result = node.meta["val"]
        try:
            if source is not node:
                made = self.values[source][node.args[1]]
                if made is None:
                    raise Inexpressible("Caffe gives its values only, not its indices or statistics")
            else:
                made = self._apply_rule(node)
        except Inexpressible as reason:
            self._report(f"{_op_name(source)}: {reason}", node)
            # Carry on with nameless blobs, to find the other problems too.
            return [_nameless(each) for each in result] if isinstance(result, list) else _nameless(result)
        return made if isinstance(result, list) else replace(made, shape=result.shape)

    def _apply_rule(self, node: Node) -> Any:
        function = RULES.get(_op_name(node)) if ops.is_aten(node.target) else None
        if _is_random(node):
            raise Inexpressible("it draws random numbers, even in eval mode")
        if function is None:
            raise Inexpressible("Caffe has no layer for it")
        # Blame only the op that leaves float32, not all that follow it.
        if not _is_float32(node) and all(map(_is_float32, self.varying.intersection(node.all_input_nodes))):
            raise Inexpressible(f"Caffe computes in float32 only, not {node.meta['val'].dtype}")
        args, kwargs = map_arg((node.args, node.kwargs), self._read)
        try:
            inspect.signature(function).bind(self.net, *args, **kwargs)
        except TypeError:
            raise Inexpressible(f"Caffe has no layer for its form {node.target}") from None
        self.net.begin(node, self._layer_name(node))
        return function(self.net, *args, **kwargs)

    def _read(self, node: Node) -> Any:
        if writer := self.overwritten.pop(node, None):
            self._report(f"{_op_name(writer)}: it writes to a tensor through a view or an index", writer)
        return self.values[node]

    def _note_writes(self, node: Node, aliases: dict[int, list[Node]]) -> None:
        """Layers never work in place, so the other names of a tensor would not see the write."""
        if node in self.varying:
            for target in ops.written_arguments(node.target, node.args, node.kwargs):
                base, *_ = others = aliases[target.meta["storage"]]
                # Two parts of one tensor may not overlap. If they do, verification finds it.
                whole = [each for each in others if _count(base) in (_count(each), _count(target))]
                self.overwritten |= dict.fromkeys(whole, node)

    def _layer_name(self, node: Node) -> str:
        """A layer's own module, or the op within a module that has children."""
        path = node.meta["origin"].module
        if path_in_model(path) and path in self.leaf_paths:
            return path_in_model(path)
        return f"{path_in_model(path)}/{_op_name(node).lstrip('_')}".lstrip("/")

    def _report(self, problem: str, node: Node) -> None:
        self.problems[problem].append(_within_model(node.meta["origin"]))


def _within_model(origin: Origin) -> Origin:
    return replace(origin, module=path_in_model(origin.module))


def _op_name(node: Node) -> str:
    return ops.name_of(node.target).removesuffix("_")


def _nameless(result: Spec | None) -> Blob | None:
    return None if result is None else Blob("", result.shape, result.shape)


def _count(node: Node) -> int:
    return node.meta["val"].numel


def _is_float32(node: Node) -> bool:
    return isinstance(node.meta["val"], list) or node.meta["val"].dtype == torch.float32


def _is_random(node: Node) -> bool:
    return ops.is_random(node.target, node.args, node.kwargs)


def _ancestors(graph: Graph, results: list[Node]) -> set[Node]:
    needed = set(results)
    for node in reversed(graph.nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    return needed


def _listing(problems: dict[str, list[Origin]]) -> str:
    """Each problem, and under it each line that has it, with the modules that run the line."""
    lines = []
    for problem, origins in problems.items():
        lines.append(problem)
        for line in dict.fromkeys(replace(origin, module="") for origin in origins):
            modules = dict.fromkeys(each.module for each in origins if (each.file, each.line) == (line.file, line.line))
            lines.append(textwrap.indent(str(replace(line, module=", ".join(filter(None, modules)))), "  "))
    return "\n".join(lines)
