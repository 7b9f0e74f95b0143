"""One training step on stand-ins for the model's tensors, which leaves the model and the RNG untouched."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from gradckpt import torch_private
from gradckpt.measure.memory import peak_bytes
from gradckpt.measure.probe import made_up, untouched_rng
from gradckpt.nested import Flattened, name_tensors
from gradckpt.runtime.binding import autocast_as
from gradckpt.runtime.module import running_originals
from gradckpt.runtime.variants import run_program
from gradckpt.spec import Spec
from gradckpt.trace import Trace
from gradckpt.verify.windows import Windows

Outcome = dict[str, Tensor | None]


class _Loss(torch.autograd.Function):
    """Gives each output a fixed, arbitrary gradient."""

    @staticmethod
    def forward(ctx: Any, *outputs: Tensor) -> Tensor:
        ctx.specs = [Spec.of(output).for_gradient() for output in outputs]
        return torch.zeros((), device=outputs[0].device)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple:
        return tuple(made_up(spec, seed) for seed, spec in enumerate(ctx.specs))


class Rehearsal:
    def __init__(self, trace: Trace) -> None:
        self.trace = trace
        self.real = trace.binding.gather(trace.call.tensors)
        gathered = len(trace.call.tensors) + len(trace.binding.description)
        self.distinct = {id(real): real for real in self.real[:gathered]}
        self.values = {key: self._revealing(real) for key, real in self.distinct.items()}

    def _revealing(self, real: Tensor) -> Tensor:
        """A weight that starts at zero would hide every gradient behind it."""
        hides = isinstance(real, torch.nn.Parameter) and real.is_floating_point() and not real.any()
        return made_up(Spec.of(real), seed=0).mul_(0.1) if hides else real.detach()

    @contextmanager
    def on_stand_ins(self) -> Iterator[tuple[dict[int, Tensor], list[Any]]]:
        """Puts fresh stand-ins in the model, and afterwards puts the model and the RNG back as they were.

        Yields the leaves that gather gradients, by the id of the real tensor, and the call's known tensors.
        """
        with torch.enable_grad():
            leaves, known = self._stand_ins()
        with untouched_rng(self.trace.device), self._installed(known):
            yield leaves, known

    def _stand_ins(self) -> tuple[dict[int, Tensor], list[Any]]:
        leaves, playing = {}, {}
        for key, real in self.distinct.items():
            may_change = key in self.trace.written or self.trace.sources[key].kind == "buffer"
            leaf = self.values[key].clone() if may_change else self.values[key].detach()
            is_parameter = isinstance(real, torch.nn.Parameter)
            leaves[key] = (
                torch.nn.Parameter(leaf, real.requires_grad)
                if is_parameter
                else leaf.requires_grad_(real.requires_grad)
            )
            vars(leaves[key]).update(vars(real))
            playing[key] = leaves[key] if real.is_leaf else leaves[key].clone()
        return leaves, [playing.get(id(real), real) for real in self.real]

    @contextmanager
    def _installed(self, known: list[Any]) -> Iterator[None]:
        slots, inputs = self.trace.binding.slots, len(self.trace.call.tensors)
        before = slots.read()
        self.trace.watcher.restore()
        slots.write(known[inputs:])
        try:
            yield
        finally:
            self.trace.watcher.restore()
            slots.write(before)
            torch.clear_autocast_cache()

    def _call_original(self, known: list[Any]) -> Any:
        args, kwargs = self.trace.call.rebuild(known)
        with torch.enable_grad(), autocast_as(self.trace.autocast), running_originals():
            return self.trace.model.forward(*args, **kwargs)

    def _step(self, forward: Callable[[list[Any]], Any], measure: bool = False) -> tuple[Outcome, int]:
        with self.on_stand_ins() as (leaves, known):
            return self._observe(partial(forward, known), leaves, known, measure)

    def _observe(
        self, forward: Callable[[], Any], leaves: dict[int, Tensor], known: list[Any], measure: bool
    ) -> tuple[Outcome, int]:
        names = {key: self.trace.sources[key].name for key in leaves}
        outcome: Outcome = {}
        reached: dict[int, None] = {}
        for key, leaf in leaves.items():
            if leaf.requires_grad:
                # In training the gradients are already there, and are not part of step memory.
                leaf.grad = torch.zeros_like(leaf) if isinstance(leaf, torch.nn.Parameter) else None
                leaf.register_post_accumulate_grad_hook(partial(_note_reached, reached, key))

        def step() -> None:
            with torch.enable_grad():
                results = {"output": forward(), **{store.path: store.read() for store in self.trace.stores}}
                labels = name_tensors(results)
                tensors = Flattened(results).tensors
                outcome.update({labels[id(tensor)]: tensor.detach() for tensor in tensors})
                outcome["requires_grad of the outputs"] = torch.tensor([tensor.requires_grad for tensor in tensors])
                loss = _Loss.apply(*[tensor for tensor in tensors if tensor.requires_grad] or [torch.zeros(())])
            with torch_private.without_autocast(), torch.autograd.set_multithreading_enabled(False):
                if loss.requires_grad:
                    loss.backward()

        peak = peak_bytes(step, self.trace.device) if measure else step() or 0  # type: ignore[func-returns-value]
        state = {names[id(real)]: now.detach() for real, now in zip(self.real, known) if id(real) in names}
        outcome |= {name: tensor for name, tensor in state.items() if name not in outcome}
        for key in [*reached, *leaves]:
            outcome[f"the gradient of {names[key]}"] = leaves[key].grad if key in reached else None
        outcome["the state of the random generator"] = torch.cat(_rng_states(self.trace.device))
        return outcome, peak

    def run_program(self, program: Any, measure: bool) -> tuple[Outcome, int]:
        return self._step(partial(run_program, program, self.trace.binding), measure)

    def run_original(self, allowance: int) -> Outcome:
        device = self.trace.device
        states = _rng_states(device)

        def again() -> None:
            with self.on_stand_ins() as (_, known):
                torch.set_rng_state(states[0])
                for state in states[1:]:
                    torch.cuda.set_rng_state(state, device)
                self._call_original(known)

        def forward(known: list[Any]) -> Any:
            permanent = [tensor for tensor in known if isinstance(tensor, Tensor)]
            with Windows(again, allowance, permanent).hooks():
                return self._call_original(known)

        return self._step(forward)[0]


def _note_reached(reached: dict[int, None], key: int, _: Tensor) -> None:
    reached[key] = None


def _rng_states(device: torch.device) -> list[Tensor]:
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state(device)] if device.type == "cuda" else [])]
