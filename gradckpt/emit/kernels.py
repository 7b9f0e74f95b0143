"""Writes a recipe as a function of its own, and measures it by running that text."""

from collections import Counter
from collections.abc import Callable
from typing import Any

from torch.fx import Node

from gradckpt import graph as g
from gradckpt import ops, runtime
from gradckpt.emit import spelling
from gradckpt.measure.probe import Prober, leaves, same_bits
from gradckpt.plan.recipes import Recipe, arguments_of
from gradckpt.runtime.kernel import Kernel, intercepting_fused_kernels
from gradckpt.runtime.module import execute

_PRELUDE = f"import torch\nfrom gradckpt.runtime import {', '.join(runtime.__all__)}\naten = torch.ops.aten\n"
_NAME = "kernel_body"


def result_names(op: Node, name: Callable[[Node], str]) -> str:
    """The left side of an assignment from `op`."""
    if not isinstance(op.meta["val"], list):
        return name(g.root(op))
    items = {item.args[1]: name(g.root(item)) for item in g.results(op)}
    return ", ".join(items.get(index, "_") for index in range(len(op.meta["val"]))) + "," * (len(op.meta["val"]) == 1)


def definition(recipe: Recipe) -> str:
    """Names inside come from the ops, so that the same kernel in another block has the same text."""
    arguments = arguments_of(recipe.members)
    names: dict[Node, str] = {}
    counts: Counter[str] = Counter()

    def add_name(node: Node, base: str) -> None:
        counts[base] += 1
        names[node] = f"{base}_{counts[base]}"

    for argument in arguments:
        add_name(argument, "x" if len(getattr(g.spec(argument), "shape", ())) > 1 else "v")
    parameters = list(names.values())

    def expression(node: Node) -> str:
        return names.get(node) or spelling.call(node.target, node.args, node.kwargs, expression)

    lines = []
    last_reader = {value: op for op in recipe.members for value in g.inputs(op)}
    for op in recipe.members:
        text = spelling.call(op.target, op.args, op.kwargs, expression)
        for result in g.results(op):
            add_name(g.root(result), ops.name_of(op.target).strip("_").removeprefix("native_"))
        lines.append(f"{result_names(op, names.__getitem__)} = {text}")
        done = [v for v in g.inputs(op) if last_reader[v] is op and v not in (*recipe.inputs, *recipe.outputs)]
        if done and not recipe.fused and op is not recipe.members[-1]:
            lines.append(f"del {', '.join(names[value] for value in done)}")
    lines.append(f"return {', '.join(names[value] for value in returned(recipe))}")
    return "\n".join(
        [*_decorator(recipe, arguments), *spelling.function(f"{_NAME}({', '.join(parameters)})", "", lines)]
    )


def returned(recipe: Recipe) -> list[Node]:
    return [value for value in recipe.outputs if not g.external(value)]


def _decorator(recipe: Recipe, arguments: list[Node]) -> list[str]:
    manner = ["fused=True"] * recipe.fused
    if tiling := recipe.tiling:
        dims = [tiling.dims.get(argument) for argument in arguments]
        manner += [f"tiles={tiling.count}", f"dims={dims}", f"output_dims={list(tiling.output_dims)}"]
    orders = [list(g.spec(value).order) for value in returned(recipe)]
    return [f"@kernel({', '.join(manner)}, orders={orders})"] if manner else []


class KernelTable:
    """The distinct kernels of a file."""

    def __init__(self) -> None:
        self._names: dict[str, str] = {}

    def name(self, recipe: Recipe) -> str:
        return self._names.setdefault(definition(recipe), f"kernel_{len(self._names)}")

    def definitions(self) -> list[str]:
        return [text.replace(_NAME, name, 1) for text, name in self._names.items()]


def measure_recipe(prober: Prober, recipe: Recipe) -> bool:
    """Sets the recipe's workspace. False if it cannot run, or gives other bits or another layout than its plain ops."""
    arguments = arguments_of(recipe.members)
    if any(g.spec(argument) is None for argument in arguments):
        return True  # it takes a number that is known only at run time
    text = definition(recipe)
    options = {"into": arguments.index(recipe.overwrites)} if recipe.is_kernel and recipe.overwrites else {}
    own_check = None if recipe.is_kernel else recipe.members[-1].meta.get("check")
    loaded: list[Any] = []

    def run(*args: Any, **options: Any) -> Any:
        loaded[:] = loaded or [execute(_PRELUDE + text)[_NAME]]
        return loaded[0](*args, **options)

    def tiles_agree(fresh: Callable, results: list) -> bool:
        if recipe.fused:
            results.clear()
            with intercepting_fused_kernels(Kernel.plain):
                results += leaves(run(*fresh()[0]))
        return all(map(same_bits, results, leaves(loaded[0].body(*fresh()[0]))))

    expected = [g.spec(value) for value in returned(recipe)]
    name = f"{ops.name_of(recipe.members[-1].target)}\n{text}\n{own_check and own_check.args}"
    check = tiles_agree if recipe.tiling else own_check
    measured = prober.measure(name, run, ([g.spec(argument) for argument in arguments], options), expected, check)
    if measured.results is not None:
        recipe.workspace = measured.workspace
    optional = recipe.is_kernel or g.is_alternative(recipe.members[-1])
    return not optional or (measured.agrees and measured.results in (None, expected))
