"""Calls of custom autograd.Functions. The `autograd` form must make them again to get their backward."""

from dataclasses import dataclass, field
from typing import Any, Self

import torch
from torch.fx import Node

from gradckpt.errors import Origin
from gradckpt.measure.probe import leaves
from gradckpt.runtime.binding import autocast_as, autocast_state
from gradckpt.trace.recorder import Recorder


@dataclass
class BoundFunction:
    """A Function with its arguments that are not tensors, and the autocast setting that it was called in."""

    function: type[torch.autograd.Function]
    args: list[Any]
    tensor_places: list[int]
    autocast: tuple[torch.dtype | None, ...]

    def __call__(self, *tensors: torch.Tensor) -> list[Any]:
        args = list(self.args)
        for place, tensor in zip(self.tensor_places, tensors):
            args[place] = tensor
        with autocast_as(self.autocast):
            return leaves(self.function.apply(*args))


@dataclass
class FunctionCall:
    bound: BoundFunction
    inputs: list[Node]
    origin: Origin
    before: Node  # the last node before the call
    last: Node | None = None
    results: list[Any] = field(default_factory=list)  # fake tensors, and whatever else it returned
    outputs: list[Node | None] = field(default_factory=list)
    is_differentiable: bool = False

    @classmethod
    def enter(cls, recorder: Recorder, function: Any, args: list[Any]) -> Self:
        places = [place for place, arg in enumerate(args) if isinstance(arg, torch.Tensor)]
        inputs = [recorder.node_of(args[place]) for place in places]
        others = [None if place in places else arg for place, arg in enumerate(args)]
        bound = BoundFunction(function, others, places, autocast_state())
        return cls(bound, inputs, recorder.origin(), next(iter(reversed(recorder.graph.nodes))))

    def leave(self, recorder: Recorder, result: Any) -> None:
        self.results = leaves(result)
        self.outputs = [recorder.node_of(each) if isinstance(each, torch.Tensor) else None for each in self.results]
        self.last = next(iter(reversed(recorder.graph.nodes)))

    def settle(self) -> None:
        """Called after the trace. Autograd returns a view in the place of an input that came back unchanged."""
        assert self.last
        for index, output in enumerate(self.outputs):
            following: Node = self.last.next
            is_view = following.target is torch.ops.aten.view.default and following.meta["no_grad"]
            if output in self.inputs and is_view and following.args[0] is output:
                self.outputs[index] = self.last = following
        self.is_differentiable = any(getattr(result, "requires_grad", False) for result in self.results)
        self.results = []
