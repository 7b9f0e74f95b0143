"""A recipe is one way to compute some values: an op, or a chain of ops run as one kernel. A plan is a list of them."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from torch.fx import Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.plan.tiling import Tiling
from gradckpt.runtime import primitives

WRITES_TO_OUT = (primitives.batch_norm_apply, primitives.relu_backward_from_bits)


@dataclass(eq=False)
class Recipe:
    members: tuple[Node, ...]  # none for a marker, which ends a part of the step
    inputs: tuple[Node, ...]
    outputs: tuple[Node, ...]
    tiling: Tiling | None = None
    fused: bool = False
    overwrites: Node | None = None  # the argument whose memory the first output takes, if nothing needs it later
    seconds: float = 0.0
    workspace: int = 0
    # Whether it overwrote, in each measurement so far. With none, a kernel's workspace is an estimate.
    measured: tuple[bool, ...] = ()
    pinned: bool = False
    # The first and last part of the step in which it may run. The parts are the segments' forwards, then backwards.
    parts: tuple[int, int] = (0, 0)

    @property
    def is_kernel(self) -> bool:
        return self.fused or self.tiling is not None

    @cached_property
    def overwritten(self) -> Node | None:
        return self.overwrites and g.root(self.overwrites)

    @cached_property
    def key(self) -> str:
        """Names the recipe in a stored plan. It is the same at any input size."""
        names = "+".join(op.meta["name"] for op in self.members)
        tiled = f"/{self.tiling.label}" if self.tiling else ""
        into = f">{self.overwritten.meta['name']}" if self.overwritten else ""
        return names + tiled + "/fused" * self.fused + into


class Use(NamedTuple):
    recipe: Recipe
    in_place: bool


def outputs_of(op: Node) -> list[Node]:
    return [g.root(value) for value in g.results(op) + g.updates(op)]


def arguments_of(members: Iterable[Node]) -> list[Node]:
    """What a kernel of these ops is given. Views of other values are taken outside it, and stand-ins made inside."""
    members = list(members)
    inner = {value for op in members for value in outputs_of(op)}
    made: set[Node] = set()
    found = []
    for op in members:
        for arg in op.all_input_nodes:
            arg = g.argument(arg) if arg.target is primitives.stand_in else arg
            if g.root(arg) not in made & inner:
                found.append(arg)
        made.update(outputs_of(op))
    return list(dict.fromkeys(found))


def can_overwrite(op: Node) -> bool:
    if op.target in WRITES_TO_OUT:
        return True
    if not ops.is_pointwise(op.target) or g.results(op) != [op]:
        return False
    return bool(ops.in_place(op.target) or ops.with_out(op.target))


def with_overwrites(recipe: Recipe, protected: set[Node]) -> list[Recipe]:
    """The recipe once for each argument that it could overwrite, or as it is if there is none."""
    op = recipe.members[-1]
    arguments = arguments_of(recipe.members)
    if g.updates(op):
        candidates = [g.argument(state) for state in g.updates(op)][:1]
    elif recipe.is_kernel or can_overwrite(op):
        candidates = [arg for arg in arguments if _fits(arg, recipe, arguments)]
    else:
        candidates = []
    if not recipe.is_kernel and can_overwrite(op) and not g.updates(op) and not ops.with_out(op.target):
        candidates = [arg for arg in candidates if arg is op.args[0]]
    candidates = [arg for arg in candidates if g.root(arg) not in protected and not g.external(g.root(arg))]
    return [replace(recipe, overwrites=arg) for arg in candidates[:2]] or [recipe]


def _fits(arg: Node, recipe: Recipe, arguments: list[Node]) -> bool:
    spec = g.spec(arg)
    if spec != g.spec(recipe.outputs[0]) or not spec.is_dense or spec.nbytes != g.nbytes(g.root(arg)):
        return False
    if recipe.tiling and recipe.tiling.dims.get(arg) != recipe.tiling.output_dims[0]:
        return False
    return sum(g.root(other) is g.root(arg) for other in arguments) == 1
