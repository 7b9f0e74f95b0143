"""Writes a recipe as a function of its own, and measures it by running that text."""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Node

from gradckpt import graph as g
from gradckpt import ops, runtime, torch_private
from gradckpt.emit import spelling
from gradckpt.errors import GradckptError
from gradckpt.measure.probe import Prober, leaves, same_bits
from gradckpt.measure.room import is_out_of_memory
from gradckpt.plan.recipes import Recipe, Use, arguments_of
from gradckpt.plan.tiling import for_any_rows
from gradckpt.runtime.kernel import compile_together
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
        if node in names:
            return names[node]
        return spelling.call(node.target, for_any_rows(node) if recipe.tiling else node.args, node.kwargs, expression)

    lines = []
    last_reader = {value: op for op in recipe.members for value in g.inputs(op)}
    for op in recipe.members:
        text = spelling.call(op.target, op.args, op.kwargs, expression)
        for result in g.results(op):
            add_name(g.root(result), ops.name_of(op.target).strip("_").removeprefix("native_"))
        lines.append(f"{result_names(op, names.__getitem__)} = {text}")
        done = [v for v in g.inputs(op) if last_reader[v] is op and v not in (*recipe.inputs, *recipe.outputs)]
        if done and op is not recipe.members[-1]:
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


def _loaded(text: str) -> Callable:
    return execute(_PRELUDE + text)[_NAME]


def _options(recipe: Recipe, in_place: bool) -> dict[str, int]:
    return {"into": arguments_of(recipe.members).index(recipe.overwrites)} if in_place else {}  # type: ignore[arg-type]


def compile_recipes(prober: Prober, uses: Sequence[Use]) -> None:
    if prober.gave_up or not uses:
        return

    def call(recipe: Recipe, in_place: bool) -> None:
        args = [g.spec(argument).empty() for argument in arguments_of(recipe.members)]
        _loaded(definition(recipe))(*args, **_options(recipe, in_place))

    # A kernel that fails here fails again when it is measured, and is then withdrawn on its own.
    with suppress(Exception), torch.no_grad(), torch_private.without_autocast():
        compile_together(partial(call, *use) for use in uses)


def measure_recipe(prober: Prober, recipe: Recipe, in_place: bool = False) -> int | None:
    """The recipe's workspace. None if it cannot run, or gives other bits or another layout than its plain ops."""
    arguments = arguments_of(recipe.members)
    if any(g.spec(argument) is None for argument in arguments):
        return recipe.workspace  # it takes a number that is known only at run time
    text = definition(recipe)
    kernel: Any = cache(partial(_loaded, text))
    own_check = None if recipe.is_kernel else recipe.members[-1].meta.get("check")

    def tiles_agree(fresh: Callable, results: list) -> bool:
        return all(map(same_bits, results, leaves(kernel().body(*fresh()[0]))))

    expected = [g.spec(value) for value in returned(recipe)]
    name = f"{ops.name_of(recipe.members[-1].target)}\n{text}\n{own_check and own_check.args}"
    check = None if recipe.fused else tiles_agree if recipe.tiling else own_check
    specs = [g.spec(argument) for argument in arguments], _options(recipe, in_place)
    optional = recipe.is_kernel or g.is_alternative(recipe.members[-1])
    try:
        measured = prober.measure(name, lambda *args, **options: kernel()(*args, **options), specs, expected, check)
    except GradckptError as error:
        if optional and is_out_of_memory(error):
            return None
        raise
    if optional and not (measured.agrees and measured.results in (None, expected)):
        return None
    return recipe.workspace if measured.results is None else measured.workspace
