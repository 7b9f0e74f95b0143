"""Runs the `scheduled` form under autograd.

Each segment is one autograd node, and the nodes are chained by an empty token. Activations and their gradients pass
through a frame, because autograd would hold on to them for the whole of a node's backward. Parameter gradients do go
through autograd, so hooks and DDP see them segment by segment.
"""

from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor

from gradckpt import torch_private
from gradckpt.errors import GradckptError
from gradckpt.runtime.witness import Witness
from gradckpt.spec import Spec


class Frame:
    """What one call of the model carries from segment to segment, and from forward to backward."""

    def __init__(self, input_vars: Sequence[Tensor]) -> None:
        self.input_vars = input_vars
        self.outputs: list[Tensor] = []
        self._values: dict[str, Any] = {}
        self._kept: dict[str, Any] = {}  # what forward left, for as long as another backward may need it
        self._versions: dict[int, int] = {}
        self._witness = Witness()
        self._gradients: list[Tensor | None] = []
        self._ignored: set[int] = set()
        self._output_specs: list[Spec] = []

    def inputs(self, *indices: int, overwritten: Collection[int] = (), repointed: Collection[int] = ()) -> list[Tensor]:
        """Some of the `input_vars`, checked as autograd checks the tensors that it saved, and for changes to `.data`.

        No replay reads those that the model itself has `overwritten` or `repointed`, so that may have happened again.
        """
        for index in indices:
            torch_private.check_version(self.input_vars[index], self._versions[index])
        self._witness.check([index for index in indices if index not in repointed], writable=overwritten)
        return [self.input_vars[index] for index in indices]

    def keep(self, **values: Any) -> None:
        self._values.update(values)

    def peek(self, name: str) -> Any:
        return self._values[name]

    def pop(self, name: str) -> Any:
        """A value that the caller may overwrite."""
        value: Any = self._values.pop(name)
        return torch.clone(value) if value is self._kept.get(name, self) else value

    def gradient(self, output: int, any_layout: bool = False) -> Tensor:
        """The incoming gradient of an output, by default in the layout that backward was traced with."""
        gradient, self._gradients[output] = self._gradients[output], None
        spec = self._output_specs[output].for_gradient()
        if gradient is None:
            return spec.empty().zero_()
        return gradient if any_layout or gradient.stride() == spec.stride else spec.empty().copy_(gradient)

    def unless_ignored(self, gradient: Tensor, *outputs: int) -> Tensor:
        """`gradient`, or zeros if it comes only from outputs that the loss ignores."""
        return gradient.zero_() if self._ignored.issuperset(outputs) else gradient

    def if_reached(self, gradient: Tensor, *outputs: int) -> Tensor | None:
        return None if self._ignored.issuperset(outputs) else gradient

    def end_forward(self, read: Sequence[int] | None, replayed: Sequence[int] | None) -> list[Tensor]:
        watched = {index: self.input_vars[index] for index in (range(len(self.input_vars)) if read is None else read)}
        self._versions = {index: torch_private.version_of(each) for index, each in watched.items()}
        tensors = {index: each for index, each in watched.items() if isinstance(each, Tensor)}
        # Gradient ops read a weight's memory as it is by then, just as eager's do.
        self._witness.watch(tensors, values_of=tensors if replayed is None else replayed)
        self._kept, self._values = self._values, {}
        self._output_specs = list(map(Spec.of, self.outputs))
        # Aliases, so that the history which autograd gives them does not lead from this frame back to itself.
        outputs, self.outputs = [output.detach() for output in self.outputs], []
        return outputs

    def shared(self, outputs: Sequence[Tensor]) -> list[Tensor]:
        """The outputs whose memory backward reads, or another output shares: changing one in place is an error."""
        storages = list(map(torch_private.storage_id, outputs))
        read = {torch_private.storage_id(value) for value in self._kept.values()}
        return [output for output, storage in zip(outputs, storages) if storage in read or storages.count(storage) > 1]

    def begin_backward(self, gradients: Sequence[Tensor | None]) -> None:
        self._gradients = list(gradients)
        self._ignored = {index for index, gradient in enumerate(gradients) if gradient is None}
        self._values = dict(self._kept)
        if not torch_private.graph_is_retained():
            self._kept = {}

    def end_backward(self) -> None:
        self._values, self._gradients = {}, []
        if not torch_private.graph_is_retained():
            self.input_vars, self._witness = [], Witness()


class _Segment(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frame: Frame, jojo: Callable, backward: Callable, token: Tensor, *trained: Tensor) -> Tensor:
        ctx.frame, ctx.jojo_backward, ctx.is_first = frame, backward, not token.requires_grad
        jojo(frame)
        return torch.empty_like(token)

    @staticmethod
    def backward(ctx: Any, token: Tensor) -> tuple:
        with torch_private.without_autocast():
            gradients = ctx.jojo_backward(ctx.frame)
        if ctx.is_first:
            ctx.frame.end_backward()
        return None, None, None, token, *gradients


class _Outputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, frame: Frame, constant: Sequence[int], watched: tuple, token: Tensor) -> tuple:
        outputs = frame.end_forward(*watched)
        ctx.frame, ctx.device = frame, token.device
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*(outputs[index] for index in constant))
        ctx.save_for_backward(token, *frame.shared(outputs))
        return tuple(outputs)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple:
        if torch.is_grad_enabled():
            raise GradckptError(
                "create_graph=True needs autograd's own backward, and this module has a scheduled one",
                hint='compile with backward="autograd" (--backward autograd)',
            )
        # Raises autograd's own errors for a second backward, and for an output that was changed in place.
        _ = ctx.saved_tensors
        ctx.frame.begin_backward(gradients)
        return None, None, None, torch.empty(0, device=ctx.device)


class Step:
    """The driver's handle on one call of the model."""

    def __init__(self, input_vars: Sequence[Tensor], device: str) -> None:
        self._frame = Frame(input_vars)
        self._token = torch.empty(0, device=device)

    def checkpoint(self, jojo: Callable, backward: Callable, trains: Sequence[int] = ()) -> None:
        """Runs `jojo` now and `backward` in its turn, which returns the gradients of the `input_vars` at `trains`."""
        trained = [self._frame.input_vars[index] for index in trains]
        self._token = _Segment.apply(self._frame, jojo, backward, self._token, *trained)

    def outputs(
        self,
        constant: Sequence[int] = (),
        inner: Sequence[int] = (),
        read: Sequence[int] | None = None,
        replayed: Sequence[int] | None = None,
    ) -> list[Tensor]:
        """Those at `constant` need no gradient. Backward reads the `input_vars` at `read`, and replays from `replayed`.

        Files of format 1 name neither, so all are watched. They pass `inner`, which the trace knows better.
        """
        return list(_Outputs.apply(self._frame, constant, (read, replayed), self._token))
