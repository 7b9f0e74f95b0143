"""Cuts the forward pass where little crosses: between a ResNet's blocks, or a U-Net's levels."""

import itertools
import math
from collections.abc import Callable, Iterator

import networkx
import numpy
from torch.fx import Graph, Node

from gradckpt import graph as g
from gradckpt.measure.time_model import flops

MAX_SEGMENTS = 128  # partitioning takes cubic time
_MOST_HEAVY_OPS, _MOST_OPS, _MOST_LIGHT_OPS = 6, 64, 12


def find_cuts(
    graph: Graph, allowed: Callable[[int], bool] = lambda position: True, most_weights: float = math.inf
) -> list[int]:
    """The forward positions at which a new segment starts.

    A segment's weight gradients are held until its backward ends, so one with over `most_weights` bytes is cut again.
    """
    chain = _activation_ops(graph)
    if len(chain) < 2:
        return []
    counts, widths = _crossing(chain)
    # Gap i lies before chain[i]. What prepares that op's weights goes with it.
    starts = [0, *(max(node.meta["position"] for node in [op, *g.results(op)]) + 1 for op in chain[:-1])]
    usable = numpy.array([gap > 0 and allowed(start) for gap, start in enumerate(starts)])
    heavy = numpy.cumsum([0, *(flops(op) > 0 for op in chain)])

    activations = set(chain)
    weights = numpy.cumsum([0, *(_weight_bytes(op, activations) for op in chain)])

    def split(first: int, end: int) -> Iterator[int]:
        margin = max(1, (end - first) // 4)
        middle = [gap for gap in range(first + margin, end - margin + 1) if usable[gap]]
        is_long = heavy[end] - heavy[first] > _MOST_HEAVY_OPS or end - first > _MOST_OPS
        if not is_long:
            too_many_weights = weights[end] - weights[first] > most_weights
            middle = [gap for gap in range(first, end) if usable[gap] and heavy[first] < heavy[gap] < heavy[gap + 1]]
            middle *= bool(too_many_weights)
        if middle:
            gap = min(middle, key=lambda gap: (widths[gap], abs(2 * gap - first - end)))
            yield from (*split(first, gap), gap, *split(gap, end))

    narrow = [0, *numpy.flatnonzero(usable & (counts <= 1)).tolist(), len(chain)]
    gaps = [0]
    for first, end in itertools.pairwise(narrow):
        if (first and heavy[first] > heavy[gaps[-1]] and heavy[end] > heavy[first]) or first - gaps[
            -1
        ] > _MOST_LIGHT_OPS:
            gaps.append(first)
        gaps += split(first, end)
    every = -(-len(gaps) // MAX_SEGMENTS)
    return [starts[gap] for gap in gaps[every::every]]


def _activation_ops(graph: Graph) -> list[Node]:
    """The forward ops that depend on the inputs, as opposed to those that only prepare weights."""
    forward = [node for node in graph.nodes if node.op != "output" and not node.meta["backward"]]
    flow = networkx.DiGraph((arg, node) for node in forward for arg in node.all_input_nodes)
    inputs = [node for node in flow if node.op == "placeholder" and node.meta["source"].kind == "input"]
    reached = set(itertools.chain.from_iterable(networkx.bfs_layers(flow, inputs))) if inputs else set(forward)
    return [node for node in forward if g.is_op(node) and node in reached]


def _weight_bytes(op: Node, activations: set[Node]) -> int:
    weights = (value for value in g.inputs(op) if g.producer(value) not in activations) if flops(op) else ()
    return sum(
        g.nbytes(value) for value in weights if value.op != "placeholder" or value.meta["source"].kind != "input"
    )


def _crossing(chain: list[Node]) -> tuple[numpy.ndarray, numpy.ndarray]:
    """For the gap before each op: how many activations cross it, and their bytes."""
    index = {op: place for place, op in enumerate(chain)}
    counts, widths = numpy.zeros((2, len(chain) + 1), numpy.int64)
    for op in chain:
        for value in g.results(op) + g.updates(op):
            last = max((index.get(reader, 0) for reader in g.readers(value)), default=0)
            if last > index[op] and not g.external(value):
                # A long skip or an attention mask is kept whatever the cut, and should not hide the cuts under it.
                counts[[index[op] + 1, last + 1]] += numpy.array([1, -1]) * (last - index[op] <= _MOST_OPS)
                widths[[index[op] + 1, last + 1]] += g.nbytes(value), -g.nbytes(value)
    return counts.cumsum()[:-1], widths.cumsum()[:-1]
