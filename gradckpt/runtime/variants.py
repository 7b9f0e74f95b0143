"""Chooses the code to run for a call: the generated file's own, or one specialised for another setting."""

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import torch

from gradckpt import torch_private
from gradckpt.nested import Flattened
from gradckpt.runtime.binding import Binding, ambient_state, describe_tensors
from gradckpt.runtime.witness import Witness

if TYPE_CHECKING:
    from gradckpt.specialise import Specialiser

_MOST_SIGNATURES = 32
_MOST_PER_SIGNATURE = 4
OWN_TEXT, ORIGINAL = "the module's own text", "the original's forward"


@dataclass
class Variant:
    binding: Binding
    program: Any  # an object with `forward_`, or one of the two constants above


def run_program(program: Any, binding: Binding, known: list[Any]) -> Any:
    with torch_private.without_autocast():
        outputs = program.forward_([known[index] for index in binding.input_vars])
    is_scheduled = hasattr(program, "jojo_0_backward")
    if is_scheduled and (binding.backward_guard.values or binding.backward_guard.checks):
        _before_backward(outputs, binding.check_before_backward)
    result = binding.finish(known, list(outputs), is_scheduled)
    if binding.repointed:
        witness = Witness()
        witness.watch({index: known[index].data for index in binding.repointed}, values_of=binding.repointed)
        _before_backward(outputs, lambda _: witness.check(binding.repointed))
    return result


def _before_backward(outputs: list[torch.Tensor], check: Callable[[Any], None]) -> None:
    for node in {output.grad_fn for output in outputs if output.grad_fn}:
        node.register_prehook(check)


class Variants:
    def __init__(self, model: torch.nn.Module, record: dict[str, Any]) -> None:
        self.model, self.record = model, record
        self._by_signature: OrderedDict[Hashable, list[Variant]] = OrderedDict()
        self._specialiser: Specialiser | None = None

    def add(self, call: Flattened, variant: Variant) -> None:
        signature = _signature(call)
        self._by_signature[signature] = [variant, *self._by_signature.get(signature, ())][:_MOST_PER_SIGNATURE]
        if len(self._by_signature) > _MOST_SIGNATURES:
            self._by_signature.popitem(last=False)

    def run(self, module: torch.nn.Module, args: tuple, kwargs: dict) -> Any:
        call = Flattened((args, kwargs))
        if any(isinstance(tensor, torch_private.FakeTensor) for tensor in call.tensors):
            return self.model.forward(*args, **kwargs)
        signature = _signature(call)
        for variant in self._by_signature.get(signature, ()):
            if (known := variant.binding.known(call.tensors)) is not None:
                self._by_signature.move_to_end(signature)
                break
        else:
            variant = self.specialiser.specialise(args, kwargs)
            self.add(call, variant)
            known = variant.binding.gather(call.tensors)
        if variant.program is ORIGINAL:
            return self.model.forward(*args, **kwargs)
        return run_program(module if variant.program is OWN_TEXT else variant.program, variant.binding, known)

    @property
    def specialiser(self) -> "Specialiser":
        if self._specialiser is None:
            from gradckpt.specialise import Specialiser

            self._specialiser = Specialiser(self.model, self.record)
        return self._specialiser


def _signature(call: Flattened) -> Hashable:
    return call.structure, ambient_state(), *describe_tensors(call.tensors)
