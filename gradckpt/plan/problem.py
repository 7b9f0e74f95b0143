"""A graph as the planner sees it: values with sizes, recipes with costs, and markers between the parts of the step."""

import bisect
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

import torch
from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt.measure import time_model
from gradckpt.measure.memory import allocated_bytes
from gradckpt.ops import aten
from gradckpt.plan.chains import FUSED_ALONE, Chains
from gradckpt.plan.recipes import Recipe, Use, outputs_of, with_overwrites
from gradckpt.runtime import primitives

# Cross-entropy holds its log-probabilities, their gradient and the logits' gradient at once.
_LOSS_RESERVE = 3


@dataclass
class Problem:
    """With `by_autograd`, backward is autograd's: the only choice is which segments to replay whole."""

    graph: Graph
    cuts: list[int]
    device: torch.device
    reserve: int | None = None
    by_autograd: bool = False
    fused: bool = False
    # A recipe's real workspace, or None if it gives the wrong result.
    measure: Callable[[Recipe, bool], int | None] = lambda recipe, in_place: recipe.workspace
    prepare: Callable[[list[Use]], None] = lambda uses: None  # before these fused kernels are measured
    padded: bool = True  # with the most that the allocator may add to each tensor
    recipes: list[Recipe] = field(default_factory=list, init=False)

    def __post_init__(self) -> None:
        self.costs = time_model.hardware_of(self.device)
        self.segments = len(self.cuts) + 1
        outputs, gradients = g.outputs_and_gradients(self.graph)
        self.outputs = list(dict.fromkeys(map(g.root, outputs)))
        self.seeds = [node for node in self.graph.find_nodes(op="placeholder") if node.meta["source"].kind == "seed"]
        self.gradients = [g.root(gradient) for _, gradient in gradients]
        self.protected = {*self.outputs, *self.seeds, *self.gradients}
        self.deliveries: list[list[tuple[Node, Node]]] = [[] for _ in range(self.segments)]
        for owner, gradient in gradients:
            self.deliveries[self.segment_of(g.root(gradient))].append((owner, gradient))
        # The loss, its gradient and other scalars that no op of ours makes.
        self.headroom = 8 * allocated_bytes(8, self.device)
        self.draws = any("draw" in node.meta for node in self.graph.nodes)
        self.markers = list(self._markers())
        self._sizes: dict[Node, int] = {}
        self.plain: dict[Node, Recipe] = {}  # for each op that is admitted
        self.producers: defaultdict[Node, list[Recipe]] = defaultdict(list)
        self._add_recipes()

    def size(self, value: Node) -> int:
        if value not in self._sizes:
            is_ours = g.nbytes(value) and not g.external(value) and g.spec(value).device == self.device
            size = g.nbytes(value) if is_ours else 0
            self._sizes[value] = allocated_bytes(size, self.device) if self.padded else size
        return self._sizes[value]

    def segment_of(self, node: Node) -> int:
        return self.segment_at(node.meta["position"]) if "position" in node.meta else len(self.cuts)

    def segment_at(self, position: int) -> int:
        return bisect.bisect_right(self.cuts, position)

    def backward_part(self, segment: int) -> int:
        return 2 * self.segments - 1 - segment

    def part_of(self, op: Node) -> int:
        return self.backward_part(self.segment_of(op)) if op.meta["backward"] else self.segment_of(op)

    def replay_of(self, op: Node) -> Iterator[Recipe]:
        """The cheapest way to have the results of a forward op again."""
        if self.by_autograd or not self.plain[op].pinned:
            yield self.plain[op]
            return
        for value in outputs_of(op):
            plain = (recipe for recipe in self.producers[value] if self.plain.get(recipe.members[-1]) is recipe)
            packed = value.meta.get("packed")
            yield from [recipe for recipe in plain if not recipe.pinned and packed not in recipe.inputs][:1]

    def withdraw(self, recipes: Iterable[Recipe]) -> None:
        withdrawn = set(recipes)
        self.recipes = [recipe for recipe in self.recipes if recipe not in withdrawn]
        for value in {value for recipe in withdrawn for value in recipe.outputs}:
            self.producers[value] = [recipe for recipe in self.producers[value] if recipe not in withdrawn]

    def _markers(self) -> Iterator[Recipe]:
        for _ in self.cuts:
            yield Recipe((), (), (), pinned=True)
        largest = max(map(g.nbytes, self.seeds), default=0)
        reserve = _LOSS_RESERVE * largest if self.reserve is None else self.reserve
        yield Recipe((), tuple(self.outputs), tuple(self.seeds), pinned=True, workspace=max(reserve - largest, 0))
        # The caller may hold on to the outputs, and to the inputs' gradients.
        held = list(self.outputs)
        for segment in reversed(range(self.segments)):
            pairs = self.deliveries[segment]
            held += [g.root(gradient) for owner, gradient in pairs if owner.meta["source"].kind != "parameter"]
            delivered = [] if self.by_autograd else [g.root(gradient) for _, gradient in pairs]
            yield Recipe((), tuple(dict.fromkeys(delivered + held * (segment == 0))), (), pinned=True)

    def _add_recipes(self) -> None:
        alternatives: defaultdict[Node, list[Node]] = defaultdict(list)
        all_ops = [node for node in self.graph.nodes if g.is_op(node)]
        largest = max((self.size(value) for op in all_ops for value in outputs_of(op)), default=0)
        chains = Chains(self.costs, alternatives, self.protected, self.fused, largest)
        for op in all_ops:
            if op.meta.get("unless") in self.plain:
                continue
            is_plain_call = all(map(g.spec, op.all_input_nodes)) and all(map(g.external, g.updates(op)))
            if self.fused and op.target in FUSED_ALONE and is_plain_call:
                recipe = chains.fused_recipe([op], outputs_of(op))
            else:
                recipe = Recipe((op,), tuple(g.inputs(op)), tuple(outputs_of(op)))
                # Of two equal ways, the original wins.
                recipe.seconds = time_model.op_seconds(self.costs, op) * (1.001 if g.is_alternative(op) else 1)
                recipe.workspace = op.meta.get("workspace", 0)
                is_known = "workspace" in op.meta or op.target is primitives.filled or g.is_pinned(op) or g.updates(op)
                if not is_known:
                    if (workspace := self.measure(recipe, False)) is None:
                        continue
                    recipe.workspace = workspace
            recipe.pinned = g.is_pinned(op)
            self.plain[op] = self._offer(recipe)[0]
            if g.is_alternative(op):
                alternatives[outputs_of(op)[0]].append(op)
        for op in [] if self.by_autograd else list(self.plain):
            if not g.is_pinned(op):
                for recipe in self._kernels_ending_in(op, chains):
                    self._offer(recipe)

    def _kernels_ending_in(self, op: Node, chains: Chains) -> Iterator[Recipe]:
        def workspace(member: Node) -> int:
            return self.plain[member].workspace

        yield from chains.ending_in(op, workspace)
        part = self.part_of(op)
        readers = (reader for value in outputs_of(op) for reader in g.readers(value) if g.is_op(reader))
        if any(part < self.part_of(reader) < self.segments for reader in readers):
            yield from chains.replaying(op, lambda member: self.part_of(member) == part, workspace)

    def _offer(self, recipe: Recipe) -> list[Recipe]:
        backward = [self.part_of(op) for op in recipe.members if op.meta["backward"]]
        if backward:
            # No later than its segment's gradients are handed over: an optimizer may then change the weights.
            recipe.parts = self.segments, min(backward)
        else:
            last = self.segments - 1 if set(recipe.outputs) & set(self.outputs) else 2 * self.segments - 1
            recipe.parts = max(map(self.part_of, recipe.members)), last
        op = recipe.members[-1]
        autograd_would = op.meta.get("was_in_place") or g.updates(op) or (backward and op.target is aten.add.Tensor)
        variants = with_overwrites(recipe, self.protected) if autograd_would or not self.by_autograd else [recipe]
        self.recipes += variants
        for variant in variants:
            for value in variant.outputs:
                self.producers[value].append(variant)
        return variants

    def holding(self, part: int, values: Iterable[Node]) -> Recipe:
        """The marker of `part`, for a plan that holds `values` until then."""
        return replace(self.markers[part], inputs=tuple(dict.fromkeys([*self.markers[part].inputs, *values])))
