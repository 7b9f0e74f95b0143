"""Chains of ops that can run as one kernel: fused, so that they make one pass over memory, or a tile at a time."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from torch.fx import Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.measure import time_model
from gradckpt.measure.time_model import Hardware, flops, traffic
from gradckpt.ops import aten
from gradckpt.plan import tiling
from gradckpt.plan.recipes import Recipe, arguments_of, outputs_of
from gradckpt.runtime import primitives

_LONGEST, _LONGEST_REPLAY = 12, 32
_SMALLEST_TILED = 2**16
_UNPACKERS = (primitives.unpack_bits, primitives.unpack_pool_indices)
_FROM_PACKED = (*_UNPACKERS, primitives.relu_backward_from_bits)
# Slow unless fused: in a fused plan they never run on their own.
FUSED_ALONE = (
    *_FROM_PACKED,
    primitives.batch_norm_statistics,
    primitives.batch_norm_apply,
    primitives.pack_bits,
    primitives.pack_pool_indices,
)
_TWO_PASSES = (
    aten.native_batch_norm_backward.default,
    aten.native_layer_norm_backward.default,
    aten._fused_rms_norm_backward.default,
    aten.native_group_norm.default,
    aten.native_group_norm_backward.default,
)
_REDUCTIONS = (
    *_TWO_PASSES,
    aten.native_layer_norm.default,
    aten._fused_rms_norm.default,
    aten._softmax.default,
    aten._softmax_backward_data.default,
    aten.sum.dim_IntList,
    aten.mean.dim,
)
_POOLS = (
    aten.max_pool2d_with_indices.default,
    aten.max_pool2d_with_indices_backward.default,
    aten.avg_pool2d.default,
    aten.avg_pool2d_backward.default,
)
_OTHER_FUSIBLE = (
    *_POOLS,
    aten._to_copy.default,
    aten.native_dropout_backward.default,
    # Fused with the sum that follows, these gradients are never filled out with zeros.
    aten.select_backward.default,
    aten.slice_backward.default,
    aten.constant_pad_nd.default,
)


def is_fusible(op: Node) -> bool:
    if g.is_pinned(op) or g.updates(op) or any(g.spec(result).dtype.is_complex for result in g.results(op)):
        return False
    if len({g.spec(node).device for node in [*op.all_input_nodes, *g.results(op)]}) > 1:
        return False
    return ops.is_pointwise(op.target) or op.target in (*FUSED_ALONE, *_REDUCTIONS, *_OTHER_FUSIBLE)


@dataclass
class Chains:
    """Builds kernel recipes by growing a chain backwards from its last op."""

    hardware: Hardware
    alternatives: dict[Node, list[Node]]  # the ops besides its producer that give a value
    protected: set[Node]
    fused: bool
    largest: int  # the bytes of the step's largest tensor

    def ending_in(self, last: Node, workspace: Callable[[Node], int]) -> Iterator[Recipe]:
        seen = set()
        for packed, recomputed in [(False, False), (True, False), (False, True)]:
            for tiled in (False, True):
                admits = (lambda op: bool(tiling.batched_arguments(op))) if tiled else is_fusible
                if (tiled or self.fused) and admits(last):
                    grown = self._grow(last, admits, tiled, packed, recomputed)
                    for members in [grown, ([last], outputs_of(last))]:
                        circular = set(members[1]) & set(map(g.root, arguments_of(members[0])))
                        if (key := (tuple(members[0]), tiled)) not in seen and not circular:
                            seen.add(key)
                            yield from self._recipes(*members, tiled, workspace)
        for cut in tiling.by_channel(last):
            yield from self._tiled([last], outputs_of(last), cut, workspace)

    def replaying(
        self, last: Node, within: Callable[[Node], bool], workspace: Callable[[Node], int]
    ) -> Iterator[Recipe]:
        """The forward op `last` by tiles, together with all that leads up to it `within` a segment."""
        members: dict[Node, None] = {}
        seen: set[Node] = set()

        def visit(op: Node) -> None:
            for arg in tiling.batched_arguments(op) or ():
                if g.root(arg) not in seen and _is_reachable(arg, tiled=True) and len(seen) < _LONGEST_REPLAY:
                    seen.add(g.root(arg))
                    source = self._source(g.root(arg), packed=False)
                    if source and source not in members and within(source) and tiling.batched_arguments(source):
                        visit(source)
            members[op] = None

        visit(last)
        heavy = [op for op in members if flops(op)]
        made = {value for op in members for value in outputs_of(op)}
        # `ending_in` offers the chains that stop at a convolution or a matrix product.
        is_deep = any(not made.isdisjoint(g.inputs(op)) for op in heavy)
        if is_deep and made.isdisjoint(map(g.root, arguments_of(members))):
            yield from self._recipes(list(members), outputs_of(last), True, workspace)

    def fused_recipe(self, members: list[Node], outputs: list[Node]) -> Recipe:
        passes = 2 if any(op.target in _TWO_PASSES for op in members) else 1
        moved = _fused_traffic(self.hardware, members, []) + traffic(outputs)
        seconds = time_model.seconds(self.hardware, members, moved, launches=2 * passes)
        return _recipe(members, outputs, fused=True, seconds=seconds)

    def _recipes(self, members: list[Node], outputs: list[Node], tiled: bool, workspace: Callable) -> Iterator[Recipe]:
        if tiled:
            for cut in tiling.by_batch(members, outputs):
                recipes = list(self._tiled(members, outputs, cut, workspace))
                yield from recipes
                if not any(recipe.workspace > self.largest / 6 for recipe in recipes):
                    break  # finer tiles would save too little
        elif len(members) > 1 or members[0].target in _REDUCTIONS:
            yield self.fused_recipe(members, outputs)

    def _tiled(
        self, members: list[Node], outputs: list[Node], cut: tiling.Tiling, workspace: Callable
    ) -> Iterator[Recipe]:
        arguments = arguments_of(members)
        touched = [node for op in members for node in [*op.all_input_nodes, *g.results(op)]]
        fused = {op for op in members if self.fused and is_fusible(op)}
        apart = [op for op in members if op not in fused]
        is_small = max(map(g.nbytes, touched)) < max(_SMALLEST_TILED, self.largest // 16)
        is_lean_untiled = not apart and all(map(_is_elementwise, members))
        if is_small or is_lean_untiled:
            return
        estimate = _tile_workspace(members, outputs, cut, fused, workspace)
        works_in_place = flops(members[0]) and g.spec(outputs[0]) in map(g.spec, cut.dims.keys() & arguments)
        if len(members) == 1 and estimate >= workspace(members[0]) and not works_in_place:
            return
        seconds = time_model.SMALLER_CALLS * sum(time_model.op_seconds(self.hardware, op) for op in apart)
        # What is not sliced is read once for each tile, and a slice of channels is copied.
        moved: float = (cut.count - 1) * traffic(arg for arg in arguments if arg not in cut.dims)
        moved += traffic(arg for arg in arguments if cut.dims.get(arg))
        copied = {value for op in apart for value in outputs_of(op)}
        moved += traffic(outputs) + traffic(value for value in outputs if value in copied)
        moved += _fused_traffic(self.hardware, [op for op in members if op in fused], apart)
        launches = cut.count * (len(apart) + (1 if fused else 2))
        seconds += time_model.seconds(self.hardware, [], moved, launches)
        yield _recipe(members, outputs, tiling=cut, fused=self.fused, seconds=seconds, workspace=estimate)

    def _grow(
        self, last: Node, admits: Callable[[Node], bool], tiled: bool, packed: bool, recomputed: bool
    ) -> tuple[list[Node], list[Node]]:
        members: list[Node] = []
        outputs = outputs_of(last)
        visited: set[Node] = set()

        def visit(op: Node) -> None:
            for arg in [] if flops(op) and op is not last else op.all_input_nodes:
                value = g.root(arg)
                if value in visited or len(visited) > _LONGEST or not _is_reachable(arg, tiled):
                    continue
                source = self._source(value, packed)
                if source is None or not admits(source) or (flops(source) and flops(last)):
                    continue
                if self.fused and source.target in _POOLS and not _has_room_for_a_pool(last, visited):
                    continue
                if tiled and arg not in (tiling.batched_arguments(op) or ()):
                    continue
                if value.meta["backward"] == last.meta["backward"] and self._has_one_reader(value):
                    outputs.extend(other for other in outputs_of(source) if other is not value and other.users)
                elif source.target not in _UNPACKERS and not (recomputed and self._is_cheap(value, last)):
                    continue
                visited.update(outputs_of(source))
                visit(source)
            members.append(op)

        visit(last)
        for value in list(outputs) if packed else ():
            if (packer := value.meta.get("packed")) and admits(packer) and last.target not in _UNPACKERS:
                if self.fused and packer.target is primitives.pack_bits:
                    continue  # it loops over another shape, so it is a pass of its own anyway
                members.append(packer)
                outputs.append(packer)
                if value is not outputs[0] and all(op.meta.get("backward") or op is packer for op in g.readers(value)):
                    outputs.remove(value)
        return members, outputs

    def _source(self, value: Node, packed: bool) -> Node | None:
        """The op that computes `value` inside a chain."""
        if value.op == "placeholder" or value in self.protected:
            return None
        others = [op for op in self.alternatives.get(value, []) if packed or op.target not in _FROM_PACKED]
        return others[0] if others else g.producer(value)

    def _has_one_reader(self, value: Node) -> bool:
        phase = value.meta["backward"]
        readers = {op for op in g.readers(value) if op.meta.get("backward") == phase and not g.is_alternative(op)}
        return len({op for op in readers if op.target is not primitives.batch_norm_statistics}) == 1

    def _is_cheap(self, value: Node, last: Node) -> bool:
        """Whether a backward kernel can rebuild this forward value from one tensor, elementwise."""
        if value.meta["backward"] or not last.meta["backward"]:
            return False
        source = self._source(value, False)
        if source is None or source.target in _REDUCTIONS or not is_fusible(source) or len(g.results(source)) > 1:
            return False
        large = [arg for arg in source.all_input_nodes if g.spec(arg).numel >= g.spec(value).numel]
        return len(large) == 1 and g.spec(large[0]).numel == g.spec(value).numel


def _has_room_for_a_pool(last: Node, values: set[Node]) -> bool:
    """A second pass, or a second pool, would go through each window again or have the result stored after all."""
    return last.target not in _TWO_PASSES and not any(op.target in _POOLS for op in [last, *map(g.producer, values)])


def _is_elementwise(op: Node) -> bool:
    return ops.is_pointwise(op.target) or op.target in (*FUSED_ALONE, aten._to_copy.default)


def _tile_workspace(
    members: list[Node], outputs: list[Node], cut: tiling.Tiling, fused: set[Node], workspace: Callable[[Node], int]
) -> int:
    """An estimate, from the ops' own workspaces and what is alive between them."""
    arguments = arguments_of(members)
    copies = sum(g.nbytes(arg) for arg in arguments if cut.dims.get(arg))
    last_reader = {value: op for op in members for value in g.inputs(op)}
    for_library = {value for op in members if op not in fused for value in g.inputs(op)}
    alive: set[Node] = set()
    peak = 0
    for op in members:
        alive.update(value for value in outputs_of(op) if op not in fused or value in for_library)
        own = 0 if op in fused else workspace(op)
        # Libraries copy their arguments to other layouts, and an argument that is not sliced is copied whole.
        whole = min(own, sum(g.nbytes(arg) for arg in op.all_input_nodes if arg not in cut.dims))
        peak = max(peak, whole + (own - whole + copies + sum(map(g.nbytes, alive))) // cut.count)
        if not fused:
            alive -= {value for value in g.inputs(op) if last_reader[value] is op and value not in outputs}
    return peak


def _fused_traffic(hardware: Hardware, fused: list[Node], others: list[Node]) -> float:
    """The bytes that `fused` read, and write for `others`."""
    passes = 2 if any(op.target in _TWO_PASSES for op in fused) else 1
    made = {value for op in fused for value in outputs_of(op)}
    moved = passes * traffic(arguments_of(fused)) + traffic(made & {value for op in others for value in g.inputs(op)})
    unpacked = traffic(op for op in fused if op.target in (primitives.unpack_bits, primitives.relu_backward_from_bits))
    return moved + passes * hardware.unpacking_passes * unpacked


def _is_reachable(arg: Node, tiled: bool) -> bool:
    """Whether the views between `arg` and its value can be taken inside a kernel."""
    while g.is_view(arg):
        if not isinstance(arg.target, ops.OpOverload) or arg.target is aten.as_strided.default:
            return False
        if tiled and not tiling.keeps_samples_apart(arg):
            return False
        arg = g.argument(arg)
    return True


def _recipe(members: list[Node], outputs: list[Node], **fields: object) -> Recipe:
    inputs = tuple(dict.fromkeys(map(g.root, arguments_of(members))))
    return Recipe(tuple(members), inputs, tuple(outputs), **fields)  # type: ignore[arg-type]
