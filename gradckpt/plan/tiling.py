"""Which ops can run a slice at a time, so that their workspaces and intermediate results shrink to a slice's size.

No reduction is ever cut along what it sums over. Even so a library may pick another algorithm for a slice, so a
tiling is admitted only once it has given the same bits at the real size.
"""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from torch.fx import Node

from gradckpt import graph as g
from gradckpt import ops
from gradckpt.ops import aten
from gradckpt.runtime import primitives

_BATCH_TILES = {"batch": 8, "fine": 16}
_CHANNEL_TILES = 8

# The positions of the arguments that have a row for each sample.
_BY_SAMPLE: dict[object, tuple[int, ...]] = {
    **dict.fromkeys(ops.CONVOLUTIONS, (0,)),
    aten.max_pool2d_with_indices.default: (0,),
    aten.max_pool3d_with_indices.default: (0,),
    aten.avg_pool2d.default: (0,),
    aten.max_pool2d_with_indices_backward.default: (0, 1, 7),
    aten.max_pool3d_with_indices_backward.default: (0, 1, 7),
    aten.avg_pool2d_backward.default: (0, 1),
    aten.native_layer_norm.default: (0,),
    aten.mm.default: (0,),
    aten.addmm.default: (1,),
    aten.bmm.default: (0, 1),
    primitives.batch_norm_apply: (0,),
    primitives.pack_bits: (0,),
    primitives.unpack_bits: (0,),
    primitives.relu_backward_from_bits: (0, 1),
    primitives.pack_pool_indices: (0,),
    primitives.unpack_pool_indices: (0,),
}
# The position of the dimension that each works along.
_SOFTMAXES = {aten._softmax.default: 1, aten._softmax_backward_data.default: 2}
_RESHAPES = (aten.view.default, aten._unsafe_view.default)


@dataclass(frozen=True, eq=False)
class Tiling:
    label: str
    count: int
    dims: dict[Node, int]  # for each argument that is sliced
    output_dims: tuple[int, ...]


def batched_arguments(op: Node) -> list[Node] | None:
    """The arguments to slice by sample, or None if the op's samples are not independent."""
    results = g.results(op)
    if g.is_pinned(op) or g.updates(op) or len(g.spec(results[0]).shape) < 2:
        return None
    shape = g.spec(results[0]).shape
    if op.target is aten.addmm.default and g.spec(g.argument(op)).shape[:-1] not in [(), (1,)]:
        return _only_at(op, (0, 1))  # a bias for each row
    if op.target in _BY_SAMPLE:
        unbatched = op.target is aten.native_layer_norm.default and len(op.args[1]) == len(shape)
        return None if unbatched else _only_at(op, _BY_SAMPLE[op.target])
    if op.target is aten.convolution_backward.default:
        return _only_at(op, (0, 1)) if list(op.args[10]) == [True, False, False] else None
    if ops.is_attention(op.target) and ops.is_backward(op.target):
        if ops.named_arguments(op.target, op.args, op.kwargs)["dropout_p"]:
            return None  # it is drawn again from a seed, by each element's place in the whole batch
        return [arg for arg in op.all_input_nodes if len(g.spec(arg).shape) > 2 and g.spec(arg).shape[0] > 1]
    if op.target in _SOFTMAXES:
        return op.all_input_nodes if op.args[_SOFTMAXES[op.target]] % len(shape) else None
    if op.target is aten.cat.default:
        return op.all_input_nodes if len(op.args) > 1 and op.args[1] % len(shape) else None
    if ops.is_pointwise(op.target) or op.target is aten._to_copy.default:
        return [arg for arg in op.all_input_nodes if len(g.spec(arg).shape) == len(shape) and g.spec(arg).shape[0] > 1]
    return None


def _only_at(op: Node, places: Collection[int]) -> list[Node] | None:
    """The arguments in these places, unless one is also needed whole in another, as in `x @ x`."""
    found = [g.argument(op, place) for place in places]
    return None if any(arg in found for place, arg in enumerate(op.args) if place not in places) else found


def keeps_samples_apart(view: Node) -> bool:
    """Whether an equal share of the rows of `view` is the same view of that share of its base's rows."""
    base = g.argument(view)
    if not (g.spec(view).shape and g.spec(base).shape and g.spec(view).numel):
        return False
    if view.target is aten.permute.default:
        return view.args[1][0] == 0  # type: ignore[index]
    if view.target is aten.transpose.int:
        return all(dim % len(g.spec(base).shape) for dim in view.args[1:])  # type: ignore[operator]
    return view.target in _RESHAPES or (view.target is aten.expand.default and g.spec(view) == g.spec(base))


def for_any_rows(view: Node) -> tuple:
    """The arguments of `view`, for a tile."""
    has_sizes = view.target in (*_RESHAPES, aten.expand.default)
    return (view.args[0], [-1, *g.spec(view).shape[1:]]) if has_sizes else view.args


def by_batch(members: Sequence[Node], outputs: Sequence[Node]) -> Iterator[Tiling]:
    """From coarse to fine."""
    sliced: set[Node] = set()
    whole: set[Node] = set()
    made: set[Node] = set()
    for op in members:
        batched = batched_arguments(op)
        results = [g.root(result) for result in g.results(op)]
        if not batched or len({g.spec(node).shape[0] for node in [*batched, *results]}) > 1:
            return
        for arg in op.all_input_nodes:
            (sliced if arg in batched else whole).add(arg)
            while g.root(arg) in made and g.is_view(arg) and arg.target is not primitives.stand_in:
                if arg not in sliced or not keeps_samples_apart(arg):
                    return
                sliced.add(arg := g.argument(arg))
        made.update(results)
    sliced |= made
    sizes = {g.spec(node).shape[0] for node in sliced}
    coarser = 1
    for label, most in _BATCH_TILES.items() if sliced.isdisjoint(whole) else ():
        # Where a reshape has changed the number of rows, only equal shares line up.
        counts = (count for count in range(most, 0, -1) if not any(size % count for size in sizes))
        count = next(counts) if len(sizes) > 1 else min(most, *sizes)
        if count > coarser:
            yield Tiling(label, coarser := count, dict.fromkeys(sliced, 0), (0,) * len(outputs))


def by_channel(op: Node) -> Iterator[Tiling]:
    """For the backward ops that sum over the batch."""

    def tiling(label: str, dims: dict[int, int], output_dims: Sequence[int]) -> Iterator[Tiling]:
        sliced = {g.argument(op, place): dim for place, dim in dims.items() if op.args[place] is not None}
        channels = min(g.spec(arg).shape[dim] if g.spec(arg).numel else 0 for arg, dim in sliced.items())
        places = [place for place in dims if op.args[place] is not None]
        if channels > 1 and len(sliced) == len(places) and _only_at(op, places):
            outputs = tuple(output_dims[result.args[1]] for result in g.results(op))
            yield Tiling(label, min(_CHANNEL_TILES, channels), sliced, outputs)

    if op.target is aten.native_batch_norm_backward.default and op.args[7]:
        yield from tiling("channel", {0: 1, 1: 1, 2: 0, 5: 0, 6: 0}, (1, 0, 0))
    elif op.target is aten.convolution_backward.default:
        transposed, groups, (for_input, _, for_bias) = op.args[7], op.args[9], op.args[10]
        if not (transposed or for_input) and groups == 1:
            yield from tiling("filter", {0: 1, 2: 0}, (0, 0, 0))
            if not for_bias:
                yield from tiling("channel", {1: 1, 2: 1}, (0, 1, 0))
