"""Ties a graph to a live model: checks what the trace assumed, gathers `input_vars`, and hands results back."""

import operator
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from gradckpt import torch_private
from gradckpt.errors import GradckptError
from gradckpt.measure.cache import kernel_settings
from gradckpt.nested import SCALARS, Flattened
from gradckpt.runtime.lineage import link

AUTOCAST_DEVICES = ("cpu", "cuda")


def autocast_state() -> tuple[torch.dtype | None, ...]:
    return tuple(
        torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None for kind in AUTOCAST_DEVICES
    )


@contextmanager
def autocast_as(state: Sequence[torch.dtype | None]) -> Iterator[None]:
    with ExitStack() as stack:
        for kind, dtype in zip(AUTOCAST_DEVICES, state):
            if dtype:
                stack.enter_context(torch.autocast(kind, dtype))
        yield


def ambient_state() -> Hashable:
    """The global switches that decide which ops eager runs."""
    attention = torch.backends.cuda
    return (
        autocast_state(),
        torch.is_autocast_cache_enabled(),
        torch.get_default_dtype(),
        kernel_settings(),
        attention.flash_sdp_enabled(),
        attention.mem_efficient_sdp_enabled(),
        attention.cudnn_sdp_enabled(),
        torch_private.distributions_validate(),
        *(len(user_hooks(table)) and tuple(user_hooks(table)) for table in torch_private.GLOBAL_HOOK_TABLES),
    )


def user_hooks(table: dict[int, Callable]) -> dict[int, Callable]:
    """The global hooks that are not torch's own, which only observe (FlopCounterMode installs some)."""
    return {key: hook for key, hook in table.items() if not getattr(hook, "__module__", "").startswith("torch.")}


def describe_tensors(tensors: Sequence[torch.Tensor], start: int = 0) -> list:
    """All that a graph assumes of the tensors from `start` on, including the first that is the same object."""
    firsts = dict(zip(map(id, reversed(tensors)), reversed(range(len(tensors)))))
    return [(t.shape, t.stride(), t.dtype, t.device, t.requires_grad, firsts[id(t)]) for t in tensors[start:]]


def equivalent(now: Any, before: Any) -> bool:
    if now is before or type(now) is not type(before):
        return now is before
    if isinstance(now, tuple):
        return len(now) == len(before) and all(map(equivalent, now, before))
    return isinstance(now, SCALARS) and repr(now) == repr(before)


@dataclass
class Places:
    """Positions in dicts and lists, read all at once."""

    holders: list[Any] = field(default_factory=list)
    keys: list[Any] = field(default_factory=list)

    def add(self, holder: Any, key: Any) -> None:
        self.holders.append(holder)
        self.keys.append(key)

    def read(self) -> list[Any]:
        return list(map(operator.getitem, self.holders, self.keys))

    def write(self, values: Sequence[Any]) -> None:
        for holder, key, value in zip(self.holders, self.keys, values):
            holder[key] = value


@dataclass
class Guard:
    """The Python values that the model's code read while it was traced."""

    places: Places = field(default_factory=Places)
    values: list[Any] = field(default_factory=list)
    containers: list[Any] = field(default_factory=list)
    lengths: list[int] = field(default_factory=list)
    checks: list[Callable[[], bool]] = field(default_factory=list)

    def holds(self) -> bool:
        if list(map(len, self.containers)) != self.lengths:
            return False
        now = self.places.read()
        unchanged = all(map(operator.is_, now, self.values)) or all(map(equivalent, now, self.values))
        return unchanged and all(check() for check in self.checks)


@dataclass
class Binding:
    """The *known* tensors of a call are its inputs, then those at `slots`, then `constants`."""

    guard: Guard
    backward_guard: Guard
    slots: Places
    constants: list[Any]
    description: list  # of the tensors at `slots`
    input_vars: list[int]  # positions among the known tensors
    written_inputs: list[int]
    results: Flattened  # the forward's result and the values that it stores, around dummy tensors
    result_sources: list[int]  # for each of those tensors, a position among the known ones or, after them, an output
    stores: list[Callable[[list[Any], Any], None]]
    parents: dict[int, list[int]]  # for each output, the others that it is computed from, which come before it
    written_back: dict[int, int]  # for each output that is an input's new value, that input's position
    repointed: list[int]  # the known tensors whose new `.data` is an activation too

    def gather(self, inputs: list[torch.Tensor]) -> list[Any]:
        return inputs + self.slots.read() + self.constants

    def known(self, inputs: list[torch.Tensor]) -> list[Any] | None:
        """The known tensors, or None if the graph does not hold. `inputs` must be described as the traced ones."""
        try:
            tensors = inputs + self.slots.read()
            if describe_tensors(tensors, len(inputs)) != self.description or not self.guard.holds():
                return None
        except (LookupError, AttributeError, TypeError, ValueError):
            return None  # something was deleted, or is no longer a tensor
        for index in self.written_inputs:
            refuse_if_shared(inputs[index], tensors, "an input")
        return tensors + self.constants

    def check_before_backward(self, gradients: Any) -> None:
        if not self.backward_guard.holds():
            raise GradckptError(
                "a Python value or a file that the model's backward reads was changed between forward and backward",
                hint='set it before the forward call, or compile with backward="autograd"',
            )

    def finish(self, known: list[Any], outputs: list[torch.Tensor], is_scheduled: bool) -> Any:
        """Makes the forward's assignments, and returns its result."""
        self._hand_over(known, outputs, is_scheduled)
        everything = [*known, *outputs]
        if not self.stores and isinstance(self.results.value[0], torch.Tensor):
            return everything[self.result_sources[0]]
        result, *stored = self.results.rebuild(everything[source] for source in self.result_sources)
        for store, value in zip(self.stores, stored):
            store(known, value)
        return result

    def _hand_over(self, known: list[Any], outputs: list[torch.Tensor], is_scheduled: bool) -> None:
        # In either form, the outputs are computed from a copy of an input that the model changes.
        from_a_copy = any(parent in self.written_back for parents in self.parents.values() for parent in parents)
        needs_links = from_a_copy or (is_scheduled and sum(output.requires_grad for output in outputs) > 1)
        remedy = 'compile with backward="autograd" (--backward autograd)'
        remedy = f"have the model leave its inputs unchanged (inplace=False), and {remedy}" if from_a_copy else remedy
        for index, parents in self.parents.items():
            if needs_links and outputs[index].requires_grad:
                outputs[index] = link(outputs[index], [outputs[parent] for parent in parents], remedy)
            if index in self.written_back:
                outputs[index] = known[self.written_back[index]].copy_(outputs[index])


def refuse_if_shared(written: torch.Tensor, tensors: Sequence[torch.Tensor], name: str) -> None:
    def extent(tensor: torch.Tensor) -> range:
        last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride()))
        return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size() * bool(tensor.numel()))

    mine = extent(written)
    for other in tensors:
        if other is not written and other.device == written.device:
            theirs = extent(other)
            if max(mine.start, theirs.start) < min(mine.stop, theirs.stop):
                raise GradckptError(
                    f"the model changes {name} in place, and another of its tensors shares that memory",
                    hint="give it memory of its own with .clone()",
                )
