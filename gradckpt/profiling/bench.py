"""Runs training steps on stand-ins for the model's tensors, so that the model and the RNG stay as they were."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from gradckpt import torch_private
from gradckpt.measure.memory import peak_bytes
from gradckpt.measure.room import release_cached
from gradckpt.nested import Flattened
from gradckpt.profiling.methods import Method, replaced_forwards
from gradckpt.profiling.subject import Subject
from gradckpt.runtime.binding import autocast_as
from gradckpt.spec import Spec
from gradckpt.verify.rehearsal import Rehearsal


@dataclass(frozen=True)
class Peaks:
    allocated: int
    reserved: int | None = None  # on CUDA, from the same baseline


class _SquaredLoss(torch.autograd.Function):
    """Has the gradient of half the outputs' squares, and takes the memory that was set aside for the user's loss."""

    @staticmethod
    def forward(ctx: Any, scratch_bytes: int, *outputs: Tensor) -> Tensor:
        ctx.scratch_bytes, ctx.outputs = scratch_bytes, [output.detach() for output in outputs]
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, loss_gradient: Tensor) -> tuple:
        _scratch = loss_gradient.new_empty(ctx.scratch_bytes, dtype=torch.uint8)
        return None, *(Spec.of(output).for_gradient().empty().copy_(output) for output in ctx.outputs)


@contextmanager
def _outside_autocast() -> Iterator[None]:
    """Autocast drops its cached casts on leaving its outermost region, which in training is not around backward."""
    depth = torch.autocast_increment_nesting() - 1
    for _ in range(depth + 1):
        torch.autocast_decrement_nesting()
    try:
        with torch_private.without_autocast():
            yield
    finally:
        for _ in range(depth):
            torch.autocast_increment_nesting()


class Bench:
    def __init__(self, subject: Subject, loss: Callable[[Any], Tensor] | None = None) -> None:
        self.trace, self._rehearsal = subject.trace, Rehearsal(subject.trace)
        self.device, self.loss = subject.device, loss
        problem = subject.eager_plan.problem
        self.loss_scratch = problem.markers[problem.segments - 1].workspace
        # What the model stores during one step is still there during the next.
        self.steps_to_settle = 1 + any(Flattened(store.value).tensors for store in self.trace.stores)
        self._gradients: dict[int, Tensor] = {}

    @property
    def unallocated_bytes(self) -> int:
        """What the stand-ins are yet to take, beside the step itself."""
        reals = self._rehearsal.distinct.items()
        return sum(real.nbytes for key, real in reals if real.requires_grad and key not in self._gradients)

    def peaks(self, method: Method) -> Peaks:
        is_cuda = self.device.type == "cuda"
        # Compiling and autotuning allocate only the first time. Otherwise this step is itself the warm-up.
        if method.compiles or is_cuda:
            self.seconds(method)
        with self._stepping(method) as step:
            release_cached(self.device)
            before = torch.cuda.memory_allocated(self.device) if is_cuda else 0
            allocated = peak_bytes(lambda: [step() for _ in range(self.steps_to_settle)], self.device)
            return Peaks(allocated, torch.cuda.max_memory_reserved(self.device) - before if is_cuda else None)

    def seconds(self, method: Method) -> float:
        with self._stepping(method) as step:
            return [self._timed(step) for _ in range(self.steps_to_settle)][-1]

    def _timed(self, step: Callable[[], None]) -> float:
        wait = torch.get_device_module(self.device).synchronize
        wait(self.device)
        start = time.perf_counter()
        step()
        wait(self.device)
        return time.perf_counter() - start

    @contextmanager
    def _stepping(self, method: Method) -> Iterator[Callable[[], None]]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(torch.enable_grad())
            stack.enter_context(torch_private.isolated())
            leaves, known = stack.enter_context(self._rehearsal.on_stand_ins())
            for key, leaf in leaves.items():
                # In training the gradients are already there, and are not part of step memory.
                if leaf.requires_grad and isinstance(leaf, torch.nn.Parameter):
                    if key not in self._gradients:
                        self._gradients[key] = torch.zeros_like(leaf)
                    leaf.grad = self._gradients[key]
            stack.enter_context(replaced_forwards(method.new_forwards))
            yield lambda: self._train(method.forward, *self.trace.call.rebuild(known))

    def _train(self, forward: Callable, args: tuple, kwargs: dict) -> None:
        with _outside_autocast():
            with autocast_as(self.trace.autocast):
                output = forward(*args, **kwargs)
                loss = self.loss(output) if self.loss else self._default_loss(output)
            loss.backward()

    def _default_loss(self, output: Any) -> Tensor:
        own = output.get("loss") if isinstance(output, Mapping) else getattr(output, "loss", None)
        if isinstance(own, Tensor) and own.requires_grad and own.numel() == 1:
            return own
        results = Flattened([output, *(store.read() for store in self.trace.stores)]).tensors
        return _SquaredLoss.apply(self.loss_scratch, *(tensor for tensor in results if tensor.requires_grad))
